#include "kernels/cuda/linear/products.h"

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

// Floats have no tiles, and are only counted in them.
TileRange RowsOf(const Linear& op) {
  const Matrix& weight = op.weight;
  if (IsQuantized(weight.dtype)) return TilesOf(weight, op.first_row, op.n);
  return {.tiles = static_cast<uint8_t*>(weight.data) +
                   ByteSize(weight.dtype, op.first_row * weight.columns),
          .row_tiles = static_cast<int>(CeilDiv(op.n, kTileRows))};
}

}  // namespace

Products Products::Tokens(int64_t first, int64_t count) const {
  Products part = *this;
  for (Linear& linear : part.linears) linear = TokensOf(linear, first, count);
  if (part.join) {
    part.join->other = Advanced(part.join->other, first * linears.back().n);
    part.join->out = Advanced(part.join->out, first * linears.back().n);
  }
  return part;
}

TiledProducts Products::Tiled() const {
  TiledProducts tiled = {.paired = paired() ? 1 : 0};
  for (size_t i = 0; i < linears.size(); ++i) {
    const Linear& linear = linears[i];
    tiled.at[i].weight = RowsOf(linear);
    tiled.at[i].epilogue = EpilogueOf(linear);
  }
  if (join) {
    Epilogue& last = tiled.at[linears.size() - 1].epilogue;
    last.y = join->out;
    if (join->other.dtype == DType::kF32) last.other = static_cast<const float*>(join->other.data);
    last.join = join->function;
  }
  return tiled;
}

}  // namespace ballast::kernels::cuda
