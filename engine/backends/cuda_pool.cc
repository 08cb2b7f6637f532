#include "engine/backends/cuda_pool.h"

#include <algorithm>
#include <limits>

#include "kernels/cuda/context.h"

namespace ballast {

cudaError_t CudaPool::Open(int ordinal, const DeviceInfo& info) {
  max_reserved_bytes_ = info.budget_bytes + kRoundingBytes;
  max_idle_bytes_ = std::max(info.scratch_allowance(), kRoundingBytes);
  BALLAST_CUDA_TRY(cudaStreamCreateWithFlags(stream_.out(), cudaStreamNonBlocking));

  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, ordinal};
  BALLAST_CUDA_TRY(cudaMemPoolCreate(pool_.out(), &properties));
  // By default, every wait would hand all spare memory back. Free() decides that instead.
  uint64_t threshold = std::numeric_limits<uint64_t>::max();
  return cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReleaseThreshold, &threshold);
}

cudaError_t CudaPool::Allocate(int64_t bytes, void*& data) {
  lately_allocated_ += bytes;
  const std::scoped_lock lock(mutex_);
  BALLAST_CUDA_TRY(cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream_.get()));
  BALLAST_CUDA_TRY(cudaStreamSynchronize(stream_.get()));
  if (reserved_bytes() <= max_reserved_bytes_) return cudaSuccess;

  BALLAST_CUDA_TRY(cudaMemPoolTrimTo(pool_.get(), 0));
  if (reserved_bytes() <= max_reserved_bytes_) return cudaSuccess;
  BALLAST_CUDA_TRY(FreeNow(data));  // What is left is too fragmented.
  BALLAST_CUDA_TRY(cudaMemPoolTrimTo(pool_.get(), 0));
  return cudaErrorMemoryAllocation;
}

cudaError_t CudaPool::Free(void* data) {
  const std::scoped_lock lock(mutex_);
  BALLAST_CUDA_TRY(FreeNow(data));
  const int64_t used = used_bytes();
  if (reserved_bytes() - used <= max_idle_bytes_) return cudaSuccess;
  return cudaMemPoolTrimTo(pool_.get(), used + max_idle_bytes_ / 2);
}

cudaError_t CudaPool::GrowAhead(Seconds spare) {
  constexpr int64_t kLeast = int64_t{16} << 20;  // Less needs a chunk too seldom to matter.
  constexpr double kBytesPerMillisecond = 128 << 20;
  const auto in_time =
      static_cast<int64_t>(std::max(1e3 * spare.count(), 1.0) * kBytesPerMillisecond);
  const int64_t bytes = std::min({lately_allocated_.exchange(0), in_time, max_idle_bytes_ / 2});
  if (bytes < kLeast) return cudaSuccess;
  const std::scoped_lock lock(mutex_);
  const int64_t reserved = reserved_bytes();
  if (reserved - used_bytes() >= bytes || reserved + bytes + kRoundingBytes > max_reserved_bytes_) {
    return cudaSuccess;
  }
  void* data = nullptr;
  const cudaError_t grown = cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream_.get());
  if (grown != cudaErrorMemoryAllocation) return grown == cudaSuccess ? FreeNow(data) : grown;
  cudaGetLastError();  // Another process has the memory, which is no fault of this batch.
  return cudaSuccess;
}

int64_t CudaPool::Attribute(cudaMemPoolAttr attribute) const {
  uint64_t value = 0;
  cudaMemPoolGetAttribute(pool_.get(), attribute, &value);
  return static_cast<int64_t>(value);
}

cudaError_t CudaPool::FreeNow(void* data) {
  BALLAST_CUDA_TRY(cudaFreeAsync(data, stream_.get()));
  return cudaStreamSynchronize(stream_.get());
}

}  // namespace ballast
