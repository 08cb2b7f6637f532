// How the blocks of one launch hand each other partial sums, in one trip through L2.
//
// A slot holds four floats. Each word is its own flag, since an empty one has the bits of a NaN
// that is never sent. So a sender needs no fence and no counter, and a receiver reads until all its
// words have come. It empties them again, which leaves the context's mailbox empty between
// launches.
//
// Every slot that is posted must be collected, once. A receiver spins, so the blocks that meet must
// run at the same time: they are neighbours in a grid that has at most a block a multiprocessor.
#pragma once

#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

inline constexpr uint32_t kEmptyWord = Context::kEmptyMailByte * 0x01010101U;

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
