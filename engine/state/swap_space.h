// Host memory for the KV pages that one device has no room for, under a limit. Thread-safe.
//
// Copies run beside the device's batches. The memory is not pinned, since pinning is slower than
// copying and holds up every batch meanwhile. Blocks are reused for as long as pages keep moving.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "engine/backends/device_memory.h"
#include "engine/base/caller.h"
#include "engine/state/options.h"

namespace ballast {

class SwapSpace {
 public:
  struct Release {
    SwapSpace* space;
    int64_t bytes;
    void operator()(std::byte* data) const;
  };
  using Block = std::unique_ptr<std::byte, Release>;

  SwapSpace(Backend& backend, int64_t limit_bytes) : backend_(backend), limit_bytes_(limit_bytes) {}
  ~SwapSpace();
  SwapSpace(const SwapSpace&) = delete;
  SwapSpace& operator=(const SwapSpace&) = delete;

  int64_t limit_bytes() const { return limit_bytes_; }

  // Reason::kOverloaded at the limit.
  absl::StatusOr<Block> Store(const DeviceBuffer& page);
  absl::Status Load(const Block& block, const DeviceBuffer& page);

  // Gives spare blocks back to the system, if none has been needed for a while.
  void Trim();

  void Report(PageStats& stats) const;

 private:
  using Spares = std::multimap<int64_t, std::byte*>;

  absl::StatusOr<Block> Acquire(int64_t bytes);
  static void Free(const Spares& blocks);

  Backend& backend_;
  const int64_t limit_bytes_;
  std::atomic<int64_t> bytes_stored_ = 0;
  std::atomic<int64_t> bytes_loaded_ = 0;

  mutable std::mutex mutex_;
  int64_t used_bytes_ = 0;
  int64_t spare_bytes_ = 0;
  Spares spares_;  // By size.
  Clock::time_point last_needed_;
};

}  // namespace ballast
