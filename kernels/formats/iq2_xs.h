// IQ2_XS: IQ2_XXS with a codebook of 512 entries, and a step for each 16 values.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ2_XS : Format<IQ2_XS> {
  static constexpr DType kDType = DType::kIQ2_XS;

  struct Block {
    Half scale;
    uint16_t octets[32];  // A 9-bit index, then seven signs.
    uint8_t steps[8];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes codes = Codes::FromOctets([&](int j) {
      const uint32_t word = block.octets[4 * group + j];
      return WithSigns(Iq2XsCodebook(Bits(word, 0, 9)), WithEvenParity(Bits(word, 9, 7)));
    });
    return {codes, Iq2Scales(block.scale, block.steps[group])};
  }

  static constexpr const auto& kCodebook = kIq2XsCodebook;
  static constexpr Tiling kTiling = {
      .code_bits = 2,
      .coding = Coding::kCodebook,
      .scaling = Scaling::kSteps,
      .runs = 2,
      .step_bits = 4,
      .block_scale_at = offsetof(Block, scale),
      .codebook = {.entry_levels = {8, 25, 43}, .index_bits = 9, .signs = 7, .unit_bits = 3}};

  static constexpr int IndexBit(int index, int bit) {
    return BitAt(offsetof(Block, octets), 16 * index + bit);
  }

  static constexpr int SignBit(int octet, int value) {
    return BitAt(offsetof(Block, octets), 16 * octet + 9 + value);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, steps) + group, bit);
  }
};
static_assert(kHasDeclaredSize<IQ2_XS>);

}  // namespace ballast::kernels::formats
