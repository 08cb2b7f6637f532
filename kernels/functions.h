// The elementwise functions and casts of ops.h, for one value, on host and device.
//
// Activations are written so that no intermediate overflows, and without branches or library
// calls, so that loops over them vectorize on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "kernels/common.h"
#include "kernels/float16.h"
#include "kernels/ops.h"

namespace ballast::kernels {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Horner's rule, from the highest power's coefficient down.
template <class... Rest>
BALLAST_HOST_DEVICE float Polynomial(float x, float highest, Rest... rest) {
  ((highest = highest * x + rest), ...);
  return highest;
}

// e^x within 2 ulp, for every float.
BALLAST_HOST_DEVICE float Exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding kRounder leaves n in the low bits of the sum.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough that n times it is exact.
  constexpr float kLn2Low = 1.42860682e-6F;
  const bool vanishes = x < -104;  // Kept out of the arithmetic, since underflow is slow.
  x = vanishes ? 0 : x;
  x = x > 89 ? 89 : x;
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float series =
      Polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  // 2^n takes two factors, since it need not be a normal float itself.
  const uint32_t exponents =
      std::bit_cast<uint32_t>(rounded) - std::bit_cast<uint32_t>(kRounder) + 2 * 127;
  const float result = series * std::bit_cast<float>(exponents / 2 << 23) *
                       std::bit_cast<float>((exponents - exponents / 2) << 23);
  return vanishes ? 0 : result;
#endif
}

// e^x for x <= 0. On a GPU the error grows by an ulp for each factor of e that the result shrinks.
BALLAST_HOST_DEVICE float Decay(float x) {
#ifdef __CUDA_ARCH__
  float root;  // The instruction flushes subnormals, but squaring makes them.
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x * (std::numbers::log2e_v<float> / 2)));
  return root * root;
#else
  return Exp(x);
#endif
}

// 1 / x for x >= 1, within 2 ulp.
BALLAST_HOST_DEVICE float Reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

BALLAST_HOST_DEVICE float Sigmoid(float x) {
  const float decay = Decay(-fabsf(x));
  return (x < 0 ? decay : 1) * Reciprocal(1 + decay);
}

// The standard normal distribution function. Its tail is t * P(t) * e^(-x^2 / 2) with
// t = 1 / (1 + 0.3 |x|); P is a least-squares fit whose relative error is under 3e-7.
BALLAST_HOST_DEVICE float NormalCdf(float x) {
  const float t = Reciprocal(1 + 0.3F * fabsf(x));
  const float tail = t * Decay(-0.5F * x * x) *
                     Polynomial(t, 0.0360072F, -0.15843773F, 0.20821048F, -0.05513586F, 0.12919156F,
                                0.09976445F, 0.12077131F, 0.11962857F);
  return x < 0 ? tail : 1 - tail;
}

// x (1 + tanh(u)) / 2 is x sigmoid(2u), which does not cancel for negative x.
BALLAST_HOST_DEVICE float GeluTanh(float x) {
  constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
  return x * Sigmoid(x * (kLinear + kLinear * 0.044715F * x * x));
}

// A function that IsTuned(). A unary one ignores `b`. kCast is the identity: between floats,
// storing does the cast.
template <Function kFunction>
BALLAST_HOST_DEVICE float Apply(float a, float b) {
  using enum Function;
  switch (kFunction) {
      // clang-format off
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kMin: return a < b || std::isnan(a) ? a : b;
    case kMax: return a > b || std::isnan(a) ? a : b;
    case kPow: return powf(a, b);
    case kSwiGlu: return a * Sigmoid(a) * b;
    case kGeGlu: return a * NormalCdf(a) * b;
    case kGeGluTanh: return GeluTanh(a) * b;
    case kNeg: return -a;
    case kAbs: return fabsf(a);
    case kExp: return Exp(a);
    case kLog: return logf(a);
    case kSqrt: return sqrtf(a);
    case kRsqrt: return 1 / sqrtf(a);
    case kTanh: return tanhf(a);
    case kSigmoid: return Sigmoid(a);
    case kRelu: return a < 0 ? 0 : a;
    case kSilu: return a * Sigmoid(a);
    case kGelu: return a * NormalCdf(a);
    case kGeluTanh: return GeluTanh(a);
    default: break;
      // clang-format on
  }
  return a;
}

// Calls `body` with `function`, which IsTuned(), as a std::integral_constant.
template <Function kCandidate = Function::kAdd, class Body>
BALLAST_HOST_DEVICE void WithFunction(Function function, Body&& body) {
  if (function == kCandidate) {
    body(std::integral_constant<Function, kCandidate>{});
  } else if constexpr (kCandidate == Function::kGeGluTanh) {
    WithFunction<Function::kNeg>(function, body);
  } else if constexpr (kCandidate != Function::kCast) {
    WithFunction<static_cast<Function>(static_cast<int>(kCandidate) + 1)>(function, body);
  }
}

// Where an array with `strides` keeps element `index` of `shape`, counting in row-major order.
BALLAST_HOST_DEVICE int64_t OffsetOf(int64_t index, int rank, const Extents& shape,
                                     const Extents& strides) {
  int64_t offset = 0;
  for (int axis = rank - 1; axis > 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset + index * strides[0];
}

inline int64_t ElementCount(int rank, const Extents& shape) {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

inline Extents DenseStrides(int rank, const Extents& shape) {
  Extents strides{};
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--])
    strides[axis] = stride;
  return strides;
}

inline int64_t ElementCount(const Elementwise& op) { return ElementCount(op.rank, op.shape); }

// Calls `body` with an unsigned integer of the size of `dtype`, which IsValueType().
template <class Body>
auto WithBitsType(DType dtype, Body&& body) {
  if (dtype == DType::kBool) return body(uint8_t{});
  if (dtype == DType::kF16 || dtype == DType::kBF16) return body(uint16_t{});
  return dtype == DType::kI64 ? body(uint64_t{}) : body(uint32_t{});
}

// For I32, I64 and BOOL.
BALLAST_HOST_DEVICE int64_t LoadInteger(const In& array, int64_t index) {
  if (array.dtype == DType::kI32) return static_cast<const int32_t*>(array.data)[index];
  if (array.dtype == DType::kI64) return static_cast<const int64_t*>(array.data)[index];
  return static_cast<const uint8_t*>(array.data)[index] != 0 ? 1 : 0;
}

template <class Integer, class Value>
BALLAST_HOST_DEVICE Integer Saturate(Value value) {
  using Limits = std::numeric_limits<Integer>;
  if (value >= static_cast<Value>(Limits::max())) return Limits::max();
  if (value > static_cast<Value>(Limits::min())) return static_cast<Integer>(value);
  return value < 0 ? Limits::min() : 0;  // Otherwise it is NaN.
}

template <class Value>
BALLAST_HOST_DEVICE void StoreAs(const Out& out, int64_t index, Value value) {
  if (out.dtype == DType::kI32) {
    static_cast<int32_t*>(out.data)[index] = Saturate<int32_t>(value);
  } else if (out.dtype == DType::kI64) {
    static_cast<int64_t*>(out.data)[index] = Saturate<int64_t>(value);
  } else if (out.dtype == DType::kBool) {
    static_cast<uint8_t*>(out.data)[index] = value != 0 ? 1 : 0;
  } else {
    StoreFloat(out.data, out.dtype, index, static_cast<float>(value));
  }
}

}  // namespace ballast::kernels
