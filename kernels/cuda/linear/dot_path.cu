// Launches DotRows, the product of last resort and the one for a few tokens of an untiled format.
#include <algorithm>

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {

cudaError_t LaunchDot(const Linear& op, Context& context) {
  const auto kernel =
      IsFloat(op.weight.dtype) ? DotRows<FloatRows> : KernelsOf(op.weight.dtype).file.dot;
  return ForEachTokenPanel(op.m, kMaxGridRows * kDotTokens, [&](int64_t first, int64_t count) {
    const Linear part = TokensOf(op, first, count);
    const int m = static_cast<int>(part.m);
    const Grid grid = {
        Blocks(CeilDiv(part.n, kDotRows), CeilDiv(m, kDotTokens)), kDotRows * kWarpSize,
        std::min(m, kDotTokens) * kDotStagedFloats * static_cast<int>(sizeof(float))};
    return LaunchKernel(kernel, grid, context,
                        DotOperands{part.weight, part.first_row, part.x, m, EpilogueOf(part)});
  });
}

}  // namespace ballast::kernels::cuda
