// Launches DotRows, the product of last resort and the one for a few tokens of an untiled format.
#include <algorithm>

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

struct FloatRows {
  static BALLAST_DEVICE void Decode(const Matrix& matrix, int64_t row, int64_t group, float* out) {
#pragma unroll
    for (int i = 0; i < kSlabColumns; ++i) {
      const int64_t column = group * kSlabColumns + i;
      if (column < matrix.columns) {
        out[i] = LoadFloat(matrix.data, matrix.dtype, row * matrix.columns + column);
      }
    }
  }
};

// For `groups` of up to kDotTokens, of the m tokens.
cudaError_t LaunchGroups(const DotOperands& op, int groups, Context& context) {
  const auto kernel =
      IsFloat(op.weight.dtype) ? DotRows<FloatRows> : KernelsOf(op.weight.dtype).file.dot;
  const Grid grid = {
      Blocks(CeilDiv(op.epilogue.n, kDotRows), groups), kDotRows * kWarpSize,
      std::min(op.m, kDotTokens) * kDotStagedFloats * static_cast<int>(sizeof(float))};
  return LaunchKernel(kernel, grid, context, op);
}

}  // namespace

cudaError_t DotRouted(const DotOperands& op, const SortedSlots& sorted, Context& context) {
  return LaunchGroups(op, sorted.most_groups, context);
}

cudaError_t LaunchDot(const Linear& op, Context& context) {
  return ForEachTokenPanel(op.m, kMaxGridRows * kDotTokens, [&](int64_t first, int64_t count) {
    const Linear part = TokensOf(op, first, count);
    const int m = static_cast<int>(part.m);
    return LaunchGroups({part.weight, part.first_row, part.x, m, EpilogueOf(part)},
                        CeilDiv(m, kDotTokens), context);
  });
}

}  // namespace ballast::kernels::cuda
