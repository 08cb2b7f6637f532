#include "engine/run/device.h"

#include <cmath>

namespace ballast {

absl::StatusOr<std::unique_ptr<Device>> Device::Create(Backend& backend, HostPool& host_pool,
                                                       const EngineOptions& options) {
  std::unique_ptr<Device> device(new Device(backend, host_pool, options));
  BALLAST_ASSIGN_OR_RETURN(device->executor_,
                           Executor::Create(backend, device->memory_, host_pool, options.run));
  device->scheduler_ = std::make_unique<Scheduler>(*device->executor_, options.run);
  return device;
}

Device::Device(Backend& backend, HostPool& host_pool, const EngineOptions& options)
    : backend_(backend),
      host_pool_(host_pool),
      run_options_(options.run),
      memory_(backend),
      cache_(backend, memory_, host_pool, options.weights),
      executables_(backend.info(), options.run, options.max_programs) {}

absl::StatusOr<std::vector<TensorType>> Device::WeightTypes(const Program& program,
                                                            TokenId token) const {
  std::vector<TensorType> types;
  for (const std::string& name : program.weights()) {
    BALLAST_ASSIGN_OR_RETURN(types.emplace_back(), cache_.TypeOf(name, token));
  }
  return types;
}

absl::StatusOr<Reply> Device::Run(const Request& request, Workspace* workspace) {
  WeightCache::SharedLeases leases;
  BALLAST_ASSIGN_OR_RETURN(Job job, Admit(request, workspace, leases));
  return Conclude(job, scheduler_->Run(job));
}

absl::StatusOr<Job> Device::Admit(const Request& request, Workspace* workspace,
                                  WeightCache::SharedLeases& leases, const Repeat* repeat) {
  BALLAST_ASSIGN_OR_RETURN(Arguments arguments, Arguments::Make(request, workspace));
  if (leases == nullptr) {
    BALLAST_ASSIGN_OR_RETURN(
        leases,
        cache_.LeaseShared(request.program->id(), request.program->weights(), request.caller));
    working_sets_.Note(request.caller, *request.program);
  }
  BALLAST_ASSIGN_OR_RETURN(auto executable, executables_.For(request, leases, arguments));
  BALLAST_ASSIGN_OR_RETURN(Job job, Job::Make(std::move(executable), request, std::move(arguments),
                                              workspace, host_pool_, repeat));
  BALLAST_RETURN_IF_ERROR(CheckTime(job));
  job.reply().device = name();
  return job;
}

std::vector<absl::StatusOr<Reply>> Device::RunTogether(std::span<Job* const> jobs) {
  const std::vector<absl::Status> statuses = scheduler_->Run(jobs);
  std::vector<absl::StatusOr<Reply>> replies;
  replies.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) replies.push_back(Conclude(*jobs[i], statuses[i]));
  return replies;
}

absl::StatusOr<Reply> Device::Conclude(Job& job, const absl::Status& ran) {
  if (ran.ok() || job.has_stopped()) return std::move(job).Commit();
  if (job.steps_taken() > 0) std::move(job).Commit();
  return ran;
}

absl::Status Device::CheckTime(const Job& job) const {
  const Executable& executable = *job.executable();
  BatchShape slice = job.LargestSlice();
  const double most = run_options_.max_batch_time.count();
  if (executable.cut == Cut::kAnywhere) slice.tokens = slice.sequences = 1;
  if (executable.estimate.Seconds(slice) <= most) return absl::OkStatus();
  double seconds = 0;
  for (const Node& node : executable.graph.nodes)
    seconds += SecondsFor(node, slice, backend_.info());
  if (seconds <= most) return absl::OkStatus();
  return absl::ResourceExhaustedError(Cat("the request cannot be sliced further, and would take ",
                                          name(), " about ", std::ceil(seconds),
                                          " s; --max_batch_time is ", most, " s"));
}

DeviceStats Device::Stats() {
  DeviceStats stats = {.info = backend_.info(),
                       .memory = memory_.usage(),
                       .pool = backend_.pool_usage(),
                       .cache = cache_.stats(),
                       .run = executor_->stats()};
  stats.run.queue_depth = scheduler_->queue_depth();
  return stats;
}

}  // namespace ballast
