// INT4_G32F: 32 codes of 4 bits, an F32 scale and a zero.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct INT4_G32F : ScaledInt4<INT4_G32F, 32> {
  static constexpr DType kDType = DType::kINT4_G32F;
};
static_assert(kHasDeclaredSize<INT4_G32F>);

}  // namespace ballast::kernels::formats
