// Q5_0: 32 values, scale * (code - 16). The low four bits of the codes are laid out as in Q4_0, and
// bit i of `high` is the fifth bit of code i.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q5_0 : Format<Q5_0> {
  static constexpr DType kDType = DType::kQ5_0;

  struct Block {
    Half scale;
    uint8_t high[4];
    uint8_t low[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    const Codes codes = Codes::FromNibbles(block.low).WithHighBits(Codes::FromBits(block.high), 4);
    return {codes.Minus(16), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 5, .zero = 16};

  static constexpr int CodeBit(int value, int bit) {
    return bit < 4 ? NibbleBit(offsetof(Block, low), value, bit)
                   : BitAt(offsetof(Block, high), value);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q5_0>);

}  // namespace ballast::kernels::formats
