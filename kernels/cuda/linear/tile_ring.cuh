// A queue of weight tiles on their way into shared memory, which one warp fills and empties by
// itself. Every lane calls every method.
//
// Weights never change, so a kernel fills its rings before it waits for its predecessor.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/slab.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

BALLAST_DEVICE int LaneIndex() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The shuffle shows the compiler that all lanes agree, so what follows can use uniform registers.
BALLAST_DEVICE int WarpIndex() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// Keeps a value in a register. Left alone, the compiler works a function of the lane's number out
// again at each use, and few warps cannot hide that latency.
BALLAST_DEVICE void Keep(int& value) { value = __shfl_sync(kAllLanes, value, LaneIndex()); }

// A position in a ring of stages, each with a barrier whose phase flips at every lap.
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  BALLAST_DEVICE void Advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// What multiplying reads of a tile.
struct TileBytes {
  const uint8_t* data;
  int size;
};

template <class F>
class TileRing {
  using T = Tile<F>;

 public:
  // The warp's part of two arrays that have `stages` tiles and barriers for each warp.
  // The block's first `warps` must all make a ring and fill it, since they bring the codebook too.
  BALLAST_DEVICE TileRing(uint8_t* tiles, uint8_t* barriers, int warp, int stages,
                          int warps = kStreamWarps)
      : tiles_(tiles + warp * stages * T::kLiveBytes),
        barriers_(ptx::SharedAddress(barriers) + warp * stages * kBarrierBytes),
        stages_(stages),
        threads_(warps * kWarpSize),
        place_(LaneIndex() / 4, LaneIndex() % 4, T::kHasCodebook) {
    if constexpr (T::kHasCodebook) DeviceCodebook<F>::StartCopy(threads_);
    Keep(place_.wide_codes);
    if (T::kWideWords < T::kCodeWords) Keep(place_.narrow_codes);
    if (T::kScaleBits > 0) Keep(place_.scales);
    if (T::kScaleBits == 12) Keep(place_.scale_nibbles);
    if (T::kBlockScaleBits > 0) Keep(place_.block_scales);
    if (T::kHasZeros) Keep(place_.zeros);
    if (T::kMayBeShort) Keep(place_.t);
    const uint32_t barrier = barriers_ + LaneIndex() * kBarrierBytes;
#ifdef BALLAST_HAS_BULK_COPY
    if (LaneIndex() < stages) ptx::InitBarrier(barrier, 1);
    ptx::FenceAsyncProxy();
#else
    if (LaneIndex() < stages) ptx::InitBarrier(barrier, kWarpSize);
#endif
    __syncwarp();
  }

  // Fills an empty ring with up to `count` tiles from source.Next(). Requests that only queue make
  // everyone else's loads slow, so no more than `in_flight` are out at once.
  template <class Source>
  BALLAST_DEVICE void Fill(Source& source, int count, int in_flight) {
    RingCursor back = front_;
    RingCursor landed = front_;
#pragma unroll 1
    for (int i = 0; i < min(count, stages_); ++i) {
      if (i >= in_flight) {
        ptx::AwaitPhase(Barrier(landed), landed.parity);
        landed.Advance(stages_);
      }
      Fetch(back, source.Next());
      back.Advance(stages_);
    }
    if constexpr (T::kHasCodebook) {
      if (awaits_codebook_) DeviceCodebook<F>::AwaitCopy(threads_);
      awaits_codebook_ = false;
    }
  }

  // Waits for the oldest tile and loads it into registers.
  BALLAST_DEVICE LaneSlabs<F> Front(int slabs) const {
    ptx::AwaitPhase(Barrier(front_), front_.parity);
    const uint8_t* tile = Stage(front_);
    return {{{tile, place_, 0, !T::kMayBeShort || place_.t < slabs},
             {tile, place_, 1, !T::kMayBeShort || place_.t + 4 < slabs}}};
  }

  // Drops the oldest tile, and if `more`, starts `next` on its way. The oldest must have been
  // multiplied: until then its loads may be pending, and nothing orders a bulk copy after them.
  BALLAST_DEVICE void Replace(TileBytes next, bool more) {
    __syncwarp();
    if (more) Fetch(front_, next);
    front_.Advance(stages_);
  }

 private:
  BALLAST_DEVICE uint8_t* Stage(RingCursor at) const { return tiles_ + at.stage * T::kLiveBytes; }
  BALLAST_DEVICE uint32_t Barrier(RingCursor at) const {
    return barriers_ + at.stage * kBarrierBytes;
  }

  BALLAST_DEVICE void Fetch(RingCursor at, TileBytes tile) const {
    const uint32_t target = ptx::SharedAddress(Stage(at));
#ifdef BALLAST_HAS_BULK_COPY
    if (ptx::ElectOne()) {
      ptx::ArriveExpecting(Barrier(at), tile.size);
      ptx::CopyBulkOnce(target, tile.data, tile.size, Barrier(at));
    }
#else
#pragma unroll
    for (int start = 0; start < T::kLiveBytes; start += 16 * kWarpSize) {
      const int offset = start + 16 * LaneIndex();
      if (offset < tile.size) ptx::CopyAsync(target + offset, tile.data + offset);
    }
    ptx::ArriveAfterCopies(Barrier(at));
#endif
  }

  uint8_t* tiles_;
  uint32_t barriers_;
  int stages_;
  int threads_;
  LanePlace<F> place_;
  RingCursor front_;
  bool awaits_codebook_ = true;
};

}  // namespace ballast::kernels::cuda
