// IQ4_NL: 32 values, scale * level(code). The 4-bit codes are laid out as in Q4_0, and pick one of
// 16 levels that lie closer together near zero.
#pragma once

#include "kernels/formats/codebook_tables.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ4_NL : Format<IQ4_NL> {
  static constexpr DType kDType = DType::kIQ4_NL;

  struct Block {
    Half scale;
    uint8_t codes[16];
  };

  static BALLAST_HOST_DEVICE Codes Levels(const uint8_t* nibbles) {
    return Codes::FromNibbles(nibbles).Map([](int code) { return Iq4Level(code); });
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {Levels(block.codes), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 4, .coding = Coding::kLevels};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }

  static BALLAST_HOST_DEVICE int Level(int code) { return Iq4Level(code); }
};
static_assert(kHasDeclaredSize<IQ4_NL>);

}  // namespace ballast::kernels::formats
