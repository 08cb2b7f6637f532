#include "engine/run/device.h"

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
      executables_(options.max_programs) {}

absl::StatusOr<std::vector<TensorType>> Device::WeightTypes(const Program& program) const {
  std::vector<TensorType> types;
  for (const std::string& name : program.weights()) {
    BALLAST_ASSIGN_OR_RETURN(types.emplace_back(), cache_.TypeOf(name));
  }
  return types;
}

absl::StatusOr<Reply> Device::Run(const Request& request, Workspace* workspace) {
  BALLAST_ASSIGN_OR_RETURN(
      const WeightCache::SharedLeases leases,
      cache_.LeaseShared(request.program->id(), request.program->weights(), request.caller));
  BALLAST_ASSIGN_OR_RETURN(auto executable, Prepare(request.program, *leases));
  BALLAST_ASSIGN_OR_RETURN(Job job,
                           Job::Make(std::move(executable), request, workspace, host_pool_));
  BALLAST_RETURN_IF_ERROR(scheduler_->Run(job));
  job.reply().device = name();
  return std::move(job).Commit();
}

absl::StatusOr<std::shared_ptr<const Executable>> Device::Prepare(
    const std::shared_ptr<const Program>& program, std::span<const WeightLease> leases) {
  const auto find = [&]() -> std::shared_ptr<const Executable> {
    const auto* known = executables_.Find(program->id());
    return known != nullptr && (*known)->Matches(leases) ? *known : nullptr;
  };
  std::unique_lock lock(mutex_);
  if (auto known = find()) return known;
  lock.unlock();

  // Values get half of the scratch allowance, less a margin for what does not grow with the tokens.
  const int64_t value_bytes = backend_.info().scratch_allowance() * 3 / 8;
  BALLAST_ASSIGN_OR_RETURN(auto made, Executable::Make(program, leases, run_options_, value_bytes));
  lock.lock();
  // Requests are batched only if they share an executable, so the first one made wins.
  if (auto known = find()) return known;
  return executables_.Insert(program->id(), std::move(made), program->cost());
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
