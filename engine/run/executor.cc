#include "engine/run/executor.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>

#include "engine/run/transfer.h"
#include "engine/run/work.h"

namespace ballast {
namespace {

constexpr int64_t kMirrorBytes = int64_t{8} << 20;
constexpr int64_t kSharedBytes = kMirrorBytes + sizeof(kernels::IndexFault);

// Fewer kernels are launched about as fast as a graph of them.
constexpr size_t kMinGraphSteps = 4;

// Timing each kernel keeps them from overlapping, and can double a batch's time. So after a timed
// batch, the device computes this many times as long before it times another.
constexpr double kSampleSpacing = 100;

// Several kernels of one op are reported as one.
std::vector<OpTiming> ByOp(const Plan& plan, std::span<const double> kernel_seconds) {
  std::vector<OpTiming> timings;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = *plan.steps[i];
    if (timings.empty() || timings.back().index != step.op_index) {
      timings.push_back({.index = step.op_index, .op = step.op_name});
    }
    timings.back().dtype = step.dtype;
    timings.back().seconds += kernel_seconds[i];
  }
  return timings;
}

// Adds a slice's timings to those of its job's earlier slices.
void Accumulate(std::span<const OpTiming> timings, std::vector<OpTiming>& profile) {
  for (const OpTiming& timing : timings) {
    const auto place = std::ranges::lower_bound(profile, timing.index, {}, &OpTiming::index);
    if (place != profile.end() && place->index == timing.index) {
      place->seconds += timing.seconds;
    } else {
      profile.insert(place, timing);
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(Backend& backend, DeviceMemory& memory,
                                                           HostPool& host_pool,
                                                           const RunOptions& options) {
  BALLAST_ASSIGN_OR_RETURN(std::byte * shared, backend.AllocateHost(kSharedBytes));
  new (shared + kMirrorBytes) kernels::IndexFault();
  return std::unique_ptr<Executor>(new Executor(backend, memory, host_pool, options, shared));
}

Executor::Executor(Backend& backend, DeviceMemory& memory, HostPool& host_pool,
                   const RunOptions& options, std::byte* shared)
    : backend_(backend),
      memory_(memory),
      host_pool_(host_pool),
      options_(options),
      shared_(shared),
      plans_(options.max_plans) {}

Executor::~Executor() { backend_.FreeHost(shared_, kSharedBytes); }

std::vector<absl::Status> Executor::Run(std::span<const Slice> slices) {
  const CheckedProgram& program = slices.front().job->executable()->checked;
  const bool pad = backend_.info().pads_batches && options_.graphs && program.mergeable &&
                   program.steps.size() >= kMinGraphSteps;
  const absl::Status together = TryBatch(slices, pad);
  std::vector<absl::Status> statuses(slices.size(), together);

  // A bad index or a want of memory may be another slice's doing, or the padding's. Running a slice
  // twice is harmless: it writes the same results to the same places.
  if (!together.ok() && ReasonOf(together) != Reason::kDeviceFailed && (pad || slices.size() > 1)) {
    for (size_t i = 0; i < slices.size(); ++i) {
      ReleaseExcess();
      statuses[i] = TryBatch(slices.subspan(i, 1), /*pad=*/false);
    }
  }
  ReleaseExcess();
  return statuses;
}

RunStats Executor::stats() const {
  return {.bytes_to_device = bytes_to_device_,
          .bytes_from_device = bytes_from_device_,
          .graph_replays = graph_replays_};
}

// Other callers wait on this thread, so nothing may unwind past it.
absl::Status Executor::TryBatch(std::span<const Slice> slices, bool pad) {
  try {
    return RunBatch(Batch(slices, pad));
  } catch (const std::bad_alloc&) {
    backend_.Finish().IgnoreError();
    fault() = {};
    plans_.Clear();
    return absl::ResourceExhaustedError("the host ran out of memory");
  }
}

absl::Status Executor::RunBatch(const Batch& batch) {
  const ProfilerRange range(
      backend_, Cat("batch: ", batch.slices().size(), " requests, ", batch.tokens(), " tokens"));
  BALLAST_ASSIGN_OR_RETURN(Plan * plan, PlanFor(batch));
  // A plan's first run also loads its kernels' code, so it makes a poor sample.
  const bool timed = batch.slices().front().job->request().profile || plan->ops.size() == 1 ||
                     (seconds_until_sample_ <= 0 && plan->runs > 0);
  Transfer transfer(batch, *plan, backend_, mirror(), host_pool_);

  const Clock::time_point start = Clock::now();
  const absl::Status enqueued = [&] {
    BALLAST_RETURN_IF_ERROR(transfer.Send());
    BALLAST_RETURN_IF_ERROR(backend_.Mark());
    BALLAST_RETURN_IF_ERROR(EnqueueKernels(*plan, timed));
    return transfer.Fetch();
  }();
  const absl::StatusOr<std::vector<double>> intervals = backend_.Finish();
  absl::Status status = intervals.status();
  status.Update(enqueued);
  status.Update(TakeFault(batch.executable()));
  BALLAST_RETURN_IF_ERROR(status);

  transfer.Deliver();
  bytes_to_device_ += transfer.bytes_sent();
  bytes_from_device_ += transfer.bytes_fetched();
  Report(batch, *plan, timed, *intervals, Clock::now() - start);
  return absl::OkStatus();
}

absl::StatusOr<Plan*> Executor::PlanFor(const Batch& batch) {
  const std::shared_ptr<const Executable>& executable = batch.slices().front().job->executable();
  const std::pair key(executable->serial, batch.shape());
  if (Plan* plan = plans_.Find(key)) return plan;
  plans_.EraseIf([](const Plan& plan) { return plan.executable.expired(); });

  BALLAST_ASSIGN_OR_RETURN(ArenaLayout layout,
                           ArenaLayout::Make(executable->checked, batch.shape()));
  BALLAST_RETURN_IF_ERROR(Reserve(arena_, layout.bytes()));
  Plan plan = Plan::Make(executable, batch.shape(), std::move(layout), arena_.data(), &fault());

  if (executable->checked.cut != Cut::kAnywhere) BALLAST_RETURN_IF_ERROR(CheckWork(plan));

  int64_t scratch_bytes = 0;
  for (const kernels::Op& op : plan.ops) {
    scratch_bytes = std::max(scratch_bytes, backend_.ScratchBytes(op));
  }
  if (scratch_bytes > 0) BALLAST_RETURN_IF_ERROR(Reserve(scratch_, scratch_bytes));
  return &plans_.Insert(key, std::move(plan), executable->program->cost());
}

absl::Status Executor::CheckWork(const Plan& plan) const {
  double seconds = 0;
  for (const kernels::Op& op : plan.ops) {
    seconds += MultiplyAdds(op) / backend_.info().multiply_adds_per_second;
  }
  if (seconds <= options_.max_batch_time.count()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Cat("the request cannot be sliced, and would hold ", backend_.info().name, " for about ",
          std::ceil(seconds), " s; --max_batch_time is ", options_.max_batch_time.count(), " s"));
}

absl::Status Executor::Reserve(DeviceBuffer& buffer, int64_t bytes) {
  if (buffer.data() != nullptr && buffer.bytes() >= bytes) return absl::OkStatus();
  const int64_t doubled = std::min(2 * buffer.bytes(), kept_bytes());
  plans_.Clear();
  buffer = {};
  BALLAST_ASSIGN_OR_RETURN(buffer,
                           memory_.Allocate(MemoryKind::kScratch, std::max(bytes, doubled)));
  return absl::OkStatus();
}

// Memory beyond the scratch allowance was borrowed from weights and workspaces.
void Executor::ReleaseExcess() {
  for (DeviceBuffer* buffer : {&arena_, &scratch_}) {
    if (buffer->bytes() <= kept_bytes()) continue;
    plans_.Clear();
    *buffer = {};
  }
}

// Leaves a mark after each kernel if `timed`, and otherwise after the last.
absl::Status Executor::EnqueueKernels(Plan& plan, bool timed) {
  const bool repeated = plan.runs++ > 0;
  if (repeated && !timed && options_.graphs && plan.ops.size() >= kMinGraphSteps) {
    if (!plan.graph) {
      const ProfilerRange range(backend_, "record graph");
      BALLAST_ASSIGN_OR_RETURN(plan.graph, backend_.Record(plan.ops, scratch()));
    }
    ++graph_replays_;
    BALLAST_RETURN_IF_ERROR(backend_.Replay(*plan.graph));
    return backend_.Mark();
  }
  for (size_t i = 0; i < plan.ops.size(); ++i) {
    const Step& step = *plan.steps[i];
    const ProfilerRange range(backend_, Cat("op ", step.op_index, " (", step.op_name, ")"));
    BALLAST_RETURN_IF_ERROR(backend_.Launch(plan.ops[i], scratch()));
    if (timed) BALLAST_RETURN_IF_ERROR(backend_.Mark());
  }
  return timed ? absl::OkStatus() : backend_.Mark();
}

absl::Status Executor::TakeFault(const Executable& executable) {
  const kernels::IndexFault found = std::exchange(fault(), {});
  if (found.raised == 0) return absl::OkStatus();
  return executable.DescribeFault(found);
}

// Whatever of `elapsed` was not the kernels' counts as copying. Marks around the copies would add a
// fifth to a small batch's time.
void Executor::Report(const Batch& batch, const Plan& plan, bool timed,
                      std::span<const double> kernels, Seconds elapsed) {
  const double compute_seconds = std::reduce(kernels.begin(), kernels.end());
  const bool sampled = timed && plan.ops.size() > 1;
  seconds_until_sample_ =
      sampled ? kSampleSpacing * compute_seconds : seconds_until_sample_ - compute_seconds;

  const std::vector<OpTiming> timings = timed ? ByOp(plan, kernels) : std::vector<OpTiming>();
  for (const Slice& slice : batch.slices()) {
    Reply& reply = slice.job->reply();
    reply.timing.copy_seconds += std::max(elapsed.count() - compute_seconds, 0.0);
    reply.timing.compute_seconds += compute_seconds;
    if (slice.job->request().profile) Accumulate(timings, reply.profile);
  }
  if (options_.on_batch) {
    options_.on_batch({.device = backend_.info().name,
                       .requests = static_cast<int>(batch.slices().size()),
                       .tokens = batch.tokens(),
                       .ops = timings});
  }
}

int64_t Executor::kept_bytes() const {
  const int64_t granule = DeviceMemory::Charge(1);
  return backend_.info().scratch_allowance() / 2 / granule * granule;
}

std::span<std::byte> Executor::mirror() const { return {shared_, kMirrorBytes}; }

kernels::IndexFault& Executor::fault() const {
  return *std::launder(reinterpret_cast<kernels::IndexFault*>(shared_ + kMirrorBytes));
}

std::span<std::byte> Executor::scratch() const {
  return {scratch_.data(), static_cast<size_t>(scratch_.bytes())};
}

}  // namespace ballast
