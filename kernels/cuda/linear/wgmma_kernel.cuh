// Linear for more than a few tokens on Hopper. Weights are decoded in registers, straight into the
// `a` of wgmma, so they cross memory once and quantized. Activations are its `b`, in shared memory.
// wgmma_work.cuh says what a block takes, and wgmma_feeds.cuh how that arrives.
//
// Each multiplying warp has one row tile, and decodes 64 columns (a chunk) while the tensor cores
// work on the 64 before. For a pair of weights, two neighbouring warps have the same rows of the
// two, and trade sums. Where k is split, the blocks of a piece meet in the mailbox.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/cuda/linear/fragment_output.cuh"
#include "kernels/cuda/linear/wgmma_feeds.cuh"

namespace ballast::kernels::cuda {

#ifdef BALLAST_HAS_WGMMA

// A launch that overtakes was started by one that had them already. It only drops stale lines of
// L1.
BALLAST_DEVICE void AwaitActivations(const WgmmaOperands& op) {
  if (op.overtakes) {
    __threadfence();
  } else {
    AwaitEarlierWrites();
  }
  StartSuccessor();
}

// One multiplying warp.
template <class F, class Shape>
class WgmmaWarp {
  using T = Tile<F>;
  using Work = WgmmaWork<Shape>;
  using RowScales = typename Slab<F>::RowScales;
  static constexpr int kTokens = Shape::kTokens;
  static constexpr int kSums = kTokens / 2;
  // A tall block has no registers to decode ahead, but has other warps to run.
  static constexpr int kChunksAhead = Shape::kBlock.IsTall() ? 0 : 1;
  // The largest blocks wait for the tensor cores, however they decode.
  static constexpr bool kTriesNarrow =
      Slab<F>::kSubnormalCodes && kTokens <= (Shape::kRouted ? 64 : 128);
  // Sums are stored a batch of tokens at a time.
  static constexpr int kBatchTokens = kTokens < kWarpSize ? kTokens : kWarpSize;
  static constexpr int kBatchSums = kBatchTokens / 2;
  static constexpr int kBatches = kTokens / kBatchTokens;

 public:
  BALLAST_DEVICE WgmmaWarp(const WgmmaOperands& op, int warp, WeightStages<F, Shape> weights,
                           ActivationStages<Shape> activations)
      : op_(op),
        warp_(warp),
        slot_(SlotOf(warp)),
        weights_(weights),
        activations_(activations),
        place_(KeptPlace<F>()) {}

  BALLAST_DEVICE void Run(const SplitShares& shares) {
    if constexpr (T::kHasCodebook) {
      DeviceCodebook<F>::StartCopy(Shape::kRowTiles * kWarpSize);
      DeviceCodebook<F>::AwaitCopy(Shape::kRowTiles * kWarpSize);
    }
    Work work(op_, 0);
    AwaitActivations(op_);
    for (int turn = 1;; ++turn) {
      // Lane l keeps the factors of tokens l, l + 32, and so on.
      float token_factors[kBatches];
      const Group tokens = work.Tokens(op_);
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        const int token = tokens.first + i * kBatchTokens + LaneIndex();
        token_factors[i] =
            op_.token_factors[work.split * op_.factor_pitch + min(token, tokens.end - 1)];
      }
      weights_.AwaitFull();
      const uint8_t* of_block = weights_.Stage() + Shape::kRowTiles * T::kLiveBytes;
      const RowExponents exponents(of_block + slot_ * kTileRows, place_.g);
      const RowScales rows(exponents);
      float sums[kSums] = {};
      if constexpr (kTriesNarrow) {
        // The four warps of a wgmma take the same loop.
        const int thread = ThreadAfresh();
        const RowExponents of_four(
            of_block + SlotOf(thread / (4 * kWarpSize) * 4 + thread % kWarpSize / 8) * kTileRows,
            thread % 8);
        if (__any_sync(kAllLanes, of_four.SayWide())) {
          Multiply</*kNarrow=*/false>(work, rows, sums);
        } else {
          MultiplyWidth<kTokens>(Shape::WidthOf(tokens), work, rows, sums);
        }
      } else {
        MultiplyWidth<kTokens>(Shape::WidthOf(tokens), work, rows, sums);
      }
      Scale(exponents, token_factors, sums);

      if constexpr (!Shape::kRouted && kTokens <= kMostSplitTokens) {
        if (op_.splits > 1) return AddSplits(work, sums, shares);
      }
      Store(work, sums);
      if (!Work::Exists(op_, turn)) return;
      work = Work(op_, turn);
    }
  }

