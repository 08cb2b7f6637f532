// IQ2_XXS: 256 values, scale * (2 * step + 1) / 8 * sign * magnitude. A byte picks eight magnitudes
// from a codebook, and seven bits give their signs. Each group has a 4-bit step.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ2_XXS : Format<IQ2_XXS> {
  static constexpr DType kDType = DType::kIQ2_XXS;

  struct Block {
    Half scale;
    struct {
      uint8_t indices[4];
      uint8_t signs_and_step[4];  // From bit 0: four times seven signs, then the step.
    } groups[8];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const auto word = LoadUnaligned<uint32_t>(block.groups[group].signs_and_step);
    const Codes codes = Codes::FromOctets([&](int j) {
      return WithSigns(Iq2XxsCodebook(block.groups[group].indices[j]),
                       WithEvenParity(Bits(word, 7 * j, 7)));
    });
    return {codes, OddMultiple(block.scale, Bits(word, 28, 4)) / 8};
  }

  static constexpr const auto& kCodebook = kIq2XxsCodebook;
  static constexpr Tiling kTiling = {
      .code_bits = 2,
      .coding = Coding::kCodebook,
      .scaling = Scaling::kSteps,
      .step_bits = 4,
      .block_scale_at = offsetof(Block, scale),
      .codebook = {.entry_levels = {8, 25, 43}, .signs = 7, .unit_bits = 3}};

  static constexpr int IndexBit(int index, int bit) {
    return BitAt(offsetof(Block, groups) + index / 4 * 8 + index % 4, bit);
  }

  static constexpr int SignBit(int octet, int value) {
    return BitAt(offsetof(Block, groups) + octet / 4 * 8 + 4, octet % 4 * 7 + value);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, groups) + 8 * group + 4, 28 + bit);
  }
};
static_assert(kHasDeclaredSize<IQ2_XXS>);

}  // namespace ballast::kernels::formats
