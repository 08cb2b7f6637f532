// IQ3_S: 256 values, scale * (2 * step + 1) * sign * magnitude. A 9-bit index picks four magnitudes
// from a codebook. Every value has a stored sign, and each group a 4-bit step.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ3_S : Format<IQ3_S> {
  static constexpr DType kDType = DType::kIQ3_S;

  struct Block {
    Half scale;
    uint8_t indices[64];  // The low eight bits.
    uint8_t high[8];      // The top bit of each index.
    uint8_t signs[32];
    uint8_t steps[4];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const auto quartet = [&](int q) {
      return Iq3SCodebook(block.indices[8 * group + q] | Bits(block.high[group], q, 1) << 8);
    };
    const Codes codes = Codes::FromOctets([&](int j) {
      return WithSigns(JoinQuartets(quartet(2 * j), quartet(2 * j + 1)),
                       block.signs[4 * group + j]);
    });
    return {codes, OddMultiple(block.scale, Bits(block.steps[group / 2], group % 2 * 4, 4))};
  }

  static constexpr const auto& kCodebook = kIq3SCodebook;
  static constexpr Tiling kTiling = {.code_bits = 3,
                                     .coding = Coding::kCodebook,
                                     .scaling = Scaling::kSteps,
                                     .step_bits = 4,
                                     .block_scale_at = offsetof(Block, scale),
                                     .codebook = {.entry_values = 4, .index_bits = 9, .signs = 8}};

  static constexpr int IndexBit(int index, int bit) {
    if (bit < 8) return BitAt(offsetof(Block, indices) + index, bit);
    return BitAt(offsetof(Block, high), index);
  }

  static constexpr int SignBit(int octet, int value) {
    return BitAt(offsetof(Block, signs) + octet, value);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps), 4 * group + bit);
  }
};
static_assert(kHasDeclaredSize<IQ3_S>);

}  // namespace ballast::kernels::formats
