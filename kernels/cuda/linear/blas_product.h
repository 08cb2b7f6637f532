// One product by cuBLASLt, with F32 sums that are added in a fixed order, and never TF32.
#pragma once

#include <cstdint>

#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {

// y[m, n] = x[m, k] * weight[n, k]^T + bias[n] + addend[m, n]. x has the weight's type, and y that
// or F32. Pitches are in values. Without a bias, nothing needs more alignment than its type's; with
// one, every row starts on a multiple of 16 bytes.
struct BlasProduct {
  In weight;
  int64_t weight_pitch;
  In x;
  int64_t x_pitch;
  Out y;
  int64_t y_pitch;
  int64_t m;
  int64_t n;
  int64_t k;
  In bias;    // Optional, of y's type.
  In addend;  // Optional, of y's type and pitch. It may be y.
};

cudaError_t Multiply(const BlasProduct& product, const Context& context, Scratch workspace);

}  // namespace ballast::kernels::cuda
