// A "pool" node reads rows of tokens, or else the one row that it would pick for each sequence.
#pragma once

#include "engine/ops/op.h"

namespace ballast {

// Whether it is a pool of each sequence's first token, or of its last.
bool PoolsOneRow(const Node& node);

}  // namespace ballast
