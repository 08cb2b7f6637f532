// The weights that a load asks of a model.
#pragma once

#include <vector>

#include "engine/io/model.h"
#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

// In the model's order, and without CRCs. Tensors that cannot be read are added to `skipped`.
absl::StatusOr<std::vector<WeightSpec>> SelectTensors(const Catalog& catalog, const Model& model,
                                                      const LoadRequest& request,
                                                      const Caller& caller,
                                                      std::vector<LoadResult::Skipped>& skipped);

}  // namespace ballast
