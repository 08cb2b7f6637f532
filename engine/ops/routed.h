// A "routed_linear" node, for the passes that work on one.
#pragma once

#include <cstdint>
#include <span>

#include "engine/ops/op.h"

namespace ballast {

// Its inputs, in order. The weight is the first of its weights. The last three may be absent.
enum RoutedInput : uint8_t {
  kRoutedWeight,
  kRoutedIndices,
  kRoutedX,
  kRoutedBias,
  kRoutedScales,
  kRoutedTable,
};

// Kernels find separate matrices through a table, which is a literal of the graph. This writes
// where they are, and has the node know them by their residencies from then on. It follows
// Simplify(), which could merge the table with a program's own constant.
void FillMatrixTables(std::span<const PlacedWeight> weights, Graph& graph);

}  // namespace ballast
