// Loads a model's tensors by reference to its files.
#pragma once

#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

absl::StatusOr<LoadResult> LoadModel(Catalog& catalog, const LoadRequest& request,
                                     const Caller& caller, const LoadProgress& progress);

}  // namespace ballast
