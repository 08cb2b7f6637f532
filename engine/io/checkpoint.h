// Turns the tensors of a Hugging Face folder into the weights that they stand for.
//
// The tensors of a quantized Linear become NAME.weight, [n, k]. If its groups of columns are out of
// order, they become NAME.sorted_weight and NAME.column_order, so that nobody multiplies by it
// unawares. Experts that are stored as [experts, k, n], or in MXFP4, become NAME.T, [experts, n,
// k].
#pragma once

#include "engine/io/model.h"

namespace ballast {

// As the model's config.json says, if it has one. UNIMPLEMENTED for what cannot be applied.
absl::Status ConvertCheckpoint(const Roots& roots, Model& model);

}  // namespace ballast
