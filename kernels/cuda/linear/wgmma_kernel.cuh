// Linear for many tokens on Hopper. Weights are decoded in registers, straight into the `a` of
// wgmma, so they cross memory once and quantized. Activations are its `b`, in shared memory.
//
// A piece of work is 128 rows x kTokens tokens x a range of k, and a block takes one after another.
// Each of its first eight warps multiplies one row tile, fed by a ring of its own, and decodes 64
// columns (a chunk) while the tensor cores work on the 64 before. A ninth warp brings activations.
// For a pair of weights, a block takes each piece twice, and a thread reads its own first results
// back when it stores the second. Where k is split, the blocks of a piece meet in the mailbox.
//
// In a routed product a block of tokens is a group, which has a matrix of its own. How many there
// are is known only on the device. A block for small groups has sixteen such warps, and 256 rows.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/fragment_output.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

#ifdef BALLAST_HAS_WGMMA

// A large group is rarely full. So only its *width* is brought and multiplied: as many quarters of
// the block as it needs, but no fewer tokens than cost as much as their decoding.
inline constexpr int kLeastWidth = 32;

template <int kTokens>
BALLAST_DEVICE int WidthOf(const Group& group) {
  return min(max(RoundUp(group.end - group.first, kTokens / 4), kLeastWidth), kTokens);
}

// What a block does in one of its turns.
struct WgmmaWork {
  int token_block;
  int row_block;  // Among those of all the products.
  int product;
  int first_row_tile;  // Within the product.
  int split;
  int first_k;  // In tiles.
  int end_k;

  static BALLAST_DEVICE unsigned Piece(const WgmmaOperands& op, int turn) {
    return blockIdx.x + (turn >> op.products.paired) * gridDim.x;
  }

  template <bool kRouted>
  static BALLAST_DEVICE bool Exists(const WgmmaOperands& op, int turn) {
    const int token_blocks = kRouted ? *op.routed.count : op.token_blocks;
    return Piece(op, turn) < token_blocks * op.row_blocks * op.splits;
  }

  // Blocks that run together take the same weights, so that L2 serves all but one. If routed, they
  // take the same activations instead, since all the groups' are too many for L2.
  template <int kTokens, bool kRouted>
  static BALLAST_DEVICE WgmmaWork At(const WgmmaOperands& op, int turn) {
    const unsigned splits = kRouted ? 1 : op.splits;
    const unsigned split = Piece(op, turn) % splits;
    const unsigned whole = Piece(op, turn) / splits;
    const unsigned k_tiles = op.products.KTiles();
    const unsigned together = kRouted ? op.row_blocks : op.token_blocks;
    const auto fast = static_cast<int>(whole % together);
    const auto slow = static_cast<int>(whole / together);
    const int row_block = kRouted ? fast : slow;
    const int owner = op.products.Owner(row_block);
    return {
        kRouted ? slow : fast,
        row_block,
        owner + (turn & op.products.paired),
        (row_block - op.products.at[owner].first_block) * WgmmaBlock{kTokens, kRouted}.RowTiles(),
        static_cast<int>(split),
        static_cast<int>(split * k_tiles / splits),
        static_cast<int>((split + 1) * k_tiles / splits)};
  }

  // These look the group up at each use, since there are no registers to keep it in.
  template <int kTokens, bool kRouted>
  BALLAST_DEVICE Group Tokens(const WgmmaOperands& op) const {
    return kRouted ? op.routed.at[token_block] : Group{0, token_block * kTokens, op.m};
  }

  template <class F, bool kRouted>
  BALLAST_DEVICE TileRange Tiles(const WgmmaOperands& op) const {
    const TiledProducts::Product& own = op.products.at[product];
    if constexpr (kRouted) {
      return own.TilesOfMatrix(op.routed.at[token_block].matrix, Tile<F>::kSlabBytes);
    } else {
      return own.weight;
    }
  }
};

