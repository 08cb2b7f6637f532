// The RMS norm of one token, by a block that holds it in registers on its way into a product.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

inline constexpr int kRmsThreads = 256;
inline constexpr int kRmsWarps = kRmsThreads / kWarpSize;

// Shared memory for one token's sums.
struct RmsScratch {
  double doubles[kRmsWarps];
  float floats[kRmsWarps];
};

// The token's factor as a product of two, since it need not be within a float's range.
struct RmsFactor {
  float first;
  float second;

  BALLAST_DEVICE float Apply(float x, float weight) const { return x * first * second * weight; }
};

template <class T>
BALLAST_DEVICE T BlockSum(T value, T (&of_warps)[kRmsWarps]) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T total = 0;
#pragma unroll
  for (const T part : of_warps) total += part;
  return total;
}

// Every thread calls it with the sum of the squares of its own part of `row`.
BALLAST_DEVICE RmsFactor FactorOf(const RmsNorm& norm, const float* row, int k, float squares,
                                  RmsScratch& scratch) {
  squares = BlockSum(squares, scratch.floats);
  if (IsTrustworthy(squares, norm.epsilon)) return {rsqrtf(squares / k + norm.epsilon), 1};

  double exact = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < k; i += kRmsThreads) exact += double{row[i]} * row[i];
  const auto root =
      static_cast<float>(sqrt(rsqrt(BlockSum(exact, scratch.doubles) / k + norm.epsilon)));
  return {root, root};
}

// When decoding, the weight was last used a whole model ago.
BALLAST_DEVICE void Prefetch(const RmsNorm& norm, int k) {
  const int byte = static_cast<int>(threadIdx.x * ptx::kLineBytes);
  if (byte < k * (norm.dtype == DType::kF32 ? 4 : 2)) {
    ptx::PrefetchLine(static_cast<const uint8_t*>(norm.weight) + byte);
  }
}

// Writes the normalized `row`, of at most kStreamNormValues, to `out`.
BALLAST_DEVICE void NormalizeInto(float* out, const RmsNorm& norm, const float* row, int k,
                                  RmsScratch& scratch) {
  constexpr int kFours = kStreamNormValues / 4 / kRmsThreads;
  float4 x[kFours];
  float4 w[kFours];
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const int four = threadIdx.x + i * kRmsThreads;
    x[i] = 4 * four < k ? reinterpret_cast<const float4*>(row)[four] : float4{};
    w[i] = 4 * four < k ? reinterpret_cast<const float4*>(norm.weight)[four] : float4{};
  }
  float squares = 0;
#pragma unroll
  for (const float4& v : x) squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  const RmsFactor factor = FactorOf(norm, row, k, squares, scratch);
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const int four = threadIdx.x + i * kRmsThreads;
    if (4 * four >= k) break;
    reinterpret_cast<float4*>(out)[four] = {
        factor.Apply(x[i].x, w[i].x), factor.Apply(x[i].y, w[i].y), factor.Apply(x[i].z, w[i].z),
        factor.Apply(x[i].w, w[i].w)};
  }
}

}  // namespace ballast::kernels::cuda
