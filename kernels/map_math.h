// What a Map's instructions compute, for one value, on host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/functions.h"

namespace ballast::kernels {

BALLAST_HOST_DEVICE float FloorMod(float a, float b) {
  const float rest = fmodf(a, b);
  if (rest == 0) return copysignf(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// From the exact remainder, since a / b may round up to a whole number.
BALLAST_HOST_DEVICE float FloorDiv(float a, float b) {
  if (b == 0) return a / b;
  const float rest = fmodf(a, b);
  return rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1.0F : 0.0F);
}

// Any function of operands, in F32. It ignores those past its arity.
template <Function kFunction>
BALLAST_HOST_DEVICE float Evaluate(float a, float b, float c) {
  using enum Function;
  switch (kFunction) {
      // clang-format off
    case kEq: return a == b ? 1 : 0;
    case kNe: return a != b ? 1 : 0;
    case kLt: return a < b ? 1 : 0;
    case kLe: return a <= b ? 1 : 0;
    case kGt: return a > b ? 1 : 0;
    case kGe: return a >= b ? 1 : 0;
    case kAnd: return a != 0 && b != 0 ? 1 : 0;
    case kOr: return a != 0 || b != 0 ? 1 : 0;
    case kXor: return (a != 0) != (b != 0) ? 1 : 0;
    case kFloorDiv: return FloorDiv(a, b);
    case kMod: return FloorMod(a, b);
    case kSin: return sinf(a);
    case kCos: return cosf(a);
    case kErf: return erff(a);
    case kSoftplus: return (a > 0 ? a : 0) + log1pf(Exp(-fabsf(a)));
    case kNot: return a == 0 ? 1 : 0;
    case kFloor: return floorf(a);
    case kCeil: return ceilf(a);
    case kRound: return rintf(a);
    case kSign: return (a > 0 ? 1.0F : 0.0F) - (a < 0 ? 1.0F : 0.0F);
    case kLog1p: return log1pf(a);
    case kExpm1: return expm1f(a);
    case kWhere: return a != 0 ? b : c;
    case kClamp: return Apply<kMin>(Apply<kMax>(a, b), c);
    default: return Apply<kFunction>(a, b);
      // clang-format on
  }
}

BALLAST_HOST_DEVICE int64_t WrappingAdd(uint64_t a, uint64_t b) {
  return static_cast<int64_t>(a + b);
}
BALLAST_HOST_DEVICE int64_t WrappingSub(uint64_t a, uint64_t b) {
  return static_cast<int64_t>(a - b);
}
BALLAST_HOST_DEVICE int64_t WrappingMul(uint64_t a, uint64_t b) {
  return static_cast<int64_t>(a * b);
}

// The least integer over -1 would trap, as anything over 0 would.
BALLAST_HOST_DEVICE int64_t TruncatedDiv(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? WrappingMul(a, b) : a / b;
}

BALLAST_HOST_DEVICE int64_t FloorDiv(int64_t a, int64_t b) {
  const int64_t quotient = TruncatedDiv(a, b);
  const bool rounded_up = b != 0 && (a < 0) != (b < 0) && WrappingMul(quotient, b) != a;
  return rounded_up ? quotient - 1 : quotient;
}

BALLAST_HOST_DEVICE int64_t FloorMod(int64_t a, int64_t b) {
  return b == 0 ? 0 : WrappingSub(a, WrappingMul(FloorDiv(a, b), b));
}

// A negative power is truncated, which leaves only those of 1 and -1.
BALLAST_HOST_DEVICE int64_t WrappingPow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t power = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits /= 2) {
    if (bits % 2 != 0) power = WrappingMul(power, base);
    base = WrappingMul(base, base);
  }
  return power;
}

