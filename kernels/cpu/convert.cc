#include "kernels/cpu/convert.h"

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/simd.h"
#include "kernels/float16.h"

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

void StoreFloats(const float* source, int64_t count, const Out& target, int64_t start) {
  WithFloatType(target.dtype,
                [&]<class T>(T) { Convert(source, count, static_cast<T*>(target.data) + start); });
}

}  // namespace ballast::kernels::cpu
