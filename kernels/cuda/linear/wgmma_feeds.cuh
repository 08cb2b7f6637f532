// What the helping warps of wgmma_kernel.cuh hand to those that multiply: activations, weights, and
// the block's shares of the splits. A job has one thread of a warp. It runs ahead from piece to
// piece, so memory stays busy while sums are stored.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/linear/wgmma_work.cuh"
#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

#ifdef BALLAST_HAS_WGMMA

// Stages of shared memory that helping threads fill, and that every multiplying warp reads. Each of
// them has a copy, which is its own position in the ring.
template <int kStageBytes>
class StageRing {
 public:
  BALLAST_DEVICE StageRing(uint8_t* stages, int count, WgmmaSignals::Ring& barriers)
      : stages_(stages), count_(count), barriers_(ptx::SharedAddress(&barriers)) {}

  // By one thread of each reading warp. Lanes would not do it any sooner than a loop.
  BALLAST_DEVICE void InitBarriers(int warp, int writers, int readers) const {
#pragma unroll 1
    for (int stage = warp; stage < count_; stage += readers) {
      ptx::InitBarrier(barriers_ + stage * kBarrierBytes, writers);
      ptx::InitBarrier(barriers_ + (kMaxRingStages + stage) * kBarrierBytes, readers);
    }
  }

  BALLAST_DEVICE uint8_t* Stage() const { return stages_ + cursor_.stage * kStageBytes; }
  BALLAST_DEVICE uint32_t Full() const { return barriers_ + cursor_.stage * kBarrierBytes; }
  BALLAST_DEVICE uint32_t Empty() const { return Full() + kMaxRingStages * kBarrierBytes; }

  BALLAST_DEVICE void AwaitFull() const { ptx::AwaitPhase(Full(), cursor_.parity); }
  BALLAST_DEVICE void AwaitEmpty() const { ptx::AwaitPhase(Empty(), cursor_.parity ^ 1); }
  BALLAST_DEVICE void Advance() { cursor_.Advance(count_); }

  // At the stage before, which is only for releasing.
  BALLAST_DEVICE StageRing Behind() const {
    StageRing behind = *this;
    behind.cursor_.stage = (cursor_.stage == 0 ? count_ : cursor_.stage) - 1;
    return behind;
  }

 private:
  uint8_t* stages_;
  int count_;
  uint32_t barriers_;
  RingCursor cursor_;
};

// A warp gives back the stage that has this Empty() barrier. With ElectOne() here, or a branch
// around it, ptxas would run one wgmma at a time.
BALLAST_DEVICE void Release(uint32_t empty, bool is_done = true) {
  if (LaneIndex() == (is_done ? 0 : kWarpSize)) ptx::Arrive(empty);
}

template <class Shape>
using ActivationStages = StageRing<Shape::kBlock.ActivationStageBytes()>;

// A stage has a tile of each row tile. The first of a piece has their exponents after them.
template <class F, class Shape>
using WeightStages = StageRing<Shape::kBlock.WeightStageBytes(Tile<F>::kLiveBytes)>;

template <class Shape>
BALLAST_DEVICE void BringActivations(const WgmmaOperands& op, ActivationStages<Shape> ring) {
  constexpr int kChunkBytes = Shape::kTokens * kChunkRowBytes;
  constexpr int kStageBytes = Shape::kStageChunks * kChunkBytes;
  constexpr int kTileBytes = kTileChunks * kChunkBytes;
#pragma unroll 1
  for (int turn = 0; WgmmaWork<Shape>::Exists(op, turn); ++turn) {
    const WgmmaWork<Shape> work(op, turn);
    const int bytes = Shape::WidthOf(work.Tokens(op)) * kChunkRowBytes;  // Of a chunk.
    const uint8_t* source =
        op.x + (int64_t{work.token_block} * op.products.KTiles() + work.first_k) * kTileBytes;
    if (turn == 0 && !op.overtakes) AwaitEarlierWrites();
#pragma unroll 1
    for (int left = (work.end_k - work.first_k) * (kTileBytes / kStageBytes); left > 0; --left) {
      const uint32_t stage = ptx::SharedAddress(ring.Stage());
      ring.AwaitEmpty();
      ptx::ArriveExpecting(ring.Full(), Shape::kStageChunks * bytes);
      if (bytes == kChunkBytes) {
        ptx::CopyBulk(stage, source, kStageBytes, ring.Full());
      } else {
#pragma unroll
        for (int at = 0; at < kStageBytes; at += kChunkBytes) {
          ptx::CopyBulk(stage + at, source + at, bytes, ring.Full());
        }
      }
      ring.Advance();
      source += kStageBytes;
    }
  }
}

