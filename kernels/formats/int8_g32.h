// INT8_G32: 32 codes of 8 bits, an F32 scale and a zero.
#pragma once

#include "kernels/formats/scaled.h"

namespace ballast::kernels::formats {

struct INT8_G32 : ScaledInt8<INT8_G32, 32> {
  static constexpr DType kDType = DType::kINT8_G32;
};
static_assert(kHasDeclaredSize<INT8_G32>);

}  // namespace ballast::kernels::formats
