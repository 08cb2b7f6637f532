// Linear for a middling number of tokens on GPUs that have no wgmma, in 68 KiB of shared memory.
// pieces.cuh says what a block takes.
//
// Each warp has two row tiles, and half of each tile's columns. So a weight is read by one lane,
// which takes it from L2 straight into registers, and an activation that a lane reads serves two
// MMAs. Only activations pass through shared memory, in two stages.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/pieces.cuh"

namespace ballast::kernels::cuda {

#ifndef BALLAST_HAS_WGMMA

// A lane's slab of one row tile, which is loaded a tile before it is multiplied.
template <class F>
class SlabAhead {
  using T = Tile<F>;

 public:
  // A row tile past the last repeats it.
  BALLAST_DEVICE SlabAhead(const TileRange& weight, int row_tile, int first_k, int half)
      : half_(half),
        slabs_left_(weight.row_slabs - first_k * kTileSlabs),
        tile_(weight.tiles +
              T::Offset(weight.row_slabs, min(row_tile, weight.row_tiles - 1), first_k)),
        rows_(RowExponents{
            weight.exponents + int64_t{min(row_tile, weight.row_tiles - 1)} * kTileRows,
            LaneIndex() / 4}),
        slab_(Load()) {}

  BALLAST_DEVICE const typename Slab<F>::RowScales& rows() const { return rows_; }

  // Starts to load the next, or if there are no `more` the same again, which saves a branch.
  BALLAST_DEVICE Slab<F> Take(bool more) {
    const Slab<F> taken = slab_;
    slabs_left_ -= more ? kTileSlabs : 0;
    tile_ += more ? T::kBytes : 0;
    slab_ = Load();
    return taken;
  }

  // Has L2 fetch the whole of a later tile. One tile ahead is too little to keep memory busy.
  BALLAST_DEVICE void Prefetch(int tiles_ahead) const {
#pragma unroll
    for (int start = 0; start < T::kLiveBytes; start += kWarpSize * ptx::kLineBytes) {
      const int at = start + LaneIndex() * ptx::kLineBytes;
      const int bytes = T::Slabs(slabs_left_, tiles_ahead) * T::kSlabLiveBytes;
      if (at < bytes) ptx::PrefetchLine(tile_ + tiles_ahead * T::kBytes + at);
    }
  }

 private:
  // In place of a slab that a short tile lacks, its first. The activations there are zeros.
  BALLAST_DEVICE Slab<F> Load() const {
    const int t = LaneIndex() % 4;
    const bool present = !T::kMayBeShort || 4 * half_ + t < slabs_left_;
    return {tile_, {LaneIndex() / 4, present ? t : 0}, present ? half_ : 0};
  }

  int half_;
  int slabs_left_;
  const uint8_t* tile_;
  typename Slab<F>::RowScales rows_;
  Slab<F> slab_;
};

// The two stages of activations, which the whole block fills.
template <int kTokens>
class MmaStages {
  static constexpr int kChunkBytes = kTokens * kChunkRowBytes;
  static constexpr int kChunkQuads = kSlabQuads / 2;
  static constexpr int kBytes = MmaStageBytes(kTokens);

 public:
  static constexpr int kQuads = MmaStageChunks(kTokens) * kChunkQuads;

  BALLAST_DEVICE MmaStages(const PieceOperands& op, const Piece& piece, uint8_t* shared)
      : shared_(ptx::SharedAddress(shared)),
        tile_(op.x +
              (int64_t{piece.token_block} * op.products.KTiles() + piece.first_k) * kTileChunks *
                  kChunkBytes +
              16 * threadIdx.x) {
    Fetch(0, 0);
  }

  // Waits for the stage that starts with `quad`, and starts to fill the other.
  BALLAST_DEVICE void Advance(int quad, bool more_tiles) {
    ptx::AwaitCopies<0>();
    __syncthreads();
    const int next = (quad + kQuads) % kSlabQuads;
    if (next == 0) tile_ += kTileChunks * kChunkBytes;
    if (next != 0 || more_tiles) Fetch(next, current_);
    current_ ^= kBytes;
  }

  // The `b` of one quad for the 16 tokens from `token` on.
  BALLAST_DEVICE void Load(int half, int quad, int token, uint32_t (&b)[4]) const {
    const int lane = LaneIndex();
    const int piece = (quad % kChunkQuads * 2 + lane / 8 % 2) ^ lane % 8;
    const int own = half * kBytes / 2 + (lane / 16 * 8 + lane % 8) * kChunkRowBytes + 16 * piece;
    ptx::LoadMatrices(b, shared_ + current_ + own + quad % kQuads / kChunkQuads * kChunkBytes +
                             token * kChunkRowBytes);
  }

 private:
  BALLAST_DEVICE void Fetch(int quad, int stage) const {
#pragma unroll
    for (int at = 0; at < kBytes; at += 16 * kPieceThreads) {
      const int first_chunk = at / (kBytes / 2) * kTileChunks / 2 + quad / kChunkQuads;
      ptx::CopyAsync(shared_ + stage + 16 * threadIdx.x + at,
                     tile_ + first_chunk * kChunkBytes + at % (kBytes / 2));
    }
    ptx::CommitCopies();
  }