// The ring of activations. One thread fills it, and the multiplying warps all read every stage.
template <int kTokens, bool kRouted>
class ActivationRing {
 public:
  static constexpr int kChunks = WgmmaBlock{kTokens, kRouted}.StageChunks();
  static constexpr int kChunkBytes = kTokens * kChunkRowBytes;
  static constexpr int kStageBytes = kChunks * kChunkBytes;
  static constexpr int kBytes = kWgmmaStages * kStageBytes;
  static constexpr int kBarriers = 2 * kWgmmaStages;

  BALLAST_DEVICE ActivationRing(uint8_t* stages, uint8_t* barriers)
      : stages_(ptx::SharedAddress(stages)), barriers_(ptx::SharedAddress(barriers)) {}

  BALLAST_DEVICE void InitBarriers() const {
    for (int stage = 0; stage < kWgmmaStages; ++stage) {
      ptx::InitBarrier(Full(stage), 1);
      ptx::InitBarrier(Empty(stage), WgmmaBlock{kTokens, kRouted}.RowTiles());
    }
    ptx::FenceAsyncProxy();
  }

  // The first `width` tokens of each chunk.
  BALLAST_DEVICE void Push(const uint8_t* source, int width) {
    const uint32_t stage = stages_ + cursor_.stage * kStageBytes;
    ptx::AwaitPhase(Empty(cursor_.stage), cursor_.parity ^ 1);
    ptx::ArriveExpecting(Full(cursor_.stage), kChunks * width * kChunkRowBytes);
    if (width == kTokens) {
      ptx::CopyBulk(stage, source, kStageBytes, Full(cursor_.stage));
    } else {
#pragma unroll
      for (int at = 0; at < kStageBytes; at += kChunkBytes) {
        ptx::CopyBulk(stage + at, source + at, width * kChunkRowBytes, Full(cursor_.stage));
      }
    }
    cursor_.Advance(kWgmmaStages);
  }

  // Waits for the next stage, and describes its first 16 columns.
  BALLAST_DEVICE uint64_t Acquire() {
    ptx::AwaitPhase(Full(cursor_.stage), cursor_.parity);
    const uint32_t address = stages_ + cursor_.stage * kStageBytes;
    cursor_.Advance(kWgmmaStages);
    return ptx::MatrixDescriptor(address, 16, 8 * kChunkRowBytes, ptx::Swizzle::k128Bytes);
  }

  // Gives back the stage that was acquired `age` stages before the latest.
  BALLAST_DEVICE void Release(int age) const {
    const unsigned stage = cursor_.stage + kWgmmaStages - 1 - age;
    if (LaneIndex() == 0) ptx::Arrive(Empty(stage % kWgmmaStages));
  }

 private:
  BALLAST_DEVICE uint32_t Full(int stage) const { return barriers_ + stage * kBarrierBytes; }
  BALLAST_DEVICE uint32_t Empty(int stage) const { return Full(kWgmmaStages + stage); }

  uint32_t stages_;
  uint32_t barriers_;
  RingCursor cursor_;
};

// The warps ask for a piece's weights only when they have finished the last piece, and an expert's
// rows are too short to make up for that wait. The activations are brought some stages ahead.
template <class F>
BALLAST_DEVICE void PrefetchWeights(const WgmmaOperands& op, const WgmmaWork& work, int row_tiles) {
  const TileRange weight = work.Tiles<F, true>(op);
  const int bytes = min(weight.row_slabs, op.weight_stages * kTileSlabs) * Tile<F>::kSlabBytes;
  const int end = min(work.first_row_tile + row_tiles, weight.row_tiles);
#pragma unroll 1
  for (int row_tile = work.first_row_tile; row_tile < end; ++row_tile) {
    ptx::PrefetchBulk(weight.tiles + Tile<F>::Offset(weight.row_slabs, row_tile, 0),
                      bytes / 16 * 16);
    ptx::PrefetchLine(weight.exponents + row_tile * kTileRows);
  }
}

