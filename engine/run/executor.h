// Runs batches on one device, one at a time. It owns the device's scratch memory and its plans.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/backends/device_memory.h"
#include "engine/backends/host_pool.h"
#include "engine/base/lru_cache.h"
#include "engine/run/batch.h"
#include "engine/run/options.h"
#include "engine/run/plan.h"

namespace ballast {

class Executor {
 public:
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Backend& backend, DeviceMemory& memory,
                                                          HostPool& host_pool,
                                                          const RunOptions& options);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Runs slices of one executable, and returns each one's own status: if they fail together, each
  // is run again alone.
  std::vector<absl::Status> Run(std::span<const Slice> slices);

  // Thread-safe. Leaves queue_depth to the scheduler.
  RunStats stats() const;

 private:
  Executor(Backend& backend, DeviceMemory& memory, HostPool& host_pool, const RunOptions& options,
           std::byte* shared);

  absl::Status TryBatch(std::span<const Slice> slices, bool pad);
  absl::Status RunBatch(const Batch& batch);
  absl::Status CheckWork(const Plan& plan) const;
  absl::StatusOr<Plan*> PlanFor(const Batch& batch);
  absl::Status Reserve(DeviceBuffer& buffer, int64_t bytes);
  void ReleaseExcess();

  absl::Status EnqueueKernels(Plan& plan, bool timed);
  absl::Status TakeFault(const Executable& executable);
  void Report(const Batch& batch, const Plan& plan, bool timed, std::span<const double> kernels,
              Seconds elapsed);

  int64_t kept_bytes() const;  // The most that the arena, or the scratch, keeps between batches.
  std::span<std::byte> mirror() const;
  kernels::IndexFault& fault() const;
  std::span<std::byte> scratch() const;

  Backend& backend_;
  DeviceMemory& memory_;
  HostPool& host_pool_;
  const RunOptions options_;
  std::byte* const shared_;  // Host memory that the device can address: the mirror, then the fault.

  // Plans have these two's addresses in them, so moving either drops every plan.
  DeviceBuffer arena_;
  DeviceBuffer scratch_;
  LruCache<std::pair<uint64_t, BatchShape>, Plan> plans_;

  double seconds_until_sample_ = 0;

  std::atomic<int64_t> bytes_to_device_ = 0;
  std::atomic<int64_t> bytes_from_device_ = 0;
  std::atomic<int64_t> graph_replays_ = 0;
};

}  // namespace ballast
