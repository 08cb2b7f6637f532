// A "normalize" node reads x, a weight and a bias, the last two of which may be absent.
#pragma once

#include "engine/ops/op.h"

namespace ballast {

kernels::Norm NormOf(const Node& node);

}  // namespace ballast
