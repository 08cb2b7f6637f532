// A team is the threads that share a row: all those with one threadIdx.y. It is either a power of
// two within a warp, or whole warps and the whole block.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/common.h"
#include "kernels/cuda/launch.cuh"

namespace ballast::kernels::cuda {

inline constexpr int kMaxTeam = 1024;

// A grid with a team of `wanted` threads or a few more, up to kMaxTeam, for each of `rows` rows.
inline Grid TeamGrid(int64_t rows, int64_t wanted) {
  constexpr unsigned kSharedBlock = 128;
  const auto threads = static_cast<unsigned>(std::min<int64_t>(wanted, kMaxTeam));
  const unsigned size = threads > kWarpSize ? RoundUp(threads, kWarpSize) : std::bit_ceil(threads);
  const unsigned teams = size > kWarpSize ? 1 : kSharedBlock / size;
  return {static_cast<unsigned>(CeilDiv(rows, teams)), {size, teams}};
}

__device__ __forceinline__ int64_t TeamRow() {
  return int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
}

namespace internal {

// Combines within each aligned run of `size` lanes. Every lane gets the same bits.
template <class T, class Combine>
__device__ __forceinline__ T ReduceLanes(T value, unsigned lanes, int size, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance >= size) continue;
    uint32_t words[sizeof(T) / sizeof(uint32_t)];
    memcpy(words, &value, sizeof(T));
    for (uint32_t& word : words) word = __shfl_xor_sync(lanes, word, distance);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

}  // namespace internal

// Gives every thread of the team the combination of all their values, in a fixed order.
template <class T, class Combine>
__device__ __forceinline__ T TeamReduce(T value, T identity, Combine combine) {
  const int size = blockDim.x;
  if (size <= kWarpSize) {
    const unsigned lanes = kAllLanes >> (kWarpSize - size) << threadIdx.y * size % kWarpSize;
    return internal::ReduceLanes(value, lanes, size, combine);
  }
  __shared__ alignas(T) uint8_t storage[kWarpSize * sizeof(T)];
  T* of_warps = reinterpret_cast<T*>(storage);
  const int lane = threadIdx.x % kWarpSize;
  value = internal::ReduceLanes(value, kAllLanes, kWarpSize, combine);
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < size / kWarpSize ? of_warps[lane] : identity;
  __syncthreads();  // The next reduction reuses the storage.
  return internal::ReduceLanes(value, kAllLanes, kWarpSize, combine);
}

__device__ __forceinline__ float WarpSum(float value) {
  return internal::ReduceLanes(value, kAllLanes, kWarpSize, [](float a, float b) { return a + b; });
}

// It ignores NaN.
__device__ __forceinline__ float WarpMax(float value) {
  return internal::ReduceLanes(value, kAllLanes, kWarpSize,
                               [](float a, float b) { return fmaxf(a, b); });
}

template <class T>
__device__ __forceinline__ T TeamSum(T value) {
  return TeamReduce(value, T{}, [](const T& a, const T& b) { return a + b; });
}

}  // namespace ballast::kernels::cuda
