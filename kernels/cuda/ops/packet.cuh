// Wide accesses to arrays whose float type is known only at run time, and cheap index arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/float16.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

template <int kCount, class Body>
__device__ __forceinline__ void Unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// Calls body(dtype) from one branch for each float type, so that the body has none of its own.
template <class Body>
__device__ __forceinline__ void WithConstantDType(DType dtype, Body body) {
  if (dtype == DType::kF32) {
    body(DType::kF32);
  } else if (dtype == DType::kF16) {
    body(DType::kF16);
  } else {
    body(DType::kBF16);
  }
}

template <int kWidth>
struct Values {
  float at[kWidth];
};

// 1, 4 or 8 consecutive values as they are stored, from an index that is a multiple of that.
// Fetching is apart from widening so that a thread can have many loads in flight.
template <int kWidth>
class Packet {
 public:
  __device__ __forceinline__ void Fetch(const In& array, int64_t index) {
    if (array.dtype == DType::kF32) {
      LoadWords<kWidth>(static_cast<const float*>(array.data) + index);
    } else if constexpr (kWidth == 1) {
      words_[0] = static_cast<const uint16_t*>(array.data)[index];
    } else {
      LoadWords<kWidth / 2>(static_cast<const uint16_t*>(array.data) + index);
    }
  }

  // Fetches the first value alone, from any index.
  __device__ __forceinline__ void FetchFirst(const In& array, int64_t index) {
    words_[0] = array.dtype == DType::kF32 ? static_cast<const uint32_t*>(array.data)[index]
                                           : static_cast<const uint16_t*>(array.data)[index];
  }

  __device__ __forceinline__ Values<kWidth> Widen(DType dtype) const {
    if (dtype == DType::kF32) return Each([&](int i) { return __uint_as_float(words_[i]); });
    if (dtype == DType::kBF16) {
      return Each([&](int i) {
        return __uint_as_float(i % 2 == 0 ? words_[i / 2] << 16 : words_[i / 2] & 0xffff0000);
      });
    }
    return Each([&](int i) { return __half2float(__ushort_as_half(words_[i / 2] >> i % 2 * 16)); });
  }

  static __device__ __forceinline__ Values<kWidth> Load(const In& array, int64_t index) {
    Packet packet;
    packet.Fetch(array, index);
    return packet.Widen(array.dtype);
  }

  static __device__ __forceinline__ void Store(const Out& array, int64_t index,
                                               const Values<kWidth>& values) {
    if constexpr (kWidth == 1) {
      StoreFloat(array.data, array.dtype, index, values.at[0]);
    } else if (array.dtype == DType::kF32) {
      StoreWords<kWidth>(static_cast<float*>(array.data) + index,
                         [&](int i) { return values.at[i]; });
    } else if (array.dtype == DType::kF16) {
      StoreWords<kWidth / 2>(static_cast<Half*>(array.data) + index, [&](int i) {
        return __floats2half2_rn(values.at[2 * i], values.at[2 * i + 1]);
      });
    } else {
      StoreWords<kWidth / 2>(static_cast<BFloat16*>(array.data) + index, [&](int i) {
        return __floats2bfloat162_rn(values.at[2 * i], values.at[2 * i + 1]);
      });
    }
  }

  // The values value_at(0), value_at(1), ...
  template <class ValueAt>
  static __device__ __forceinline__ Values<kWidth> Each(ValueAt value_at) {
    Values<kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.at[i] = value_at(i);
    return values;
  }

 private:
  template <int kCount>
  struct alignas(kCount >= 4 ? 16 : 4 * kCount) Words {
    uint32_t at[kCount];
  };

  template <int kCount>
  __device__ __forceinline__ void LoadWords(const void* source) {
    const auto words = *static_cast<const Words<kCount>*>(source);
#pragma unroll
    for (int i = 0; i < kCount; ++i) words_[i] = words.at[i];
  }

  template <int kCount, class WordAt>
  static __device__ __forceinline__ void StoreWords(void* target, WordAt word_at) {
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto word = word_at(i);
      memcpy(&words.at[i], static_cast<const void*>(&word), sizeof(uint32_t));
    }
    *static_cast<Words<kCount>*>(target) = words;
  }

  uint32_t words_[kWidth];
};

// Divides non-negative indices by multiplying: a GPU has no divide instruction.
template <class Index>
class BasicDivisor {
  using Unsigned = std::make_unsigned_t<Index>;

 public:
  struct Result {
    Index quotient;
    Index remainder;
  };

  BasicDivisor() = default;
  explicit BasicDivisor(int64_t divisor)
      : divisor_(static_cast<Index>(divisor)), reciprocal_(~Unsigned{0} / divisor) {}

  __device__ __forceinline__ Result Divide(Index index) const {
    // It may be one too small.
    const Index quotient =
        sizeof(Index) == 8 ? __umul64hi(index, reciprocal_) : __umulhi(index, reciprocal_);
    const Index remainder = index - quotient * divisor_;
    return remainder < divisor_ ? Result{quotient, remainder}
                                : Result{quotient + 1, remainder - divisor_};
  }

 private:
  Index divisor_ = 1;
  Unsigned reciprocal_ = ~Unsigned{0};
};

using Divisor = BasicDivisor<int64_t>;
using NarrowDivisor = BasicDivisor<int32_t>;

}  // namespace ballast::kernels::cuda