template <class F, int kTokens, bool kRouted>
BALLAST_DEVICE void BringActivations(const WgmmaOperands& op,
                                     ActivationRing<kTokens, kRouted>& ring) {
  using Ring = ActivationRing<kTokens, kRouted>;
  constexpr int kTileBytes = kTileChunks * Ring::kChunkBytes;
  for (int turn = 0; WgmmaWork::Exists<kRouted>(op, turn); ++turn) {
    const WgmmaWork work = WgmmaWork::At<kTokens, kRouted>(op, turn);
    if (kRouted && turn > 0) PrefetchWeights<F>(op, work, WgmmaBlock{kTokens, kRouted}.RowTiles());
    const int width = kRouted ? WidthOf<kTokens>(op.routed.at[work.token_block]) : kTokens;
    const uint8_t* block = op.x + int64_t{work.token_block} * op.products.KTiles() * kTileBytes;
    const uint8_t* end = block + int64_t{work.end_k} * kTileBytes;
#pragma unroll 1
    for (const uint8_t* stage = block + int64_t{work.first_k} * kTileBytes; stage < end;
         stage += Ring::kStageBytes) {
      ring.Push(stage, width);
    }
  }
}

// Which splits' shares of the sums this block adds up. The thread that brings activations finds out
// while the last of them are multiplied.
class SplitShares {
 public:
  BALLAST_DEVICE explicit SplitShares(uint8_t* place)
      : barrier_(ptx::SharedAddress(place)),
        shares_(reinterpret_cast<uint32_t*>(place + kBarrierBytes)) {}

  BALLAST_DEVICE void InitBarrier() const { ptx::InitBarrier(barrier_, 1); }

  BALLAST_DEVICE void Claim(const WgmmaOperands& op) const {
    *shares_ = ClaimShares(op.rolls + blockIdx.x / op.splits, blockIdx.x % op.splits, op.splits);
    ptx::Arrive(barrier_);
  }

  BALLAST_DEVICE uint32_t Await() const {
    ptx::AwaitPhase(barrier_, 0);
    return *shares_;
  }

 private:
  uint32_t barrier_;
  uint32_t* shares_;
};

// Walks along a row tile.
template <class F>
struct RowWalk {
  BALLAST_DEVICE TileBytes Next() {
    const TileBytes tile = {next, Tile<F>::Slabs(slabs_left, 0) * Tile<F>::kSlabLiveBytes};
    next += Tile<F>::kBytes;
    slabs_left -= kTileSlabs;
    return tile;
  }

  const uint8_t* next;
  int slabs_left;
};

// One multiplying warp.
template <class F, int kTokens, bool kRouted>
class WgmmaWarp {
  using Activations = ActivationRing<kTokens, kRouted>;
  static constexpr int kSums = kTokens / 2;
  // The widest of the tall blocks has no registers to decode ahead, but has other warps to run.
  static constexpr int kChunksAhead = kRouted && kTokens == 64 ? 0 : 1;
  // Sums are stored a batch of tokens at a time.
  static constexpr int kBatchTokens = kTokens < kWarpSize ? kTokens : kWarpSize;
  static constexpr int kBatchSums = kBatchTokens / 2;
  static constexpr int kBatches = kTokens / kBatchTokens;

 public:
  BALLAST_DEVICE WgmmaWarp(const WgmmaOperands& op, int warp, TileRing<F>& weights,
                           Activations& activations)
      : op_(op), warp_(warp), weights_(weights), activations_(activations) {}

