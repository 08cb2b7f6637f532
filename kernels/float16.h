// The two 16-bit float types, with the same IEEE rounding on host and device and no need for the
// CUDA toolkit on the host.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/common.h"
#include "kernels/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ballast {

struct Half {
  uint16_t bits;

  Half() = default;

  BALLAST_HOST_DEVICE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t result = 0;
    if (magnitude >= 0x47800000) {  // 65536 and up, or NaN.
      result = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {  // Subnormal: beside 0.5, a float's last bit is 2^-24.
      result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
    } else {
      result = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(result | (word >> 16 & 0x8000));
#endif
  }

  BALLAST_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    // Masks instead of branches, so that loops over it vectorize.
    const uint32_t magnitude = bits & 0x7fffU;
    const uint32_t subnormal = -static_cast<uint32_t>(magnitude < 0x400);
    const uint32_t special = -static_cast<uint32_t>(magnitude >= 0x7c00);
    const uint32_t normal = (magnitude << 13) + 0x38000000 + (special & 0x38000000);
    const auto tiny =
        std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
    return std::bit_cast<float>((tiny & subnormal) | (normal & ~subnormal) |
                                (bits & 0x8000U) << 16);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  BALLAST_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const bool nan = (word & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>(nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16);
#endif
  }

  BALLAST_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(uint32_t{bits} << 16);
#else
    return std::bit_cast<float>(uint32_t{bits} << 16);
#endif
  }
};

// Calls `function` with a value of the C++ type of `dtype`, which IsFloat().
template <class Function>
BALLAST_HOST_DEVICE auto WithFloatType(DType dtype, Function&& function) {
  if (dtype == DType::kF16) return function(Half{});
  if (dtype == DType::kBF16) return function(BFloat16{});
  return function(float{});
}

// Element access for arrays whose float type is known only at run time.
BALLAST_HOST_DEVICE float LoadFloat(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::kF16) return static_cast<float>(static_cast<const Half*>(array)[index]);
  if (dtype == DType::kBF16) return static_cast<float>(static_cast<const BFloat16*>(array)[index]);
  return static_cast<const float*>(array)[index];
}

BALLAST_HOST_DEVICE void StoreFloat(void* array, DType dtype, int64_t index, float value) {
  if (dtype == DType::kF16) {
    static_cast<Half*>(array)[index] = Half(value);
  } else if (dtype == DType::kBF16) {
    static_cast<BFloat16*>(array)[index] = BFloat16(value);
  } else {
    static_cast<float*>(array)[index] = value;
  }
}

}  // namespace ballast
