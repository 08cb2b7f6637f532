#include "kernels/cuda/routed/products.h"

#include "kernels/cuda/linear/paths.h"

namespace ballast::kernels::cuda {
namespace {

Epilogue EpilogueOf(const RoutedProducts& op, int index) {
  const RoutedLinear& linear = op.linears[index];
  const auto* other = index > 0 && op.join ? static_cast<const float*>(linear.y.data) : nullptr;
  return {linear.bias, linear.y, linear.n, linear.n, other, op.join.value_or(Function::kAdd)};
}

}  // namespace

RoutedProducts RoutedProducts::Tokens(int64_t first, int64_t count) const {
  RoutedProducts part = *this;
  for (RoutedLinear& op : part.linears) {
    const int64_t slot = first * op.choices;
    op.m = count;
    op.x = Advanced(op.x, (op.x_by_choice ? slot : first) * k());
    op.indices = Advanced(op.indices, slot);
    op.scales = Advanced(op.scales, slot);
    op.y = Advanced(op.y, (op.scales.data != nullptr ? first : slot) * op.n);
  }
  if (residual != nullptr) part.residual += first * linears.front().n;
  return part;
}

bool RoutedProducts::StartsWithTiles() const {
  return first().table != nullptr || first().n % kTileRows == 0;
}

int RoutedProducts::RowTiles() const {
  return static_cast<int>(CeilDiv(first().n + (StartsWithTiles() ? 0 : kTileRows - 1), kTileRows));
}

Routes RoutedProducts::Routed() const {
  return {first().indices, Slots(), first().matrices, first().fault, first().tag};
}

TiledProducts RoutedProducts::Tiled(int blocks_of_share) const {
  TiledProducts tiled = {.paired = join ? 1 : 0};
  for (int i = 0; i < std::ssize(linears); ++i) {
    const Matrix& weight = linears[i].weight;
    tiled.at[i].weight = {.tiles = static_cast<uint8_t*>(weight.data),
                          .row_tiles = static_cast<int>(CeilDiv(weight.rows, kTileRows)),
                          .row_slabs = static_cast<int>(weight.columns / kSlabColumns)};
    tiled.at[i].epilogue = EpilogueOf(*this, i);
    tiled.at[i].table = linears[i].table;
    if (i < Shares()) tiled.at[i].first_block = i * blocks_of_share;
  }
  return tiled;
}

DotOperands RoutedProducts::ByRows(int linear, const Groups& groups) const {
  return {.weight = linears[linear].weight,
          .x = first().x,
          .m = Slots(),
          .epilogue = EpilogueOf(*this, linear),
          .routed = groups,
          .table = linears[linear].table,
          .sharing = Sharing()};
}

}  // namespace ballast::kernels::cuda
