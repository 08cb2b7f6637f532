// One device and everything that lives on it. Devices share nothing but the host pool, so each runs
// independently. Thread-safe.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/run/executables.h"
#include "engine/run/executor.h"
#include "engine/run/scheduler.h"
#include "engine/run/working_sets.h"
#include "engine/weights/cache.h"

namespace ballast {

class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Create(Backend& backend, HostPool& host_pool,
                                                        const EngineOptions& options);

  const std::string& name() const { return backend_.info().name; }
  DeviceMemory& memory() { return memory_; }
  WeightCache& cache() { return cache_; }
  const WorkingSets& working_sets() const { return working_sets_; }

  // Of program.weights(), resident or not.
  absl::StatusOr<std::vector<TensorType>> WeightTypes(const Program& program, TokenId token) const;

  // `workspace` is null, or on this device and lent to this call.
  absl::StatusOr<Reply> Run(const Request& request, Workspace* workspace);

  // Run() in two halves, for several requests of one program. They share `leases`, which start out
  // null and must outlive the jobs.
  absl::StatusOr<Job> Admit(const Request& request, Workspace* workspace,
                            WeightCache::SharedLeases& leases, const Repeat* repeat = nullptr);
  std::vector<absl::StatusOr<Reply>> RunTogether(std::span<Job* const> jobs);

  DeviceStats Stats();

 private:
  Device(Backend& backend, HostPool& host_pool, const EngineOptions& options);

  absl::Status CheckTime(const Job& job) const;
  static absl::StatusOr<Reply> Conclude(Job& job, const absl::Status& ran);

  Backend& backend_;
  HostPool& host_pool_;
  const RunOptions run_options_;
  DeviceMemory memory_;
  WeightCache cache_;
  WorkingSets working_sets_{cache_};
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Scheduler> scheduler_;
  Executables executables_;
};

}  // namespace ballast
