// Plans a launch of mixing_kernel.cuh.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/shared_halves.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {

// Each token reads its matrices for itself, so it must be unlikely to share one. With a longer k,
// converting the activations for so few rows would cost more than the pass that this saves.
bool CanStreamAndMix(const RoutedProducts& op) {
  constexpr int kMostColumns = kWarpSize;  // Of tiles. So each choice has a lane too.
  const RoutedLinear& linear = op.first();
  const int64_t columns = linear.choices * CeilDiv(op.k(), kTileColumns);
  return linear.scales.data != nullptr && columns <= kMostColumns && op.StartsWithTiles() &&
         (op.m() == 1 || 4 * op.Slots() <= linear.matrices) &&
         KernelsOf(linear.weight.dtype).tiles.stream_mixing != nullptr;
}

cudaError_t StreamAndMix(const RoutedProducts& op, bool follows, Context& context) {
  constexpr int kMostRowTiles = 8;
  constexpr int kMostStages = 5;
  const RoutedLinear& linear = op.first();
  const TileKernels& kernels = KernelsOf(linear.weight.dtype).tiles;
  // One token gets a block for each multiprocessor, and more tokens the two that fit there.
  const int spread = std::max(std::min(op.m(), 2) * context.multiprocessors() / op.m(), 1);
  MixingOperands operands = {.product = op.Tiled(0).at[0],
                             .x = linear.x,
                             .scales = linear.scales,
                             .routes = op.Routed(),
                             .choices = linear.choices,
                             .sharing = op.Sharing(),
                             .follows = follows,
                             .row_tiles = std::min(CeilDiv(op.RowTiles(), spread), kMostRowTiles)};
  operands.product.epilogue.other = op.residual;

  const int staging_bytes = kStreamWarps * kernels.stream_bytes[0].staging_bytes(1);
  const int parts = linear.choices + kStreamWarps - 1;
  const int sum_bytes = parts * (1 + operands.row_tiles * kTileRows) * int{sizeof(float)};
  const int stage_bytes = kStreamWarps * (kernels.live_bytes + kBarrierBytes);
  const SharedHalves halves(kernels, context);
  operands.stages =
      std::clamp((halves.lesser - staging_bytes - sum_bytes) / stage_bytes, 1, kMostStages);
  operands.barriers_at = operands.stages * kStreamWarps * kernels.live_bytes;
  operands.staging_at = operands.stages * stage_bytes;
  operands.sums_at = operands.staging_at + staging_bytes;

  const int blocks = CeilDiv(op.RowTiles(), operands.row_tiles);
  const Grid grid = {.blocks = Blocks(blocks, op.m()),
                     .threads = kStreamThreads,
                     .shared_bytes = halves.Next(int64_t{blocks} * op.m(), context),
                     .most_shared = true};
  return LaunchInHalf(kernels, kernels.stream_mixing, grid, context, operands);
}

}  // namespace ballast::kernels::cuda
