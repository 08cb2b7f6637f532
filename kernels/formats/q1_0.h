// Q1_0: 128 values of one bit each, lowest first: scale if it is set, and -scale if not.
#pragma once

#include "kernels/formats/group.h"

namespace ballast::kernels::formats {

struct Q1_0 : Format<Q1_0> {
  static constexpr DType kDType = DType::kQ1_0;

  struct Block {
    Half scale;
    uint8_t bits[16];
  };

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    const Codes doubled = Codes{}.WithHighBits(Codes::FromBits(block.bits + 4 * group), 1);
    return {doubled.Minus(1), ToFloat(block.scale)};
  }
};
static_assert(kHasDeclaredSize<Q1_0>);

}  // namespace ballast::kernels::formats
