// The streaming kernel for a routed product with scales, where k is short and tokens share no
// matrices. A block takes the same row tiles of all the matrices that one token chose, so it has
// every term of their weighted sum, and no pass need follow.
//
// It sees those matrices side by side, and each warp takes a run of their columns of tiles. A warp
// keeps separate sums for each choice in its run. They are *part* choice + warp, which no other
// warp's can be.
#pragma once

#include "kernels/cuda/linear/stream_kernel.cuh"

namespace ballast::kernels::cuda {

// A column of tiles of one of the matrices.
struct MixedColumn {
  int choice;
  int k_tile;

  BALLAST_DEVICE MixedColumn Next(int k_tiles) const {
    return k_tile + 1 < k_tiles ? MixedColumn{choice, k_tile + 1} : MixedColumn{choice + 1, 0};
  }
};

// Down each column, and then to the right.
template <class F>
struct MixedWalk {
  using T = Tile<F>;

  BALLAST_DEVICE TileBytes Next() {
    const auto* tiles = reinterpret_cast<const uint8_t*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(of_lane), column.choice));
    const TileBytes tile = {tiles + T::Offset(row_slabs, row, column.k_tile),
                            T::Slabs(row_slabs, column.k_tile) * T::kSlabLiveBytes};
    if (++row == rows) {
      row = 0;
      column = column.Next(CeilDiv(row_slabs, kTileSlabs));
    }
    return tile;
  }

  const uint8_t* of_lane;  // The block's first row tile in the matrix of this lane's choice.
  int row_slabs;
  int rows;
  MixedColumn column;
  int row = 0;
};

template <class F>
__global__ void __launch_bounds__(kStreamThreads, 2)
    StreamAndMixTiles(const __grid_constant__ MixingOperands op) {
  using Multiplier = ByteMultiplier<F, 1>;
  extern __shared__ __align__(128) uint8_t mixing_shared[];
  const int warp = WarpIndex();
  const int thread = static_cast<int>(threadIdx.x);
  const Epilogue& epilogue = op.product.epilogue;
  InitRingBarriers(mixing_shared + op.barriers_at, op.stages);
  TileRing<F> ring(mixing_shared, mixing_shared + op.barriers_at, warp, op.stages);
  if (op.follows) {
    __threadfence();  // This only drops stale lines of L1.
  } else {
    AwaitEarlierWrites();
  }

  // Lane c keeps what belongs to choice c.
  const int first_slot = static_cast<int>(blockIdx.y) * op.choices;
  const int slot = first_slot + min(LaneIndex(), op.choices - 1);
  const int matrix = op.routes.MatrixOf(slot, /*checks=*/!op.follows && blockIdx.x == 0);
  const float scale = LoadFloat(op.scales.data, op.scales.dtype, slot);
  const TileRange weight = op.product.TilesOfMatrix(matrix, Tile<F>::kSlabBytes);

  const int k_tiles = weight.KTiles();
  const int first = warp * op.choices * k_tiles / kStreamWarps;
  const int end = (warp + 1) * op.choices * k_tiles / kStreamWarps;
  const int first_row_tile = static_cast<int>(blockIdx.x) * op.row_tiles;
  const int rows =
      min(op.row_tiles, static_cast<int>(CeilDiv(epilogue.n, kTileRows)) - first_row_tile);
  MixedColumn column = {first / k_tiles, first % k_tiles};
  MixedWalk<F> walk = {weight.tiles + Tile<F>::Offset(weight.row_slabs, first_row_tile, 0),
                       weight.row_slabs, rows, column};
  int tiles_left = (end - first) * rows;
  ring.Fill(walk, tiles_left, op.stages);

  // A thread has one output, which starts as all that needs no product.
  const int64_t output = int64_t{first_row_tile} * kTileRows + thread;
  const int64_t at = blockIdx.y * epilogue.pitch + output;
  const bool stores = thread < rows * kTileRows && epilogue.Covers(output);
  const float other = stores && epilogue.other != nullptr ? epilogue.other[at] : 0;
  float total = 0;
  for (int choice = 0; epilogue.bias.data != nullptr && choice < op.choices; ++choice) {
    const Epilogue own = epilogue.OfMatrix(__shfl_sync(kAllLanes, matrix, choice));
    total += __shfl_sync(kAllLanes, scale, choice) * (stores ? own.Bias(output) : 0);
  }
  const int parts = op.choices + kStreamWarps - 1;
  const int part_floats = rows * kTileRows;
  auto* part_scales = reinterpret_cast<float*>(mixing_shared + op.sums_at);
  float* sums = part_scales + parts;
  for (int i = thread; i < parts * (1 + part_floats); i += kStreamThreads) part_scales[i] = 0;
  __syncthreads();

  uint8_t* staging = mixing_shared + op.staging_at + warp * Multiplier::StagingBytes(1);
  const auto x_of = [&](MixedColumn of) {
    return TokenRows(op.x, (first_slot + of.choice) / op.sharing, 1,
                     weight.row_slabs * kSlabColumns);
  };
  Multiplier multiplier(1);
  AwaitPredecessor();
  if (tiles_left > 0) multiplier.Prefetch(x_of(column), column.k_tile);
#pragma unroll 1
  while (tiles_left > 0) {
    const MixedColumn next = column.Next(k_tiles);
    multiplier.Convert(x_of(column), column.k_tile, staging);
    if (tiles_left > rows) multiplier.Prefetch(x_of(next), next.k_tile);
    if (LaneIndex() == column.choice) part_scales[column.choice + warp] = scale;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const LaneSlabs<F> tile = ring.Front(Tile<F>::Slabs(weight.row_slabs, column.k_tile));
      const TileBytes later = walk.Next();
      multiplier.Accumulate(tile, nullptr,
                            sums + (column.choice + warp) * part_floats + row * kTileRows);
      ring.Replace(later, tiles_left-- > op.stages);
    }
    column = next;
  }
  __syncthreads();

  if (!stores) return;
#pragma unroll 5
  for (int part = 0; part < parts; ++part) {
    total += part_scales[part] * sums[part * part_floats + thread];
  }
  StoreFloat(epilogue.y.data, epilogue.y.dtype, at, other + total);
}

template <class F>
constexpr auto MixingKernel() -> void (*)(MixingOperands) {
  if constexpr (!ByteMultiplier<F, 1>::kUsesExponents)
    return StreamAndMixTiles<F>;
  else
    return nullptr;
}

}  // namespace ballast::kernels::cuda
