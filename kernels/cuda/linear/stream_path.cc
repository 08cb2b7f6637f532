// Plans a launch of stream_kernel.cuh: the grid, the warps' shares, and shared memory.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/shared_halves.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kMaxSumBytes = 28 << 10;
constexpr int kShortRing = 3;
constexpr int kLongRing = 5;

// Shares the row tiles out: a block for each multiprocessor, or several in turn if a block may have
// only `most_row_tiles` of each product. Returns the number of blocks.
int DealRows(int shares, int most_row_tiles, const Context& context, StreamOperands& op) {
  const std::span products(op.products.at, shares);
  const auto blocks_of = [&](int row_tiles) {
    int blocks = 0;
    for (const auto& product : products) blocks += CeilDiv(product.weight.row_tiles, row_tiles);
    return blocks;
  };
  const int wanted = RoundUp(blocks_of(most_row_tiles), context.multiprocessors());
  int row_tiles = CeilDiv(blocks_of(1), wanted);
  while (blocks_of(row_tiles) > wanted) ++row_tiles;

  int spare = wanted - blocks_of(row_tiles);
  int total = 0;
  for (int i = 0; i < shares; ++i) {
    const int own = products[i].weight.row_tiles;
    const int needed = CeilDiv(own, row_tiles);
    const int blocks = std::min(own, needed + spare);
    spare -= blocks - needed;
    const int fewest = CeilDiv(own, blocks) - 1;
    op.deals[i] = {fewest, own - fewest * blocks};
    products[i].first_block = std::exchange(total, total + blocks);
  }
  return total;
}

// The division of the warps that leaves the busiest with the least to do. A pair needs its rows
// divided, since a warp reads one weight.
int KWays(const TiledProducts& products, int row_tiles) {
  // Converting a tile's width of activations costs about as much as multiplying a tile.
  const auto cost = [&](int ways) {
    return CeilDiv(products.KTiles(), ways) * (CeilDiv(row_tiles, kStreamWarps / ways) + 1);
  };
  int best = 1;
  for (int ways = 2; ways <= kStreamWarps >> products.paired; ways *= 2) {
    if (cost(ways) < cost(best)) best = ways;
  }
  return best;
}

// How deep the rings are, how fast they fill, and when the next kernel starts to fill its own.
void PlanRings(int row_tiles, int most_stages, int stage_bytes, StreamOperands& op) {
  constexpr int kBytesInFlight = 41 << 10;  // Of a multiprocessor: enough to keep memory busy.
  const int columns = CeilDiv(op.products.KTiles(), op.k_ways);
  const int tiles = columns * CeilDiv(row_tiles, op.row_ways);
  op.in_flight = std::max(kBytesInFlight / stage_bytes, 1);
  if (tiles <= std::min(most_stages, kLongRing)) {
    // Latency is all, and the activations would queue behind the last tile.
    op.stages = std::min(most_stages, kShortRing);
    op.lead = tiles;
    return;
  }
  op.stages = std::min(most_stages, kLongRing);
  op.prefetched = tiles > kLongRing || op.stages < kShortRing ? 1 : 0;
  // As this kernel asks for its last tiles, but before a block with a row tile fewer ends: its
  // multiprocessor would then get two of the next kernel's blocks.
  op.lead = std::max(tiles > 2 * kLongRing ? kLongRing + 1 : op.stages + 1, columns);
  if (op.m > 1) op.lead = std::min(op.lead, tiles - 1);  // Not while the tokens are on their way.
}

int TileSumBytes(const StreamKernel& kernel, int m) {
  return kernel.sum_floats(std::min(m, kStreamTokens)) * static_cast<int>(sizeof(float));
}

// Of each product, for one block.
int MostRowTiles(const StreamKernel& kernel, int m) {
  return kMaxSumBytes / (kStreamWarps * TileSumBytes(kernel, m));
}

