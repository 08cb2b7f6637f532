// Replaces runs of neighbouring steps by the ops of kernels/fused_ops.h:
//
//   [norm] linear... [add or swiglu]   linears of one x, with what feeds them and what they feed
//   [rope] rope append                 the queries' and the keys' rotations, and the KV append
//
// Steps are never reordered, and results change by rounding at most.
#pragma once

#include "engine/program/checked.h"

namespace ballast {

void Fuse(const Program& source, CheckedProgram& program);

}  // namespace ballast
