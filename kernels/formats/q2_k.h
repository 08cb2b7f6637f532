// Q2_K: 256 values, (scale * step) * code - min_scale * min. Each run of 16 values has a byte of
// `steps`: its step in the low nibble and its min in the high one.
//
// Codes have 2 bits. Four groups share 32 bytes, value i in byte i, the first group in the lowest
// bits.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q2_K : Format<Q2_K> {
  static constexpr DType kDType = DType::kQ2_K;

  struct Block {
    uint8_t steps[16];
    uint8_t codes[64];
    Half scale;
    Half min_scale;
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const int first = block.steps[2 * group];
    const int second = block.steps[2 * group + 1];
    return {Codes::FromField(block.codes + group / 4 * 32, group % 4 * 2, 2),
            {Times(block.scale, first & 15), Times(block.scale, second & 15)},
            {-Times(block.min_scale, first >> 4), -Times(block.min_scale, second >> 4)}};
  }

  static constexpr Tiling kTiling = {.code_bits = 2,
                                     .scaling = Scaling::kSteps,
                                     .has_offset = true,
                                     .runs = 2,
                                     .step_bits = 4,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return FieldBit(offsetof(Block, codes), 2, value, bit);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps) + 2 * group, bit);
  }
};
static_assert(kHasDeclaredSize<Q2_K>);

}  // namespace ballast::kernels::formats
