// Linear for a few tokens, where all that counts is that memory never rests. One launch, no
// scratch.
//
// A block takes some row tiles whole. Its warps divide k, and work apart until the end: each holds
// the activations of one tile's width in registers and walks down the row tiles. The block then
// adds the warps' sums in a fixed order. For a pair of weights, its even row tiles are the first
// one's and its odd ones the second's, so that it has both sums that an output needs.
//
// A block takes half of a multiprocessor, so the next kernel's block fits beside it and fills its
// rings while this one drains its own.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/multipliers.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/rms.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"

namespace ballast::kernels::cuda {

// If they do not, x is there from the start.
#ifdef BALLAST_HAS_BULK_COPY
inline constexpr bool kLaunchesOverlap = true;
#else
inline constexpr bool kLaunchesOverlap = false;
#endif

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
  // `row_tile` is the share's first, counted within `tiles`.
  BALLAST_DEVICE ShareWalk(const StreamOperands& op, const uint8_t* tiles, int64_t row_tile,
                           const WarpShare& share)
      : next_(tiles + T::Offset(op.products.RowSlabs(), row_tile, share.first_k)),
        down_((op.row_ways >> op.products.paired) * op.products.RowSlabs() * T::kSlabBytes),
        right_(op.k_ways * T::kBytes - (share.rows - 1) * down_),
        rows_(share.rows),
        rows_left_(share.rows),
        slabs_left_(op.products.RowSlabs() - share.first_k * kTileSlabs),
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
  float sum = 0;
#pragma unroll
  for (int way = 0; way < kStreamWarps; ++way) {
    if (way < ways) sum += first[way * way_floats];
  }
  return sum;
}

// The block's own copy of the normalized tokens, in shared memory. Only the kernels for one token
// and for two have room for that.
BALLAST_DEVICE In NormalizeTokens(const StreamOperands& op, uint8_t* shared) {
  static_assert(kStreamThreads == kRmsThreads);
  const int k = op.products.RowSlabs() * kSlabColumns;
  auto* normalized = reinterpret_cast<float*>(shared + op.normalized_at);
  auto* scratch = reinterpret_cast<RmsScratch*>(shared + op.staging_at);  // Not in use yet.
#pragma unroll 1
  for (int token = 0; token < op.m; ++token) {
    NormalizeInto(normalized + token * k, op.norm, static_cast<const float*>(op.x.data) + token * k,
                  k, scratch[token]);
  }
  __syncthreads();
  return {normalized, DType::kF32};
}

// A task says which weights and tokens a block multiplies. In a plain Linear, that is all the
// weights as they are, and the tokens that blockIdx.y names.
class PlainTask {
  using Product = TiledProducts::Product;

 public:
  static constexpr bool kRouted = false;

  BALLAST_DEVICE const TileRange& Tiles(const Product& product) const { return product.weight; }
  BALLAST_DEVICE const Epilogue& Output(const Product& product) const { return product.epilogue; }

  BALLAST_DEVICE TokenRows Tokens(const StreamOperands& op, int columns) const {
    return {op.x, RowOfY(0), min(op.m - RowOfY(0), kStreamTokens), columns};
  }
  BALLAST_DEVICE int RowOfY(int token) const {
    return static_cast<int>(blockIdx.y) * kStreamTokens + token;
  }
};

extern __shared__ __align__(128) uint8_t stream_shared[];

