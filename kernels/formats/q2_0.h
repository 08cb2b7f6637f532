// Q2_0: 64 values, scale * (code - 1). A byte holds four consecutive 2-bit codes, lowest first.
#pragma once

#include "kernels/formats/group.h"

namespace ballast::kernels::formats {

struct Q2_0 : Format<Q2_0> {
  static constexpr DType kDType = DType::kQ2_0;

  struct Block {
    Half scale;
    uint8_t codes[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes codes =
        Codes::FromEach([&](int i) { return Bits(block.codes[8 * group + i / 4], i % 4 * 2, 2); });
    return {codes.Minus(1), ToFloat(block.scale)};
  }
};
static_assert(kHasDeclaredSize<Q2_0>);

}  // namespace ballast::kernels::formats
