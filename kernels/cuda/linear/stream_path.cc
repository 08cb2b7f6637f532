// Plans a launch of stream_kernel.cuh: the grid, the warps' shares, and shared memory.
#include <algorithm>
#include <limits>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kMaxSumBytes = 28 << 10;

// Half of a multiprocessor's shared memory, where that is enough for deep rings.
int SharedBudget(const Context& context) {
  constexpr int kReservedBytes = 1 << 10;  // By the system, for each block.
  constexpr int kEnough = 96 << 10;
  const int half = (context.max_shared_bytes() + kReservedBytes) / 2 - kReservedBytes;
  return std::min(std::max(half, kEnough), context.max_shared_bytes());
}

// The division of the warps that leaves the busiest with the least to do.
int KWaysLog2(int warps, int k_tiles, int row_tiles) {
  int best = 0;
  int least = std::numeric_limits<int>::max();
  for (int log2 = 0; 1 << log2 <= warps; ++log2) {
    // Converting a tile's width of activations costs about as much as multiplying a tile.
    const int cost = CeilDiv(k_tiles, 1 << log2) * (CeilDiv(row_tiles, warps >> log2) + 1);
    if (cost < least) {
      least = cost;
      best = log2;
    }
  }
  return best;
}

cudaError_t LaunchPanel(const Linear& op, Context& context) {
  const TileKernels& kernels = KernelsOf(op.weight.dtype).tiles;
  const StreamKernel& kernel =
      op.m == 1 ? (Tune("ALT", 0) ? kernels.stream_bytes_alt : kernels.stream_bytes)
                : kernels.stream_halves;
  StreamOperands operands = {.weight = TilesOf(op.weight, op.first_row, op.n),
                             .x = op.x,
                             .m = static_cast<int>(op.m),
                             .epilogue = EpilogueOf(op)};
  const int row_tiles = operands.weight.row_tiles;
  const int tokens = std::min(operands.m, kStreamTokens);

  // One block for each multiprocessor, or several in turn if their sums would not fit.
  const int tile_sum_bytes = kernel.sum_floats(tokens) * static_cast<int>(sizeof(float));
  const int most_row_tiles = kMaxSumBytes / (kernel.warps * tile_sum_bytes);
  const int blocks =
      std::min(row_tiles, RoundUp(CeilDiv(row_tiles, most_row_tiles), context.multiprocessors()));
  operands.block_row_tiles = CeilDiv(row_tiles, blocks);
  operands.k_ways_log2 =
      KWaysLog2(kernel.warps, operands.weight.KTiles(), operands.block_row_tiles);

  const int staging_bytes = kernel.warps * kernel.staging_bytes(tokens);
  const int sum_bytes = (operands.block_row_tiles << operands.k_ways_log2) * tile_sum_bytes;
  const int exponent_bytes = operands.block_row_tiles * kTileRows;
  const int ring_bytes = SharedBudget(context) - staging_bytes - sum_bytes - exponent_bytes;
  const int stage_bytes = kernel.warps * (kernels.live_bytes + kBarrierBytes);
  operands.stages = std::clamp(ring_bytes / stage_bytes, 1, Tune("STAGES", kMaxRingStages));
  operands.lead = std::max(0, operands.stages + Tune("LEAD", 1));
  operands.barriers_at = operands.stages * kernel.warps * kernels.live_bytes;
  operands.staging_at = operands.stages * stage_bytes;
  operands.sums_at = operands.staging_at + staging_bytes;
  operands.exponents_at = operands.sums_at + sum_bytes;

  const Grid grid = {
      .blocks = Blocks(blocks, CeilDiv(op.m, kStreamTokens)),
      .threads = Blocks(kernel.warps * kWarpSize),
      .shared_bytes = std::max(operands.exponents_at + exponent_bytes, SharedBudget(context)),
      .most_shared = true};
  return LaunchKernel(kernel.function, grid, context, operands);
}

}  // namespace

cudaError_t LaunchStream(const Linear& op, Context& context) {
  return ForEachTokenPanel(op, kMaxGridRows * kStreamTokens,
                           [&](const Linear& part) { return LaunchPanel(part, context); });
}

}  // namespace ballast::kernels::cuda
