// A batch of matrix products in F32 arithmetic, from operands of any float type and layout.
//
// A block computes a tile of the output. It takes both operands through shared memory a panel at a
// time, and fetches the next panels into registers while it multiplies. Where tiles are too few to
// fill the device, k is split: the last split of a tile to finish adds them all up, in order.
//
// `Operands` has Left<Shape>() and Right<Shape>(), which make readers like MatrixReader, and
// Bias().
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/parts.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda::product {

inline constexpr int kSide = 16;  // A block's threads are a square.
inline constexpr int kThreads = kSide * kSide;

struct Sizes {
  int64_t batch, m, n, k;

  bool Empty() const { return batch == 0 || m == 0 || n == 0; }
};

// kDepth values of k for each of kLines rows of a, or columns of b.
template <int kLineCount, int kDepthCount>
struct alignas(16) Panel {
  static constexpr int kLines = kLineCount;
  static constexpr int kDepth = kDepthCount;
  static constexpr int kFetched = kLines * kDepth / kThreads;  // By each thread.
  static constexpr int kPitch = kLines + 4;

  // A thread multiplies kOwn lines, in runs that one load reads.
  static constexpr int kOwn = kLines / kSide;
  static constexpr int kRun = kOwn < 4 ? kOwn : 4;

  static BALLAST_DEVICE int Line(int thread, int i) {
    return (i / kRun * kSide + thread) * kRun + i % kRun;
  }

  BALLAST_DEVICE void Read(int depth, int thread, float (&own)[kOwn]) const {
    Unrolled<kOwn / kRun>([&](int run) {
      const auto loaded =
          Packet<kRun>::Load({values, DType::kF32}, depth * kPitch + Line(thread, run * kRun));
      Unrolled<kRun>([&](int i) { own[run * kRun + i] = loaded.at[i]; });
    });
  }

  float values[kDepth * kPitch];
};

// A thread's share of a panel, between its load and its store.
template <class Shape>
struct Fetched {
  // find(i, offset) gives the offset of value i, or returns false for a zero.
  template <class Find>
  BALLAST_DEVICE void Load(const In& array, Find find) {
    const auto load = [&]<class Bits>(const Bits* data) {
      Unrolled<Shape::kFetched>([&](int i) {
        int64_t offset;
        words[i] = find(i, offset) ? data[offset] : 0;
      });
    };
    array.dtype == DType::kF32 ? load(static_cast<const uint32_t*>(array.data))
                               : load(static_cast<const uint16_t*>(array.data));
  }

  BALLAST_DEVICE void Store(DType dtype, float* first, int step) const {
    WithConstantDType(dtype, [&](DType known) {
      Unrolled<Shape::kFetched>([&](int i) {
        const auto half = static_cast<uint16_t>(words[i]);
        first[i * step] =
            known == DType::kF32 ? __uint_as_float(words[i]) : LoadFloat(&half, known, 0);
      });
    });
  }

  uint32_t words[Shape::kFetched];
};

// Reads the panels of `lines` lines of a matrix. Threads run along whichever axis is denser.
template <class Shape>
class MatrixReader {
 public:
  BALLAST_DEVICE MatrixReader(const In& array, int64_t start, int64_t line_stride,
                              int64_t depth_stride, int lines)
      : array_(array), depth_stride_(depth_stride), along_depth_(depth_stride < line_stride) {
    const int line = along_depth_ ? threadIdx.x / Shape::kDepth : threadIdx.x % Shape::kLines;
    depth_ = along_depth_ ? threadIdx.x % Shape::kDepth : threadIdx.x / Shape::kLines;
    lines_left_ = lines - line;
    place_ = depth_ * Shape::kPitch + line;
    start_ = start + line * line_stride + depth_ * depth_stride;
    step_ = along_depth_ ? kLineStep * line_stride : kDepthStep * depth_stride;
  }

  // The panel from k on, of which `depth` values are wanted.
  BALLAST_DEVICE void Fetch(int64_t k, int depth) {
    const int depth_left = depth - depth_;
    int count = along_depth_ ? CeilDiv(lines_left_, kLineStep) : CeilDiv(depth_left, kDepthStep);
    if (lines_left_ <= 0 || depth_left <= 0) count = 0;
    const int64_t first = start_ + k * depth_stride_;
    fetched_.Load(array_, [&](int i, int64_t& offset) {
      offset = first + i * step_;
      return i < count;
    });
  }

  BALLAST_DEVICE void Store(Shape& panel) const {
    fetched_.Store(array_.dtype, panel.values + place_,
                   along_depth_ ? kLineStep : kDepthStep * Shape::kPitch);
  }

 private:
  static constexpr int kLineStep = kThreads / Shape::kDepth;
  static constexpr int kDepthStep = kThreads / Shape::kLines;

  const In& array_;
  int64_t depth_stride_;
  bool along_depth_;
  int depth_;
  int lines_left_;
  int place_;
  int64_t start_;
  int64_t step_;
  Fetched<Shape> fetched_;
};

struct TileShape {
  int rows, columns, depth;
};

inline constexpr TileShape kTileShapes[] = {{128, 128, 16}, {64, 64, 16}, {16, 64, 64}};

struct TilePlan {
  Sizes sizes;
  int shape = 0;
  int64_t down = 0;
  int64_t across = 0;
  int splits = 1;
  int64_t split_depth = 0;
  Out out;
  Part part;
  float* partials = nullptr;
  uint32_t* counters = nullptr;

  int64_t Tiles() const { return sizes.batch * down * across; }

  int64_t SplitBytes() const {
    return ByteSize(DType::kF32, Tiles() * kTileShapes[shape].rows * kTileShapes[shape].columns);
  }
  int64_t ScratchBytes() const { return splits > 1 ? splits * SplitBytes() : 0; }
};

// For sizes that are not empty.
inline TilePlan MakePlan(const Sizes& sizes, const Context& context) {
  constexpr int kMostSplits = 16;
  constexpr int kLeastSplitDepth = 64;
  const auto with_shape = [&](int shape) {
    return TilePlan{sizes, shape, CeilDiv(sizes.m, kTileShapes[shape].rows),
                    CeilDiv(sizes.n, kTileShapes[shape].columns)};
  };
  // A large tile is quicker by half, unless it is mostly padding or leaves the device idle.
  const TilePlan large = with_shape(0);
  const TilePlan small = with_shape(sizes.m <= 2 * kTileShapes[2].rows ? 2 : 1);
  const bool fills =
      large.Tiles() >= context.multiprocessors() && 2 * large.SplitBytes() < 3 * small.SplitBytes();
  TilePlan plan = fills ? large : small;

  const int depth = kTileShapes[plan.shape].depth;
  const int64_t splits = std::min(
      {(fills ? 2 : 3) * context.multiprocessors() / plan.Tiles(), sizes.k / kLeastSplitDepth,
       context.scratch_allowance() / plan.SplitBytes(), int64_t{kMostSplits}});
  plan.split_depth =
      std::max<int64_t>(RoundUp(CeilDiv(sizes.k, std::max<int64_t>(splits, 1)), depth), depth);
  plan.splits = std::max(static_cast<int>(CeilDiv(sizes.k, plan.split_depth)), 1);
  return plan;
}

// One thread's sums of a tile.
template <int kShape>
class TileSums {
  static constexpr TileShape kTile = kTileShapes[kShape];

 public:
  using Left = Panel<kTile.rows, kTile.depth>;
  using Right = Panel<kTile.columns, kTile.depth>;

  BALLAST_DEVICE explicit TileSums(int rows) : rows_(rows) {}

  BALLAST_DEVICE void Add(const Left& left, const Right& right) {
    if (Idle()) return;
#pragma unroll 16
    for (int depth = 0; depth < Left::kDepth; ++depth) {
      float a[Left::kOwn];
      float b[Right::kOwn];
      left.Read(depth, Row(), a);
      right.Read(depth, Column(), b);
      Unrolled<kCount>(
          [&](int i) { sums_[i] = fmaf(a[i / Right::kOwn], b[i % Right::kOwn], sums_[i]); });
    }
  }

  // Called by the whole block. Returns whether it now has the sums of all the splits.
  BALLAST_DEVICE bool JoinSplits(const TilePlan& plan) {
    auto* partials = reinterpret_cast<float4*>(plan.partials) +
                     blockIdx.x * gridDim.y * kFours * kThreads + threadIdx.x;
    const auto place = [&](int split, int i) { return partials + (split * kFours + i) * kThreads; };
    Unrolled<kFours>([&](int i) {
      if (!Idle())
        *place(blockIdx.y, i) = {sums_[4 * i], sums_[4 * i + 1], sums_[4 * i + 2],
                                 sums_[4 * i + 3]};
    });
    __syncthreads();
    if (__syncthreads_or(threadIdx.x == 0 &&
                         ptx::ArriveLast(plan.counters + blockIdx.x, gridDim.y)) == 0 ||
        Idle())
      return false;
    for (float& sum : sums_) sum = 0;
#pragma unroll(kFours > 4 ? 1 : 4)
    for (int split = 0; split < plan.splits; ++split) {
      Unrolled<kFours>([&](int i) {
        const float4 four = __ldcg(place(split, i));
        sums_[4 * i] += four.x;
        sums_[4 * i + 1] += four.y;
        sums_[4 * i + 2] += four.z;
        sums_[4 * i + 3] += four.w;
      });
    }
    return true;
  }

  // `corner` is the tile's place in the output, and bias(row) is added to a row.
  template <class Bias>
  BALLAST_DEVICE void Store(const TilePlan& plan, int64_t corner, int columns, Bias bias) const {
    WithConstantDType(plan.out.dtype, [&](DType dtype) {
      Unrolled<kFours>([&](int four) {
        const int row = Left::Line(Row(), 4 * four / Right::kOwn);
        const int column = Right::Line(Column(), 4 * four % Right::kOwn);
        if (row >= rows_ || column >= columns) return;
        const float added = bias(row);
        const Values<4> values =
            Packet<4>::Each([&](int i) { return sums_[4 * four + i] + added; });
        const int64_t index = corner + row * plan.sizes.n + column;
        if (plan.sizes.n % 4 == 0) return Packet<4>::Store({plan.out.data, dtype}, index, values);
        Unrolled<4>([&](int i) {
          if (column + i < columns) StoreFloat(plan.out.data, dtype, index + i, values.at[i]);
        });
      });
    });
  }

 private:
  static constexpr int kCount = Left::kOwn * Right::kOwn;
  static constexpr int kFours = kCount / 4;

  static BALLAST_DEVICE int Row() { return threadIdx.x / kSide; }
  static BALLAST_DEVICE int Column() { return threadIdx.x % kSide; }
  BALLAST_DEVICE bool Idle() const { return Left::Line(Row(), 0) >= rows_; }

  int rows_;
  float sums_[kCount] = {};
};

template <int kShape, class Operands>
__global__ void __launch_bounds__(kThreads, kShape == 0 ? 2 : 3)
    MultiplyTiles(const __grid_constant__ Operands operands,
                  const __grid_constant__ TilePlan plan) {
  using Left = typename TileSums<kShape>::Left;
  using Right = typename TileSums<kShape>::Right;
  __shared__ Left lefts[2];
  __shared__ Right rights[2];
  const Sizes& sizes = plan.sizes;
  const unsigned tile = BlockOfWhole(plan.part);
  const auto across = static_cast<unsigned>(plan.across);
  const auto down = static_cast<unsigned>(plan.down);
  const unsigned item = tile / across / down;
  const int64_t row = int64_t{tile / across % down} * Left::kLines;
  const int64_t column = int64_t{tile % across} * Right::kLines;
  const int rows = static_cast<int>(min(sizes.m - row, int64_t{Left::kLines}));
  const int columns = static_cast<int>(min(sizes.n - column, int64_t{Right::kLines}));
  auto left = operands.template Left<Left>(item, row, rows);
  auto right = operands.template Right<Right>(item, column, columns);
  const int64_t begin = blockIdx.y * plan.split_depth;
  const int64_t end = min(begin + plan.split_depth, sizes.k);
  const auto fetch = [&](int64_t k) {
    const int depth = static_cast<int>(min(end - k, int64_t{Left::kDepth}));
    left.Fetch(k, depth);
    right.Fetch(k, depth);
  };
  AwaitPredecessor();

  TileSums<kShape> sums(rows);
  fetch(begin);
  int turn = 0;
  for (int64_t k = begin; k < end; turn ^= 1) {
    left.Store(lefts[turn]);
    right.Store(rights[turn]);
    __syncthreads();
    k += Left::kDepth;
    if (k < end) fetch(k);
    sums.Add(lefts[turn], rights[turn]);
  }
  if (plan.splits > 1 && !sums.JoinSplits(plan)) return;
  sums.Store(plan, (item * sizes.m + row) * sizes.n + column, columns,
             [&](int i) { return operands.Bias(item, row + i); });
}

template <class Operands>
cudaError_t LaunchTiles(const Operands& operands, const Sizes& sizes, const Out& out, Part part,
                        Context& context, Scratch scratch) {
  TilePlan plan = MakePlan(sizes, context);
  if (plan.ScratchBytes() > scratch.bytes || plan.Tiles() > std::numeric_limits<int>::max())
    return cudaErrorInvalidValue;
  plan.out = out;
  plan.part = part;
  plan.partials = static_cast<float*>(scratch.data);
  plan.counters = context.counters();
  const std::array kernels = {MultiplyTiles<0, Operands>, MultiplyTiles<1, Operands>,
                              MultiplyTiles<2, Operands>};
  return LaunchKernel(kernels[plan.shape],
                      {Blocks(BlocksOfPart(plan.Tiles(), part), plan.splits), kThreads}, context,
                      operands, plan);
}

}  // namespace ballast::kernels::cuda::product
