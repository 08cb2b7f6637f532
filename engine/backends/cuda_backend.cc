#include "engine/backends/cuda_backend.h"

#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <deque>
#include <functional>
#include <vector>

#include "engine/backends/cuda_errors.h"
#include "engine/backends/cuda_handles.h"
#include "engine/backends/cuda_lanes.h"
#include "engine/backends/cuda_pool.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/errand.h"
#include "kernels/cuda/packing.h"

namespace ballast {
namespace {

constexpr int kOldestArchitecture = 8;
constexpr double kDefaultShareOfFreeMemory = 0.9;

struct RecordedGraph : Backend::Recording {
  CudaGraphExec executable;
  bool is_errand = false;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal)
      : ordinal_(ordinal),
        info_{.name = Cat("cuda:", ordinal),
              .multiply_adds_per_second = 5e13,
              .plain_slowdown = 10,
              .split_slowdown = 3,
              .computes_on_host = false,
              .pads_batches = true},
        errors_(info_.name) {}

  ~CudaBackend() override { cudaSetDevice(ordinal_); }  // For the members' destructors.

  absl::Status Open(BudgetRequest budget);

  const DeviceInfo& info() const override { return info_; }

  absl::Status Health() override {
    Try("idle", [&] { return lanes_.Poll(); }).IgnoreError();
    return errors_.fatal();
  }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override {
    void* data = nullptr;
    BALLAST_RETURN_IF_ERROR(
        Try(Cat("allocating ", ByteCount(bytes)), [&] { return pool_.Allocate(bytes, data); }));
    return static_cast<std::byte*>(data);
  }

  // If freeing fails, the device has, and Health() will say so.
  void Free(std::byte* data, int64_t /*bytes*/) override {
    Try("freeing memory", [&] { return pool_.Free(data); }).IgnoreError();
  }

  absl::StatusOr<std::byte*> AllocateHost(int64_t bytes) override {
    void* data = nullptr;
    BALLAST_RETURN_IF_ERROR(Try(Cat("pinning ", ByteCount(bytes), " of host memory"), [&] {
      return cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    }));
    return static_cast<std::byte*>(data);
  }

  void FreeHost(std::byte* data, int64_t /*bytes*/) override {
    Try("freeing host memory", [&] { return cudaFreeHost(data); }).IgnoreError();
  }

  absl::Status PinHost(std::span<std::byte> memory) override {
    return Try(Cat("pinning ", ByteCount(std::ssize(memory)), " of shared memory"), [&] {
      return cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable);
    });
  }

  void UnpinHost(std::span<std::byte> memory) override {
    Try("unpinning host memory", [&] { return cudaHostUnregister(memory.data()); }).IgnoreError();
  }

  PoolUsage pool_usage() override {
    return {pool_.used_bytes(), pool_.reserved_bytes(), overhead_bytes_};
  }

  absl::Status CopyAside(std::byte* target, const std::byte* source, int64_t bytes) override {
    const ProfilerRange range(*this, "copy page");
    return Try("copying a page", [&] { return lanes_.Copy(target, source, bytes); });
  }

  WeightLayout LayoutOf(const TensorType& type) const override {
    if (!IsWeightFormat(type.dtype())) return {type.bytes(), Info(type.dtype()).block_bytes};
    const auto layout = kernels::cuda::LayoutOf(type.dtype(), type.rows(), type.columns());
    return {layout.bytes, layout.granule};
  }

  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override {
    const ProfilerRange range(*this, "write weight");
    return Try("writing a weight", [&] { return lanes_.Write(weight, offset, piece); });
  }

  absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                          std::span<std::byte> piece) override {
    const ProfilerRange range(*this, "read weight");
    return Try("reading a weight", [&] { return lanes_.Read(weight, offset, piece); });
  }

  int64_t ScratchBytes(const kernels::Op& op) const override {
    return std::visit(
        [&](const auto& kind) { return kernels::cuda::ScratchBytes(kind, *context_); }, op);
  }

  absl::Status Copy(std::byte* target, const std::byte* source, int64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return Try("copying a tensor", [&] {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, context_->stream());
    });
  }

  absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) override {
    return Try("launching a kernel", [&] { return Enqueue(op, scratch); });
  }

  absl::StatusOr<std::unique_ptr<Recording>> Record(std::span<const kernels::Op> ops,
                                                    std::span<std::byte> scratch) override {
    auto graph = std::make_unique<RecordedGraph>();
    BALLAST_RETURN_IF_ERROR(Capture([&] { return EnqueueAll(ops, scratch); }, *graph));
    return graph;
  }

  absl::StatusOr<std::unique_ptr<Recording>> RecordErrand(const Errand& errand,
                                                          std::span<std::byte> scratch) override {
    if (std::max(errand.in.bytes, errand.out.bytes) > kernels::cuda::kMostErrandBytes)
      return nullptr;
    auto graph = std::make_unique<RecordedGraph>();
    graph->is_errand = true;
    BALLAST_RETURN_IF_ERROR(Capture([&] { return EnqueueErrand(errand, scratch); }, *graph));
    return graph;
  }

  absl::Status Replay(const Recording& recording) override {
    const auto& graph = static_cast<const RecordedGraph&>(recording);
    on_errand_ = graph.is_errand;
    if (on_errand_) errand_times() = {};
    return Try("launching a graph",
               [&] { return cudaGraphLaunch(graph.executable.get(), context_->stream()); });
  }

  absl::Status GrowAhead(Seconds spare) override {
    return Try("growing its pool", [&] { return pool_.GrowAhead(spare); });
  }

  absl::Status Mark() override {
    return Try("recording an event", [&] { return RecordEvent(); });
  }

  void BeginRange(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void EndRange() override { nvtxRangePop(); }

  absl::StatusOr<std::vector<double>> Finish() override {
    std::vector<double> intervals;
    BALLAST_RETURN_IF_ERROR(Try("computing", [&] { return Synchronize(intervals); }));
    return intervals;
  }

  absl::StatusOr<std::vector<double>> FinishMarks(size_t marks) override {
    std::vector<double> intervals;
    BALLAST_RETURN_IF_ERROR(Try("computing", [&] { return AwaitMarks(marks, intervals); }));
    return intervals;
  }

  absl::StatusOr<bool> Reaches(size_t marks, Clock::time_point until) override {
    bool reached = false;
    BALLAST_RETURN_IF_ERROR(Try("computing", [&] { return PollMarks(marks, until, reached); }));
    return reached;
  }

 private:
  // Every CUDA call goes through here, since the current device is the calling thread's.
  template <class Call>
  absl::Status Try(std::string_view doing, Call call) {
    const cudaError_t chosen = cudaSetDevice(ordinal_);
    return errors_.Check(chosen == cudaSuccess ? call() : chosen, doing);
  }

  absl::StatusOr<int64_t> FreeBytes();
  cudaError_t Enqueue(const kernels::Op& op, std::span<std::byte> scratch);
  cudaError_t EnqueueAll(std::span<const kernels::Op> ops, std::span<std::byte> scratch);
  cudaError_t EnqueueErrand(const Errand& errand, std::span<std::byte> scratch);
  absl::Status Capture(const std::function<cudaError_t()>& enqueue, RecordedGraph& recorded);
  cudaError_t AwaitErrand(std::vector<double>& intervals);
  kernels::cuda::ErrandTimes& errand_times() const {
    return *static_cast<kernels::cuda::ErrandTimes*>(errand_times_.get());
  }
  cudaError_t RecordEvent();
  cudaError_t Synchronize(std::vector<double>& intervals);
  cudaError_t AwaitMarks(size_t marks, std::vector<double>& intervals);
  cudaError_t PollMarks(size_t marks, Clock::time_point until, bool& reached);
  cudaError_t ReadMarks(size_t marks, std::vector<double>& intervals);

  const int ordinal_;
  DeviceInfo info_;
  int64_t overhead_bytes_ = 0;
  CudaErrors errors_;
  std::unique_ptr<kernels::cuda::Context> context_;
  CudaPool pool_;
  CudaLanes lanes_;
  std::deque<CudaEvent> events_;  // Reused from batch to batch.
  size_t marks_ = 0;
  CudaHandle<void*, cudaFreeHost> errand_times_;
  bool on_errand_ = false;
};

