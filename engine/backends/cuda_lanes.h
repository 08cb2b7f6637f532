// Moves weights and KV pages to and from a GPU, repacking weights on the way. Each of a few lanes
// has a stream and a staging buffer, so that one piece is copied while another is repacked, and
// neither waits for compute. Thread-safe. The GPU must be the calling thread's current one.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

#include "engine/backends/cuda_handles.h"
#include "kernels/ops.h"

namespace ballast {

class CudaLanes {
 public:
  cudaError_t Open();

  cudaError_t Write(const kernels::Matrix& weight, int64_t offset,
                    std::span<const std::byte> piece);
  cudaError_t Read(const kernels::Matrix& weight, int64_t offset, std::span<std::byte> piece);
  cudaError_t Copy(std::byte* target, const std::byte* source, int64_t bytes);

  // Any error that the GPU has had, even while idle.
  cudaError_t Poll() const;

 private:
  struct Lane {
    std::mutex mutex;
    CudaStream stream;
    CudaMemory staging;
    CudaHostMemory pinned;
  };

  // Runs `enqueue` on the next lane, and waits for it.
  template <class Enqueue>
  cudaError_t OnLane(Enqueue enqueue);

  std::array<Lane, 4> lanes_;
  std::atomic<size_t> next_ = 0;
};

}  // namespace ballast
