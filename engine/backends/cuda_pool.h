// A GPU's stream-ordered memory pool, whose slack is kept within the device's budget. Thread-safe.
// The GPU must be the calling thread's current one.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "engine/backends/backend.h"
#include "engine/backends/cuda_handles.h"
#include "engine/base/brief_mutex.h"

namespace ballast {

class CudaPool {
 public:
  // The driver grows a pool by 32 MiB at a time, so its first and last chunks may be partly unused
  // however full the budget is. They are counted as overhead.
  static constexpr int64_t kRoundingBytes = int64_t{64} << 20;

  cudaError_t Open(int ordinal, const DeviceInfo& info);

  cudaError_t Allocate(int64_t bytes, void*& data);
  cudaError_t Free(void* data);

  // Gets ready to allocate as much again as since the last call, or what it can in `spare`. Growing
  // is slow, and every new prompt needs some, so call it while the GPU computes.
  cudaError_t GrowAhead(Seconds spare);

  int64_t used_bytes() const { return Attribute(cudaMemPoolAttrUsedMemCurrent); }
  int64_t reserved_bytes() const { return Attribute(cudaMemPoolAttrReservedMemCurrent); }

 private:
  int64_t Attribute(cudaMemPoolAttr attribute) const;
  cudaError_t FreeNow(void* data);

  int64_t max_reserved_bytes_ = 0;
  int64_t max_idle_bytes_ = 0;
  std::atomic<int64_t> lately_allocated_ = 0;
  BriefMutex mutex_;
  CudaStream
      stream_;  // Only for allocating and freeing, so waiting for it never waits for compute.
  CudaMemoryPool pool_;
};

}  // namespace ballast
