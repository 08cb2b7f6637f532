// INT4_G32: INT4_G32F in two bytes less, for a scale that is an F16 or a BF16.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct INT4_G32 : Format<INT4_G32> {
  static constexpr DType kDType = DType::kINT4_G32;

  struct Block {
    uint8_t codes[16];
    ShortScale scale;
  };

  static Block Encode(const uint8_t* codes, float scale, int zero) {
    Block block = {.scale = ShortScale(scale, zero)};
    StoreNibbles(codes, block.codes);
    return block;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {Codes::FromNibbles(block.codes).Minus(block.scale.Zero()), block.scale.Value()};
  }

  static constexpr Tiling kTiling = {
      .code_bits = 4, .scaling = Scaling::kShortFloat, .has_zero = true};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), (bit + 8) % 24);
  }
};
static_assert(kHasDeclaredSize<INT4_G32>);

}  // namespace ballast::kernels::formats
