// The list of quantized formats. A new one takes a row in dtype.h, a header here (group.h says what
// it must provide), and an entry in the list.
#pragma once

#include <algorithm>

#include "kernels/dtype.h"
#include "kernels/formats/fp8_g128.h"
#include "kernels/formats/fp8_g32.h"
#include "kernels/formats/int4_g128.h"
#include "kernels/formats/int4_g32.h"
#include "kernels/formats/int4_g32f.h"
#include "kernels/formats/int8_g128.h"
#include "kernels/formats/int8_g32.h"
#include "kernels/formats/iq1_m.h"
#include "kernels/formats/iq1_s.h"
#include "kernels/formats/iq2_s.h"
#include "kernels/formats/iq2_xs.h"
#include "kernels/formats/iq2_xxs.h"
#include "kernels/formats/iq3_s.h"
#include "kernels/formats/iq3_xxs.h"
#include "kernels/formats/iq4_nl.h"
#include "kernels/formats/iq4_xs.h"
#include "kernels/formats/mxfp4.h"
#include "kernels/formats/nvfp4.h"
#include "kernels/formats/q1_0.h"
#include "kernels/formats/q2_0.h"
#include "kernels/formats/q2_k.h"
#include "kernels/formats/q3_k.h"
#include "kernels/formats/q4_0.h"
#include "kernels/formats/q4_1.h"
#include "kernels/formats/q4_k.h"
#include "kernels/formats/q5_0.h"
#include "kernels/formats/q5_1.h"
#include "kernels/formats/q5_k.h"
#include "kernels/formats/q6_k.h"
#include "kernels/formats/q8_0.h"
#include "kernels/formats/q8_1.h"
#include "kernels/formats/q8_k.h"
#include "kernels/formats/tq1_0.h"
#include "kernels/formats/tq2_0.h"

namespace ballast::kernels::formats {

template <class... Formats>
struct List {
  static constexpr bool Contains(DType dtype) { return ((Formats::kDType == dtype) || ...); }
};

using All =
    List<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS,
         MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, NVFP4, Q1_0,
         Q2_0, FP8_G32, FP8_G128, INT8_G32, INT8_G128, INT4_G32, INT4_G32F, INT4_G128>;

static_assert(std::ranges::all_of(kDTypes, [](const DTypeInfo& info) {
  return All::Contains(info.dtype) == IsQuantized(info.dtype);
}));

// Returns function(F{}) for the format F of `dtype`, which the list contains.
template <class Function, class First, class... Rest>
auto WithFormat(List<First, Rest...> /*list*/, DType dtype, Function&& function) {
  if constexpr (sizeof...(Rest) > 0) {
    if (dtype != First::kDType) return WithFormat(List<Rest...>{}, dtype, function);
  }
  return function(First{});
}

// The same for any `dtype` that IsQuantized().
template <class Function>
auto WithFormat(DType dtype, Function&& function) {
  return WithFormat(All{}, dtype, function);
}

}  // namespace ballast::kernels::formats
