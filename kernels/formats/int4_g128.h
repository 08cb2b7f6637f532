// INT4_G128: 128 codes of 4 bits, an F32 scale and a zero.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct INT4_G128 : ScaledInt4<INT4_G128, 128> {
  static constexpr DType kDType = DType::kINT4_G128;
};
static_assert(kHasDeclaredSize<INT4_G128>);

}  // namespace ballast::kernels::formats
