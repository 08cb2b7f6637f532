// Q4_K: 256 values, (scale * step) * code - min_scale * min, with a 6-bit step and min for each
// group.
//
// Codes have 4 bits. Two groups share 32 bytes, value i in byte i, the first group in the low
// nibbles.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct Q4_K : Format<Q4_K> {
  static constexpr DType kDType = DType::kQ4_K;

  // Groups 0-3 have the low six bits of a byte each. Groups 4-7 have a nibble of `rest`, and as
  // their top bits the two that are left in the byte of the group four before.
  struct Steps {
    uint8_t steps[4];
    uint8_t mins[4];
    uint8_t rest[4];  // A step's low nibble, and above it a min's.

    BALLAST_HOST_DEVICE int Step(int group) const {
      const int i = group % 4;
      return group < 4 ? steps[i] & 63 : (rest[i] & 15) | steps[i] >> 6 << 4;
    }

    BALLAST_HOST_DEVICE int Min(int group) const {
      const int i = group % 4;
      return group < 4 ? mins[i] & 63 : rest[i] >> 4 | mins[i] >> 6 << 4;
    }

    // Where a bit is of the twelve that a group's step and then its min have.
    static constexpr int Bit(int group, int bit) {
      const int field = bit / 6;
      const int own_byte = 4 * field + group % 4;
      bit %= 6;
      if (group < 4) return BitAt(own_byte, bit);
      return bit < 4 ? BitAt(offsetof(Steps, rest) + group % 4, 4 * field + bit)
                     : BitAt(own_byte, bit + 2);
    }
  };

  struct Block {
    Half scale;
    Half min_scale;
    Steps steps;
    uint8_t codes[128];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {Codes::FromField(block.codes + group / 2 * 32, group % 2 * 4, 4),
            Times(block.scale, block.steps.Step(group)),
            -Times(block.min_scale, block.steps.Min(group))};
  }

  static constexpr Tiling kTiling = {.code_bits = 4,
                                     .scaling = Scaling::kSteps,
                                     .has_offset = true,
                                     .step_bits = 6,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return FieldBit(offsetof(Block, codes), 4, value, bit);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps), Steps::Bit(group, bit));
  }
};
static_assert(kHasDeclaredSize<Q4_K>);

}  // namespace ballast::kernels::formats
