// IQ3_XXS: 256 values, scale * (2 * step + 1) / 4 * sign * magnitude. A byte picks four magnitudes
// from a codebook. A group's signs and step are stored as in IQ2_XXS.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

struct IQ3_XXS : Format<IQ3_XXS> {
  static constexpr DType kDType = DType::kIQ3_XXS;

  struct Block {
    Half scale;
    uint8_t indices[64];
    uint8_t signs_and_step[8][4];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const auto word = LoadUnaligned<uint32_t>(block.signs_and_step[group]);
    const Codes codes = Codes::FromOctets([&](int j) {
      const uint8_t* pair = block.indices + 8 * group + 2 * j;
      return WithSigns(JoinQuartets(Iq3XxsCodebook(pair[0]), Iq3XxsCodebook(pair[1])),
                       WithEvenParity(Bits(word, 7 * j, 7)));
    });
    return {codes, OddMultiple(block.scale, Bits(word, 28, 4)) / 4};
  }

  static constexpr const auto& kCodebook = kIq3XxsCodebook;
  static constexpr Tiling kTiling = {.code_bits = 3,
                                     .coding = Coding::kCodebook,
                                     .scaling = Scaling::kSteps,
                                     .step_bits = 4,
                                     .block_scale_at = offsetof(Block, scale),
                                     .codebook = {.entry_values = 4, .signs = 7, .unit_bits = 2}};

  static constexpr int IndexBit(int index, int bit) {
    return BitAt(offsetof(Block, indices) + index, bit);
  }

  static constexpr int SignBit(int octet, int value) {
    return BitAt(offsetof(Block, signs_and_step) + octet / 4 * 4, octet % 4 * 7 + value);
  }

  static constexpr int ScaleBit(int group, int bit) {
    return BitAt(offsetof(Block, signs_and_step) + 4 * group, 28 + bit);
  }
};
static_assert(kHasDeclaredSize<IQ3_XXS>);

}  // namespace ballast::kernels::formats
