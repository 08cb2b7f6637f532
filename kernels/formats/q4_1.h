// Q4_1: 32 values, scale * code + offset, with 4-bit codes laid out as in Q4_0.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q4_1 : Format<Q4_1> {
  static constexpr DType kDType = DType::kQ4_1;

  struct Block {
    Half scale;
    Half offset;
    uint8_t codes[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {Codes::FromNibbles(block.codes), ToFloat(block.scale), ToFloat(block.offset)};
  }

  static constexpr Tiling kTiling = {.code_bits = 4, .has_offset = true};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q4_1>);

}  // namespace ballast::kernels::formats