// The same in I64. A function that has no meaning for integers goes through F32.
template <Function kFunction>
BALLAST_HOST_DEVICE int64_t Evaluate(int64_t a, int64_t b, int64_t c) {
  using enum Function;
  switch (kFunction) {
      // clang-format off
    case kAdd: return WrappingAdd(a, b);
    case kSub: return WrappingSub(a, b);
    case kMul: return WrappingMul(a, b);
    case kDiv: return TruncatedDiv(a, b);
    case kMin: return a < b ? a : b;
    case kMax: return a > b ? a : b;
    case kPow: return WrappingPow(a, b);
    case kEq: return a == b ? 1 : 0;
    case kNe: return a != b ? 1 : 0;
    case kLt: return a < b ? 1 : 0;
    case kLe: return a <= b ? 1 : 0;
    case kGt: return a > b ? 1 : 0;
    case kGe: return a >= b ? 1 : 0;
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kFloorDiv: return FloorDiv(a, b);
    case kMod: return FloorMod(a, b);
    case kNeg: return WrappingSub(0, a);
    case kAbs: return a < 0 ? WrappingSub(0, a) : a;
    case kRelu: return a < 0 ? 0 : a;
    case kCast: case kFloor: case kCeil: case kRound: return a;
    case kNot: return a == 0 ? 1 : 0;
    case kSign: return (a > 0 ? 1 : 0) - (a < 0 ? 1 : 0);
    case kWhere: return a != 0 ? b : c;
    case kClamp: return (a > b ? a : b) < c ? (a > b ? a : b) : c;
      // clang-format on
    default:
      return Saturate<int64_t>(
          Evaluate<kFunction>(static_cast<float>(a), static_cast<float>(b), 0.0F));
  }
}

// Calls `body` with `function`, which has operands, as a std::integral_constant. It halves the
// range at each step.
template <int kFirst = static_cast<int>(Function::kAdd),
          int kLast = static_cast<int>(Function::kClamp), class Body>
BALLAST_HOST_DEVICE void WithAnyFunction(Function function, Body&& body) {
  using enum Function;
  if constexpr (kFirst < kLast) {
    constexpr int kMiddle = (kFirst + kLast) / 2;
    if (static_cast<int>(function) <= kMiddle) {
      WithAnyFunction<kFirst, kMiddle>(function, body);
    } else {
      WithAnyFunction<kMiddle + 1, kLast>(function, body);
    }
  } else if constexpr (constexpr auto kFound = static_cast<Function>(kFirst);
                       kFound <= kMod || (kFound >= kNeg && kFound <= kExpm1) || kFound >= kWhere) {
    body(std::integral_constant<Function, kFound>{});
  }
}

// Whether operand `i` is only compared with zero.
BALLAST_HOST_DEVICE bool IsCondition(Function function, int i) {
  return i == 0 && (function == Function::kWhere || function == Function::kNot);
}

// Whether the result keeps its low 32 bits, instead of saturating.
BALLAST_HOST_DEVICE bool WrapsToI32(const Instruction& instruction) {
  return instruction.integer && instruction.dtype == DType::kI32 &&
         instruction.function != Function::kCast;
}

// The type of an input or of an instruction's result.
BALLAST_HOST_DEVICE DType OperandType(const Map& op, int operand) {
  return operand < kMaxMapInputs ? op.inputs[operand].array.dtype
                                 : op.instructions[operand - kMaxMapInputs].dtype;
}

// The input whose bits `op` only moves, if there is one.
inline const Strided* CopiedInput(const Map& op) {
  const Instruction& first = op.instructions[0];
  if (op.instruction_count != 1 || first.function != Function::kCast) return nullptr;
  const Strided& input = op.inputs[first.operands[0]];
  return input.array.dtype == op.out.dtype ? &input : nullptr;
}

// The axis along which `source` is adjacent, if that is not the last; otherwise -1.
inline int TransposedAxis(const Map& op, const Strided& source) {
  if (source.strides[op.rank - 1] <= 1) return -1;
  for (int axis = op.rank - 2; axis >= 0; --axis) {
    if (source.strides[axis] == 1 && op.shape[axis] > 1) return axis;
  }
  return -1;
}

}  // namespace ballast::kernels
