// The PTX instructions that only the FP8 kernels use, in the manner of ptx.cuh. All need
// BALLAST_HAS_WGMMA.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda::ptx {

// Two values rounded to E4M3, in the low half of a word. Those out of range become the largest.
BALLAST_DEVICE uint32_t RoundPairToE4M3(float low, float high) {
  uint16_t result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

// As Wgmma(), for descriptors of a[64 x 32] and b[32 x 128] in E4M3. Its sums keep only about 14
// bits.
BALLAST_DEVICE void WgmmaE4M3(float (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %64, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" BALLAST_NAMES64
      "}, %65, %66, add, 1, 1;\n}"
      : BALLAST_D64(0)
      : "r"(int{accumulate}), "l"(a), "l"(b));
}

}  // namespace ballast::kernels::cuda::ptx
