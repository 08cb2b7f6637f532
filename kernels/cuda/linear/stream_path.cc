// Plans a launch of stream_kernel.cuh: the grid, the warps' shares, and shared memory.
#include <algorithm>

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
int KWays(int k_tiles, int row_tiles) {
  // Converting a tile's width of activations costs about as much as multiplying a tile.
  const auto cost = [&](int ways) {
    return CeilDiv(k_tiles, ways) * (CeilDiv(row_tiles, kStreamWarps / ways) + 1);
  };
  int best = 1;
  for (int ways = 2; ways <= kStreamWarps; ways *= 2) {
    if (cost(ways) < cost(best)) best = ways;
  }
  return best;
}

// How deep the rings are, how fast they fill, and when the next kernel starts to fill its own.
void PlanRings(int most_stages, int stage_bytes, StreamOperands& op) {
  constexpr int kBytesInFlight = 40 << 10;  // Of a multiprocessor: enough to keep memory busy.
  constexpr int kShortRing = 3;
  const int columns = CeilDiv(op.weight.KTiles(), op.k_ways);
  const int tiles = columns * CeilDiv(op.block_row_tiles, op.row_ways);
  if (tiles <= most_stages) {
    // Latency is all, and the activations would queue behind the last tile.
    op.stages = op.in_flight = std::min(most_stages, kShortRing);
    op.lead = tiles;
    return;
  }
  op.stages = most_stages;
  op.in_flight = std::max(1, kBytesInFlight / stage_bytes);
  // As this kernel asks for its last tiles, but before a block with a row tile fewer ends: its
  // multiprocessor would then get two of the next kernel's blocks.
  op.lead = std::max(op.stages + 1, columns + 2);
}

cudaError_t LaunchPanel(const Linear& op, Context& context) {
  const TileKernels& kernels = KernelsOf(op.weight.dtype).tiles;
  const StreamKernel& kernel =
      op.m <= kByteTokens ? kernels.stream_bytes[op.m - 1] : kernels.stream_halves;
  StreamOperands operands = {.weight = TilesOf(op.weight, op.first_row, op.n),
                             .x = op.x,
                             .m = static_cast<int>(op.m),
                             .epilogue = EpilogueOf(op)};
  const int row_tiles = operands.weight.row_tiles;
  const int tokens = std::min(operands.m, kStreamTokens);

  // One block for each multiprocessor, or several in turn if their sums would not fit.
  const int tile_sum_bytes = kernel.sum_floats(tokens) * static_cast<int>(sizeof(float));
  const int most_row_tiles = kMaxSumBytes / (kStreamWarps * tile_sum_bytes);
  const int blocks =
      std::min(row_tiles, RoundUp(CeilDiv(row_tiles, most_row_tiles), context.multiprocessors()));
  operands.block_row_tiles = CeilDiv(row_tiles, blocks);
  operands.k_ways = KWays(operands.weight.KTiles(), operands.block_row_tiles);
  operands.row_ways = kStreamWarps / operands.k_ways;

  const int staging_bytes = kStreamWarps * kernel.staging_bytes(tokens);
  const int sum_bytes = operands.block_row_tiles * operands.k_ways * tile_sum_bytes;
  const int exponent_bytes = operands.block_row_tiles * kTileRows;
  const int ring_bytes = SharedBudget(context) - staging_bytes - sum_bytes - exponent_bytes;
  const int stage_bytes = kStreamWarps * (kernels.live_bytes + kBarrierBytes);
  PlanRings(std::clamp(ring_bytes / stage_bytes, 1, kMaxRingStages), stage_bytes, operands);
  operands.barriers_at = operands.stages * kStreamWarps * kernels.live_bytes;
  operands.staging_at = operands.stages * stage_bytes;
  operands.sums_at = operands.staging_at + staging_bytes;
  operands.exponents_at = operands.sums_at + sum_bytes;

  const Grid grid = {
      .blocks = Blocks(blocks, CeilDiv(op.m, kStreamTokens)),
      .threads = kStreamThreads,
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
