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

// The tiles of one warp: down each column of tiles, and then to the right.
struct WarpShare {
  int first_k;
  int k_step;
  int first_row;  // Row tiles count from the block's first.
  int row_step;
  int rows;  // The block's.
};

// Walks a WarpShare ahead of the arithmetic, and pushes its tiles into a ring.
template <class F>
class TileFeeder {
 public:
  BALLAST_DEVICE TileFeeder(const uint8_t* block_tiles, int row_slabs, const WarpShare& share)
      : tiles_(block_tiles), row_slabs_(row_slabs), k_(share.first_k), row_(share.first_row) {}

  BALLAST_DEVICE void PushNext(const WarpShare& share, TileRing<F>& ring) {
    ring.Push(tiles_ + Tile<F>::Offset(row_slabs_, row_, k_), Tile<F>::Slabs(row_slabs_, k_));
    row_ += share.row_step;
    if (row_ >= share.rows) {
      row_ = share.first_row;
      k_ += share.k_step;
    }
  }

 private:
  const uint8_t* tiles_;
  int row_slabs_;
  int k_;
  int row_;
};

template <class F, class Multiplier>
__global__ void __launch_bounds__(Multiplier::kWarps* kWarpSize, 2)
    StreamTiles(const __grid_constant__ StreamOperands op) {
  extern __shared__ __align__(128) uint8_t stream_shared[];
  constexpr int kThreads = Multiplier::kWarps * kWarpSize;
  const int warp = WarpIndex();
  const int thread = static_cast<int>(threadIdx.x);

  // The first blocks take one row tile more than the others.
  const int block = static_cast<int>(blockIdx.x);
  const int fewest = op.block_row_tiles - 1;
  const int larger_blocks = op.weight.row_tiles - fewest * static_cast<int>(gridDim.x);
  const int64_t first_row_tile = block * fewest + min(block, larger_blocks);
  const int k_ways = 1 << op.k_ways_log2;
  const WarpShare share = {warp & (k_ways - 1), k_ways, warp >> op.k_ways_log2,
                           Multiplier::kWarps >> op.k_ways_log2,
                           fewest + (block < larger_blocks ? 1 : 0)};
  const int k_tiles = op.weight.KTiles();
  int tiles_left = CeilDiv(k_tiles - share.first_k, share.k_step) *
                   CeilDiv(share.rows - share.first_row, share.row_step);

  // Asked for before the tiles, so as not to queue behind them.
  const bool holds_exponents = Multiplier::kUsesExponents && thread < share.rows;
  uint4 held = {};
  if (holds_exponents)
    held = reinterpret_cast<uint4*>(op.weight.exponents)[first_row_tile + thread];

  TileRing<F> ring(stream_shared, stream_shared + op.barriers_at, warp, op.stages);
  TileFeeder<F> feeder(op.weight.tiles + Tile<F>::Offset(op.weight.row_slabs, first_row_tile, 0),
                       op.weight.row_slabs, share);
#pragma unroll 1
  for (int i = 0; i < min(op.stages, tiles_left); ++i) feeder.PushNext(share, ring);

  const int first_token = static_cast<int>(blockIdx.y) * kStreamTokens;
  const TokenRows tokens(op.x, first_token, min(op.m - first_token, kStreamTokens),
                         op.weight.row_slabs * kSlabColumns);
  uint8_t* staging = stream_shared + op.staging_at + warp * Multiplier::StagingBytes(tokens.count);
  uint8_t* exponents = stream_shared + op.exponents_at;
  // By way of k, and then by row tile.
  auto* sums = reinterpret_cast<float*>(stream_shared + op.sums_at);
  const int tile_floats = Multiplier::SumFloats(tokens.count);
  const int way_floats = share.rows * tile_floats;
#pragma unroll 1
  for (int i = thread; i < k_ways * way_floats / 4; i += kThreads) {
    reinterpret_cast<float4*>(sums)[i] = {};
  }
  if (holds_exponents) reinterpret_cast<uint4*>(exponents)[thread] = held;
  __syncthreads();

  AwaitEarlierWrites();
  Multiplier multiplier;
  if (tiles_left > 0) multiplier.Prefetch(tokens, share.first_k);
  if (tiles_left <= op.lead) StartSuccessor();
#pragma unroll 1
  for (int k = share.first_k; tiles_left > 0; k += share.k_step) {
    multiplier.Convert(tokens, k, staging);
    if (k + share.k_step < k_tiles) multiplier.Prefetch(tokens, k + share.k_step);
#pragma unroll 1
    for (int row = share.first_row; row < share.rows; row += share.row_step) {
      const LaneSlabs<F> tile = ring.Pop(Tile<F>::Slabs(op.weight.row_slabs, k));
      multiplier.Accumulate(tile, exponents + row * kTileRows, tokens.count,
                            sums + share.first_k * way_floats + row * tile_floats);
      if (tiles_left > op.stages) feeder.PushNext(share, ring);
      if (--tiles_left == op.lead) StartSuccessor();
    }
  }
  __syncthreads();

  // Half a warp for each row tile and token.
  const int row = thread % kTileRows;
#pragma unroll 1
  for (int i = thread / kTileRows; i < share.rows * tokens.count; i += kThreads / kTileRows) {
    const int token = Multiplier::kUsesExponents ? i / share.rows : 0;
    const int row_tile = i - token * share.rows;
    const float* part = sums + row_tile * tile_floats + Multiplier::SumSlot(token, row);
    float sum = 0;
#pragma unroll
    for (int way = 0; way < Multiplier::kWarps; ++way) {
      if (way < k_ways) sum += part[way * way_floats];
    }
    if (Multiplier::kUsesExponents) {
      sum *= RowExponents(exponents + row_tile * kTileRows, row % 8).Factor(row / 8);
    }
    const int64_t column = (first_row_tile + row_tile) * kTileRows + row - op.weight.skipped;
    if (op.epilogue.Covers(column)) op.epilogue.Store(first_token + token, column, sum);
  }
}

template <class F, class Multiplier>
constexpr StreamKernel MakeStreamKernel() {
  return {StreamTiles<F, Multiplier>, Multiplier::kWarps, Multiplier::StagingBytes,
          Multiplier::SumFloats};
}

}  // namespace ballast::kernels::cuda
