// Q4_0: 32 values, scale * (code - 8). Byte i holds the 4-bit code of value i in its low nibble and
// that of value i + 16 in its high one.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q4_0 : Format<Q4_0> {
  static constexpr DType kDType = DType::kQ4_0;

  struct Block {
    Half scale;
    uint8_t codes[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {Codes::FromNibbles(block.codes).Minus(8), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 4, .zero = 8};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q4_0>);

}  // namespace ballast::kernels::formats
