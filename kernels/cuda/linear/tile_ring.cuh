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

template <class F>
class TileRing {
  using T = Tile<F>;

 public:
  // The warp's part of two arrays that have `stages` tiles and barriers for each warp.
  BALLAST_DEVICE TileRing(uint8_t* tiles, uint8_t* barriers, int warp, int stages)
      : tiles_(tiles + warp * stages * T::kLiveBytes),
        barriers_(ptx::SharedAddress(barriers) + warp * stages * kBarrierBytes),
        stages_(stages) {
    const uint32_t barrier = barriers_ + LaneIndex() * kBarrierBytes;
#ifdef BALLAST_HAS_BULK_COPY
    if (LaneIndex() < stages) ptx::InitBarrier(barrier, 1);
    ptx::FenceAsyncProxy();
#else
    if (LaneIndex() < stages) ptx::InitBarrier(barrier, kWarpSize);
#endif
    __syncwarp();
  }

  // There must be fewer than `stages` tiles in the ring, and those that were popped must have been
  // multiplied: until then their loads may be pending, and nothing orders a bulk copy after them.
  BALLAST_DEVICE void Push(const uint8_t* tile, int slabs) {
    __syncwarp();
    const uint32_t target = ptx::SharedAddress(tiles_) + back_.stage * T::kLiveBytes;
    const uint32_t barrier = barriers_ + back_.stage * kBarrierBytes;
    const int bytes = slabs * T::kSlabLiveBytes;
#ifdef BALLAST_HAS_BULK_COPY
    if (ptx::ElectOne()) {
      ptx::ArriveExpecting(barrier, bytes);
      ptx::CopyBulk(target, tile, bytes, barrier);
    }
#else
#pragma unroll
    for (int start = 0; start < T::kLiveBytes; start += 16 * kWarpSize) {
      const int at = start + 16 * LaneIndex();
      if (at < bytes) ptx::CopyAsync(target + at, tile + at);
    }
    ptx::ArriveAfterCopies(barrier);
#endif
    back_.Advance(stages_);
  }

  // Waits for the oldest tile and moves it into registers.
  BALLAST_DEVICE LaneSlabs<F> Pop(int slabs) {
    ptx::AwaitPhase(barriers_ + front_.stage * kBarrierBytes, front_.parity);
    const LaneSlabs<F> tile(tiles_ + front_.stage * T::kLiveBytes, slabs, LaneIndex());
    front_.Advance(stages_);
    return tile;
  }

 private:
  uint8_t* tiles_;
  uint32_t barriers_;
  int stages_;
  RingCursor front_;
  RingCursor back_;
};

}  // namespace ballast::kernels::cuda
