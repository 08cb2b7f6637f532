#include <cublasLt.h>

#include "kernels/cuda/context.h"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {
namespace {

// These tell which of the built architectures the driver chose. The kernel is never launched.
__global__ void Marker() {}
#ifdef BALLAST_HAS_WGMMA
__device__ bool loaded_wgmma = true;
#else
__device__ bool loaded_wgmma = false;
#endif

template <class T>
cudaError_t AllocateFilled(T*& array, int count, int byte, cudaStream_t stream) {
  BALLAST_CUDA_TRY(cudaMalloc(&array, count * sizeof(T)));
  return cudaMemsetAsync(array, byte, count * sizeof(T), stream);
}

}  // namespace

cudaError_t Context::Create(int64_t scratch_allowance, std::unique_ptr<Context>& context) {
  std::unique_ptr<Context> made(new Context);
  made->scratch_allowance_ = scratch_allowance;

  int device = 0;
  BALLAST_CUDA_TRY(cudaGetDevice(&device));
  BALLAST_CUDA_TRY(
      cudaDeviceGetAttribute(&made->multiprocessors_, cudaDevAttrMultiProcessorCount, device));
  BALLAST_CUDA_TRY(cudaDeviceGetAttribute(&made->max_shared_bytes_,
                                          cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes marker{};
  BALLAST_CUDA_TRY(cudaFuncGetAttributes(&marker, Marker));
  made->architecture_ = marker.ptxVersion;
  BALLAST_CUDA_TRY(cudaMemcpyFromSymbol(&made->has_wgmma_, loaded_wgmma, sizeof(bool)));

  // The highest priority, so that repacking a weight on another stream does not delay compute.
  int least = 0;
  int greatest = 0;
  BALLAST_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  BALLAST_CUDA_TRY(cudaStreamCreateWithPriority(&made->stream_, cudaStreamNonBlocking, greatest));

  BALLAST_CUDA_TRY(AllocateFilled(made->counters_, kCounters, 0, made->stream_));
  BALLAST_CUDA_TRY(AllocateFilled(made->mailbox_, kMailSlots, kEmptyMailByte, made->stream_));
  BALLAST_CUDA_TRY(cudaStreamSynchronize(made->stream_));
  if (cublasLtCreate(&made->blas_) != CUBLAS_STATUS_SUCCESS) return cudaErrorInitializationError;

  context = std::move(made);
  return cudaSuccess;
}

cudaError_t Context::AllowAllSharedMemory(const void* kernel) {
  if (unlimited_kernels_.contains(kernel)) return cudaSuccess;
  cudaFuncAttributes attributes{};
  BALLAST_CUDA_TRY(cudaFuncGetAttributes(&attributes, kernel));
  const int most = max_shared_bytes_ - static_cast<int>(attributes.sharedSizeBytes);
  BALLAST_CUDA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  unlimited_kernels_.insert(kernel);
  return cudaSuccess;
}

Context::~Context() {
  if (blas_ != nullptr) cublasLtDestroy(blas_);
  cudaFree(counters_);
  cudaFree(mailbox_);
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

}  // namespace ballast::kernels::cuda
