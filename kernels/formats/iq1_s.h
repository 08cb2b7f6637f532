// IQ1_S: 256 values, scale * (2 * step + 1) * (digit + shift). An 11-bit index picks eight digits
// of -1, 0 or 1 from a codebook. Each group has a 3-bit step, and a shift of 1/8 or -1/8.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ1_S : Format<IQ1_S> {
  static constexpr DType kDType = DType::kIQ1_S;

  struct Block {
    Half scale;
    uint8_t indices[32];  // The low eight bits.
    uint16_t
        groups[8];  // From bit 0: the top three bits of four indices, the step, the shift's sign.
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const uint32_t word = block.groups[group];
    const Codes codes = Codes::FromOctets([&](int j) {
      const int index = block.indices[4 * group + j] | Bits(word, 3 * j, 3) << 8;
      return Iq1Eighths(index, Bits(word, 15, 1) != 0);
    });
    return {codes, OddMultiple(block.scale, Bits(word, 12, 3)) / 8};
  }

  static constexpr const auto& kCodebook = kIq1Codebook;
  static constexpr Tiling kTiling = {
      .code_bits = 1,
      .coding = Coding::kCodebook,
      .scaling = Scaling::kSteps,
      .step_bits = 3,
      .block_scale_at = offsetof(Block, scale),
      .codebook = {.entry_levels = {0, 1, 2}, .index_bits = 11, .shifts = 1, .unit_bits = 3}};

  static constexpr int IndexBit(int index, int bit) {
    if (bit < 8) return BitAt(offsetof(Block, indices) + index, bit);
    return BitAt(offsetof(Block, groups) + index / 4 * 2, index % 4 * 3 + bit - 8);
  }

  static constexpr int ShiftBit(int shift) {
    return BitAt(offsetof(Block, groups) + 2 * shift, 15);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, groups) + 2 * group, 12 + bit);
  }
};
static_assert(kHasDeclaredSize<IQ1_S>);

}  // namespace ballast::kernels::formats
