// One product by cuBLASLt, with F32 sums that are added in a fixed order, and never TF32.
#pragma once

#include <cstdint>

#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {

// y[m, n] = x[m, k] * weight[n, k]^T. x has the weight's type, and y that or F32. Pitches are in
// values, and nothing needs more alignment than its type's.
struct BlasProduct {
  In weight;
  In x;
  int64_t x_pitch;
  Out y;
  int64_t y_pitch;
  int64_t m;
  int64_t n;
  int64_t k;
};

cudaError_t Multiply(const BlasProduct& product, const Context& context, Scratch workspace);

}  // namespace ballast::kernels::cuda
