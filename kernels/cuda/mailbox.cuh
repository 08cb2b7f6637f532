// How the blocks of one launch hand each other partial sums, in one trip through L2.
//
// A slot holds four floats. Each word is its own flag, since an empty one has the bits of a NaN
// that is never sent. So a sender needs no fence and no counter, and a receiver reads until all its
// words have come. It empties them again, which leaves the context's mailbox empty between
// launches.
//
// Every slot that is posted must be collected, once. A receiver spins, and nothing promises that
// the device has room for a whole grid: it may be shared, or divided. So a block collects only what
// ClaimShares() gives it, which is nothing unless every sender is running or has finished.
#pragma once

#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

inline constexpr uint32_t kEmptyWord = Context::kEmptyMailByte * 0x01010101U;

// Each of `members` blocks, at most kMostMembers, has a share of the collecting, and calls this
// from one thread. Returns a bit for each share that this block must collect. That is its own if
// all the others turn up soon. Otherwise it leaves its share to the last of them, and so frees its
// place.
//
// `roll` has a bit for each member that has come, and above those for each that has left. It starts
// and ends as zero.
BALLAST_DEVICE uint32_t ClaimShares(uint32_t* roll, int member, int members) {
  constexpr int kPatience = 128;  // Trips to L2.
  const uint32_t own = 1U << member;
  const uint32_t all = (1U << members) - 1;
  uint32_t seen = atomicOr(roll, own) | own;
  if ((seen & all) == all) {
    atomicExch(roll, 0);
    return own | seen >> kMostMembers;
  }
  for (int trip = 0; seen != 0 && (seen & all) != all; ++trip) {
    const uint32_t before = seen;
    const bool leaving = trip >= kPatience;
    seen = leaving ? atomicCAS(roll, before, before | own << kMostMembers)
                   : *static_cast<volatile uint32_t*>(roll);
    if (leaving && seen == before) return 0;
  }
  return own;
}

BALLAST_DEVICE void Post(MailSlot* slot, float4 values) {
  const auto word = [](float value) { return min(__float_as_uint(value), kEmptyWord - 1); };
  ptx::StoreCoherent(slot, {word(values.x), word(values.y), word(values.z), word(values.w)});
}

// Waits for the first `count` of the slots slot_at(0), slot_at(1) and so on, or for as many as
// `values` holds. Its other values are zeros.
template <int kMost, class SlotAt>
BALLAST_DEVICE void Collect(float4 (&values)[kMost], int count, SlotAt slot_at) {
  uint4 words[kMost];
  for (uint32_t highest = kEmptyWord; highest == kEmptyWord;) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) words[i] = i < count ? ptx::LoadCoherent(slot_at(i)) : uint4{};
    highest = 0;
#pragma unroll
    for (const uint4& four : words) {
      highest = max(max(highest, max(four.x, four.y)), max(four.z, four.w));
    }
  }
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    values[i] = reinterpret_cast<const float4&>(words[i]);
    if (i < count) ptx::StoreCoherent(slot_at(i), {kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord});
  }
}

}  // namespace ballast::kernels::cuda
