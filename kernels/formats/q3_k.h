// Q3_K: 256 values, scale * (step - 32) * (code - 4), with a 6-bit step for each run of 16.
//
// The low two bits of the codes are laid out as in Q2_K. Bit g of high[i] is the third bit of value
// i of group g.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q3_K : Format<Q3_K> {
  static constexpr DType kDType = DType::kQ3_K;

  struct Block {
    uint8_t high[32];
    uint8_t low[64];
    uint8_t steps_low[8];   // Runs 0-7 in the low nibbles, 8-15 in the high ones.
    uint8_t steps_high[4];  // Two bits a run: runs 0-3 in the lowest bits, and so on.
    Half scale;
  };

  static BALLAST_HOST_DEVICE int Step(const Block& block, int run) {
    const int low = Bits(block.steps_low[run % 8], run / 8 * 4, 4);
    return (low | Bits(block.steps_high[run % 4], run / 4 * 2, 2) << 4) - 32;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes low = Codes::FromField(block.low + group / 4 * 32, group % 4 * 2, 2);
    return {low.WithHighBits(Codes::FromField(block.high, group, 1), 2).Minus(4),
            {Times(block.scale, Step(block, 2 * group)),
             Times(block.scale, Step(block, 2 * group + 1))}};
  }

  static constexpr Tiling kTiling = {.code_bits = 3,
                                     .zero = 4,
                                     .scaling = Scaling::kSteps,
                                     .runs = 2,
                                     .step_bits = 6,
                                     .step_zero = 32,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return bit < 2 ? FieldBit(offsetof(Block, low), 2, value, bit)
                   : FieldBit(offsetof(Block, high), 1, value, 0);
  }

  static constexpr int ScaleBit(int group, int bit) {
    const int run = 2 * group + bit / 6;
    bit %= 6;
    return bit < 4 ? BitAt(offsetof(Block, steps_low) + run % 8, run / 8 * 4 + bit)
                   : BitAt(offsetof(Block, steps_high) + run % 4, run / 4 * 2 + bit - 4);
  }
};
static_assert(kHasDeclaredSize<Q3_K>);

}  // namespace ballast::kernels::formats
