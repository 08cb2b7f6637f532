// The RMS norm of one token, by a block that holds it in registers on its way into a product.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

inline constexpr int kRmsThreads = 256;
inline constexpr int kRmsWarps = kRmsThreads / kWarpSize;

// Shared memory for one token's sums.
struct alignas(16) RmsScratch {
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
template <class X>
BALLAST_DEVICE RmsFactor FactorOf(const RmsNorm& norm, const X* row, int k, float squares,
                                  RmsScratch& scratch) {
  squares = BlockSum(squares, scratch.floats);
  if (IsTrustworthy(squares, norm.epsilon))
    return {rsqrtf(__fdividef(squares, k) + norm.epsilon), 1};

  double exact = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < k; i += kRmsThreads) {
    const double value = static_cast<float>(row[i]);
    exact += value * value;
  }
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
  const auto load = [&](In array, Values<4>(&fours)[kFours]) {
    Unrolled<kFours>([&](int i) {
      const int column = 4 * (threadIdx.x + i * kRmsThreads);
      fours[i] = column < k ? Packet<4>::Load(array, column) : Values<4>{};
    });
  };
  Values<4> x[kFours];
  Values<4> w[kFours];
  load({row, DType::kF32}, x);
  WithConstantDType(norm.dtype, [&](DType dtype) { load({norm.weight, dtype}, w); });
  float squares = 0;
  Unrolled<kFours>([&](int i) {
    const float (&v)[4] = x[i].at;
    squares += v[0] * v[0] + v[1] * v[1] + v[2] * v[2] + v[3] * v[3];
  });
  const RmsFactor factor = FactorOf(norm, row, k, squares, scratch);
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const int four = threadIdx.x + i * kRmsThreads;
    if (4 * four >= k) break;
    const auto at = [&](int j) { return factor.Apply(x[i].at[j], w[i].at[j]); };
    reinterpret_cast<float4*>(out)[four] = {at(0), at(1), at(2), at(3)};
  }
}

}  // namespace ballast::kernels::cuda
