// Q6_K: 256 values, (scale * step) * (code - 32), with a signed byte as the step of each run of 16.
//
// Codes have 6 bits. Four groups share 64 bytes of `low`: the first two have the low nibbles, and
// the last two the high ones. The top two bits are laid out as Q2_K's codes are.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q6_K : Format<Q6_K> {
  static constexpr DType kDType = DType::kQ6_K;

  struct Block {
    uint8_t low[128];
    uint8_t high[64];
    int8_t steps[16];
    Half scale;
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const uint8_t* nibbles = block.low + group / 4 * 64 + group % 2 * 32;
    const Codes low = Codes::FromField(nibbles, group % 4 / 2 * 4, 4);
    const Codes high = Codes::FromField(block.high + group / 4 * 32, group % 4 * 2, 2);
    return {low.WithHighBits(high, 4).Minus(32),
            {Times(block.scale, block.steps[2 * group]),
             Times(block.scale, block.steps[2 * group + 1])}};
  }

  static constexpr Tiling kTiling = {.code_bits = 6,
                                     .zero = 32,
                                     .scaling = Scaling::kSteps,
                                     .runs = 2,
                                     .step_bits = 8,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    if (bit >= 4) return FieldBit(offsetof(Block, high), 2, value, bit - 4);
    return BitAt(offsetof(Block, low) + value / 128 * 64 + value % 64, value / 64 % 2 * 4 + bit);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps) + 2 * group, bit);
  }
};
static_assert(kHasDeclaredSize<Q6_K>);

}  // namespace ballast::kernels::formats
