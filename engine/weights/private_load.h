// Loads tensors as a token's private weights. Like uploads, they then owe nothing to their file.
#pragma once

#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

absl::StatusOr<std::vector<WeightInfo>> LoadPrivate(Catalog& catalog, const LoadRequest& request,
                                                    std::span<const WeightSpec> specs,
                                                    std::span<WeightCache* const> targets,
                                                    const Caller& caller);

}  // namespace ballast
