// How the rows of low-rank updates are divided among blocks, which only the device can work out.
//
// Rows lie in tiles of kRunRows. A *run* is adjacent rows of one tile that have the same adapters,
// and reads those once. There is a *slot* for each tile and for each sequence. A slot belongs to
// the run in which it starts, so a run of several sequences has as many slots to share its work.
#pragma once

#include <cstdint>

#include "kernels/common.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/low_rank.h"

namespace ballast::kernels::cuda {

inline constexpr int kRunRows = 8;
inline constexpr int kMaxUpdates = 3;  // Of one launch.
inline constexpr int kMostShrinkSplits = 8;
inline constexpr int kPieceBytes = 16;  // What a thread loads at once.

struct Run {
  int first = 0;
  int rows = 0;  // 0 if the slot has no work.
  int sequence = 0;
  int member = 0;  // Which of the run's slots this is.
  int members = 0;
};

// Of updates that have one x.
struct AdapterTables {
  const Adapter* adapters[kMaxUpdates];
  const int32_t* query_starts;
  const int32_t* token_sequences;
  int64_t stride;
  int updates;
  int m;
  int sequences;

  BALLAST_HOST_DEVICE int Tiles() const { return CeilDiv(m, kRunRows); }
  BALLAST_HOST_DEVICE int Slots() const { return Tiles() + sequences; }

  BALLAST_DEVICE Adapter Of(int update, int sequence) const {
    return adapters[update][sequence * stride];
  }

  // Whole warps call it.
  BALLAST_DEVICE Run RunOf(int slot) const {
    const int start = StartOf(slot);
    if (start < 0) return {};
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    const int place = start % kRunRows;
    const int sequence = SequenceOf(lane < kRunRows ? start - place + lane : m);
    const int before = __shfl_up_sync(kAllLanes, sequence, 1);
    const bool has_slot = lane == 0 || sequence != before;
    const bool breaks = lane == 0 || sequence < 0 || (has_slot && !AreAlike(sequence, before));
    const unsigned slots = __ballot_sync(kAllLanes, has_slot);
    const unsigned starts = __ballot_sync(kAllLanes, breaks);
    const int own = __shfl_sync(kAllLanes, sequence, place);
    if (own < 0) return {};

    const int first = kWarpSize - 1 - __clz(starts & ((2U << place) - 1));
    const int end = place + __ffs(starts >> (place + 1));
    const auto slots_before = [&](int row) { return __popc((slots & ((1U << row) - 1)) >> first); };
    return {start - place + first, end - first, own, slots_before(place), slots_before(end)};
  }

 private:
  // Negative for a sequence that is empty, or that starts where a tile's slot does.
  BALLAST_DEVICE int StartOf(int slot) const {
    if (slot < Tiles()) return slot * kRunRows;
    const int sequence = slot - Tiles();
    const int start = query_starts != nullptr ? query_starts[sequence] : sequence;
    const bool empty = query_starts != nullptr && query_starts[sequence + 1] == start;
    return empty || start % kRunRows == 0 ? -1 : start;
  }

  BALLAST_DEVICE int SequenceOf(int row) const {
    if (row >= m) return -1;
    return token_sequences != nullptr ? token_sequences[row] : row;
  }

  BALLAST_DEVICE bool AreAlike(int one, int other) const {
    bool alike = other >= 0;
    for (int update = 0; alike && update < updates; ++update) {
      alike = Of(update, one) == Of(update, other);
    }
    return alike;
  }
};

// Where x a^T lies between the two kernels: a row of kMaxAdapterRank for each split of k.
struct Shrunk {
  float* sums;
  int splits;
  int m;

  BALLAST_DEVICE float* Row(int update, int row, int split) const {
    return sums + ((int64_t{update} * m + row) * splits + split) * kMaxAdapterRank;
  }
};

BALLAST_DEVICE int ValueBytes(const Adapter& adapter) {
  return adapter.dtype == DType::kF32 ? 4 : 2;
}

}  // namespace ballast::kernels::cuda
