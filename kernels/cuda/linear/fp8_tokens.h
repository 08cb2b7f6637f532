// The pass that rounds activations to FP8 for fp8_kernel.cuh, by the rule of fp8_activations.h.
//
// Its result is what wgmma reads from shared memory: by step of 128 columns, then by token, with
// the 128-byte swizzle. The tokens are padded to whole parts.
#pragma once

#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

inline constexpr int kStepColumns = 128;
inline constexpr int kPartTokens = 128;
inline constexpr int kRoundNormColumns = 8192;  // The longest row that it normalizes.

struct RoundOperands {
  In x;
  int m;
  int k;         // Whole steps.
  RmsNorm norm;  // Optional. Its results are rounded to the type of x.
  uint32_t* out;
  float* factors;  // What each token was divided by.
};

cudaError_t RoundToFp8(const RoundOperands& op, Context& context);

}  // namespace ballast::kernels::cuda
