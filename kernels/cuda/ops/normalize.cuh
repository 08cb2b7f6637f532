// What the kernels that normalize rows have in common.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

// For the rare row whose squares a float cannot sum. The caller is one of `threads` that share it,
// and sum() adds up a double of each.
template <class Sum>
BALLAST_DEVICE void NormalizeInDoubles(const Normalize& op, int64_t start, int thread, int threads,
                                       Sum sum) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int64_t column = thread; column < op.columns; column += threads) {
      visit(double{LoadFloat(op.x.data, op.x.dtype, start + column)}, column);
    }
  };
  double mean = 0;
  if (op.norm == Norm::kLayer) {
    for_each([&](double x, int64_t /*column*/) { mean += x; });
    mean = sum(mean) / static_cast<double>(op.columns);
  }
  double squares = 0;
  for_each([&](double x, int64_t /*column*/) { squares += (x - mean) * (x - mean); });
  const double factor = NormFactor(op, sum(squares));
  for_each([&](double x, int64_t column) {
    StoreFloat(op.out.data, op.out.dtype, start + column,
               static_cast<float>((x - mean) * factor) * LoadOr(op.weight, column, 1) +
                   LoadOr(op.bias, column, 0));
  });
}

}  // namespace ballast::kernels::cuda