absl::Status CudaBackend::Open(BudgetRequest budget) {
  cudaDeviceProp properties = {};
  BALLAST_RETURN_IF_ERROR(
      Try("starting", [&] { return cudaGetDeviceProperties(&properties, ordinal_); }));
  info_.model = properties.name;
  info_.total_bytes = static_cast<int64_t>(properties.totalGlobalMem);
  if (properties.major < kOldestArchitecture) {
    return absl::FailedPreconditionError(Cat(info_.name, " (", info_.model, ") is sm_",
                                             properties.major, properties.minor,
                                             ", and Ballast needs sm_80 or newer"));
  }

  BALLAST_RETURN_IF_ERROR(Try("starting", [&] { return lanes_.Open(); }));
  BALLAST_RETURN_IF_ERROR(Try("starting", [&] {
    return cudaHostAlloc(errand_times_.out(), sizeof(kernels::cuda::ErrandTimes),
                         cudaHostAllocMapped);
  }));
  BALLAST_ASSIGN_OR_RETURN(const int64_t free_bytes, FreeBytes());
  const auto by_default =
      static_cast<int64_t>(kDefaultShareOfFreeMemory * static_cast<double>(free_bytes));
  BALLAST_ASSIGN_OR_RETURN(info_.budget_bytes, ResolveBudget(budget, info_, by_default));

  const std::string loading = Cat("loading kernels for sm_", properties.major, properties.minor,
                                  ", which BALLAST_CUDA_ARCHITECTURES must include");
  BALLAST_RETURN_IF_ERROR(Try(loading, [&] {
    return kernels::cuda::Context::Create(info_.scratch_allowance() / 2, context_);
  }));
  BALLAST_RETURN_IF_ERROR(Try("making its pool", [&] { return pool_.Open(ordinal_, info_); }));
  BALLAST_ASSIGN_OR_RETURN(const int64_t left, FreeBytes());
  overhead_bytes_ = info_.total_bytes - left + CudaPool::kRoundingBytes;
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CudaBackend::FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  BALLAST_RETURN_IF_ERROR(Try("starting", [&] { return cudaMemGetInfo(&free, &total); }));
  return static_cast<int64_t>(free);
}

cudaError_t CudaBackend::Enqueue(const kernels::Op& op, std::span<std::byte> scratch) {
  return std::visit(
      [&](const auto& kind) {
        return kernels::cuda::Launch(kind, *context_, {scratch.data(), std::ssize(scratch)});
      },
      op);
}

cudaError_t CudaBackend::EnqueueAll(std::span<const kernels::Op> ops,
                                    std::span<std::byte> scratch) {
  for (const kernels::Op& op : ops) BALLAST_CUDA_TRY(Enqueue(op, scratch));
  return cudaSuccess;
}

cudaError_t CudaBackend::EnqueueErrand(const Errand& errand, std::span<std::byte> scratch) {
  const auto& [in, ops, out] = errand;
  BALLAST_CUDA_TRY(
      kernels::cuda::CarryIn(in.target, in.source, in.bytes, &errand_times(), *context_));
  BALLAST_CUDA_TRY(EnqueueAll(ops, scratch));
  return kernels::cuda::CarryOut(out.target, out.source, out.bytes, &errand_times(), *context_);
}