  uint32_t shared_;
  const uint8_t* tile_;
  int current_ = kBytes;
};

// Adds MMA results for 8 tokens to the j-th four of `sums`.
template <int kCount>
BALLAST_DEVICE void MmaInto(float (&sums)[kCount], int j, const uint32_t (&a)[4], uint32_t b0,
                            uint32_t b1) {
  ptx::Mma<Half>(reinterpret_cast<float (&)[4]>(sums[4 * j]), a, b0, b1);
}

template <class F, int kTokens>
BALLAST_DEVICE void MmaBlock(const PieceOperands& op) {
  using Stages = MmaStages<kTokens>;
  constexpr int kPrefetchedTiles = 3;
  extern __shared__ __align__(128) uint8_t mma_shared[];
  __shared__ PieceEdges edges;
  if (op.routed.present()) AwaitEarlierWrites();
  if (!Piece::Exists(op)) return;
  const Piece piece(op, kTokens);
  const int warp = WarpIndex();
  const int half = warp % 2;
  const int upper = warp - half;
  const TileRange weight = piece.Tiles(op, upper, Tile<F>::kSlabBytes);
  SlabAhead<F> ahead[2] = {{weight, piece.RowTileOf(upper), piece.first_k, half},
                           {weight, piece.RowTileOf(upper) + 1, piece.first_k, half}};
  const auto prefetch = [&](int tiles_ahead) {
    if (half == 0) ahead[0].Prefetch(tiles_ahead);
    if (half == 1) ahead[1].Prefetch(tiles_ahead);
  };
  AwaitPredecessor();
  Stages stages(op, piece, mma_shared);
#pragma unroll 1
  for (int i = 1; i < min(kPrefetchedTiles, piece.end_k - piece.first_k); ++i) prefetch(i);
  if (threadIdx.x == kPieceThreads - 1) edges.Claim(op, piece);
  edges.Load(op, piece, Tile<F>::kSlabBytes);

  float sums[2][kTokens / 2] = {};
  const auto multiply = [&](auto narrow) {
#pragma unroll 1
    for (int left = piece.end_k - piece.first_k - 1; left >= 0; --left) {
      stages.Advance(0, left > 0);
      if (left >= kPrefetchedTiles) prefetch(kPrefetchedTiles);
      const Slab<F> slabs[2] = {ahead[0].Take(left > 0), ahead[1].Take(left > 0)};
      const typename Slab<F>::HalfScales scales[2] = {slabs[0].Scaled(ahead[0].rows()),
                                                      slabs[1].Scaled(ahead[1].rows())};
#pragma unroll
      for (int quad = 0; quad < kSlabQuads; ++quad) {
        uint32_t a[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          slabs[i].template Fragment<narrow.value>(quad, scales[i], ahead[i].rows(), a[i]);
        }
        if (quad == Stages::kQuads) stages.Advance(quad, left > 0);
#pragma unroll
        for (int j = 0; j < kTokens / 8; j += 2) {
          uint32_t b[4];
          stages.Load(half, quad, 8 * j, b);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            MmaInto(sums[i], j, a[i], b[0], b[1]);
            MmaInto(sums[i], j + 1, a[i], b[2], b[3]);
          }
        }
      }
    }
  };
  const bool wide =
      Slab<F>::kSubnormalCodes && __syncthreads_or(ahead[0].rows().wide || ahead[1].rows().wide);
  WithNarrowness<F>(wide, multiply);

  // Each warp hands one row tile's sums to its partner, and adds to what it gets for the other.
  const auto hand_over = [](float sum, float& place) { place = sum; };
  const auto add = [](float sum, float& place) { place += sum; };
  __syncthreads();
  if (half == 0) ForEachSum(sums[1], upper + 1, mma_shared, hand_over);
  if (half == 1) ForEachSum(sums[0], upper, mma_shared, hand_over);
  __syncthreads();
  if (half == 0) ForEachSum(sums[0], upper, mma_shared, add);
  if (half == 1) ForEachSum(sums[1], upper + 1, mma_shared, add);
  __syncthreads();
  PieceOutput<kTokens>(op, piece, mma_shared, edges).Store(warp);
}

#endif  // BALLAST_HAS_WGMMA

// With few tokens, a second block has room to start while the first stores.
template <class F, int kTokens>
__global__ void __launch_bounds__(kPieceThreads, kTokens <= 32 && Tile<F>::kCodeBits <= 4 ? 2 : 1)
    MmaTiles([[maybe_unused]] const __grid_constant__ PieceOperands op) {
#ifdef BALLAST_HAS_WGMMA
  __trap();  // Never chosen for Hopper.
#else
  MmaBlock<F, kTokens>(op);
#endif
}

}  // namespace ballast::kernels::cuda
