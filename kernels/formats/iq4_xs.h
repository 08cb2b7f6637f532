// IQ4_XS: 256 values, scale * (step - 32) * level(code). Each group has a 6-bit step, and 16 bytes
// of codes as in IQ4_NL.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/iq4_nl.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ4_XS : Format<IQ4_XS> {
  static constexpr DType kDType = DType::kIQ4_XS;

  struct Block {
    Half scale;
    uint16_t steps_high;   // Two bits a group.
    uint8_t steps_low[4];  // A nibble a group.
    uint8_t codes[128];
  };

  static BALLAST_HOST_DEVICE int Step(const Block& block, int group) {
    const int low = Bits(block.steps_low[group / 2], group % 2 * 4, 4);
    return (low | Bits(block.steps_high, 2 * group, 2) << 4) - 32;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {IQ4_NL::Levels(block.codes + 16 * group), Times(block.scale, Step(block, group))};
  }

  static constexpr Tiling kTiling = {.code_bits = 4,
                                     .coding = Coding::kLevels,
                                     .scaling = Scaling::kSteps,
                                     .step_bits = 6,
                                     .step_zero = 32,
                                     .block_scale_at = offsetof(Block, scale)};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return bit < 4 ? BitAt(offsetof(Block, steps_low), 4 * group + bit)
                   : BitAt(offsetof(Block, steps_high), 2 * group + bit - 4);
  }

  static BALLAST_HOST_DEVICE int Level(int code) { return Iq4Level(code); }
};
static_assert(kHasDeclaredSize<IQ4_XS>);

}  // namespace ballast::kernels::formats