// A routed task's kernel has called InitRingBarriers().
template <class F, class Multiplier, class Task>
BALLAST_DEVICE void StreamBlock(const StreamOperands& op, const Task& task) {
  const int warp = WarpIndex();
  const int thread = static_cast<int>(threadIdx.x);

  const int paired = op.products.paired;
  const int owner = op.products.Owner(static_cast<int>(blockIdx.x));
  const TiledProducts::Product* products = op.products.at + owner;  // And for a pair, the next.
  const StreamOperands::Deal deal = op.deals[owner];
  const int block = static_cast<int>(blockIdx.x) - products->first_block;
  const int64_t first_row_tile = block * deal.fewest + min(block, deal.larger_blocks);
  int output_tiles = deal.fewest + (block < deal.larger_blocks ? 1 : 0);
  if constexpr (Task::kRouted) {  // The deal is for the matrix that spans the most row tiles.
    output_tiles =
        min(output_tiles, task.Tiles(*products).row_tiles - static_cast<int>(first_row_tile));
    if (output_tiles <= 0) return;
  }
  const int row_tiles = output_tiles << paired;
  const int k_shift = __ffs(op.k_ways) - 1;
  const int row_shift = __ffs(op.row_ways) - 1;
  const int k_way = warp & (op.k_ways - 1);
  const int row_way = warp >> k_shift;
  const WarpShare share = {k_way, (op.products.KTiles() - k_way + op.k_ways - 1) >> k_shift,
                           row_way, (row_tiles - row_way + op.row_ways - 1) >> row_shift};
  int tiles_left = share.columns * share.rows;

  // Asked for before the tiles, so as not to queue behind them.
  const bool holds_exponents = Multiplier::kUsesExponents && thread < row_tiles;
  uint4 held = {};
  if (holds_exponents) {
    held = reinterpret_cast<uint4*>(
        task.Tiles(products[thread & paired]).exponents)[first_row_tile + (thread >> paired)];
  }
  const int columns = op.products.RowSlabs() * kSlabColumns;
  const bool normalizes = Multiplier::kCanNormalize && !Task::kRouted && op.norm.weight != nullptr;
  if (normalizes) Prefetch(op.norm, columns);

  TokenRows tokens = task.Tokens(op, columns);
  Multiplier multiplier(tokens.count);
  const bool has_tokens = !kLaunchesOverlap && !normalizes;
  if (has_tokens && tiles_left > 0) multiplier.Prefetch(tokens, share.first_k);

  if (!Task::kRouted) InitRingBarriers(stream_shared + op.barriers_at, op.stages);
  TileRing<F> ring(stream_shared, stream_shared + op.barriers_at, warp, op.stages);
  ShareWalk<F> walk(op, task.Tiles(products[row_way & paired]).tiles,
                    first_row_tile + (row_way >> paired), share);
  ring.Fill(walk, tiles_left, op.in_flight);
  ring.Prefetch(walk, min(op.prefetched, tiles_left - op.stages));

  uint8_t* staging = stream_shared + op.staging_at + warp * Multiplier::StagingBytes(tokens.count);
  uint8_t* exponents = stream_shared + op.exponents_at;
  // By row tile, and then by way of k.
  auto* sums = reinterpret_cast<float*>(stream_shared + op.sums_at);
  const int tile_floats = Multiplier::SumFloats(tokens.count);
  const int row_floats = op.k_ways * tile_floats;
#pragma unroll 1
  for (int i = thread; i < row_tiles * row_floats / 4; i += kStreamThreads) {
    reinterpret_cast<float4*>(sums)[i] = {};
  }
  if (holds_exponents) reinterpret_cast<uint4*>(exponents)[thread] = held;

  // At the end, half a warp takes each tile of outputs and token. Nothing hides the latency of
  // that, so a thread finds its first output now.
  const Epilogue& epilogue = task.Output(products[paired]);
  const int output_row = thread % kTileRows;
  const int first_column =
      static_cast<int>(first_row_tile) * kTileRows + output_row - task.Tiles(*products).skipped;
  int token = 0;
  int output_tile = thread / kTileRows;
  int64_t index = 0;  // In y, or negative for a column that y lacks.
  const auto locate = [&] {
    for (; output_tile >= output_tiles && token < tokens.count; ++token)
      output_tile -= output_tiles;
    const int column = first_column + output_tile * kTileRows;
    index = token < tokens.count && epilogue.Covers(column)
                ? task.RowOfY(token) * epilogue.pitch + column
                : -1;
  };
  const auto load_other = [&] {
    return epilogue.other != nullptr && !paired && index >= 0 ? epilogue.other[index] : 0;
  };
  locate();
  asm volatile("" : "+r"(token), "+r"(output_tile), "+l"(index));
  __syncthreads();

  // A launch that overtakes was started by one that had x already. It only drops stale lines of L1.
  if (op.overtakes) {
    __threadfence();
  } else {
    AwaitEarlierWrites();
  }
  if (tiles_left <= op.lead) StartSuccessor();
  if (normalizes) tokens = TokenRows(NormalizeTokens(op, stream_shared), 0, tokens.count, columns);
  if (!has_tokens && tiles_left > 0) multiplier.Prefetch(tokens, share.first_k);
  float other = load_other();
#pragma unroll 1
  for (int k = share.first_k; tiles_left > 0; k += op.k_ways) {
    multiplier.Convert(tokens, k, staging);
    if (tiles_left > share.rows) multiplier.Prefetch(tokens, k + op.k_ways);
    const int slabs = Tile<F>::Slabs(op.products.RowSlabs(), k);
    int row = share.first_row;
#pragma unroll 1
    do {
      const LaneSlabs<F> tile = ring.Front(slabs);
      const TileBytes next = walk.Next();
      multiplier.Accumulate(tile, exponents + row * kTileRows,
                            sums + row * row_floats + k_way * tile_floats);
      ring.Replace(next, tiles_left-- > op.stages);
      if (tiles_left == op.lead) StartSuccessor();
      row += op.row_ways;
    } while (row < row_tiles);
  }

  const auto total = [&](int side) {
    const int row_tile = (output_tile << paired) + side;
    float sum = AddWays(sums + row_tile * row_floats + Multiplier::SumSlot(token, output_row),
                        op.k_ways, tile_floats);
    if constexpr (Multiplier::kUsesExponents) {
      sum *= RowExponents(exponents + row_tile * kTileRows, output_row % 8).Factor(output_row / 8);
    }
    return sum + task.Output(products[side]).Bias(first_column + output_tile * kTileRows);
  };
  __syncthreads();
#pragma unroll 1
  while (token < tokens.count) {
    if (index >= 0) epilogue.StoreAt(index, total(paired), paired ? total(0) : other);
    output_tile += kStreamThreads / kTileRows;
    if (output_tile >= (tokens.count - token) * output_tiles) break;
    locate();
    other = load_other();
  }
  if (op.overtakes) AwaitEarlierWrites();  // The next kernel waits for this one alone.
}

template <class F, class Multiplier>
__global__ void __maxnreg__(Multiplier::kRegisters)
    StreamTiles(const __grid_constant__ StreamOperands op) {
  StreamBlock<F, Multiplier>(op, PlainTask());
}

template <class F, class Multiplier>
constexpr StreamKernel MakeStreamKernel() {
  return {StreamTiles<F, Multiplier>, Multiplier::StagingBytes, Multiplier::SumFloats};
}

}  // namespace ballast::kernels::cuda
