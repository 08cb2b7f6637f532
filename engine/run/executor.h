// Runs batches on one device, one at a time. It owns the device's scratch memory and its plans.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/backends/device_memory.h"
#include "engine/backends/host_pool.h"
#include "engine/base/lru_cache.h"
#include "engine/run/batch.h"
#include "engine/run/launch_plan.h"
#include "engine/run/mixer.h"
#include "engine/run/options.h"

namespace ballast {

class Transfer;

class Executor {
 public:
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Backend& backend, DeviceMemory& memory,
                                                          HostPool& host_pool,
                                                          const RunOptions& options);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Runs slices that Mixer::Cast() takes, and returns each one's own status: if they fail together,
  // each half is run again, down to the one at fault.
  // Jobs that repeat may take many steps, for as long as no `others_wait`.
  std::vector<absl::Status> Run(std::span<const Slice> slices, std::function<bool()> others_wait);

  // Runs a job that needs more than one turn, for one. It may do nothing, if it must wait for the
  // memory of another such job.
  absl::Status RunTurn(Job& job);

  // Thread-safe. Leaves queue_depth to the scheduler.
  RunStats stats() const;

 private:
  Executor(Backend& backend, DeviceMemory& memory, HostPool& host_pool, const RunOptions& options,
           std::byte* shared);

  // Kernels [first, end) of a plan. The batch is sent before its first, and fetched after its last.
  struct Stretch {
    size_t first = 0;
    size_t end = 0;
    bool timed = false;
    bool has_constants = false;  // They are in the arena already.
  };

  // The constants that are in the arena: those that some of a routine's parties need.
  struct Constants {
    uint64_t routine = 0;
    std::vector<bool> parties;

    bool Serve(const Batch& batch) const;
    void Add(const Batch& batch);
  };

  template <class Work>
  absl::Status Guarded(Work work);
  void RunOrDivide(std::span<const Slice> slices, bool pad, std::span<absl::Status> statuses);
  absl::Status RunBatch(const Batch& batch);
  bool MayRunAhead(const Batch& batch) const;
  // False if the jobs' current step is left to be run in the plain way.
  absl::StatusOr<bool> RunAhead(const Batch& batch, LaunchPlan& plan);
  absl::Status EndStep(Job& job);
  absl::Status ContinueLongSlice(LongSlice& run);
  absl::StatusOr<std::vector<double>> RunStretch(const Batch& batch, LaunchPlan& plan,
                                                 const Stretch& stretch);
  absl::StatusOr<bool> EnqueueErrand(const Transfer& transfer, LaunchPlan& plan,
                                     const Stretch& stretch);
  absl::Status EnqueueKernels(const Batch& batch, LaunchPlan& plan, const Stretch& stretch);
  absl::Status TakeFault(const Batch& batch);
  void Report(const Batch& batch, const LaunchPlan& plan, bool timed,
              std::span<const double> kernels, Seconds elapsed);

  absl::StatusOr<LaunchPlan*> PlanFor(const Batch& batch);
  absl::Status PlanLongSlice(const Batch& batch, LongSlice& run);
  absl::Status ReserveScratch(std::span<const kernels::Op> ops);
  absl::Status Reserve(DeviceBuffer& buffer, int64_t bytes);
  void Release(DeviceBuffer& buffer);
  void ReleaseExcess();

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
  LruCache<std::pair<uint64_t, PartyShapes>, LaunchPlan> plans_;
  Constants constants_;
  Mixer mixer_;

  double seconds_until_sample_ = 0;
  std::function<bool()> others_wait_;  // During Run().

  std::atomic<int64_t> bytes_to_device_ = 0;
  std::atomic<int64_t> bytes_from_device_ = 0;
  std::atomic<int64_t> graph_replays_ = 0;
};

}  // namespace ballast
