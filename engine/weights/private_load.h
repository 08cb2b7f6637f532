// Loads tensors as a token's private weights. Like uploads, they then owe nothing to their file.
#pragma once

#include "engine/io/model.h"
#include "engine/weights/catalog.h"
#include "engine/weights/weights.h"

namespace ballast {

// All that a token which may only compute can load, and so read. A base model may lie beside one.
bool IsAdapter(const Model& model);

absl::StatusOr<std::vector<WeightInfo>> LoadPrivate(Catalog& catalog, const LoadRequest& request,
                                                    std::span<const WeightSpec> specs,
                                                    std::span<WeightCache* const> targets,
                                                    const Caller& caller);

}  // namespace ballast