 private:
  BALLAST_DEVICE int Paired() const { return op_.products.paired; }

  // Keeps the compiler from working out, once for all pieces, what there are no registers to hold.
  static BALLAST_DEVICE int ThreadAfresh() {
    int thread = static_cast<int>(threadIdx.x);
    asm volatile("" : "+r"(thread));
    return thread;
  }

  // Which of a stage's row tiles a warp has.
  BALLAST_DEVICE int SlotOf(int warp) const {
    return (warp >> Paired()) + (warp & Paired()) * (Shape::kRowTiles / 2);
  }

  // For a `width` of at most kWidth.
  template <int kWidth>
  BALLAST_DEVICE void MultiplyWidth(int width, const Work& work, const RowScales& rows,
                                    float (&sums)[kSums]) {
    if constexpr (Shape::kRouted && kWidth > Shape::kLeastWidth) {
      // Unless the compiler can see that a warp agrees, it runs one wgmma at a time.
      if (__any_sync(kAllLanes, width < kWidth)) {
        return MultiplyWidth<kWidth - kTokens / 4>(width, work, rows, sums);
      }
    }
    Multiply<kTriesNarrow>(work, rows, reinterpret_cast<float (&)[kWidth / 2]>(sums));
  }

  template <bool kNarrow, int kCount>
  BALLAST_DEVICE void Multiply(const Work& work, const RowScales& rows, float (&sums)[kCount]) {
    constexpr int kChunkQuads = kSlabQuads / 2;
    constexpr int kChunkBytes = kTokens * kChunkRowBytes;
    uint32_t held = 0;  // The Empty() barrier of the activations that the tensor cores are reading.
    ptx::PinRegisters(sums);
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; ++k) {
      weights_.AwaitFull();
      const LaneSlabs<F> tile = LoadSlabs(weights_.Stage() + slot_ * T::kLiveBytes, place_,
                                          T::Slabs(op_.products.RowSlabs(), k));
      uint64_t stage = 0;
#pragma unroll
      for (int chunk = 0; chunk < kTileChunks; ++chunk) {
        const Slab<F>& slab = tile.half[chunk / 2];
        const auto scales = slab.Scaled(rows);
        uint32_t a[kChunkQuads][4];
#pragma unroll
        for (int i = 0; i < kChunkQuads; ++i) {
          slab.template Fragment<kNarrow>(chunk % 2 * kChunkQuads + i, scales, rows, a[i]);
          ptx::PinRegisters(a[i]);
        }
        const int in_stage = chunk % Shape::kStageChunks;
        if (in_stage == 0) {
          activations_.AwaitFull();
          stage = ptx::MatrixDescriptor(ptx::SharedAddress(activations_.Stage()), 16,
                                        8 * kChunkRowBytes, ptx::Swizzle::k128Bytes);
        }
        ptx::WgmmaFence();
#pragma unroll
        for (int i = 0; i < kChunkQuads; ++i) {
          ptx::Wgmma<Half>(sums, a[i], stage + (in_stage * kChunkBytes + 32 * i) / 16);
        }
        ptx::CommitWgmma();
        ptx::AwaitWgmma<kChunksAhead>();
        if (chunk == 0) {
          // A pair trades its sums through the last stage.
          Release(weights_.Empty(), /*is_done=*/k + Paired() < work.end_k);
          weights_.Advance();
        }
        if (in_stage == 0) {
          if (chunk > 0 || k > work.first_k) Release(held);
          held = activations_.Empty();
          activations_.Advance();
        }
      }
    }
    ptx::AwaitWgmma<0>();
    ptx::PinRegisters(sums);
    Release(held);
  }

  // Registers cannot be indexed, so a loop that is not unrolled picks its values out first.
  template <int kCount>
  static BALLAST_DEVICE void Pick(const float (&sums)[kSums], int index, float (&values)[kCount]) {
#pragma unroll
    for (int j = 0; j < kSums; ++j) {
      if (j < kCount || j / kCount == index) values[j % kCount] = sums[j];
    }
  }

  static BALLAST_DEVICE void Scale(RowExponents exponents, const float (&token_factors)[kBatches],
                                   float (&sums)[kSums]) {
#pragma unroll
    for (int pair = 0; pair < kSums / 2; ++pair) {
      const int j = pair / 2 * 4 + pair % 2;
      const float factor =
          __shfl_sync(kAllLanes, token_factors[j / kBatchSums],
                      FragmentOutput::TokenOf(j % kBatchSums) + LaneIndex() % 4 * 2);
      sums[j] *= factor * exponents.Factor(0);
      sums[j + 2] *= factor * exponents.Factor(1);
    }
  }

  // The warps that have the splits of one row tile take turns of a few tokens. Each posts its sums
  // for the others' turns. In its own, it adds the sums in the order of the splits and stores them.
  BALLAST_DEVICE void AddSplits(const Work& work, const float (&sums)[kSums],
                                const SplitShares& shares) const {
    constexpr int kFours = kSums / 4;  // Each is of 8 tokens.
    constexpr int kTogether = kSplitsTogether;
    constexpr int kTurnFours = CeilDiv(kFours, kTogether);
    constexpr int kTurnSums = 4 * kTurnFours;
    constexpr int kBlockSlots = WgmmaMailSlots(kTokens);
    const int first_token = work.Tokens(op_).first;
    const uint32_t turns = (1U << CeilDiv(min(op_.m - first_token, kTokens), 8 * kTurnFours)) - 1;
    uint32_t own_turns = shares.Await() >> warp_ & turns;
    MailSlot* own =
        op_.mailbox + (blockIdx.x * kBlockSlots + warp_ * kFours * kWarpSize + LaneIndex());
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (((turns ^ own_turns) >> i / kTurnFours & 1) == 0) continue;
      Post(own + i * kWarpSize, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    }

    const FragmentOutput output = OutputOf(work, 0);
#pragma unroll 1
    for (; own_turns != 0; own_turns &= own_turns - 1) {
      const int turn = __ffs(own_turns) - 1;
      const int first = first_token + turn * 8 * kTurnFours + LaneIndex() % 4 * 2;
      float others[kTurnSums] = {};
      output.LoadOthers(first, others);
      float kept[kTurnSums];
      Pick(sums, turn, kept);
      float values[kTurnSums] = {};
      // `from` counts the other splits, relative to this one.
#pragma unroll 1
      for (int from = -work.split; from < op_.splits - work.split; from += kTogether) {
        float4 parts[kTogether * kTurnFours];
        Collect(parts, (op_.splits - work.split - 1 - from) * kTurnFours, [&](int i) {
          const int block = from + i / kTurnFours;
          return own + ((block < 0 ? block : block + 1) * kBlockSlots +
                        (turn * kTurnFours + i % kTurnFours) * kWarpSize);
        });
        const auto* posted = reinterpret_cast<const float*>(parts);
#pragma unroll
        for (int j = 0; j < kTogether * kTurnSums; ++j) {
          if (from + j / kTurnSums == 0) values[j % kTurnSums] += kept[j % kTurnSums];
          values[j % kTurnSums] += posted[j];
        }
      }
      output.Store(first, values, others);
    }
  }

  // The two warps of a pair take the batches in turn. The first batches are spread over the four
  // schedulers.
  BALLAST_DEVICE void Store(const Work& work, const float (&sums)[kSums]) const {
    const Group tokens = work.Tokens(op_);
    const int batches = CeilDiv(min(tokens.end - tokens.first, kTokens), kBatchTokens);
    const FragmentOutput output = OutputOf(work, Paired());
    const unsigned thread = ThreadAfresh();
    const int warp = static_cast<int>(thread / kWarpSize);
#pragma unroll 1
    for (int round = 0; round < batches; round += 1 + Paired()) {
      const int batch = round + ((warp ^ warp / 4) & Paired());
      const int first = tokens.first + batch * kBatchTokens + LaneIndex() % 4 * 2;
      float others[kBatchSums] = {};
      float values[kBatchSums];
      if (!Paired()) output.LoadOthers(first, others);
      Pick(sums, batch, values);
      if (Paired()) {
        Pick(sums, batch ^ 1, others);
        Trade(thread, others);
        PutGatesFirst(work, warp % 2 == 0, others, values);
      }
      if (batch < batches) output.Store(first, values, others);
    }
    __syncwarp();
    if (Paired()) Release(weights_.Behind().Empty());
  }

  // With the other warp of the pair, through their tiles in the stage that they still hold.
  BALLAST_DEVICE void Trade(unsigned thread, float (&values)[kBatchSums]) const {
    constexpr int kFirstBarrier = 2;
    const int warp = static_cast<int>(thread / kWarpSize);
    constexpr int kFours =
        std::min<int>(kBatchSums / 4, std::bit_floor(T::kLiveBytes / (kWarpSize * sizeof(float4))));
    const auto place_of = [&](int owner) {
      return reinterpret_cast<float4*>(weights_.Behind().Stage() + SlotOf(owner) * T::kLiveBytes) +
             thread % kWarpSize;
    };
    const auto meet = [&] { ptx::SyncNamed(kFirstBarrier + warp / 2, 2 * kWarpSize); };
#pragma unroll
    for (int first = 0; first < kBatchSums; first += 4 * kFours) {
      meet();
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float* four = values + first + 4 * i;
        place_of(warp)[i * kWarpSize] = {four[0], four[1], four[2], four[3]};
      }
      meet();
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 four = place_of(warp ^ 1)[i * kWarpSize];
        memcpy(values + first + 4 * i, &four, sizeof(four));
      }
    }
  }

  // Makes `theirs` the first weight's results, with their bias, and `own` the second's sums.
  BALLAST_DEVICE void PutGatesFirst(const Work& work, bool has_gates, float (&theirs)[kBatchSums],
                                    float (&own)[kBatchSums]) const {
#pragma unroll
    for (int j = 0; j < kBatchSums; ++j) {
      const float gate = has_gates ? own[j] : theirs[j];
      own[j] = has_gates ? theirs[j] : own[j];
      theirs[j] = gate;
    }
    if (op_.products.at[0].epilogue.bias.data != nullptr) OutputOf(work, 0).AddBias(theirs);
  }

  BALLAST_DEVICE FragmentOutput OutputOf(const Work& work, int of_pair) const {
    const Group tokens = work.Tokens(op_);
    const Epilogue& epilogue = op_.products.at[work.product + of_pair].epilogue;
    const int64_t row =
        int64_t{work.first_row_tile + (warp_ >> Paired())} * kTileRows + LaneIndex() / 4;
    const int64_t column = row - work.template Tiles<F>(op_).skipped;
    if constexpr (Shape::kRouted) {
      return {epilogue.OfMatrix(tokens.matrix), column, tokens.end};
    } else {
      return {epilogue, column, tokens.end};
    }
  }

  const WgmmaOperands& op_;
  int warp_;
  int slot_;
  WeightStages<F, Shape> weights_;
  ActivationStages<Shape> activations_;
  LanePlace<F> place_;
};

