// Real activations and weights exceed F16's range, so they are multiplied by a power of two on the
// way in, which is exact, and sums are multiplied by its inverse on the way out. Nothing is
// clamped.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

inline constexpr uint32_t kInfinityBits = 0x7f800000;

BALLAST_DEVICE half2 AsHalves(uint32_t bits) { return reinterpret_cast<const half2&>(bits); }
BALLAST_DEVICE uint32_t AsWord(half2 halves) { return reinterpret_cast<const uint32_t&>(halves); }

// The bits of the largest magnitude. They order as it does, with NaN above all.
template <int kCount>
BALLAST_DEVICE uint32_t PeakBits(const float (&values)[kCount]) {
  float peak = ptx::MaxOrNan(fabsf(values[0]), fabsf(values[1]));
#pragma unroll
  for (int i = 2; i < kCount; ++i) peak = ptx::MaxOrNan(peak, fabsf(values[i]));
  return __float_as_uint(peak);
}

// The largest `peak` of the block's threads, which all call this, once.
BALLAST_DEVICE uint32_t BlockPeak(uint32_t peak) {
  __shared__ uint32_t of_warp[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  peak = __reduce_max_sync(kAllLanes, peak);
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = peak;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpSize ? of_warp[lane] : 0);
}

struct PowerOfTwo {
  float in = 1;
  float out = 1;

  // Brings a magnitude into [2^14, 2^15), unless it is under 2^-106.
  static BALLAST_DEVICE PowerOfTwo For(uint32_t peak_bits) {
    const uint32_t biased = min(max(peak_bits >> 23, 21U), 254U) - 14;
    return {__uint_as_float((254 - biased) << 23), __uint_as_float(biased << 23)};
  }

  // The same, but 1 for a magnitude that F16 holds with room to spare below. That can save a pass
  // over the sums.
  static BALLAST_DEVICE PowerOfTwo IfNeeded(uint32_t peak_bits, float least) {
    const float peak = __uint_as_float(peak_bits);
    return peak >= least && peak < 0x1p15F ? PowerOfTwo{} : For(peak_bits);
  }
};

// Eight values times `factor`, as F16.
BALLAST_DEVICE uint4 ScaledHalves(const float* values, float factor) {
  const auto pair = [&](int i) {
    return ptx::RoundPair<Half>(values[i] * factor, values[i + 1] * factor);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace ballast::kernels::cuda
