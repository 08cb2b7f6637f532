// One step of routed work: a product, or a gate and its partner.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

struct RoutedProducts {
  std::vector<RoutedLinear> linears;  // Two have the same x, shape, format and kind of weight.
  // With this, they have one F32 y. That takes the first one's results, and then their join with
  // the second one's.
  std::optional<Function> join;
  const float* residual = nullptr;  // Optional, with scales. It is added to y.

  const RoutedLinear& first() const { return linears.front(); }
  int64_t k() const { return first().weight.columns; }

  RoutedProducts Tokens(int64_t first, int64_t count) const;

  // The rest are for a panel of tokens, whose counts fit an int.
  int m() const { return static_cast<int>(first().m); }
  int Slots() const { return m() * first().choices; }
  int Sharing() const { return first().x_by_choice ? 1 : first().choices; }

  // How many of the linears are dealt out among blocks: a joined pair goes together.
  int Shares() const { return join ? 1 : static_cast<int>(linears.size()); }

  // Whether every matrix starts with a row tile, and the most row tiles that one spans.
  bool StartsWithTiles() const;
  int RowTiles() const;

  // For a kernel. These ignore the scales, and take y to have a row for each slot.
  Routes Routed() const;
  TiledProducts Tiled(int blocks_of_share) const;
  DotOperands ByRows(int linear, const Groups& groups) const;
};

}  // namespace ballast::kernels::cuda
