// Linear for a few tokens, where all that counts is that memory never rests. One launch, no
// scratch.
//
// A block takes some row tiles whole. Its warps divide k, and work apart until the end: each holds
// the activations of one tile's width in registers and walks down the row tiles. The block then
// adds the warps' sums in a fixed order.
//
// A block takes half of a multiprocessor, so the next kernel's block fits beside it and fills its
// rings while this one drains its own.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/multipliers.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/tile_ring.cuh"

namespace ballast::kernels::cuda {

// The tiles of one warp: down each of its columns of tiles, and then to the right.
struct WarpShare {
  int first_k;
  int columns;
  int first_row;  // Row tiles count from the block's first.
  int rows;
};

// Walks a WarpShare, ahead of the arithmetic.
template <class F>
class ShareWalk {
  using T = Tile<F>;

 public:
  BALLAST_DEVICE ShareWalk(const StreamOperands& op, int64_t first_row_tile, const WarpShare& share)
      : next_(op.weight.tiles +
              T::Offset(op.weight.row_slabs, first_row_tile + share.first_row, share.first_k)),
        down_(op.row_ways * op.weight.row_slabs * T::kSlabBytes),
        right_(op.k_ways * T::kBytes - (share.rows - 1) * down_),
        rows_(share.rows),
        rows_left_(share.rows),
        slabs_left_(op.weight.row_slabs - share.first_k * kTileSlabs),
        slabs_step_(op.k_ways * kTileSlabs) {}

  BALLAST_DEVICE TileBytes Next() {
    const TileBytes tile = {next_, T::Slabs(slabs_left_, 0) * T::kSlabLiveBytes};
    const bool at_bottom = rows_left_ == 1;
    next_ += at_bottom ? right_ : down_;
    rows_left_ = at_bottom ? rows_ : rows_left_ - 1;
    slabs_left_ -= at_bottom ? slabs_step_ : 0;
    return tile;
  }

 private:
  const uint8_t* next_;
  int down_;
  int right_;
  int rows_;
  int rows_left_;
  int slabs_left_;
  int slabs_step_;
};

// The sum of one row and token over the ways of k, in order.
BALLAST_DEVICE float AddWays(const float* first, int ways, int way_floats) {
  float parts[kStreamWarps];
#pragma unroll
  for (int way = 0; way < kStreamWarps; ++way) parts[way] = first[min(way, ways - 1) * way_floats];
  float sum = parts[0];
#pragma unroll
  for (int way = 1; way < kStreamWarps; ++way) sum += way < ways ? parts[way] : 0;
  return sum;
}

template <class F, class Multiplier>
__global__ void __launch_bounds__(kStreamThreads, 2)
    StreamTiles(const __grid_constant__ StreamOperands op) {
  extern __shared__ __align__(128) uint8_t stream_shared[];
  const int warp = WarpIndex();
  const int thread = static_cast<int>(threadIdx.x);

  // The first blocks take one row tile more than the others.
  const int block = static_cast<int>(blockIdx.x);
  const int fewest = op.block_row_tiles - 1;
  const int larger_blocks = op.weight.row_tiles - fewest * static_cast<int>(gridDim.x);
  const int64_t first_row_tile = block * fewest + min(block, larger_blocks);
  const int row_tiles = fewest + (block < larger_blocks ? 1 : 0);
  const int k_shift = __ffs(op.k_ways) - 1;
  const int row_shift = __ffs(op.row_ways) - 1;
  const int k_way = warp & (op.k_ways - 1);
  const int row_way = warp >> k_shift;
  const WarpShare share = {k_way, (op.weight.KTiles() - k_way + op.k_ways - 1) >> k_shift, row_way,
                           (row_tiles - row_way + op.row_ways - 1) >> row_shift};
  int tiles_left = share.columns * share.rows;

  // Asked for before the tiles, so as not to queue behind them.
  const bool holds_exponents = Multiplier::kUsesExponents && thread < row_tiles;
  uint4 held = {};
  if (holds_exponents) {
    held = reinterpret_cast<uint4*>(op.weight.exponents)[first_row_tile + thread];
  }

  TileRing<F> ring(stream_shared, stream_shared + op.barriers_at, warp, op.stages);
  ShareWalk<F> walk(op, first_row_tile, share);
  ring.Fill(walk, tiles_left, op.in_flight);

  const int first_token = static_cast<int>(blockIdx.y) * kStreamTokens;
  const TokenRows tokens(op.x, first_token, min(op.m - first_token, kStreamTokens),
                         op.weight.row_slabs * kSlabColumns);
  uint8_t* staging = stream_shared + op.staging_at + warp * Multiplier::StagingBytes(tokens.count);
  uint8_t* exponents = stream_shared + op.exponents_at;
  // By way of k, and then by row tile.
  auto* sums = reinterpret_cast<float*>(stream_shared + op.sums_at);
  const int tile_floats = Multiplier::SumFloats(tokens.count);
  const int way_floats = row_tiles * tile_floats;
#pragma unroll 1
  for (int i = thread; i < op.k_ways * way_floats / 4; i += kStreamThreads) {
    reinterpret_cast<float4*>(sums)[i] = {};
  }
  if (holds_exponents) reinterpret_cast<uint4*>(exponents)[thread] = held;
  __syncthreads();

  Multiplier multiplier(tokens.count);
  AwaitEarlierWrites();
  if (tiles_left > 0) multiplier.Prefetch(tokens, share.first_k);
  if (tiles_left <= op.lead) StartSuccessor();
#pragma unroll 1
  for (int k = share.first_k; tiles_left > 0; k += op.k_ways) {
    multiplier.Convert(tokens, k, staging);
    if (tiles_left > share.rows) multiplier.Prefetch(tokens, k + op.k_ways);
    const int slabs = Tile<F>::Slabs(op.weight.row_slabs, k);
    int row = share.first_row;
#pragma unroll 1
    do {
      const LaneSlabs<F> tile = ring.Front(slabs);
      const TileBytes next = walk.Next();
      multiplier.Accumulate(tile, exponents + row * kTileRows,
                            sums + k_way * way_floats + row * tile_floats);
      ring.Replace(next, tiles_left-- > op.stages);
      if (tiles_left == op.lead) StartSuccessor();
      row += op.row_ways;
    } while (row < row_tiles);
  }

  // Half a warp for each row tile and token. What can be, is worked out before the warps meet.
  const int row = thread % kTileRows;
  int token = 0;
  int row_tile = thread / kTileRows;
  const auto wrap = [&] {
    for (; row_tile >= row_tiles && token < tokens.count; ++token) row_tile -= row_tiles;
  };
  wrap();
  __syncthreads();
#pragma unroll 1
  for (; token < tokens.count; row_tile += kStreamThreads / kTileRows, wrap()) {
    float sum = AddWays(sums + row_tile * tile_floats + Multiplier::SumSlot(token, row), op.k_ways,
                        way_floats);
    if (Multiplier::kUsesExponents) {
      sum *= RowExponents(exponents + row_tile * kTileRows, row % 8).Factor(row / 8);
    }
    const int64_t column = (first_row_tile + row_tile) * kTileRows + row - op.weight.skipped;
    if (op.epilogue.Covers(column)) op.epilogue.Store(first_token + token, column, sum);
  }
}

template <class F, class Multiplier>
constexpr StreamKernel MakeStreamKernel() {
  return {StreamTiles<F, Multiplier>, Multiplier::StagingBytes, Multiplier::SumFloats};
}

}  // namespace ballast::kernels::cuda
