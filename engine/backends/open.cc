#include "engine/backends/open.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/backends/cpu_backend.h"
#include "engine/backends/cuda_backend.h"
#include "engine/backends/host_limits.h"
#include "engine/base/log.h"

namespace ballast {

#ifndef BALLAST_HAS_CUDA
absl::StatusOr<int> CountGpus() { return absl::NotFoundError("this build is CPU-only"); }

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int /*ordinal*/, BudgetRequest /*budget*/) {
  return CountGpus().status();
}
#endif

namespace {

constexpr int64_t kSmallestBudget = int64_t{1} << 20;

struct DeviceName {
  bool gpu = false;
  int ordinal = 0;

  bool operator==(const DeviceName&) const = default;
};

absl::StatusOr<std::vector<DeviceName>> ParseList(const std::string& list) {
  std::vector<DeviceName> names;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(absl::StripAsciiWhitespace(item), absl::MaxSplits(':', 1));
    DeviceName name = {.gpu = parts.first == "cuda"};
    if ((!name.gpu && parts.first != "cpu") || !absl::SimpleAtoi(parts.second, &name.ordinal) ||
        name.ordinal < 0 || std::ranges::find(names, name) != names.end()) {
      return InvalidArgument("--devices is ", Quote(list),
                             ", and must be auto, cuda, cpu, or different devices such as "
                             "cuda:0,cuda:1 or cpu:0,cpu:1");
    }
    names.push_back(name);
  }
  return names;
}

absl::StatusOr<std::vector<DeviceName>> ChooseDevices(const std::string& devices) {
  std::vector<DeviceName> cpu = {{}};
  if (devices == "cpu") return cpu;
  if (devices != "auto" && devices != "cuda") return ParseList(devices);

  const absl::StatusOr<int> gpus = CountGpus();
  if (!gpus.ok() && devices == "cuda") return InContext("--devices=cuda", gpus.status());
  if (!gpus.ok()) {
    Log(absl::IsNotFound(gpus.status()) ? Level::kInfo : Level::kWarning, "using the CPU, because ",
        std::string(gpus.status().message()));
    return cpu;
  }
  std::vector<DeviceName> names(*gpus);
  for (int ordinal = 0; ordinal < *gpus; ++ordinal) names[ordinal] = {true, ordinal};
  return names;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenNamedGpu(int ordinal, BudgetRequest budget) {
  absl::StatusOr<int> gpus = CountGpus();
  if (gpus.ok() && ordinal >= *gpus)
    gpus = absl::NotFoundError(Cat("there are ", *gpus, " GPU(s)"));
  if (!gpus.ok()) return InContext(Cat("cannot open cuda:", ordinal), gpus.status());
  return OpenGpu(ordinal, budget);
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCpu(int ordinal, int sharers, BudgetRequest budget,
                                                 int threads) {
  if (threads == 0) threads = std::max(UsableCores() / sharers, 1);
  DeviceInfo info = {.name = Cat("cpu:", ordinal),
                     .model = Cat("CPU, ", threads, threads == 1 ? " thread" : " threads"),
                     .total_bytes = UsableMemoryBytes() / sharers,
                     .multiply_adds_per_second = 1e10 * threads};
  BALLAST_ASSIGN_OR_RETURN(info.budget_bytes, ResolveBudget(budget, info, info.total_bytes / 2));
  return std::make_unique<CpuBackend>(std::move(info), threads);
}

}  // namespace

absl::StatusOr<int64_t> ResolveBudget(BudgetRequest budget, const DeviceInfo& device,
                                      int64_t by_default) {
  int64_t bytes = by_default;
  if (const auto* stated = std::get_if<int64_t>(&budget)) bytes = *stated;
  if (const auto* share = std::get_if<Fraction>(&budget)) {
    bytes = static_cast<int64_t>(share->value * static_cast<double>(device.total_bytes));
  }
  if (bytes < kSmallestBudget || bytes > device.total_bytes) {
    return InvalidArgument("--memory_budget is ", ByteCount(bytes), ", and must be from ",
                           ByteCount(kSmallestBudget), " to the ", ByteCount(device.total_bytes),
                           " that ", device.name, " has");
  }
  return bytes;
}

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> OpenBackends(std::string_view devices,
                                                                   BudgetRequest budget,
                                                                   int cpu_threads) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<DeviceName> names,
                           ChooseDevices(std::string(devices)));
  const auto cpus = static_cast<int>(std::ranges::count(names, false, &DeviceName::gpu));
  std::vector<std::unique_ptr<Backend>> backends;
  for (const DeviceName& name : names) {
    BALLAST_ASSIGN_OR_RETURN(backends.emplace_back(),
                             name.gpu ? OpenNamedGpu(name.ordinal, budget)
                                      : OpenCpu(name.ordinal, cpus, budget, cpu_threads));
  }
  return backends;
}

}  // namespace ballast
