// The streaming kernel, routed. With so few slots, a launch to sort them would cost more than it
// saves. So blockIdx.y names a slot, and each warp reads all the indices. Slots of one matrix pair
// off in their order: the first one's blocks multiply both, and the second one's leave.
#pragma once

#include "kernels/cuda/linear/stream_kernel.cuh"

namespace ballast::kernels::cuda {

template <class F>
class RoutedTask {
  using Product = TiledProducts::Product;

 public:
  static constexpr bool kRouted = true;

  BALLAST_DEVICE explicit RoutedTask(const RoutedStreamOperands& op)
      : sharing_(op.sharing), first_(static_cast<int>(blockIdx.y)), last_(first_) {
    const Routes& routes = op.routes;
    const auto of_lane = [&](int start) {
      return start + LaneIndex() < routes.slots ? routes.MatrixOf(start + LaneIndex()) : -1;
    };
    int chosen = of_lane(0);
    matrix_ = routes.MatrixOf(first_, /*checks=*/!op.follows && blockIdx.x == 0);
    int earlier = 0;
#pragma unroll 1
    for (int start = 0; start < routes.slots && last_ == first_; start += kWarpSize) {
      const int slot = start + LaneIndex();
      const bool same = chosen == matrix_;
      chosen = of_lane(start + kWarpSize);
      earlier += __popc(__ballot_sync(kAllLanes, same && slot < first_));
      const unsigned later = __ballot_sync(kAllLanes, same && slot > first_);
      if (later != 0) last_ = start + __ffs(later) - 1;
    }
    count_ = earlier % 2 == 1 ? 0 : last_ == first_ ? 1 : 2;
  }

  BALLAST_DEVICE int count() const { return count_; }

  BALLAST_DEVICE TileRange Tiles(const Product& product) const {
    return product.TilesOfMatrix(matrix_, Tile<F>::kSlabBytes);
  }
  BALLAST_DEVICE Epilogue Output(const Product& product) const {
    return product.epilogue.OfMatrix(matrix_);
  }

  BALLAST_DEVICE TokenRows Tokens(const StreamOperands& op, int columns) const {
    TokenRows rows(op.x, first_ / sharing_, count_, columns);
    rows.pitch *= last_ / sharing_ - first_ / sharing_;
    return rows;
  }
  BALLAST_DEVICE int RowOfY(int token) const { return token == 0 ? first_ : last_; }

 private:
  int sharing_;
  int first_;
  int last_;
  int matrix_;
  int count_;
};

// A block that has nothing to do need not wait for the kernel before, since the first block does.
template <class F>
__global__ void __launch_bounds__(kStreamThreads, 2)
    StreamRoutedTiles(const __grid_constant__ RoutedStreamOperands op) {
  InitRingBarriers(stream_shared + op.stream.barriers_at, op.stream.stages);
  if (op.follows) {
    __threadfence();  // This only drops stale lines of L1.
  } else {
    AwaitEarlierWrites();
  }
  const RoutedTask<F> task(op);
  if (task.count() == 0) return;
  if (task.count() == 1) {
    StreamBlock<F, ByteMultiplier<F, 1>>(op.stream, task);
  } else {
    StreamBlock<F, ByteMultiplier<F, 2>>(op.stream, task);
  }
}

}  // namespace ballast::kernels::cuda
