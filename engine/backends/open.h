// Finds the devices that the server's flags ask for, and makes their backends.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/backends/backend.h"

namespace ballast {

struct Fraction {
  double value = 1;  // Of the device's memory. CPU devices divide the host's, or the container's.
};

// For each device. By default 90% of what is free on a GPU, and 50% for the CPU.
using BudgetRequest = std::variant<std::monostate, int64_t, Fraction>;

// In bytes, which must be at least 1 MiB and no more than the device has.
absl::StatusOr<int64_t> ResolveBudget(BudgetRequest budget, const DeviceInfo& device,
                                      int64_t by_default);

// `devices` is "auto" (the GPUs, or else the CPU, and it logs why), "cuda" (every GPU), "cpu", or a
// list such as "cuda:0,cuda:1" or "cpu:0,cpu:1". `cpu_threads` is for each CPU device; 0 divides
// the usable cores among them.
absl::StatusOr<std::vector<std::unique_ptr<Backend>>> OpenBackends(std::string_view devices,
                                                                   BudgetRequest budget,
                                                                   int cpu_threads);

}  // namespace ballast
