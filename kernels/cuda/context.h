// What kernels need of one GPU besides their operands. Used by one thread at a time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

struct cublasLtContext;

// Returns from the enclosing function if a CUDA call fails.
#define BALLAST_CUDA_TRY(call)                                              \
  do {                                                                      \
    if (const cudaError_t cuda_error = (call); cuda_error != cudaSuccess) { \
      return cuda_error;                                                    \
    }                                                                       \
  } while (false)

namespace ballast::kernels::cuda {

class Context {
 public:
  static constexpr int kCounters = 16384;

  // For the calling thread's current device.
  static cudaError_t Create(int64_t scratch_allowance, std::unique_ptr<Context>& context);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  cudaStream_t stream() const { return stream_; }
  cublasLtContext* blas() const { return blas_; }
  int multiprocessors() const { return multiprocessors_; }
  int max_shared_bytes() const { return max_shared_bytes_; }  // For one block.
  int64_t scratch_allowance() const { return scratch_allowance_; }

  // What the loaded code was compiled for (80, 90, ...), which may be older than the card.
  int architecture() const { return architecture_; }

  // kCounters words by which the blocks of a launch meet. Zero between launches.
  uint32_t* counters() const { return counters_; }

 private:
  Context() = default;

  cudaStream_t stream_ = nullptr;
  cublasLtContext* blas_ = nullptr;
  uint32_t* counters_ = nullptr;
  int multiprocessors_ = 0;
  int max_shared_bytes_ = 0;
  int architecture_ = 0;
  int64_t scratch_allowance_ = 0;
};

}  // namespace ballast::kernels::cuda
