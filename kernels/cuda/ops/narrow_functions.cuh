// The functions of functions.h for results of 16 bits. The library's log and pow take longer than
// such values do to cross memory, so these keep only the digits that the result has room for.
#pragma once

#include <numbers>

#include "kernels/cuda/ptx.cuh"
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

// In half the instructions. The polynomial is a fit to log2 of the normal distribution's tail,
// which it gives within 2e-5 up to 2 deviations, and within 1.2e-4 up to 6. It falls as far as 13.
__device__ __forceinline__ float NarrowGelu(float x) {
  const float t = fminf(fabsf(x), 13);
  const float tail = ptx::Exp2(Polynomial(t, 2.7571177e-5F, -6.9116958e-4F, 7.7133114e-3F,
                                          -0.052694779F, -0.45935142F, -1.1510344F, -1.0000036F));
  return ptx::MaxOrNan(x, 0) - t * tail;
}

// For the sums of a product of 16-bit floats, whose own bound is looser than an Elementwise's.
template <Function kFunction>
__device__ __forceinline__ float ApplyInProduct(float a, float b) {
  if (kFunction == Function::kGelu) return NarrowGelu(a);
  if (kFunction == Function::kGeGlu) return NarrowGelu(a) * b;
  return Apply<kFunction>(a, b);
}

}  // namespace ballast::kernels::cuda