#endif  // BALLAST_HAS_WGMMA

// Shared memory holds the activations' stages, the weights' stages, and then the WgmmaSignals.
template <class F, class Shape>
__global__ void __maxnreg__(Shape::kRegisters)
    WgmmaTiles(const __grid_constant__ WgmmaOperands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(1024) uint8_t wgmma_shared[];
  auto& signals = *reinterpret_cast<WgmmaSignals*>(wgmma_shared + op.signals_at);
  const ActivationStages<Shape> activations(wgmma_shared, op.activation_stages,
                                            signals.activations);
  const WeightStages<F, Shape> weights(wgmma_shared + op.weights_at, op.weight_stages,
                                       signals.weights);
  const SplitShares shares(signals);
  if constexpr (Shape::kRouted) {
    // The kernel before had the groups when it started this one. This drops stale lines of L1.
    __threadfence();
    if (!WgmmaWork<Shape>::Exists(op, 0)) return AwaitPredecessor();
  }
  const int warp = WarpIndex();
  if (ptx::ElectOne()) {
    if (warp < Shape::kRowTiles) {
      weights.InitBarriers(warp, kWeightBringers, Shape::kRowTiles);
      activations.InitBarriers(Shape::kRowTiles - 1 - warp, 1, Shape::kRowTiles);
      ptx::FenceAsyncProxy();
    } else if (warp == Shape::kRowTiles) {
      shares.InitBarrier();
      signals.started = 0;
    }
  }
  __syncthreads();

  if (warp < Shape::kRowTiles) {
    ptx::GrowRegisters<Shape::kMultiplyingRegisters>();
    WgmmaWarp<F, Shape>(op, warp, weights, activations).Run(shares);
  } else {
    ptx::ShrinkRegisters<Shape::kHelpingRegisters>();
    const int job = warp - Shape::kRowTiles;
    if (job < kWeightBringers && ptx::ElectOne()) {
      BringWeights<F, Shape>(op, job, weights, signals.started);
    }
    if (job == kWeightBringers && ptx::ElectOne()) BringActivations<Shape>(op, activations);
    __syncwarp();
    AwaitActivations(op);
    if (job > kWeightBringers && ptx::ElectOne()) {
      static_cast<volatile uint32_t&>(signals.started) = 1;
      if (!Shape::kRouted && op.splits > 1) shares.Claim(op);
    }
    // The next kernel waits for this one alone, so this must not end before one that it overtakes.
    // One block sees to that, and the others make way.
    if (blockIdx.x == 0) AwaitEarlierWrites();
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace ballast::kernels::cuda
