// IQ3_XXS: 256 values, scale * (2 * step + 1) / 4 * sign * magnitude. A byte picks four magnitudes
// from a codebook. A group's signs and step are stored as in IQ2_XXS.
#pragma once

#include "kernels/formats/codebook.h"
#include "kernels/formats/group.h"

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
};
static_assert(kHasDeclaredSize<IQ3_XXS>);

}  // namespace ballast::kernels::formats
