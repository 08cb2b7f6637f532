// Products of F32 values on the tensor cores, to about 21 bits and with F32's range.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

// Floats as two terms each that TF32 holds, but for the last bits of the second.
template <int kCount>
struct Tf32Terms {
  BALLAST_DEVICE explicit Tf32Terms(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = std::bit_cast<uint32_t>(values[i]) & 0xffffe000;
      low[i] = std::bit_cast<uint32_t>(values[i] - std::bit_cast<float>(high[i]));
    }
  }

  uint32_t high[kCount];
  uint32_t low[kCount];
};

// ptx::MmaTf32() for any floats. With kExactA, a's low terms are known to be zeros. Tensor cores
// truncate as they add, so a sum of many such products drifts.
template <bool kExactA = false>
BALLAST_DEVICE void MmaTerms(float (&d)[4], const Tf32Terms<4>& a, const Tf32Terms<2>& b) {
  if (!kExactA) ptx::MmaTf32(d, a.low, b.high[0], b.high[1]);
  ptx::MmaTf32(d, a.high, b.low[0], b.low[1]);
  ptx::MmaTf32(d, a.high, b.high[0], b.high[1]);
}

}  // namespace ballast::kernels::cuda
