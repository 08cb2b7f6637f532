// The functions of functions.h for results of 16 bits. The library's log and pow take longer than
// such values do to cross memory, so these two keep only the digits that the result has room for.
#pragma once

#include <numbers>

#include "kernels/functions.h"

namespace ballast::kernels::cuda {

// Within 4e-6, relatively. Near 1 the instruction's error is absolute, so a series takes over.
__device__ __forceinline__ float NarrowLog2(float x) {
  constexpr float kScale = std::numbers::log2e_v<float>;
  const float t = x - 1;
  const float series = t * Polynomial(t, -kScale / 4, kScale / 3, -kScale / 2, kScale);
  return fabsf(t) < 1.0F / 16 ? series : __log2f(x);
}

__device__ __forceinline__ float NarrowPow(float a, float b) {
  if (a > 0 && a < kInfinity && fabsf(b) < kInfinity) return exp2f(b * NarrowLog2(a));
  const bool is_one = b == 0 || a == 1 || (a == -1 && isinf(b));
  const float magnitude = is_one ? 1 : exp2f(b * NarrowLog2(fabsf(a)));
  const float clamped = fminf(fabsf(b), 0x1p24F);  // From there on, every float is even.
  const int whole = static_cast<int>(clamped);
  const float of_integer = (whole & 1) != 0 ? copysignf(magnitude, a) : magnitude;
  const float of_fraction = a < 0 && a > -kInfinity ? NAN : magnitude;
  return static_cast<float>(whole) == clamped ? of_integer : of_fraction;
}

template <Function kFunction>
__device__ __forceinline__ float ApplyNarrow(float a, float b) {
  if (kFunction == Function::kLog) return NarrowLog2(a) * std::numbers::ln2_v<float>;
  if (kFunction == Function::kPow) return NarrowPow(a, b);
  return Apply<kFunction>(a, b);
}

}  // namespace ballast::kernels::cuda
