// The kernels that decode a matrix row by row: Gather, the panels that cuBLAS multiplies, and the
// product that needs neither tiles nor scratch.
//
// A `Rows` type says how to decode 32 values of one row of its `Source`.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/cuda/linear/slab.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"

namespace ballast::kernels::cuda {

template <class F>
struct FileRows {
  using Source = Matrix;

  static BALLAST_DEVICE void Decode(const Matrix& matrix, int64_t row, int64_t group, float* out) {
    constexpr int kGroups = formats::kBlockGroups<F>;
    const uint64_t index = row * (matrix.columns / kSlabColumns) + group;
    F::Decode(static_cast<const typename F::Block*>(matrix.data)[index / kGroups],
              static_cast<int>(index % kGroups), out);
  }
};

template <class F>
struct TiledRows {
  using Source = TileRange;

  static BALLAST_DEVICE void Decode(const TileRange& range, int64_t row, int64_t group,
                                    float* out) {
    const Slab<F> slab =
        SlabOf<F>(range, row / kTileRows, static_cast<int>(group), static_cast<int>(row % 8));
    if (row % kTileRows < 8) {
      slab.Decode(0, out);
    } else {
      slab.Decode(1, out);
    }
  }
};

// The row that op.indices[i] names, or -1 after raising the fault.
BALLAST_DEVICE int64_t GatheredRow(const Gather& op, int64_t i) {
  const int64_t index = op.indices.dtype == DType::kI32
                            ? static_cast<const int32_t*>(op.indices.data)[i]
                            : static_cast<const int64_t*>(op.indices.data)[i];
  if (index >= 0 && index < op.table.rows) return index;
  *op.fault = {1, op.tag, index};
  return -1;
}

// A thread decodes 32 values of the output. They go through shared memory, to be stored in order.
template <class Rows>
__global__ void __launch_bounds__(kGatherThreads)
    GatherGroups(const Gather op, const typename Rows::Source source) {
  __shared__ float staged[kGatherThreads][kSlabColumns + 1];
  AwaitPredecessor();
  const int64_t row_groups = op.table.columns / kSlabColumns;
  const int64_t first = int64_t{blockIdx.x} * kGatherThreads;
  const int groups = static_cast<int>(min(op.count * row_groups - first, int64_t{kGatherThreads}));
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < groups) {
    float values[kSlabColumns] = {};
    const int64_t i = (first + thread) / row_groups;
    const int64_t row = GatheredRow(op, i);
    if (row >= 0) Rows::Decode(source, row, first + thread - i * row_groups, values);
#pragma unroll
    for (int j = 0; j < kSlabColumns; ++j) staged[thread][j] = values[j];
  }
  __syncthreads();
#pragma unroll 2
  for (int i = thread; i < groups * kSlabColumns; i += kGatherThreads) {
    StoreFloat(op.out.data, op.out.dtype, first * kSlabColumns + i,
               staged[i / kSlabColumns][i % kSlabColumns]);
  }
}

// A block for each row, which it decodes twice: for its peak, and then for its values.
template <class F>
__global__ void __launch_bounds__(kDecodeThreads)
    DecodeFileRows(const Matrix matrix, const int64_t first_row, const Panel panel) {
  AwaitPredecessor();
  PowerOfTwo scale;
  uint32_t peak = 0;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const bool storing = pass == 1;
#pragma unroll 1
    for (int64_t group = threadIdx.x; group < matrix.columns / kSlabColumns;
         group += kDecodeThreads) {
      float v[kSlabColumns];
      FileRows<F>::Decode(matrix, first_row + blockIdx.x, group, v);
      if (!storing) {
        peak = max(peak, PeakBits(v));
        continue;
      }
      auto* out = reinterpret_cast<uint4*>(panel.values + blockIdx.x * matrix.columns) + 4 * group;
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = ScaledHalves(v + 8 * i, scale.in);
    }
    if (!storing) scale = PowerOfTwo::IfNeeded(BlockPeak(peak), 0x1p-6F);
  }
  if (threadIdx.x == 0) panel.factors[blockIdx.x] = scale.out;
}

// A warp for each tile.
template <class F>
__global__ void __launch_bounds__(kDecodeThreads)
    DecodeTiles(const TileRange range, const Panel panel) {
  AwaitPredecessor();
  const int index = static_cast<int>(blockIdx.x) * (kDecodeThreads / kWarpSize) + WarpIndex();
  const int row_tile = index / range.KTiles();
  const int k_tile = index % range.KTiles();
  if (row_tile >= range.row_tiles) return;
  const int g = LaneIndex() / 4;
  const int slabs = Tile<F>::Slabs(range.row_slabs, k_tile);
  const RowExponents exponents(range.exponents + int64_t{row_tile} * kTileRows, g);
  const typename Slab<F>::RowScales rows(exponents);
#pragma unroll 1
  for (int in_tile = LaneIndex() % 4; in_tile < slabs; in_tile += 4) {
    const int in_row = k_tile * kTileSlabs + in_tile;
    const Slab<F> slab = SlabOf<F>(range, row_tile, in_row, g);
    const auto scales = slab.Scaled(rows);
    uint32_t a[kSlabQuads][4];
#pragma unroll
    for (int quad = 0; quad < kSlabQuads; ++quad) {
      slab.template Fragment</*kNarrow=*/false>(quad, scales, rows, a[quad]);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int64_t row = int64_t{row_tile} * kTileRows + g + 8 * lower - range.skipped;
      if (row < 0 || row >= panel.rows) continue;
      auto* out = reinterpret_cast<uint4*>(panel.values) + 4 * (row * range.row_slabs + in_row);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[i] = {a[2 * i][lower], a[2 * i][lower + 2], a[2 * i + 1][lower],
                  a[2 * i + 1][lower + 2]};
      }
      if (in_row == 0) panel.factors[row] = exponents.Factor(lower);
    }
  }
}

