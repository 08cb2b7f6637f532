// What the IQ1, IQ2 and IQ3 formats share. They store a run of eight values as an index into a
// codebook (two indices of four values in IQ3). IQ2 and IQ3 keep the signs apart.
#pragma once

#include <cstdint>

#include "kernels/formats/codebook_tables.h"
#include "kernels/formats/group.h"

namespace ballast::kernels::formats {

// Negates byte i of `magnitudes`, none of which is zero, where bit i of `signs` is set.
BALLAST_HOST_DEVICE uint64_t WithSigns(uint64_t magnitudes, int signs) {
  const uint64_t negative = BitsToBytes(static_cast<uint8_t>(signs));
  return (magnitudes ^ negative * 0xff) + negative;
}

// Seven stored signs, and an eighth that makes the number of negative values even.
BALLAST_HOST_DEVICE int WithEvenParity(int signs) {
  const int odd = static_cast<int>(BitsToBytes(static_cast<uint8_t>(signs)) * kEveryByte >> 56 & 1);
  return signs | odd << 7;
}

BALLAST_HOST_DEVICE uint64_t JoinQuartets(uint32_t first, uint32_t second) {
  return first | uint64_t{second} << 32;
}

// A stored step s stands for the multiple 2s + 1 of the block's scale.
BALLAST_HOST_DEVICE float OddMultiple(Half scale, int step) { return Times(scale, 2 * step + 1); }

// The scales of an IQ2 group whose halves have a nibble each of `steps`.
BALLAST_HOST_DEVICE Halves Iq2Scales(Half scale, uint8_t steps) {
  return {OddMultiple(scale, steps & 15) / 8, OddMultiple(scale, steps >> 4) / 8};
}

// IQ1's values are a ternary digit plus or minus 1/8. This gives them in eighths, from a codebook
// entry of digits 0, 1 and 2.
BALLAST_HOST_DEVICE uint64_t Iq1Eighths(int index, bool minus) {
  return (Iq1Codebook(index) * 8 + kEveryByte * (128 - (minus ? 9 : 7))) ^ kEveryByte * 128;
}

}  // namespace ballast::kernels::formats
