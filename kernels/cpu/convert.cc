#include "kernels/cpu/convert.h"

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/simd.h"
#include "kernels/float16.h"
#include "kernels/functions.h"

namespace ballast::kernels::cpu {
namespace {

template <class From, class To>
void Convert(const From* source, int64_t count, To* target) {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(source, count, target);
  } else {
    Vectorized([=]<class Isa>(Isa) {
      int64_t i = 0;
      if constexpr (requires { Isa::Convert(source, target); }) {
        for (; i + kLanes <= count; i += kLanes) Isa::Convert(source + i, target + i);
      }
      for (; i < count; ++i) target[i] = static_cast<To>(source[i]);
    });
  }
}

}  // namespace

void LoadFloats(const In& source, int64_t start, int64_t count, float* target) {
  WithFloatType(source.dtype, [&]<class T>(T) {
    Convert(static_cast<const T*>(source.data) + start, count, target);
  });
}

const float* ViewFloats(const In& source, int64_t start, int64_t count, float* buffer) {
  if (source.dtype == DType::kF32) return static_cast<const float*>(source.data) + start;
  LoadFloats(source, start, count, buffer);
  return buffer;
}

void LoadFloats(const In& source, int64_t start, int64_t stride, int64_t count, float* target) {
  if (stride == 1) return LoadFloats(source, start, count, target);
  WithFloatType(source.dtype, [&]<class T>(T) {
    const T* first = static_cast<const T*>(source.data) + start;
    if (stride == 0 && count > 0) {
      std::fill_n(target, count, static_cast<float>(*first));
    } else {
      for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(first[i * stride]);
    }
  });
}

const float* ViewStrided(const Strided& source, int rank, const Extents& shape, int64_t start,
                         int64_t count, float* buffer) {
  const int64_t stride = source.strides[rank - 1];
  const float* values = buffer;
  ForEachRun(rank, shape, start, count, [&](int64_t done, int64_t size) {
    const int64_t offset = OffsetOf(start + done, rank, shape, source.strides);
    if (stride == 1 && size == count) {
      values = ViewFloats(source.array, offset, count, buffer);
    } else {
      LoadFloats(source.array, offset, stride, size, buffer + done);
    }
  });
  return values;
}

void StoreFloats(const float* source, int64_t count, const Out& target, int64_t start) {
  WithFloatType(target.dtype,
                [&]<class T>(T) { Convert(source, count, static_cast<T*>(target.data) + start); });
}

}  // namespace ballast::kernels::cpu
