// NVIDIA GPUs as devices. Only in a CUDA build.
#pragma once

#include <memory>

#include "engine/backends/backend.h"
#include "engine/backends/open.h"

namespace ballast {

// At least 1, or an error that says why there is none.
absl::StatusOr<int> CountGpus();

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int ordinal, BudgetRequest budget);

}  // namespace ballast