absl::Status CudaBackend::Capture(const std::function<cudaError_t()>& enqueue,
                                  RecordedGraph& recorded) {
  return Try("recording a graph", [&] {
    // In the default mode, a capture would forbid other threads to allocate or to wait.
    BALLAST_CUDA_TRY(cudaStreamBeginCapture(context_->stream(), cudaStreamCaptureModeThreadLocal));
    const cudaError_t enqueued = enqueue();
    CudaGraph graph;
    const cudaError_t ended = cudaStreamEndCapture(context_->stream(), graph.out());
    BALLAST_CUDA_TRY(enqueued);
    BALLAST_CUDA_TRY(ended);
    return cudaGraphInstantiate(recorded.executable.out(), graph.get(), 0);
  });
}

// The errand's last write comes 2 us before the driver knows that it is over. But only the driver
// can tell of a fault.
cudaError_t CudaBackend::AwaitErrand(std::vector<double>& intervals) {
  constexpr std::chrono::microseconds kPatience{200};
  const std::atomic_ref end(errand_times().end);
  const Clock::time_point give_up = Clock::now() + kPatience;
  while (end.load(std::memory_order_acquire) == 0 && Clock::now() < give_up) {
  }
  if (end.load(std::memory_order_acquire) == 0)
    BALLAST_CUDA_TRY(cudaStreamSynchronize(context_->stream()));
  intervals.push_back(static_cast<double>(end.load() - errand_times().start) * 1e-9);
  return cudaSuccess;
}

cudaError_t CudaBackend::RecordEvent() {
  if (marks_ == events_.size()) {
    CudaEvent event;
    BALLAST_CUDA_TRY(cudaEventCreate(event.out()));
    events_.push_back(std::move(event));
  }
  BALLAST_CUDA_TRY(cudaEventRecord(events_[marks_].get(), context_->stream()));
  ++marks_;
  return cudaSuccess;
}

cudaError_t CudaBackend::Synchronize(std::vector<double>& intervals) {
  const size_t marks = std::exchange(marks_, 0);
  if (std::exchange(on_errand_, false)) return AwaitErrand(intervals);
  BALLAST_CUDA_TRY(cudaStreamSynchronize(context_->stream()));
  return ReadMarks(marks, intervals);
}

cudaError_t CudaBackend::AwaitMarks(size_t marks, std::vector<double>& intervals) {
  BALLAST_CUDA_TRY(cudaEventSynchronize(events_[marks - 1].get()));
  BALLAST_CUDA_TRY(ReadMarks(marks, intervals));
  for (size_t i = 0; i < marks; ++i) {
    events_.push_back(std::move(events_.front()));
    events_.pop_front();
  }
  marks_ -= marks;
  return cudaSuccess;
}

cudaError_t CudaBackend::PollMarks(size_t marks, Clock::time_point until, bool& reached) {
  cudaError_t state = cudaSuccess;
  do {
    state = cudaEventQuery(events_[marks - 1].get());
  } while (state == cudaErrorNotReady && Clock::now() < until);
  reached = state == cudaSuccess;
  return state == cudaErrorNotReady ? cudaSuccess : state;
}

cudaError_t CudaBackend::ReadMarks(size_t marks, std::vector<double>& intervals) {
  for (size_t i = 1; i < marks; ++i) {
    float milliseconds = 0;
    BALLAST_CUDA_TRY(cudaEventElapsedTime(&milliseconds, events_[i - 1].get(), events_[i].get()));
    intervals.push_back(milliseconds * 1e-3);
  }
  return cudaSuccess;
}

}  // namespace

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  // With no driver at all, CUDA says that the driver is too old.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  if (error == cudaSuccess || error == cudaErrorNoDevice) {
    return absl::NotFoundError("the NVIDIA driver shows no GPU");
  }
  return absl::FailedPreconditionError(Cat("CUDA cannot start: ", cudaGetErrorString(error)));
}

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int ordinal, BudgetRequest budget) {
  auto backend = std::make_unique<CudaBackend>(ordinal);
  BALLAST_RETURN_IF_ERROR(backend->Open(budget));
  return backend;
}

}  // namespace ballast