  BALLAST_DEVICE void Run(const SplitShares& shares) {
    WgmmaWork work = WgmmaWork::At<kTokens, kRouted>(op_, 0);
    // The kernel before is short, and its loads would queue behind a whole ring's.
    RowExponents exponents = Begin(work, /*in_flight=*/1);
    AwaitPredecessor();
    for (int turn = 1;; ++turn) {
      // Lane l keeps the factors of tokens l, l + 32, and so on.
      float token_factors[kBatches];
      const Group tokens = TokensOf(work);
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        const int token = tokens.first + i * kBatchTokens + LaneIndex();
        token_factors[i] = op_.token_factors[min(token, tokens.end - 1)];
      }
      float sums[kSums] = {};
      MultiplyWidth<kTokens>(WidthOf<kTokens>(tokens), work, exponents, sums);

      if constexpr (!kRouted && kTokens <= kMostSplitTokens) {
        if (op_.splits > 1) return AddSplits(work, exponents, sums, shares);
      }
      const bool more = WgmmaWork::Exists<kRouted>(op_, turn);
      const WgmmaWork done = work;
      const RowExponents done_exponents = exponents;
      if (more) {
        work = WgmmaWork::At<kTokens, kRouted>(op_, turn);
        exponents = Begin(work, op_.weight_stages);
      }
      Store(done, done_exponents, token_factors, sums);
      if (!more) return;
    }
  }

 private:
  // Starts to load a piece's weights.
  BALLAST_DEVICE RowExponents Begin(const WgmmaWork& work, int in_flight) {
    const TileRange weight = work.Tiles<F, kRouted>(op_);
    // A warp past the last row tile repeats it, and stores nothing.
    const int64_t row_tile = min(work.first_row_tile + warp_, weight.row_tiles - 1);
    const RowExponents exponents(weight.exponents + row_tile * kTileRows, LaneIndex() / 4);
    walk_ = {weight.tiles + Tile<F>::Offset(weight.row_slabs, row_tile, work.first_k),
             weight.row_slabs - work.first_k * kTileSlabs};
    weights_.Fill(walk_, work.end_k - work.first_k, in_flight);
    return exponents;
  }

  // For a `width` of at most kWidth.
  template <int kWidth>
  BALLAST_DEVICE void MultiplyWidth(int width, const WgmmaWork& work, RowExponents exponents,
                                    float (&sums)[kSums]) {
    if constexpr (kRouted && kWidth > kLeastWidth) {
      // Unless the compiler can see that a warp agrees, it runs one wgmma at a time.
      if (__any_sync(kAllLanes, width < kWidth)) {
        return MultiplyWidth<kWidth - kTokens / 4>(width, work, exponents, sums);
      }
    }
    Multiply(work, exponents, reinterpret_cast<float (&)[kWidth / 2]>(sums));
  }

  template <int kCount>
  BALLAST_DEVICE void Multiply(const WgmmaWork& work, RowExponents exponents,
                               float (&sums)[kCount]) {
    constexpr int kChunkQuads = kSlabQuads / 2;
    ptx::PinRegisters(sums);
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; ++k) {
      const LaneSlabs<F> tile = weights_.Front(Tile<F>::Slabs(op_.products.RowSlabs(), k));
      const TileBytes next = walk_.Next();
      uint64_t stage = 0;
#pragma unroll
      for (int chunk = 0; chunk < kTileChunks; ++chunk) {
        const Slab<F>& slab = tile.half[chunk / 2];
        const auto scales = slab.Scaled(exponents);
        uint32_t a[kChunkQuads][4];
#pragma unroll
        for (int i = 0; i < kChunkQuads; ++i) {
          slab.Fragment(chunk % 2 * kChunkQuads + i, scales, a[i]);
          ptx::PinRegisters(a[i]);
        }
        const int in_stage = chunk % Activations::kChunks;
        if (in_stage == 0) stage = activations_.Acquire();
        ptx::WgmmaFence();
#pragma unroll
        for (int i = 0; i < kChunkQuads; ++i) {
          ptx::Wgmma<Half>(sums, a[i], stage + (in_stage * Activations::kChunkBytes + 32 * i) / 16);
        }
        ptx::CommitWgmma();
        ptx::AwaitWgmma<kChunksAhead>();
        if (in_stage == 0 && (chunk > 0 || k > work.first_k)) activations_.Release(1);
      }
      weights_.Replace(next, k + op_.weight_stages < work.end_k);
    }
    ptx::AwaitWgmma<0>();
    ptx::PinRegisters(sums);
    activations_.Release(0);
  }

  // The warps that have the splits of one row tile all post their sums. Then they take turns of a
  // few tokens, for which they add the sums in the order of the splits, and store them.
  BALLAST_DEVICE void AddSplits(const WgmmaWork& work, RowExponents exponents,
                                const float (&sums)[kSums], const SplitShares& shares) const {
    constexpr int kFours = kSums / 4;  // Each is of 8 tokens.
    constexpr int kTurnFours = kTokens < 64 ? 1 : 2;
    constexpr int kTogether = kSplitsTogether;
    constexpr int kBlockSlots = WgmmaMailSlots(kTokens);
    const int turns = CeilDiv(min(op_.m - work.token_block * kTokens, kTokens), 8 * kTurnFours);
    MailSlot* own =
        op_.mailbox + (blockIdx.x * kBlockSlots + warp_ * kFours * kWarpSize + LaneIndex());
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (i / kTurnFours >= turns) continue;
      Post(own + i * kWarpSize, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    }

    const FragmentOutput output = OutputOf(work);
    uint32_t own_turns = shares.Await();  // Split s has turns s, s + splits, and so on.
    for (int period = op_.splits; period < turns; period *= 2) own_turns |= own_turns << period;
#pragma unroll 1
    for (own_turns &= (1U << turns) - 1; own_turns != 0; own_turns &= own_turns - 1) {
      const int turn = __ffs(own_turns) - 1;
      const int first = FirstToken(work) + turn * 8 * kTurnFours;
      float factors[4 * kTurnFours];
      float others[4 * kTurnFours] = {};
      float values[4 * kTurnFours] = {};
#pragma unroll
      for (int j = 0; j < 4 * kTurnFours; ++j) {
        factors[j] = op_.token_factors[min(first + output.TokenOf(j), op_.m - 1)];
      }
      output.LoadOthers(first, others);
      MailSlot* slots = own + (turn * kTurnFours * kWarpSize - work.split * kBlockSlots);
#pragma unroll 1
      for (int left = op_.splits; left > 0; left -= kTogether, slots += kTogether * kBlockSlots) {
        float4 parts[kTogether * kTurnFours];
        Collect(parts, left * kTurnFours, [&](int i) {
          return slots + i / kTurnFours * kBlockSlots + i % kTurnFours * kWarpSize;
        });
#pragma unroll
        for (int i = 0; i < kTogether * kTurnFours; ++i) {
          float* four = values + i % kTurnFours * 4;
          four[0] += parts[i].x;
          four[1] += parts[i].y;
          four[2] += parts[i].z;
          four[3] += parts[i].w;
        }
      }
#pragma unroll
      for (int j = 0; j < 4 * kTurnFours; ++j) {
        values[j] *= factors[j] * exponents.Factor(output.RowOf(j));
      }
      output.Store(first, values, others);
    }
  }

  // The loop is not unrolled, to keep the code small. Registers cannot be indexed, so each turn
  // picks its batch out first.
  BALLAST_DEVICE void Store(const WgmmaWork& work, RowExponents exponents,
                            const float (&token_factors)[kBatches],
                            const float (&sums)[kSums]) const {
    const Group tokens = TokensOf(work);
    const int first_token = FirstToken(work);
    const FragmentOutput output = OutputOf(work);
#pragma unroll 1
    for (int batch = 0; batch < kBatches; ++batch) {
      if (kRouted && tokens.first + batch * kBatchTokens >= tokens.end) break;
      const int first = first_token + batch * kBatchTokens;
      float others[kBatchSums] = {};
      output.LoadOthers(first, others);
      float values[kBatchSums] = {};
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        if (i != batch) continue;
#pragma unroll
        for (int pair = 0; pair < kBatchSums / 2; ++pair) {
          const int j = pair / 2 * 4 + pair % 2;
          const float factor =
              __shfl_sync(kAllLanes, token_factors[i], output.TokenOf(j) + LaneIndex() % 4 * 2);
          values[j] = sums[i * kBatchSums + j] * (factor * exponents.Factor(0));
          values[j + 2] = sums[i * kBatchSums + j + 2] * (factor * exponents.Factor(1));
        }
      }
      output.Store(first, values, others);
    }
  }

  BALLAST_DEVICE Group TokensOf(const WgmmaWork& work) const {
    return work.Tokens<kTokens, kRouted>(op_);
  }

  BALLAST_DEVICE int FirstToken(const WgmmaWork& work) const {
    return TokensOf(work).first + LaneIndex() % 4 * 2;
  }

  BALLAST_DEVICE FragmentOutput OutputOf(const WgmmaWork& work) const {
    const Group tokens = TokensOf(work);
    const Epilogue& epilogue = op_.products.at[work.product].epilogue;
    const int64_t row = int64_t{work.first_row_tile + warp_} * kTileRows + LaneIndex() / 4;
    const int64_t column = row - work.Tiles<F, kRouted>(op_).skipped;
    if constexpr (kRouted) {
      return {epilogue.OfMatrix(tokens.matrix), column, tokens.end};
    } else {
      return {epilogue, column, tokens.end};
    }
  }

  const WgmmaOperands& op_;
  int warp_;
  TileRing<F>& weights_;
  Activations& activations_;
  RowWalk<F> walk_;
};

