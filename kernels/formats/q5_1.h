// Q5_1: 32 values, scale * code + offset, with 5-bit codes laid out as in Q5_0.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q5_1 : Format<Q5_1> {
  static constexpr DType kDType = DType::kQ5_1;

  struct Block {
    Half scale;
    Half offset;
    uint8_t high[4];
    uint8_t low[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    const Codes codes = Codes::FromNibbles(block.low).WithHighBits(Codes::FromBits(block.high), 4);
    return {codes, ToFloat(block.scale), ToFloat(block.offset)};
  }

  static constexpr Tiling kTiling = {.code_bits = 5, .has_offset = true};

  static constexpr int CodeBit(int value, int bit) {
    return bit < 4 ? NibbleBit(offsetof(Block, low), value, bit)
                   : BitAt(offsetof(Block, high), value);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q5_1>);

}  // namespace ballast::kernels::formats
