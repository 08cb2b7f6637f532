// Reads a weight back from its device.
#pragma once

#include <memory>

#include "engine/weights/cache.h"
#include "engine/weights/weights.h"

namespace ballast {

// Reads that generation of `weight`, which `cache` has.
absl::StatusOr<std::unique_ptr<WeightReader>> OpenReader(WeightCache& cache, WeightInfo weight,
                                                         bool decode);

}  // namespace ballast
