#include "kernels/cuda/linear/products.h"

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {

Products Products::Tokens(int64_t first, int64_t count) const {
  Products part = *this;
  for (Linear& linear : part.linears) linear = TokensOf(linear, first, count);
  if (part.join) {
    part.join->other += first * linears.back().n;
    part.join->out = Advanced(part.join->out, first * linears.back().n);
  }
  return part;
}

TiledProducts Products::Tiled() const {
  TiledProducts tiled = {.paired = paired() ? 1 : 0};
  for (size_t i = 0; i < linears.size(); ++i) {
    const Linear& linear = linears[i];
    tiled.at[i].weight = TilesOf(linear.weight, linear.first_row, linear.n);
    tiled.at[i].epilogue = EpilogueOf(linear);
  }
  if (join) {
    Epilogue& last = tiled.at[linears.size() - 1].epilogue;
    last.y = join->out;
    last.other = join->other;
    last.join = join->function;
  }
  return tiled;
}

}  // namespace ballast::kernels::cuda
