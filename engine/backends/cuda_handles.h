// Owners for CUDA's handles.
#pragma once

#include <cuda_runtime_api.h>

#include <utility>

namespace ballast {

template <class Handle, cudaError_t (*kDestroy)(Handle)>
class CudaHandle {
 public:
  CudaHandle() = default;
  CudaHandle(CudaHandle&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  CudaHandle& operator=(CudaHandle&&) = delete;
  ~CudaHandle() {
    if (handle_ != nullptr) kDestroy(handle_);
  }

  Handle get() const { return handle_; }
  Handle* out() { return &handle_; }  // For the call that creates it.

 private:
  Handle handle_ = nullptr;
};

using CudaStream = CudaHandle<cudaStream_t, cudaStreamDestroy>;
using CudaEvent = CudaHandle<cudaEvent_t, cudaEventDestroy>;
using CudaGraph = CudaHandle<cudaGraph_t, cudaGraphDestroy>;
using CudaGraphExec = CudaHandle<cudaGraphExec_t, cudaGraphExecDestroy>;
using CudaMemoryPool = CudaHandle<cudaMemPool_t, cudaMemPoolDestroy>;
using CudaMemory = CudaHandle<void*, cudaFree>;
using CudaHostMemory = CudaHandle<void*, cudaFreeHost>;

}  // namespace ballast
