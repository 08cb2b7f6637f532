// A KV cache of type Q8_0. Each 32 values of a token's head share an F16 scale, and each value is a
// whole number from -127 to 127 times that. It is stored plus 128, as a byte.
//
// In a page, one head's keys, or its values, are
//
//   codes    [token][value]
//   scales   [value / 32][token]
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common.h"
#include "kernels/float16.h"
#include "kernels/ops.h"

namespace ballast::kernels::q8 {

inline constexpr int kBlock = 32;
inline constexpr int kLargest = 127;
inline constexpr int kZero = 128;

BALLAST_HOST_DEVICE constexpr int HeadBytes(int size) {
  return kPageTokens * (size + size / kBlock * static_cast<int>(sizeof(Half)));
}

// In bytes, from the start of a head of `size`.
BALLAST_HOST_DEVICE int CodeAt(int size, int slot, int column) { return slot * size + column; }
BALLAST_HOST_DEVICE int ScaleAt(int size, int slot, int column) {
  return kPageTokens * size +
         (column / kBlock * kPageTokens + slot) * static_cast<int>(sizeof(Half));
}

// Like std::max, but a NaN always wins, and so reaches the whole block.
BALLAST_HOST_DEVICE float Larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }

// Rounded up, so that no value is clipped, even where the scale is subnormal.
BALLAST_HOST_DEVICE Half ScaleFor(float largest_magnitude) {
  Half scale(largest_magnitude / kLargest);
  if (static_cast<float>(scale) * kLargest < largest_magnitude) ++scale.bits;
  return scale;
}

BALLAST_HOST_DEVICE uint8_t Encode(float value, Half scale) {
  const float code = rintf(value / static_cast<float>(scale));
  return static_cast<uint8_t>(std::isnan(code) ? kZero : kZero + static_cast<int>(code));
}

BALLAST_HOST_DEVICE float Decode(const uint8_t* head, int size, int slot, int column) {
  const Half scale = *reinterpret_cast<const Half*>(head + ScaleAt(size, slot, column));
  return static_cast<float>(head[CodeAt(size, slot, column)] - kZero) * static_cast<float>(scale);
}

}  // namespace ballast::kernels::q8