#endif  // BALLAST_HAS_WGMMA

// At launch. A small block leaves the rest to the kernel that follows it.
constexpr int WgmmaRegisters(WgmmaBlock block) {
  return block.IsTall() ? 96 : block.IsLarge() ? 168 : 112;
}

// Shared memory holds the activations' stages, the weights' stages, and then their barriers.
template <class F, int kTokens, bool kRouted>
__global__ void __maxnreg__((WgmmaRegisters(WgmmaBlock{kTokens, kRouted})))
    WgmmaTiles(const __grid_constant__ WgmmaOperands op) {
#ifdef BALLAST_HAS_WGMMA
  using Activations = ActivationRing<kTokens, kRouted>;
  constexpr WgmmaBlock kBlock = {kTokens, kRouted};
  extern __shared__ __align__(1024) uint8_t wgmma_shared[];
  uint8_t* tiles = wgmma_shared + Activations::kBytes;
  uint8_t* barriers = tiles + kBlock.RowTiles() * op.weight_stages * Tile<F>::kLiveBytes;
  Activations activations(wgmma_shared, barriers);
  const SplitShares shares(barriers + Activations::kBarriers * kBarrierBytes);
  if constexpr (kRouted) {
    // The kernel before had the groups when it started this one. This drops stale lines of L1.
    __threadfence();
    if (!WgmmaWork::Exists<true>(op, 0)) return AwaitPredecessor();
  }
  if (threadIdx.x == 0) {
    shares.InitBarrier();
    activations.InitBarriers();
  }
  __syncthreads();

  const int warp = WarpIndex();
  if (warp >= kBlock.RowTiles()) {
    if constexpr (kBlock.IsLarge()) ptx::ShrinkRegisters<kBlock.IsTall() ? 32 : 40>();
    AwaitPredecessor();
    if (warp == kBlock.RowTiles() && ptx::ElectOne()) {
      BringActivations<F, kTokens, kRouted>(op, activations);
      if (!kRouted && op.splits > 1) shares.Claim(op);
    }
  } else {
    if constexpr (kBlock.IsLarge()) ptx::GrowRegisters<kBlock.IsTall() ? 112 : 232>();
    TileRing<F> weights(tiles, barriers + kWgmmaBarriers * kBarrierBytes, warp, op.weight_stages,
                        kBlock.RowTiles());
    WgmmaWarp<F, kTokens, kRouted>(op, warp, weights, activations).Run(shares);
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace ballast::kernels::cuda
