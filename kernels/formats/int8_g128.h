// INT8_G128: 128 codes of 8 bits, an F32 scale and a zero.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct INT8_G128 : ScaledInt8<INT8_G128, 128> {
  static constexpr DType kDType = DType::kINT8_G128;
};
static_assert(kHasDeclaredSize<INT8_G128>);

}  // namespace ballast::kernels::formats
