// Q5_K: Q4_K with 5-bit codes. Bit g of high[i] is the fifth bit of value i of group g.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/q4_k.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q5_K : Format<Q5_K> {
  static constexpr DType kDType = DType::kQ5_K;

  struct Block {
    Half scale;
    Half min_scale;
    Q4_K::Steps steps;
    uint8_t high[32];
    uint8_t low[128];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes low = Codes::FromField(block.low + group / 2 * 32, group % 2 * 4, 4);
    return {low.WithHighBits(Codes::FromField(block.high, group, 1), 4),
            Times(block.scale, block.steps.Step(group)),
            -Times(block.min_scale, block.steps.Min(group))};
  }

  static constexpr Tiling kTiling = {.code_bits = 5,
                                     .scaling = Scaling::kSteps,
                                     .has_offset = true,
                                     .step_bits = 6,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return bit < 4 ? FieldBit(offsetof(Block, low), 4, value, bit)
                   : FieldBit(offsetof(Block, high), 1, value, 0);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps), Q4_K::Steps::Bit(group, bit));
  }
};
static_assert(kHasDeclaredSize<Q5_K>);

}  // namespace ballast::kernels::formats
