// Plans a launch of large_kernel.cuh, and says when that is better than cuBLAS's.
#include <algorithm>

#include "kernels/cuda/linear/large_kernel.cuh"
#include "kernels/cuda/linear/paths.h"

namespace ballast::kernels::cuda {
namespace large {
namespace {

struct Plan {
  Plan(const Products& op, int width, const Context& context) : width(width) {
    constexpr int kManyBlocks = 16;  // Among so many, an odd one's idle partner costs little.
    const int64_t blocks = CeilDiv(op.m(), kTokens);
    cluster = context.multiprocessors() > 1 && (blocks % 2 == 0 || blocks > kManyBlocks) ? 2 : 1;
    token_blocks = CeilDiv(blocks, cluster);
    for (int i = 0; i < op.shares(); ++i) row_blocks += RowBlocks(op, i);
    const int64_t together = op.last_norm ? row_blocks : 1;  // Pieces that one block must take.
    const int64_t jobs = token_blocks * row_blocks / together;
    clusters = std::min<int64_t>(jobs, context.multiprocessors() / cluster);
    turns = CeilDiv(jobs, clusters) * together;
  }

  int64_t RowBlocks(const Products& op, int product) const {
    return CeilDiv(op.linears[product].n, op.paired() ? width / 2 : width);
  }

  int width;
  int cluster;
  int64_t token_blocks;
  int64_t row_blocks = 0;
  int64_t clusters;
  int64_t turns;  // The most pieces of any block.
};

Plan BestPlan(const Products& op, const Context& context) {
  constexpr int kOverhead = 32;  // Of a piece, as if it had so many more rows.
  const auto cost = [](const Plan& plan) { return plan.turns * (plan.width + kOverhead); };
  Plan best(op, kWidths[0], context);
  for (const int width : kWidths) {
    if (const Plan plan(op, width, context); cost(plan) < cost(best)) best = plan;
  }
  return best;
}

// How much of the tensor cores' time gives results.
double Efficiency(const Products& op, const Context& context) {
  const Plan plan = BestPlan(op, context);
  int64_t results = 0;
  for (const Linear& linear : op.linears) results += op.m() * linear.n;
  return static_cast<double>(results) /
         static_cast<double>(plan.turns * context.multiprocessors() * kTokens * plan.width);
}

bool CanMultiply(const Products& op) {
  constexpr int64_t kMostExtent = 1 << 24;
  constexpr int64_t kMostResults = int64_t{1} << 36;  // So that pieces count in 32 bits.
  const DType type = op.x().dtype;
  const auto fits = [](int64_t extent) {
    return extent > 0 && extent % kPacket == 0 && extent <= kMostExtent;
  };
  return type != DType::kF32 && fits(op.k()) && op.m() <= kMostExtent &&
         std::ranges::all_of(op.linears, [&](const Linear& linear) {
           return linear.weight.dtype == type && linear.y.dtype == type && fits(linear.n) &&
                  op.m() * linear.n <= kMostResults &&
                  (linear.bias.data == nullptr || linear.bias.dtype == type);
         });
}

bool CanEnd(const Products& op) {
  if (!op.join) return true;
  const auto& [function, other, out] = *op.join;
  if (out.dtype != op.x().dtype || (op.last_norm && !SuitsLastNorm(*op.last_norm))) return false;
  if (function == Function::kAdd) return !op.paired() && other.dtype == out.dtype;
  return op.paired() || IsActivation(function);
}

}  // namespace
}  // namespace large

// cuBLAS has more sizes of piece to choose from. What that is worth must be less than the launches
// that are saved.
bool SuitsLargePath(const Products& op, const Context& context) {
  using namespace large;
  constexpr int64_t kMostNormK = 1024;  // A block reads its tokens again for each piece, from L2.
  if (!context.has_wgmma() || op.linears.size() > kMaxProducts || !CanMultiply(op) || !CanEnd(op))
    return false;
  const double efficiency = Efficiency(op, context);
  if (op.last_norm) return op.k() <= kMostNormK && efficiency >= 0.85;
  if (op.join) return op.join->function != Function::kAdd && efficiency >= 0.45;
  return op.linears.size() > 1 && efficiency >= 0.7;
}

cudaError_t LaunchLarge(const Products& op, Context& context) {
  using namespace large;
  const Plan plan = BestPlan(op, context);
  Operands operands = {.norm = op.last_norm.value_or(Normalize{}),
                       .paired = op.paired() ? 1 : 0,
                       .m = static_cast<int>(op.m()),
                       .chunks = static_cast<int>(CeilDiv(op.k(), kChunkColumns)),
                       .width = plan.width,
                       .cluster = plan.cluster,
                       .token_blocks = static_cast<int>(plan.token_blocks),
                       .row_blocks = static_cast<int>(plan.row_blocks)};
  BALLAST_CUDA_TRY(MapRows(op.x().data, op.m(), op.k(), kTokens, operands.x));
  for (int i = 0, first_block = 0; i < std::ssize(op.linears); ++i) {
    const Linear& linear = op.linears[i];
    Operands::Product& product = operands.products[i];
    const In rows =
        Advanced(In{linear.weight.data, linear.weight.dtype}, linear.first_row * op.k());
    BALLAST_CUDA_TRY(MapRows(rows.data, linear.n, op.k(), plan.width / 2, product.weight));
    product.bias = linear.bias.data;
    product.y = op.join ? op.join->out.data : linear.y.data;
    product.n = static_cast<int>(linear.n);
    if (i < op.shares()) product.first_block = first_block;
    first_block += static_cast<int>(plan.RowBlocks(op, i));
  }
  if (op.join) {
    operands.function = op.join->function;
    operands.residual = op.join->other.data;
  }
  const Grid grid = {
      .blocks = Blocks(plan.clusters * plan.cluster),
      .threads = kThreads,
      .shared_bytes = Layout{plan.width}.TrailerAt() + static_cast<int>(sizeof(Trailer)),
      .cluster = plan.cluster};
  return LaunchKernel(op.x().dtype == DType::kF16 ? MultiplyLarge<Half> : MultiplyLarge<BFloat16>,
                      grid, context, operands);
}

}  // namespace ballast::kernels::cuda
