#include "engine/run/executor.h"

#include <algorithm>
#include <limits>
#include <new>
#include <numeric>

namespace ballast {
namespace {

constexpr int64_t kMirrorBytes = int64_t{16} << 20;  // Half for each of two batches.
constexpr int64_t kSharedBytes = kMirrorBytes + sizeof(kernels::IndexFault);

// Fewer kernels are launched about as fast as a graph of them.
constexpr size_t kMinGraphSteps = 4;

// With its two copies they do gain, by about 15 us a run, and recording them takes as long as this
// many runs save.
constexpr int64_t kRunsBeforeAnErrand = 8;

// Most mixes of programs pass too soon to repay a recording, and their launches hide behind the
// kernels. Only one that has lasted this many batches gets a graph.
constexpr int64_t kRunsBeforeRecordingAMix = 16;

// Timing each kernel keeps them from overlapping, and can double a batch's time. So after a timed
// batch, the device computes this many times as long before it times another.
constexpr double kSampleSpacing = 300;

// Several kernels of one op are reported as one.
std::vector<OpTiming> ByOp(const Routine& routine, const LaunchPlan& plan,
                           std::span<const double> kernel_seconds) {
  std::vector<OpTiming> timings;
  for (size_t i = 0; i < plan.sources.size(); ++i) {
    const Node& node = *plan.sources[i].node;
    if (timings.empty() || timings.back().index != node.origin) {
      timings.push_back({.index = node.origin, .op = routine.op_names[node.origin]});
    }
    timings.back().dtype = (node.inputs.empty() ? node.outputs : node.inputs).front().dtype;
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
      plans_(options.max_plans, options.program_cache_bytes / 2),
      mixer_(options.fusion) {}

Executor::~Executor() { backend_.FreeHost(shared_, kSharedBytes); }

// Other callers wait on this thread, so nothing may unwind past it.
absl::Status Executor::Guarded(absl::FunctionRef<absl::Status()> work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    backend_.Finish().IgnoreError();
    fault() = {};
    next_.reset();
    plans_.Clear();
    return HostOutOfMemory();
  }
}

bool Executor::Constants::Serve(const Batch& batch) const {
  return routine == batch.routine()->serial &&
         std::ranges::equal(batch.shapes(), parties,
                            [](const auto& shape, bool has) { return has || !shape; });
}

void Executor::Constants::Add(const Batch& batch) {
  const PartyShapes& shapes = batch.shapes();
  if (std::exchange(routine, batch.routine()->serial) != batch.routine()->serial) {
    parties.assign(shapes.size(), false);
  }
  for (size_t i = 0; i < shapes.size(); ++i) parties[i] = parties[i] || shapes[i].has_value();
}

bool Executor::Pads(std::span<const Slice> slices) const {
  const Executable& program = *slices.front().job->executable();
  return backend_.info().pads_batches && options_.graphs && program.mergeable &&
         program.graph.nodes.size() - program.graph.folded >= kMinGraphSteps;
}

// A plan's first run also loads its kernels' code, so it makes a poor sample.
bool Executor::IsTimed(const Batch& batch, const LaunchPlan& plan) const {
  return batch.slices().front().job->request().profile || plan.ops.size() == 1 ||
         (seconds_until_sample_ <= 0 && plan.runs > 0);
}

void Executor::Run(std::span<const Slice> slices, Line line, std::span<absl::Status> statuses) {
  line_ = std::move(line);
  if (!RunOverlapping(slices)) RunOrDivide(slices, Pads(slices), statuses);
  for (size_t i = 0; i < slices.size(); ++i) {
    if (statuses[i].ok()) statuses[i] = EndStep(*slices[i].job);
  }
}

absl::Status Executor::EndStep(Job& job) {
  return Guarded([&] {
    if (job.finished()) job.EndStep();
    return absl::OkStatus();
  });
}

// A bad index or a want of memory may be another slice's doing, or the padding's. Running a slice
// twice is harmless: it writes the same results to the same places.
void Executor::RunOrDivide(std::span<const Slice> slices, bool pad,
                           std::span<absl::Status> statuses) {
  const absl::Status together =
      Guarded([&] { return RunBatch(Batch(slices, mixer_.Cast(slices), pad)); });
  ReleaseExcess();
  if (together.ok() || ReasonOf(together) == Reason::kDeviceFailed ||
      (!pad && slices.size() == 1)) {
    std::ranges::fill(statuses, together);
    return;
  }
  const size_t half = slices.size() / 2;
  if (half > 0) RunOrDivide(slices.first(half), /*pad=*/false, statuses.first(half));
  RunOrDivide(slices.subspan(half), /*pad=*/false, statuses.subspan(half));
}

absl::Status Executor::RunTurn(Job& job) {
  std::optional<LongSlice>& run = job.long_slice();
  if (!run) run = LongSlice{.slice = job.TakeSlice(job.executable()->batch_tokens)};
  const absl::Status status = Guarded([&] { return ContinueLongSlice(*run); });
  if (!status.ok() || (run->plan && run->launched == run->plan->ops.size())) run.reset();
  ReleaseExcess();
  return status.ok() ? EndStep(job) : status;
}

RunStats Executor::stats() const {
  return {.bytes_to_device = bytes_to_device_,
          .bytes_from_device = bytes_from_device_,
          .graph_replays = graph_replays_,
          .early_batches = early_batches_};
}

absl::Status Executor::RunBatch(const Batch& batch) {
  BALLAST_ASSIGN_OR_RETURN(LaunchPlan * plan, PlanFor(batch));
  Constants constants = std::exchange(constants_, {});  // A batch that fails may have spoilt them.
  const Stretch all = {.end = plan->ops.size(),
                       .timed = IsTimed(batch, *plan),
                       .has_constants = constants.Serve(batch)};
  if (!all.timed && all.has_constants && MayRunAhead(batch)) {
    BALLAST_ASSIGN_OR_RETURN(const bool ran, RunAhead(batch, *plan));
    if (ran) {
      constants_ = std::move(constants);
      return absl::OkStatus();
    }
  }
  const Clock::time_point start = Clock::now();
  BALLAST_ASSIGN_OR_RETURN(const std::vector<double> intervals, RunStretch(batch, *plan, all));
  constants.Add(batch);
  constants_ = std::move(constants);
  Report(batch, *plan, all.timed, intervals, Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Executor::ContinueLongSlice(LongSlice& run) {
  const Batch batch({&run.slice, 1}, mixer_.Cast({&run.slice, 1}), /*pad=*/false);
  if (!run.plan) BALLAST_RETURN_IF_ERROR(PlanLongSlice(batch, run));
  if (!run.plan) return absl::OkStatus();
  LaunchPlan& plan = *run.plan;

  const auto is_first = [&](const LaunchPlan::Source& source) {
    return source.node == plan.sources.front().node;
  };
  Stretch turn = {
      .first = run.launched,
      .end = run.launched,
      .timed = run.slice.job->request().profile || std::ranges::all_of(plan.sources, is_first)};
  for (double seconds = 0; turn.end < plan.ops.size(); ++turn.end) {
    seconds += plan.sources[turn.end].seconds;
    if (turn.end > turn.first && seconds > options_.turn_time.count()) break;
  }
  BALLAST_RETURN_IF_ERROR(ReserveScratch(plan.folded));
  BALLAST_RETURN_IF_ERROR(
      ReserveScratch(std::span(plan.ops).subspan(turn.first, turn.end - turn.first)));

  const Clock::time_point start = Clock::now();
  BALLAST_ASSIGN_OR_RETURN(const std::vector<double> intervals, RunStretch(batch, plan, turn));
  run.elapsed += Clock::now() - start;
  run.kernel_seconds.insert(run.kernel_seconds.end(), intervals.begin(), intervals.end());
  run.launched = turn.end;
  if (turn.end == plan.ops.size()) Report(batch, plan, turn.timed, run.kernel_seconds, run.elapsed);
  return absl::OkStatus();
}

// Returns the seconds of each kernel if it is timed, and otherwise of them all.
absl::StatusOr<std::vector<double>> Executor::RunStretch(const Batch& batch, LaunchPlan& plan,
                                                         const Stretch& stretch) {
  const ProfilerRange range(backend_, batch.Name());
  const bool ends = stretch.end == plan.ops.size();
  Transfer transfer(batch, plan, backend_, mirror(), host_pool_);
  const absl::Status enqueued = [&] {
    if (stretch.first == 0 && !stretch.has_constants) {
      BALLAST_RETURN_IF_ERROR(EnqueueConstants(transfer, plan));
    }
    if (batch.routine()->tabled.empty()) {  // Kernels read tables before they wait for a kernel.
      BALLAST_ASSIGN_OR_RETURN(const bool whole, EnqueueErrand(transfer, plan, stretch));
      if (whole) return absl::OkStatus();
    }
    if (stretch.first == 0) BALLAST_RETURN_IF_ERROR(transfer.Send());
    BALLAST_RETURN_IF_ERROR(backend_.Mark());
    BALLAST_RETURN_IF_ERROR(EnqueueKernels(batch, plan, stretch));
    BALLAST_RETURN_IF_ERROR(ends ? transfer.Fetch() : absl::OkStatus());
    return backend_.GrowAhead(plan.latest_time);
  }();
  absl::StatusOr<std::vector<double>> intervals = backend_.Finish();
  absl::Status status = intervals.status();
  status.Update(enqueued);
  status.Update(TakeFault(batch));
  BALLAST_RETURN_IF_ERROR(status);

  if (ends) Deliver(transfer);
  return intervals;
}

absl::Status Executor::EnqueueConstants(Transfer& transfer, const LaunchPlan& plan) {
  BALLAST_RETURN_IF_ERROR(transfer.SendLiterals());
  for (const kernels::Op& op : plan.folded) BALLAST_RETURN_IF_ERROR(backend_.Launch(op, scratch()));
  return absl::OkStatus();
}

// All of a batch that has been sent, with its kMarksOfABatch.
absl::Status Executor::EnqueueMarked(const Batch& batch, LaunchPlan& plan, Transfer& transfer) {
  BALLAST_RETURN_IF_ERROR(backend_.Mark());
  BALLAST_RETURN_IF_ERROR(EnqueueKernels(batch, plan, {.end = plan.ops.size()}));
  BALLAST_RETURN_IF_ERROR(transfer.Fetch());
  return backend_.Mark();
}

// Waits for the oldest batch that was enqueued so, and delivers it, unless it met a bad index. It
// began at `start`, which becomes the start of the batch after it.
absl::StatusOr<bool> Executor::ReceiveMarked(const Batch& batch, LaunchPlan& plan,
                                             const Transfer& transfer, Clock::time_point& start) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<double> intervals,
                           backend_.FinishMarks(kMarksOfABatch));
  if (std::atomic_ref(fault().raised).load() != 0) return false;
  Deliver(transfer);
  plan.latest_time = Seconds(intervals.front());
  const Clock::time_point now = Clock::now();
  Report(batch, plan, /*timed=*/false, std::span(intervals).first(1),
         now - std::exchange(start, now));
  return true;
}

// Whether the batch is short and small enough to go as one recording, copies and marks included.
absl::StatusOr<bool> Executor::EnqueueErrand(const Transfer& transfer, LaunchPlan& plan,
                                             const Stretch& stretch) {
  const size_t kernels = plan.ops.size();
  if (!options_.graphs || kernels >= kMinGraphSteps || plan.runs < kRunsBeforeAnErrand ||
      (stretch.timed && kernels > 1)) {
    return false;
  }
  const std::optional<Backend::Errand> errand = transfer.AsErrand();
  if (errand && !plan.errand) {
    BALLAST_ASSIGN_OR_RETURN(plan.errand, backend_.RecordErrand(*errand, scratch()));
  }
  if (!errand || !plan.errand) return false;
  transfer.Stage();
  ++graph_replays_;
  BALLAST_RETURN_IF_ERROR(backend_.Replay(*plan.errand));
  return true;
}

// Leaves a mark after each kernel if it is timed, and otherwise after the last.
absl::Status Executor::EnqueueKernels(const Batch& batch, LaunchPlan& plan,
                                      const Stretch& stretch) {
  const int64_t plain_runs = batch.shapes().size() > 1 ? kRunsBeforeRecordingAMix : 1;
  const bool repeated = stretch.end - stretch.first == plan.ops.size() && plan.runs++ >= plain_runs;
  if (repeated && !stretch.timed && options_.graphs && plan.ops.size() >= kMinGraphSteps) {
    if (!plan.recording) {
      const ProfilerRange range(backend_, "record graph");
      BALLAST_ASSIGN_OR_RETURN(plan.recording, backend_.Record(plan.ops, scratch()));
    }
    ++graph_replays_;
    BALLAST_RETURN_IF_ERROR(backend_.Replay(*plan.recording));
    return backend_.Mark();
  }
  for (size_t i = stretch.first; i < stretch.end; ++i) {
    const Node& node = *plan.sources[i].node;
    const ProfilerRange range(backend_, Cat("op ", node.origin, " (", node.op->name, ")"));
    BALLAST_RETURN_IF_ERROR(backend_.Launch(plan.ops[i], scratch()));
    if (stretch.timed) BALLAST_RETURN_IF_ERROR(backend_.Mark());
  }
  return stretch.timed ? absl::OkStatus() : backend_.Mark();
}

void Executor::Deliver(const Transfer& transfer) {
  transfer.Deliver();
  bytes_to_device_ += transfer.bytes_sent();
  bytes_from_device_ += transfer.bytes_fetched();
}

absl::Status Executor::TakeFault(const Batch& batch) {
  const kernels::IndexFault found = std::exchange(fault(), {});
  if (found.raised == 0) return absl::OkStatus();
  if (batch.slices().size() > 1) return InvalidArgument("one of a batch's requests is at fault");
  return batch.slices().front().job->executable()->DescribeFault(found);
}

// Whatever of `elapsed` was not the kernels' counts as copying. Marks around the copies would add a
// fifth to a small batch's time.
void Executor::Report(const Batch& batch, const LaunchPlan& plan, bool timed,
                      std::span<const double> kernels, Seconds elapsed) {
  const double compute_seconds = std::reduce(kernels.begin(), kernels.end());
  const bool sampled = timed && plan.ops.size() > 1;
  seconds_until_sample_ =
      sampled ? kSampleSpacing * compute_seconds : seconds_until_sample_ - compute_seconds;

  const std::vector<OpTiming> timings =
      timed ? ByOp(*batch.routine(), plan, kernels) : std::vector<OpTiming>();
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

absl::StatusOr<LaunchPlan*> Executor::PlanFor(const Batch& batch) {
  const std::shared_ptr<const Routine>& routine = batch.routine();
  const std::pair key(routine->serial, batch.shapes());
  if (LaunchPlan* plan = plans_.Find(key)) return plan;
  plans_.EraseIf([](const LaunchPlan& plan) { return plan.routine.expired(); });

  BALLAST_ASSIGN_OR_RETURN(ArenaLayout layout,
                           ArenaLayout::Make(routine->graph, batch.shapes(), routine->tabled));
  BALLAST_RETURN_IF_ERROR(Reserve(arena_, layout.bytes()));
  LaunchPlan plan = LaunchPlan::Make(
      routine, std::move(layout),
      {backend_.info(), arena_.data(), &fault(), std::numeric_limits<double>::infinity()});
  BALLAST_RETURN_IF_ERROR(ReserveScratch(plan.folded));
  BALLAST_RETURN_IF_ERROR(ReserveScratch(plan.ops));
  const int64_t bytes = plan.bytes();
  return &plans_.Insert(key, std::move(plan), bytes);
}

// Long slices that are under way hold a quarter of the budget at most, unless there is just one.
// Leaves it without a plan if it must wait for them.
absl::Status Executor::PlanLongSlice(const Batch& batch, LongSlice& run) {
  const std::shared_ptr<const Routine>& routine = batch.routine();
  BALLAST_ASSIGN_OR_RETURN(ArenaLayout layout,
                           ArenaLayout::Make(routine->graph, batch.shapes(), routine->tabled));
  const int64_t held = memory_.usage().scratch_bytes - arena_.bytes() - scratch_.bytes();
  if (held > 0 && held + layout.bytes() > backend_.info().budget_bytes / 4) return absl::OkStatus();
  absl::StatusOr<DeviceBuffer> arena = memory_.Allocate(MemoryKind::kScratch, layout.bytes());
  if (!arena.ok() && held > 0) return absl::OkStatus();
  if (!arena.ok()) {
    Release(arena_);
    arena = memory_.Allocate(MemoryKind::kScratch, layout.bytes());
  }
  BALLAST_ASSIGN_OR_RETURN(run.arena, std::move(arena));
  run.plan =
      LaunchPlan::Make(routine, std::move(layout),
                       {backend_.info(), run.arena.data(), &fault(), options_.turn_time.count()});
  return absl::OkStatus();
}

absl::Status Executor::ReserveScratch(std::span<const kernels::Op> ops) {
  int64_t bytes = 0;
  for (const kernels::Op& op : ops) bytes = std::max(bytes, backend_.ScratchBytes(op));
  return bytes > 0 ? Reserve(scratch_, bytes) : absl::OkStatus();
}

absl::Status Executor::Reserve(DeviceBuffer& buffer, int64_t bytes) {
  if (buffer.data() != nullptr && buffer.bytes() >= bytes) return absl::OkStatus();
  const int64_t doubled = std::min(2 * buffer.bytes(), kept_bytes());
  Release(buffer);
  BALLAST_ASSIGN_OR_RETURN(buffer,
                           memory_.Allocate(MemoryKind::kScratch, std::max(bytes, doubled)));
  return absl::OkStatus();
}

void Executor::Release(DeviceBuffer& buffer) {
  plans_.Clear();
  constants_ = {};
  buffer = {};
}

// Memory beyond the scratch allowance was borrowed from weights and workspaces.
void Executor::ReleaseExcess() {
  for (DeviceBuffer* buffer : {&arena_, &scratch_}) {
    if (buffer->bytes() > kept_bytes()) Release(*buffer);
  }
}

int64_t Executor::kept_bytes() const {
  const int64_t granule = DeviceMemory::Charge(1);
  return backend_.info().scratch_allowance() / 2 / granule * granule;
}

std::span<std::byte> Executor::mirror() const { return {shared_, kMirrorBytes}; }

std::span<std::byte> Executor::mirror(size_t half) const {
  return mirror().subspan(half * kMirrorBytes / 2, kMirrorBytes / 2);
}

kernels::IndexFault& Executor::fault() const {
  return *std::launder(reinterpret_cast<kernels::IndexFault*>(shared_ + kMirrorBytes));
}

std::span<std::byte> Executor::scratch() const {
  return {scratch_.data(), static_cast<size_t>(scratch_.bytes())};
}

}  // namespace ballast
