// Runs batches on one device, in order. It owns the device's scratch memory and its plans.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/backends/device_memory.h"
#include "engine/backends/host_pool.h"
#include "engine/base/lru_cache.h"
#include "engine/run/batch.h"
#include "engine/run/launch_plan.h"
#include "engine/run/mixer.h"
#include "engine/run/options.h"
#include "engine/run/transfer.h"

namespace ballast {

class Executor {
 public:
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Backend& backend, DeviceMemory& memory,
                                                          HostPool& host_pool,
                                                          const RunOptions& options);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // How a batch under way learns of the requests that wait.
  struct Line {
    // Jobs that repeat take many steps, for as long as it is empty.
    std::function<bool()> is_empty;
    // Asked once at most, shortly before the batch ends. If it gives any slices, they may be
    // launched at once, and the next call must be Run() of those.
    std::function<std::span<const Slice>()> take_next;
  };

  // Runs slices that Mixer::Cast() takes, and sets the status of each that fails: if they fail
  // together, each half is run again, down to the one at fault.
  void Run(std::span<const Slice> slices, Line line, std::span<absl::Status> statuses);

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

  // A batch that the device has been given, and that another may follow before it ends.
  struct Flight {
    Flight(Batch own, LaunchPlan& plan, size_t half, Executor& executor)
        : batch(std::move(own)),
          plan(plan),
          half(half),
          transfer(batch, plan, executor.backend_, executor.mirror(half), executor.host_pool_) {}

    const Batch batch;
    LaunchPlan& plan;
    const size_t half;  // Of the mirror.
    Transfer transfer;
    Clock::time_point start = Clock::now();
  };

  // A batch that may be followed has a mark before its kernels, after them, and after its results.
  static constexpr size_t kMarksOfABatch = 3;

  absl::Status Guarded(absl::FunctionRef<absl::Status()> work);
  bool Pads(std::span<const Slice> slices) const;
  bool IsTimed(const Batch& batch, const LaunchPlan& plan) const;
  void RunOrDivide(std::span<const Slice> slices, bool pad, std::span<absl::Status> statuses);
  absl::Status RunBatch(const Batch& batch);
  // False if the slices are left to be run in the plain way.
  bool RunOverlapping(std::span<const Slice> slices);
  absl::Status TakeOff(std::span<const Slice> slices, size_t half, std::unique_ptr<Flight>& flight);
  absl::Status Land(Flight& flight);
  bool MayRunAhead(const Batch& batch) const;
  // False if the jobs' current step is left to be run in the plain way.
  absl::StatusOr<bool> RunAhead(const Batch& batch, LaunchPlan& plan);
  absl::Status EndStep(Job& job);
  absl::Status ContinueLongSlice(LongSlice& run);
  absl::StatusOr<std::vector<double>> RunStretch(const Batch& batch, LaunchPlan& plan,
                                                 const Stretch& stretch);
  absl::Status EnqueueConstants(Transfer& transfer, const LaunchPlan& plan);
  absl::Status EnqueueMarked(const Batch& batch, LaunchPlan& plan, Transfer& transfer);
  absl::StatusOr<bool> ReceiveMarked(const Batch& batch, LaunchPlan& plan, const Transfer& transfer,
                                     Clock::time_point& start);
  absl::StatusOr<bool> EnqueueErrand(const Transfer& transfer, LaunchPlan& plan,
                                     const Stretch& stretch);
  absl::Status EnqueueKernels(const Batch& batch, LaunchPlan& plan, const Stretch& stretch);
  void Deliver(const Transfer& transfer);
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
  std::span<std::byte> mirror(size_t half) const;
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
  Line line_;                     // During Run().
  std::unique_ptr<Flight> next_;  // The next Run()'s batch, if that is under way already.

  std::atomic<int64_t> bytes_to_device_ = 0;
  std::atomic<int64_t> bytes_from_device_ = 0;
  std::atomic<int64_t> graph_replays_ = 0;
  std::atomic<int64_t> early_batches_ = 0;
};

}  // namespace ballast
