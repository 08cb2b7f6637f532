// Q8_0: 32 values, scale * code, with a signed byte for each code.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q8_0 : Format<Q8_0> {
  static constexpr DType kDType = DType::kQ8_0;

  struct Block {
    Half scale;
    int8_t codes[32];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {LoadUnaligned<Codes>(block.codes), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 8};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q8_0>);

}  // namespace ballast::kernels::formats
