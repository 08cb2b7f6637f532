// Four columns of a row of floats, which a thread loads at once.
#pragma once

namespace ballast::kernels::cuda {

inline constexpr int kRun = 4;

template <class T>
struct alignas(kRun * sizeof(T)) FloatRun {
  T values[kRun];

  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(values[i]); }

  template <class Other>
  __device__ __forceinline__ float Dot(const FloatRun<Other>& other) const {
    return (*this)[0] * other[0] + (*this)[1] * other[1] + (*this)[2] * other[2] +
           (*this)[3] * other[3];
  }
};

}  // namespace ballast::kernels::cuda