// Once the rows are dealt, divides a block's work among its warps, and lays out its shared memory.
Grid PlanBlocks(const TileKernels& kernels, const StreamKernel& kernel, dim3 blocks,
                const Context& context, StreamOperands& operands) {
  const int fewest = std::ranges::max(operands.deals, {}, &StreamOperands::Deal::fewest).fewest;
  const int row_tiles = (fewest + 1) << operands.products.paired;  // No block has more.
  operands.k_ways = KWays(operands.products, row_tiles);
  operands.row_ways = kStreamWarps / operands.k_ways;

  const int staging_bytes =
      kStreamWarps * kernel.staging_bytes(std::min(operands.m, kStreamTokens));
  const int sum_bytes = row_tiles * operands.k_ways * TileSumBytes(kernel, operands.m);
  const int exponent_bytes = row_tiles * kTileRows;
  const int64_t values = int64_t{operands.m} * operands.products.RowSlabs() * kSlabColumns;
  const auto normalized_bytes =
      static_cast<int>(operands.norm.weight != nullptr ? ByteSize(DType::kF32, values) : 0);
  const int other_bytes = staging_bytes + sum_bytes + exponent_bytes + normalized_bytes;
  const int stage_bytes = kStreamWarps * (kernels.live_bytes + kBarrierBytes);
  const SharedHalves halves(kernels, context);
  const int stages = (halves.lesser - other_bytes) / stage_bytes;
  PlanRings(row_tiles, std::clamp(stages, 1, kMaxRingStages), stage_bytes, operands);
  // Where launches do not overlap, the activations are asked for first, and queue behind nothing.
  if (context.architecture() < 90) operands.in_flight = operands.stages;
  operands.barriers_at = operands.stages * kStreamWarps * kernels.live_bytes;
  operands.staging_at = operands.stages * stage_bytes;
  operands.sums_at = operands.staging_at + staging_bytes;
  operands.exponents_at = operands.sums_at + sum_bytes;
  operands.normalized_at = operands.exponents_at + exponent_bytes;

  // A half holds few tiles of 8-bit weights. A long product of them measures faster if it gives up
  // that early start, for the greater half.
  const int64_t block_count = int64_t{blocks.x} * blocks.y;
  const bool spreads = block_count <= context.multiprocessors() &&
                       kernels.live_bytes >= kTileRows * kTileColumns &&
                       row_tiles * operands.products.KTiles() > 8 * kStreamWarps;
  const int half = spreads ? halves.greater : halves.Next(block_count, context);
  return {.blocks = blocks,
          .threads = kStreamThreads,
          .shared_bytes = std::max(operands.staging_at + other_bytes, half),
          .most_shared = true};
}

// `prepared` is optional, and then stands for x after the norm.
cudaError_t LaunchPanel(const Products& op, const PreparedColumns* prepared, Context& context) {
  const TileKernels& kernels = KernelsOf(op.linears.front().weight.dtype).tiles;
  const int m = static_cast<int>(op.m());
  const StreamKernel& kernel = prepared != nullptr ? kernels.stream_prepared
                               : m <= kByteTokens  ? kernels.stream_bytes[m - 1]
                                                   : kernels.stream_halves;
  StreamOperands operands = {.products = op.Tiled(),
                             .x = prepared != nullptr ? In{prepared, DType::kF16} : op.x(),
                             .m = m,
                             .norm = prepared != nullptr ? RmsNorm{} : op.norm,
                             .overtakes = op.overtakes && (prepared == nullptr || op.has_columns)};
  const int blocks = DealRows(op.shares(), MostRowTiles(kernel, m), context, operands);
  const Grid grid =
      PlanBlocks(kernels, kernel, Blocks(blocks, CeilDiv(m, kStreamTokens)), context, operands);
  if (op.is_overtaken) operands.lead = std::numeric_limits<int>::max();
  return LaunchInHalf(kernels, kernel.function, grid, context, operands);
}

// How many slots will have work, if the matrices are evenly used: half of them all, and another
// half for each matrix that gets an odd number.
double LikelyGroups(const RoutedProducts& op) {
  const double matrices = op.first().matrices;
  return op.Slots() / 2.0 + matrices * (1 - std::exp(-2 * op.Slots() / matrices)) / 4;
}

