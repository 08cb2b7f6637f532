// IQ2_S: IQ2_XS with a codebook of 1024 entries, and a stored sign for every value.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ2_S : Format<IQ2_S> {
  static constexpr DType kDType = DType::kIQ2_S;

  struct Block {
    Half scale;
    uint8_t indices[32];  // The low eight bits.
    uint8_t signs[32];
    uint8_t high[8];  // The top two bits of each index.
    uint8_t steps[8];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes codes = Codes::FromOctets([&](int j) {
      const int index = block.indices[4 * group + j] | Bits(block.high[group], 2 * j, 2) << 8;
      return WithSigns(Iq2SCodebook(index), block.signs[4 * group + j]);
    });
    return {codes, Iq2Scales(block.scale, block.steps[group])};
  }

  static constexpr const auto& kCodebook = kIq2SCodebook;
  static constexpr Tiling kTiling = {
      .code_bits = 2,
      .coding = Coding::kCodebook,
      .scaling = Scaling::kSteps,
      .runs = 2,
      .step_bits = 4,
      .block_scale_at = offsetof(Block, scale),
      .codebook = {.entry_levels = {8, 25, 43}, .index_bits = 10, .signs = 8, .unit_bits = 3}};

  static constexpr int IndexBit(int index, int bit) {
    if (bit < 8) return BitAt(offsetof(Block, indices) + index, bit);
    return BitAt(offsetof(Block, high), 2 * index + bit - 8);
  }

  static constexpr int SignBit(int octet, int value) {
    return BitAt(offsetof(Block, signs) + octet, value);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps) + group, bit);
  }
};
static_assert(kHasDeclaredSize<IQ2_S>);

}  // namespace ballast::kernels::formats
