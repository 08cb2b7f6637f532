// FP8_G32: 32 E4M3 codes and an F32 scale.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct FP8_G32 : ScaledFp8<FP8_G32, 32> {
  static constexpr DType kDType = DType::kFP8_G32;
};
static_assert(kHasDeclaredSize<FP8_G32>);

}  // namespace ballast::kernels::formats
