// Vector code that runs on any processor, and uses AVX2, FMA and F16C on those that have them.
//
//   Vectorized([&] { for (int i = 0; i < n; ++i) y[i] += a * x[i]; });
//
// compiles the lambda twice, with everything that it calls inlined, and runs the better copy. Plain
// loops vectorize by themselves; sums and register tiles are written with Floats. Calls into other
// translation units are not inlined, so those use Vectorized() themselves. Choosing by a flag, not
// by ifunc, keeps the sanitizers working.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/float16.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Floats are passed only between inlined functions, where no calling convention applies.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace ballast::kernels::cpu {

inline constexpr int kLanes = 8;
inline constexpr int kCacheLine = 64;

// Has the arithmetic operators, lane by lane or with a scalar.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

BALLAST_HOST_DEVICE Floats LoadLanes(const float* source) {
  Floats lanes;
  std::memcpy(&lanes, source, sizeof(lanes));
  return lanes;
}

BALLAST_HOST_DEVICE void StoreLanes(float* target, const Floats& lanes) {
  std::memcpy(target, &lanes, sizeof(lanes));
}

BALLAST_HOST_DEVICE float SumLanes(const Floats& lanes) {
  const auto four = __builtin_shufflevector(lanes, lanes, 0, 1, 2, 3) +
                    __builtin_shufflevector(lanes, lanes, 4, 5, 6, 7);
  const auto two = four + __builtin_shufflevector(four, four, 2, 3, 2, 3);
  return two[0] + two[1];
}

// The address may lie past the end of the array.
BALLAST_HOST_DEVICE void Prefetch(const void* array, uintptr_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + offset));
}

// Folds term(0) .. term(count - 1) into `identity`. Compilers do not reorder floating-point sums,
// so the lanes are spelt out.
template <class T, class Term, class Combine>
T Fold(int64_t count, T identity, Term term, Combine combine) {
  constexpr int kWidth = 32;
  T result = identity;
  int64_t done = 0;
  if (count >= kWidth) {
    T lanes[kWidth];
    for (T& lane : lanes) lane = identity;
    for (; done + kWidth <= count; done += kWidth) {
      for (int i = 0; i < kWidth; ++i) lanes[i] = combine(lanes[i], term(done + i));
    }
    for (const T& lane : lanes) result = combine(result, lane);
  }
  for (; done < count; ++done) result = combine(result, term(done));
  return result;
}

template <class Term>
auto Sum(int64_t count, Term term) {
  using T = decltype(term(0));
  return Fold(count, T{0}, term, [](T a, T b) { return a + b; });
}

// Ignores NaN.
template <class Term>
float Max(int64_t count, Term term) {
  return Fold(count, -__builtin_inff(), term, [](float a, float b) { return b > a ? b : a; });
}

using Shorts = int16_t __attribute__((vector_size(kLanes * sizeof(int16_t))));

BALLAST_HOST_DEVICE Shorts ToShorts(uint64_t signed_bytes) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(std::bit_cast<Bytes>(signed_bytes), Shorts);
}

// The conversions of kLanes values that compilers do not find the instruction for.
struct Portable {
  static void Widen(uint64_t signed_bytes, Floats& out) {
    using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
    out = __builtin_convertvector(__builtin_convertvector(ToShorts(signed_bytes), Ints), Floats);
  }
  static void Convert(const Half* source, float* target) {
    for (int i = 0; i < kLanes; ++i) target[i] = static_cast<float>(source[i]);
  }
  static void Convert(const float* source, Half* target) {
    for (int i = 0; i < kLanes; ++i) target[i] = Half(source[i]);
  }
};

template <class Isa, class Body>
void CallWith(Body& body) {
  if constexpr (std::is_invocable_v<Body&, Isa>) {
    body(Isa{});
  } else {
    body();
  }
}

#ifdef __x86_64__
#define BALLAST_AVX2 __attribute__((target("avx2,fma,f16c,bmi2")))

struct Avx2 {
  BALLAST_AVX2 static void Widen(uint64_t signed_bytes, Floats& out) {
    const __m128i bytes = _mm_cvtsi64_si128(static_cast<int64_t>(signed_bytes));
    out = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
  }
  BALLAST_AVX2 static void Convert(const Half* source, float* target) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
    _mm256_storeu_ps(target, _mm256_cvtph_ps(halves));
  }
  BALLAST_AVX2 static void Convert(const float* source, Half* target) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(source), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target), halves);
  }
};

// False on older processors, and if BALLAST_PORTABLE_CPU is set, which tests the code they run.
bool UseAvx2();

template <class Body>
BALLAST_AVX2 __attribute__((flatten)) void CallWithAvx2(Body body) {
  CallWith<Avx2>(body);
}
#endif

// Calls body(), or body(isa) with a Portable or an Avx2.
template <class Body>
void Vectorized(Body body) {
#ifdef __x86_64__
  if (UseAvx2()) return CallWithAvx2(body);
#endif
  CallWith<Portable>(body);
}

}  // namespace ballast::kernels::cpu
