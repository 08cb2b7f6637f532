// Small things that host and device code both need.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BALLAST_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BALLAST_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace ballast {

template <class T, class U>
BALLAST_HOST_DEVICE constexpr T CeilDiv(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
BALLAST_HOST_DEVICE constexpr T RoundUp(T value, U multiple) {
  return static_cast<T>(CeilDiv(value, multiple) * multiple);
}

}  // namespace ballast
