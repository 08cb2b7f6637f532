// IQ1_M: IQ1_S with a step for each 16 values and a shift for each eight. The block's F16 scale has
// no field: it is scattered over the top nibbles of `steps`, lowest first.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ1_M : Format<IQ1_M> {
  static constexpr DType kDType = DType::kIQ1_M;

  struct Block {
    uint8_t indices[32];  // The low eight bits.
    uint8_t high[16];     // A nibble an index: its top three bits, then the shift's sign.
    uint16_t steps[4];    // Four steps of three bits, then a nibble of the scale.
  };

  static BALLAST_HOST_DEVICE Half Scale(const Block& block) {
    Half scale{};
    for (int i = 0; i < 4; ++i) scale.bits |= Bits(block.steps[i], 12, 4) << 4 * i;
    return scale;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes codes = Codes::FromOctets([&](int j) {
      const int high = Bits(block.high[2 * group + j / 2], j % 2 * 4, 4);
      return Iq1Eighths(block.indices[4 * group + j] | (high & 7) << 8, high >= 8);
    });
    const Half scale = Scale(block);
    const int steps = Bits(block.steps[group / 2], group % 2 * 6, 6);
    return {codes, {OddMultiple(scale, steps & 7) / 8, OddMultiple(scale, steps >> 3) / 8}};
  }

  static constexpr const auto& kCodebook = kIq1Codebook;
  static constexpr Tiling kTiling = {
      .code_bits = 1,
      .coding = Coding::kCodebook,
      .scaling = Scaling::kScatteredSteps,
      .runs = 2,
      .step_bits = 3,
      .block_scale_at = offsetof(Block, steps),
      .codebook = {.entry_levels = {0, 1, 2}, .index_bits = 11, .shifts = 4, .unit_bits = 3}};

  static constexpr int IndexBit(int index, int bit) {
    if (bit < 8) return BitAt(offsetof(Block, indices) + index, bit);
    return BitAt(offsetof(Block, high), 4 * index + bit - 8);
  }

  static constexpr int ShiftBit(int shift) { return BitAt(offsetof(Block, high), 4 * shift + 3); }
};
static_assert(kHasDeclaredSize<IQ1_M>);

}  // namespace ballast::kernels::formats
