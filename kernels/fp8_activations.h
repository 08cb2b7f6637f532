// How a Linear with `fp8_activations` rounds x, the same on every device. A token is scaled so that
// its largest magnitude is E4M3's, and each value then goes to the nearest E4M3, or at a tie to the
// even one. A token with a NaN or an infinity gives nothing but NaN.
#pragma once

#include "kernels/common.h"

namespace ballast::kernels {

inline constexpr float kLargestE4M3 = 448;

struct TokenScale {
  // `peak` is the token's largest magnitude, or NaN if it has one.
  BALLAST_HOST_DEVICE explicit TokenScale(float peak) {
    constexpr float kLeastPeak = 0x1p-116F;  // Both factors are then normal floats.
    if (peak < kLeastPeak) peak = kLeastPeak;
    in = kLargestE4M3 / peak;
    out = peak / kLargestE4M3;
  }

  float in;   // Multiplies a value before it is rounded,
  float out;  // and this what it was rounded to.
};

}  // namespace ballast::kernels
