// NVFP4: 64 values, scale * code. Each run of 16 has an unsigned E4M3 float as its scale, and eight
// bytes of E2M1 codes (see MXFP4): the low nibbles first, then the high ones.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/mxfp4.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct NVFP4 : Format<NVFP4> {
  static constexpr DType kDType = DType::kNVFP4;

  struct Block {
    uint8_t scales[4];
    uint8_t codes[32];
  };

  // Half of an E4M3 number. In GGUF the top bit is ignored, and 0x7f (E4M3's NaN) is zero.
  static BALLAST_HOST_DEVICE float HalfScale(uint8_t bits) {
    if (bits == 0x7f) return 0;
    const int exponent = Bits(bits, 3, 4);
    const int mantissa = Bits(bits, 0, 3);
    return static_cast<float>(exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1)) *
           0x1p-10F;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes codes = Codes::FromOctets([&](int j) {
      return LoadUnaligned<uint64_t>(block.codes + 16 * group + j / 2 * 8) >> (j % 2 * 4) &
             kEveryByte * 15;
    });
    return {MXFP4::Doubled(codes),
            {HalfScale(block.scales[2 * group]), HalfScale(block.scales[2 * group + 1])}};
  }

  static constexpr Tiling kTiling = {
      .code_bits = 4, .coding = Coding::kE2M1, .scaling = Scaling::kE4M3, .runs = 2};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value / 16 * 8 + value % 8, value / 8 % 2 * 4 + bit);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, scales) + 2 * group, bit);
  }
};
static_assert(kHasDeclaredSize<NVFP4>);

}  // namespace ballast::kernels::formats