inline constexpr int kDotColumns = kWarpSize * kSlabColumns;
inline constexpr int kDotGroupPitch = kDotStagedFloats / kWarpSize;

// The matrix and the tokens of the blocks that have one blockIdx.y, for a kernel that reads rows.
class RowTask {
 public:
  static BALLAST_DEVICE bool Exists(const DotOperands& op) {
    return !op.routed.present() || blockIdx.y < *op.routed.count;
  }

  // Field by field: if a Matrix is copied from `op` and then assigned, nvcc 13 keeps the copy.
  BALLAST_DEVICE explicit RowTask(const DotOperands& op) : op_(op) {
    const int first = static_cast<int>(blockIdx.y) * kDotTokens;
    group_ = op.routed.present() ? op.routed.at[blockIdx.y]
                                 : Group{0, first, min(first + kDotTokens, op.m)};
    const bool separate = op.table != nullptr;
    weight.dtype = op.weight.dtype;
    weight.data = separate ? op.table[group_.matrix].data : op.weight.data;
    weight.columns = separate ? op.table[group_.matrix].columns : op.weight.columns;
    rows = separate ? op.table[group_.matrix].rows : op.epilogue.n;
    first_row = separate ? 0 : op.first_row + group_.matrix * rows;
  }

  BALLAST_DEVICE int Tokens() const { return group_.end - group_.first; }

  template <class X>
  BALLAST_DEVICE const X* RowOfX(int token) const {
    const int row = op_.routed.present() ? RowOfY(token) / op_.sharing : RowOfY(token);
    return static_cast<const X*>(op_.x.data) + row * op_.weight.columns;
  }

  BALLAST_DEVICE void Store(int token, int64_t column, float sum) const {
    const Epilogue epilogue = op_.epilogue.OfMatrix(group_.matrix);
    const int row = RowOfY(token);
    const bool joins = epilogue.other != nullptr;
    epilogue.Store(row, column, sum, joins ? epilogue.other[row * epilogue.pitch + column] : 0);
  }

  Matrix weight;
  int64_t first_row;
  int64_t rows;  // Any further outputs have a sum of zero.

 private:
  BALLAST_DEVICE int RowOfY(int token) const {
    return op_.routed.present() ? op_.routed.slots[group_.first + token] : group_.first + token;
  }

  const DotOperands& op_;
  Group group_;
};

// Copies kDotColumns values of each token from `start` on, zeros after the first `columns`, into
// groups of 32 that are padded so that lanes read different banks.
template <class X>
BALLAST_DEVICE void StageColumns(const RowTask& task, int64_t start, int columns, float* staged) {
  constexpr int kThreads = kDotRows * kWarpSize;
#pragma unroll 1
  for (int token = 0; token < task.Tokens(); ++token, staged += kDotStagedFloats) {
    const X* x = task.RowOfX<X>(token) + start;
    X values[kDotColumns / kThreads] = {};
#pragma unroll
    for (int i = 0; i < kDotColumns / kThreads; ++i) {
      const int column = i * kThreads + static_cast<int>(threadIdx.x);
      if (column < columns) values[i] = x[column];
    }
#pragma unroll
    for (int i = 0; i < kDotColumns / kThreads; ++i) {
      const unsigned column = i * kThreads + threadIdx.x;
      staged[column / kSlabColumns * kDotGroupPitch + column % kSlabColumns] =
          static_cast<float>(values[i]);
    }
  }
}

// A warp for each row and a lane for each 32 columns, in F32 throughout.
template <class Rows>
__global__ void __launch_bounds__(kDotRows* kWarpSize)
    DotRows(const __grid_constant__ DotOperands op) {
  extern __shared__ __align__(16) float dot_shared[];
  AwaitPredecessor();
  if (!RowTask::Exists(op)) return;
  const RowTask task(op);
  const int lane = LaneIndex();
  const int64_t k = task.weight.columns;
  const int64_t row = int64_t{blockIdx.x} * kDotRows + WarpIndex();
  const int tokens = task.Tokens();

  float total = 0;  // Lane i keeps token i's.
  for (int64_t start = 0; start < k; start += kDotColumns) {
    float weights[kSlabColumns] = {};
    if (row < task.rows && start + lane * kSlabColumns < k) {
      Rows::Decode(task.weight, task.first_row + row, start / kSlabColumns + lane, weights);
    }
    __syncthreads();
    WithFloatType(op.x.dtype, [&]<class X>(X) {
      StageColumns<X>(task, start, static_cast<int>(min(k - start, int64_t{kDotColumns})),
                      dot_shared);
    });
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      const auto* x = reinterpret_cast<const float4*>(dot_shared + token * kDotStagedFloats +
                                                      lane * kDotGroupPitch);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kSlabColumns / 4; ++i) {
        const float* w = weights + 4 * i;
        sum += w[0] * x[i].x + w[1] * x[i].y + w[2] * x[i].z + w[3] * x[i].w;
      }
#pragma unroll
      for (int other = 1; other < kWarpSize; other *= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, other);
      }
      if (lane == token) total += sum;
    }
  }
  if (row < op.epilogue.n && lane < tokens) task.Store(lane, row, total);
}

}  // namespace ballast::kernels::cuda
