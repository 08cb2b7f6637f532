// Q8_1: Q8_0, and the sum of the block's values, which decoding does not use.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q8_1 : Format<Q8_1> {
  static constexpr DType kDType = DType::kQ8_1;

  struct Block {
    Half scale;
    Half sum;
    int8_t codes[32];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int /*group*/) {
    return {LoadUnaligned<Codes>(block.codes), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {
      .code_bits = 8, .sum_bits = 16, .sums_at = offsetof(Block, sum)};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};
static_assert(kHasDeclaredSize<Q8_1>);

}  // namespace ballast::kernels::formats