// A lone thread takes about as long to start a copy as a warp to multiply a quarter of a tile. So
// two share the row tiles, or a pair of weights, and each starts its copies back to back.
inline constexpr int kWeightBringers = 2;

// Requests that only queue make everyone else's loads slow. So few stages are on their way at once,
// however deep the ring is, and only one until the block has `started`. Row tiles past the last are
// not brought: their sums are garbage, and are never stored.
template <class F, class Shape>
BALLAST_DEVICE void BringWeights(const WgmmaOperands& op, int bringer, WeightStages<F, Shape> ring,
                                 const volatile uint32_t& started) {
  using T = Tile<F>;
  constexpr int kRows = Shape::kRowTiles / kWeightBringers;
  const int own = bringer * kRows;
  WeightStages<F, Shape> oldest = ring;
  int in_flight = 0;
#pragma unroll 1
  for (int turn = 0; WgmmaWork<Shape>::Exists(op, turn); ++turn) {
    const WgmmaWork<Shape> work(op, turn);
    const TileRange weight = work.template Tiles<F>(op, bringer & op.products.paired);
    const int64_t first_row = work.first_row_tile + (op.products.paired ? 0 : own);
    const int rows = max(min(weight.row_tiles - static_cast<int>(first_row), kRows), 0);
    const uint8_t* top = weight.tiles + T::Offset(weight.row_slabs, first_row, work.first_k);
    int exponent_bytes = rows * kTileRows;
#pragma unroll 1
    for (int k = work.first_k; k < work.end_k; ++k, ++in_flight, top += T::kBytes) {
      if (in_flight >= (started != 0 ? op.in_flight : 1)) {
        oldest.AwaitFull();
        oldest.Advance();
        --in_flight;
      }
      const uint32_t stage = ptx::SharedAddress(ring.Stage());
      const int bytes = T::Slabs(weight.row_slabs, k) * T::kSlabLiveBytes;
      ring.AwaitEmpty();
      ptx::ArriveExpecting(ring.Full(), rows * bytes + exponent_bytes);
      if (exponent_bytes > 0) {
        ptx::CopyBulk(stage + Shape::kRowTiles * T::kLiveBytes + own * kTileRows,
                      weight.exponents + first_row * kTileRows, exponent_bytes, ring.Full());
      }
      exponent_bytes = 0;
      const auto copy = [&](int row) {
        ptx::CopyBulkOnce(stage + (own + row) * T::kLiveBytes,
                          top + row * (weight.row_slabs * T::kSlabBytes), bytes, ring.Full());
      };
      int row = 0;
#pragma unroll 1
      for (; row + 4 <= rows; row += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) copy(row + i);
      }
#pragma unroll 1
      for (; row < rows; ++row) copy(row);
      ring.Advance();
    }
  }
}

// Which splits' shares of the sums this block adds up. Bit i stands for split i mod the splits.
class SplitShares {
 public:
  BALLAST_DEVICE explicit SplitShares(WgmmaSignals& signals) : signals_(signals) {}

  BALLAST_DEVICE void InitBarrier() const { ptx::InitBarrier(Barrier(), 1); }

  BALLAST_DEVICE void Claim(const WgmmaOperands& op) const {
    uint32_t shares =
        ClaimShares(op.rolls + blockIdx.x / op.splits, blockIdx.x % op.splits, op.splits);
    for (int period = op.splits; period < 32; period *= 2) shares |= shares << period;
    signals_.shares = shares;
    ptx::Arrive(Barrier());
  }

  BALLAST_DEVICE uint32_t Await() const {
    ptx::AwaitPhase(Barrier(), 0);
    return signals_.shares;
  }

 private:
  BALLAST_DEVICE uint32_t Barrier() const { return ptx::SharedAddress(&signals_.claimed); }

  WgmmaSignals& signals_;
};

#endif  // BALLAST_HAS_WGMMA

}  // namespace ballast::kernels::cuda
