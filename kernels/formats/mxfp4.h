// MXFP4: 32 values, 2^(exponent - 127) * code. A code is a 4-bit E2M1 float (a sign, and one of 0,
// 0.5, 1, 1.5, 2, 3, 4, 6), laid out as in Q4_0. In GGUF, exponent 255 is a number like the others.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct MXFP4 : Format<MXFP4> {
  static constexpr DType kDType = DType::kMXFP4;

  struct Block {
    uint8_t exponent;
    uint8_t codes[16];
  };

  // Twice the value of each E2M1 code, which makes it an integer.
  static BALLAST_HOST_DEVICE int Level(int code) {
    static constexpr int8_t kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return kLevels[code];
  }

  static BALLAST_HOST_DEVICE Codes Doubled(const Codes& codes) {
    return codes.Map([](int code) { return Level(code); });
  }

  // 2^(exponent - 128), which is subnormal for exponents 0 and 1.
  static BALLAST_HOST_DEVICE float HalfScale(uint32_t exponent) {
    const uint32_t bits = exponent >= 2 ? (exponent - 1) << 23 : 1U << (21 + exponent);
    return LoadUnaligned<float>(&bits);
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {Doubled(Codes::FromNibbles(block.codes)), HalfScale(block.exponent)};
  }

  static constexpr Tiling kTiling = {
      .code_bits = 4, .coding = Coding::kE2M1, .scaling = Scaling::kPowerOfTwo};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, exponent), bit);
  }
};
static_assert(kHasDeclaredSize<MXFP4>);

}  // namespace ballast::kernels::formats