// One token's slots all have work, and together get a block for each multiprocessor. More tokens'
// get at least the two that fit there, and blocks that are small enough for the hardware to even
// out.
int BlocksOfSlot(const RoutedProducts& op, int most_row_tiles, const Context& context) {
  constexpr int kMostTiles = 512;
  int spread = context.multiprocessors() / op.Slots();
  if (op.m() > 1) {
    const auto tiles = static_cast<int>(CeilDiv(op.k(), kTileColumns) * (op.join ? 2 : 1));
    most_row_tiles = std::clamp(kMostTiles / tiles, 1, most_row_tiles);
    spread = static_cast<int>(2 * context.multiprocessors() / LikelyGroups(op));
  }
  return std::min(std::max(CeilDiv(op.RowTiles(), most_row_tiles), spread / op.Shares()),
                  op.RowTiles());
}

}  // namespace

cudaError_t StreamRouted(const RoutedProducts& op, bool follows, Context& context) {
  const TileKernels& kernels = KernelsOf(op.first().weight.dtype).tiles;
  const StreamKernel& kernel = kernels.stream_bytes[kByteTokens - 1];
  const int blocks = BlocksOfSlot(op, MostRowTiles(kernel, kByteTokens), context);
  RoutedStreamOperands operands = {.stream = {.products = op.Tiled(blocks),
                                              .x = op.first().x,
                                              .m = std::min(op.m(), kByteTokens)},
                                   .routes = op.Routed(),
                                   .sharing = op.Sharing(),
                                   .follows = follows};
  const int fewest = CeilDiv(op.RowTiles(), blocks) - 1;
  std::fill_n(operands.stream.deals, op.Shares(),
              StreamOperands::Deal{fewest, op.RowTiles() - fewest * blocks});
  const Grid grid = PlanBlocks(kernels, kernel, Blocks(blocks * op.Shares(), op.Slots()), context,
                               operands.stream);
  // One token's product starts with no weights on their way, and latency is all. So it asks for a
  // whole ring at once, but a short one, since the token queues behind that.
  if (op.m() == 1) {
    operands.stream.in_flight = operands.stream.stages =
        std::min(operands.stream.stages, kShortRing);
  }
  return LaunchInHalf(kernels, kernels.stream_routed, grid, context, operands);
}

cudaError_t LaunchStream(const Products& op, Context& context) {
  return ForEachTokenPanel(op.m(), kMaxGridRows * kStreamTokens, [&](int64_t first, int64_t count) {
    return LaunchPanel(op.Tokens(first, count), nullptr, context);
  });
}

bool StreamsInOneWave(const Products& op, const Context& context) {
  const StreamKernel& kernel = KernelsOf(op.linears.front().weight.dtype).tiles.stream_prepared;
  int64_t row_tiles = 0;
  for (int i = 0; i < op.shares(); ++i) row_tiles += CeilDiv(op.linears[i].n, kTileRows);
  return row_tiles <= MostRowTiles(kernel, kStreamTokens) * context.multiprocessors();
}

std::optional<int64_t> PreparedStreamScratch(const Products& op, const Context& context) {
  const int64_t bytes = CeilDiv(op.k(), kTileColumns) * int64_t{sizeof(PreparedColumns)};
  return bytes <= context.scratch_allowance() ? std::optional(bytes) : std::nullopt;
}

cudaError_t LaunchPreparedStream(const Products& op, Context& context, Scratch scratch) {
  auto* prepared = At<PreparedColumns>(scratch, 0);
  if (!op.has_columns) {
    const int half = context.latest_shared_bytes();  // This product starts beside the last one.
    BALLAST_CUDA_TRY(PrepareColumns(
        {op.x(), static_cast<int>(op.m()), static_cast<int>(op.k()), op.norm, prepared}, context));
    context.set_latest_shared_bytes(half);
  }
  return LaunchPanel(op, prepared, context);
}

}  // namespace ballast::kernels::cuda
