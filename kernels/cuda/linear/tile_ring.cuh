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

// The lane's place, for a block that has the format's codebook in shared memory.
template <class F>
BALLAST_DEVICE LanePlace<F> KeptPlace() {
  using T = Tile<F>;
  LanePlace<F> place(LaneIndex() / 4, LaneIndex() % 4, T::kHasCodebook);
  Keep(place.wide_codes);
  if (T::kWideWords < T::kCodeWords) Keep(place.narrow_codes);
  if (T::kScaleBits > 0) Keep(place.scales);
  if (T::kScaleBits == 12) Keep(place.scale_nibbles);
  if (T::kBlockScaleBits > 0) Keep(place.block_scales);
  if (T::kHasZeros) Keep(place.zeros);
  if (T::kMayBeShort) Keep(place.t);
  return place;
}

// From a tile in shared memory, which has so many `slabs`.
template <class F>
BALLAST_DEVICE LaneSlabs<F> LoadSlabs(const uint8_t* tile, const LanePlace<F>& place, int slabs) {
  return {{{tile, place, 0, !Tile<F>::kMayBeShort || place.t < slabs},
           {tile, place, 1, !Tile<F>::kMayBeShort || place.t + 4 < slabs}}};
}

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

// Comes before a warp's TileRing. It takes a while, so a kernel that must wait does this first.
BALLAST_DEVICE void InitRingBarriers(uint8_t* barriers, int stages) {
  const uint32_t barrier =
      ptx::SharedAddress(barriers) + (WarpIndex() * stages + LaneIndex()) * kBarrierBytes;
#ifdef BALLAST_HAS_BULK_COPY
  if (LaneIndex() < stages) ptx::InitBarrier(barrier, 1);
  ptx::FenceAsyncProxy();
#else
  if (LaneIndex() < stages) ptx::InitBarrier(barrier, kWarpSize);
#endif
  __syncwarp();
}

template <class F>
class TileRing {
  using T = Tile<F>;

 public:
  // The warp's part of two arrays that have `stages` tiles and barriers for each warp.
  // The block's warps must all make a ring and fill it, since they bring the codebook too.
  BALLAST_DEVICE TileRing(uint8_t* tiles, uint8_t* barriers, int warp, int stages)
      : tiles_(tiles + warp * stages * T::kLiveBytes),
        barriers_(ptx::SharedAddress(barriers) + warp * stages * kBarrierBytes),
        stages_(stages),
        place_(KeptPlace<F>()) {
    if constexpr (T::kHasCodebook) DeviceCodebook<F>::StartCopy(kStreamThreads);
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
    if constexpr (T::kHasCodebook) DeviceCodebook<F>::AwaitCopy(kStreamThreads);
  }

  // Has L2 fetch the next `count` tiles of a source.
  template <class Source>
  static BALLAST_DEVICE void Prefetch([[maybe_unused]] Source source, [[maybe_unused]] int count) {
#ifdef BALLAST_HAS_BULK_COPY
#pragma unroll 1
    for (; count > 0; --count) {
      const TileBytes tile = source.Next();
      if (ptx::ElectOne()) ptx::PrefetchBulk(tile.data, tile.size);
    }
#endif
  }

  // Waits for the oldest tile and loads it into registers.
  BALLAST_DEVICE LaneSlabs<F> Front(int slabs) const {
    ptx::AwaitPhase(Barrier(front_), front_.parity);
    return LoadSlabs(Stage(front_), place_, slabs);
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
  LanePlace<F> place_;
  RingCursor front_;
};

}  // namespace ballast::kernels::cuda
