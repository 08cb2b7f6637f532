// One step of routed work: a product, or a gate and its partner.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

struct RoutedProducts {
  // Two have the same x, shape, format and kind of weight, and one F32 y. That takes the first
  // one's results, and then their join with the second one's.
  std::vector<RoutedLinear> linears;
  Function join = Function::kAdd;

  const RoutedLinear& first() const { return linears.front(); }
  int64_t k() const { return first().weight.columns; }

  RoutedProducts Tokens(int64_t first, int64_t count) const;

  // The rest are for a panel of tokens, whose counts fit an int.
  int m() const { return static_cast<int>(first().m); }
  int Slots() const { return m() * first().choices; }
  int Sharing() const { return first().x_by_choice ? 1 : first().choices; }

  // Whether every matrix starts with a row tile, and the most row tiles that one spans.
  bool StartsWithTiles() const;
  int RowTiles() const;

  // For a kernel. These ignore the scales, and take y to have a row for each slot.
  Routes Routed() const;
  TiledProducts Tiled() const;
  DotOperands ByRows(int linear, const Groups& groups) const;
};

}  // namespace ballast::kernels::cuda
