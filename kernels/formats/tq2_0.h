// TQ2_0: 256 values, scale * (code - 1), with 2-bit codes laid out as in Q2_K.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct TQ2_0 : Format<TQ2_0> {
  static constexpr DType kDType = DType::kTQ2_0;

  struct Block {
    uint8_t codes[64];
    Half scale;
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {Codes::FromField(block.codes + group / 4 * 32, group % 4 * 2, 2).Minus(1),
            ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 2,
                                     .zero = 1,
                                     .scaling = Scaling::kSteps,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return FieldBit(offsetof(Block, codes), 2, value, bit);
  }
};
static_assert(kHasDeclaredSize<TQ2_0>);

}  // namespace ballast::kernels::formats
