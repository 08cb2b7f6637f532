// An "elementwise" node: a short list of instructions, run on each element of its output. Its
// inputs have the output's shape, by broadcasting. Copies are such nodes too.
#pragma once

#include <optional>

#include "engine/ops/op.h"

namespace ballast {

inline Attributes MapCode(Instructions code) { return {{"code", std::move(code)}}; }
inline const Instructions& CodeOf(const Node& map) { return map.attributes.Code("code"); }

// The function of a node that applies just one to its inputs, in their order.
std::optional<kernels::Function> SoleFunction(const Node& node);

// Converts, if their dtypes differ.
Node CopyNode(const View& source, const View& target);

kernels::Op BindMap(const Node& node, const Placement& place);

}  // namespace ballast
