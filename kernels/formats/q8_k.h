// Q8_K: 256 values, scale * code, with an F32 scale and a signed byte for each code. The sums of
// each 16 codes follow, which decoding does not use.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q8_K : Format<Q8_K> {
  static constexpr DType kDType = DType::kQ8_K;

  struct Block {
    float scale;
    int8_t codes[256];
    int16_t sums[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {LoadUnaligned<Codes>(block.codes + kGroupSize * group), block.scale};
  }

  static constexpr Tiling kTiling = {.code_bits = 8,
                                     .scaling = Scaling::kBlockFloat,
                                     .block_scale_at = offsetof(Block, scale),
                                     .sum_bits = 32,
                                     .sums_at = offsetof(Block, sums)};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value, bit);
  }
};
static_assert(kHasDeclaredSize<Q8_K>);

}  // namespace ballast::kernels::formats
