// Plans launches of fp8_kernel.cuh, each after one that rounds its activations.
#include <algorithm>

#include "kernels/cuda/linear/fp8_kernel.cuh"
#include "kernels/cuda/linear/paths.h"

namespace ballast::kernels::cuda {
namespace {

// Up to here, the exact kernel is as fast, since it can split k.
constexpr int64_t kMostExactTokens = 128;
constexpr int64_t kMostFp8PanelTokens = 2048;  // More would not stay in L2 between blocks.

int RowBlocks(const Products& op, int share) {
  const Linear& linear = op.linears[share];
  const int rows = (op.paired() ? fp8::kHalfTiles : fp8::kRowTiles) * kTileRows;
  return static_cast<int>(CeilDiv(linear.first_row % kTileRows + linear.n, rows));
}

// How many tokens fit in scratch at once, in whole parts. Perhaps none.
int64_t Fp8PanelTokens(const Products& op, const Context& context) {
  const int64_t fitting = context.scratch_allowance() / (op.k() + ByteSize(DType::kF32, 1));
  return std::min(fitting / kPartTokens * kPartTokens, kMostFp8PanelTokens);
}

cudaError_t LaunchFp8Panel(const Products& op, Context& context, Scratch scratch) {
  const auto m = static_cast<int>(op.m());
  const auto k = static_cast<int>(op.k());
  auto* factors = At<float>(scratch, RoundUp(op.m(), kPartTokens) * k);
  BALLAST_CUDA_TRY(RoundToFp8({op.x(), m, k, op.norm, At<uint32_t>(scratch, 0), factors}, context));

  fp8::Operands operands = {.products = op.Tiled(),
                            .x = At<uint8_t>(scratch, 0),
                            .token_factors = factors,
                            .m = m,
                            .steps = k / kStepColumns};
  if (op.join) {
    operands.products.at[op.linears.size() - 1].epilogue.other =
        static_cast<const float*>(op.join->other.data);
    operands.other_dtype = op.join->other.dtype;
  }
  int row_blocks = 0;
  for (int i = 0; i < op.shares(); row_blocks += RowBlocks(op, i++)) {
    operands.products.at[i].first_block = row_blocks;
  }
  const int blocks = context.multiprocessors();
  operands.row_pieces = CeilDiv(m, fp8::kParts * kPartTokens);
  operands.pieces = operands.row_pieces * row_blocks;
  // A last round that would leave half of the GPU idle is divided.
  const int last_round = operands.pieces % blocks;
  const int divided = 2 * last_round <= blocks ? last_round : 0;
  operands.whole_pieces = operands.pieces - divided;
  const Grid grid = {.blocks = Blocks(std::min(operands.pieces + divided, blocks)),
                     .threads = fp8::kThreads,
                     .shared_bytes = sizeof(fp8::Ring),
                     .most_shared = true};
  return LaunchKernel(fp8::MultiplyFp8, grid, context, operands);
}

}  // namespace

std::optional<int64_t> Fp8Scratch(const Products& op, const Context& context) {
  const auto allows = [](const Linear& linear) {
    return linear.fp8_activations && linear.weight.dtype == DType::kFP8_G128;
  };
  if (!context.has_wgmma() || op.m() <= kMostExactTokens ||
      !std::ranges::all_of(op.linears, allows)) {
    return std::nullopt;
  }
  const int64_t tokens = std::min(RoundUp(op.m(), kPartTokens), Fp8PanelTokens(op, context));
  if (tokens == 0) return std::nullopt;
  return tokens * (op.k() + ByteSize(DType::kF32, 1));
}

cudaError_t LaunchFp8(const Products& op, Context& context, Scratch scratch) {
  return ForEachTokenPanel(op.m(), Fp8PanelTokens(op, context), [&](int64_t first, int64_t count) {
    return LaunchFp8Panel(op.Tokens(first, count), context, scratch);
  });
}

}  // namespace ballast::kernels::cuda
