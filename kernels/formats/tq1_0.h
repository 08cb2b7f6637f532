// TQ1_0: 256 values, scale * (digit - 1), with digits in base 3. A byte is a fraction of 256 whose
// first five ternary places (four in `tail`) are digits. Each array gives the first place of all
// its bytes, then the second, and so on.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct TQ1_0 : Format<TQ1_0> {
  static constexpr DType kDType = DType::kTQ1_0;

  struct Block {
    uint8_t head[32];    // Values 0-159.
    uint8_t middle[16];  // Values 160-239.
    uint8_t tail[4];     // Values 240-255.
    Half scale;
  };

  // Multiplying by 3 moves a fraction one place up, and a byte drops what passes the point.
  static BALLAST_HOST_DEVICE int Digit(uint8_t fraction, int place) {
    static constexpr uint8_t kPowersOfThree[] = {1, 3, 9, 27, 81};
    return static_cast<uint8_t>(fraction * kPowersOfThree[place]) * 3 >> 8;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes digits = Codes::FromEach([&](int i) {
      if (group < 5) return Digit(block.head[i], group);
      const int value = kGroupSize * (group - 5) + i;
      if (value < 80) return Digit(block.middle[i % 16], value / 16);
      return Digit(block.tail[i % 4], i % 16 / 4);
    });
    return {digits.Minus(1), ToFloat(block.scale)};
  }

  static constexpr Tiling kTiling = {.code_bits = 2,
                                     .zero = 1,
                                     .coding = Coding::kTernary,
                                     .scaling = Scaling::kSteps,
                                     .block_scale_at = offsetof(Block, scale)};
};
static_assert(kHasDeclaredSize<TQ1_0>);

}  // namespace ballast::kernels::formats
