// What the tests of the elementwise and row ops share.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <utility>
#include <vector>

#include "tests/kernels/kernel_test.h"

namespace ballast::kernels {

using Doubles = std::vector<double>;

inline constexpr double kBound = 1e-9;
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Value by value: NaN matches NaN, an infinity itself, and anything else is within a relative
// `tolerance`, or too small for a normal float.
inline ::testing::AssertionResult Near(const Doubles& got, const Doubles& want,
                                       double tolerance = 0) {
  if (got.size() != want.size()) return ::testing::AssertionFailure() << got.size() << " values";
  for (size_t i = 0; i < want.size(); ++i) {
    const double slack = tolerance == 0 ? 0 : tolerance * std::abs(want[i]) + 1e-36;
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::isfinite(want[i]) && std::abs(got[i] - want[i]) <= slack) continue;
    return ::testing::AssertionFailure()
           << "value " << i << " is " << got[i] << ", expected " << want[i];
  }
  return ::testing::AssertionSuccess();
}

inline Doubles Rounded(const Doubles& values, DType dtype = DType::kF32) {
  return Widen(Encode(values, dtype), dtype);
}

// Copies the values of `part` that are not NaN into `whole`, which must lack them, and counts them.
inline int64_t MergePart(const Doubles& part, Doubles& whole) {
  int64_t written = 0;
  int64_t repeated = 0;
  for (size_t i = 0; i < part.size(); ++i) {
    if (std::isnan(part[i])) continue;
    ++written;
    if (!std::isnan(std::exchange(whole[i], part[i]))) ++repeated;
  }
  EXPECT_EQ(repeated, 0);
  return written;
}

class OpTest : public KernelTest {
 protected:
  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  bool Maybe() { return OneOf({false, true}); }
  DType AnyFloat() { return OneOf({DType::kF32, DType::kF16, DType::kBF16}); }

  // Absent if `values` is empty.
  In Optional(const Doubles& values, DType dtype) {
    return values.empty() ? In{} : Input(values, dtype);
  }

  // Runs `op` into a new output of `count` values.
  template <class AnyOp>
  Doubles Result(AnyOp op, int64_t count, DType dtype = DType::kF32) {
    op.out = Output(count, dtype);
    Execute(op);
    return Values(op.out, count);
  }

  // The same in `parts` parts. Each value must be written by one of them alone, and no part may
  // write more than `most` values.
  template <class AnyOp>
  Doubles ResultInParts(AnyOp op, int64_t count, int parts, int64_t most) {
    Doubles whole(count, kNan);
    for (op.part = {0, parts}; op.part.index < parts; ++op.part.index) {
      EXPECT_LE(MergePart(Result(op, count), whole), most) << "part " << op.part.index;
    }
    return whole;
  }

  // Checks `op` against `want` with F32 output, and that a narrower output is that result rounded.
  template <class AnyOp>
  void ExpectResult(const AnyOp& op, const Doubles& want, int64_t columns) {
    const Doubles got = Result(op, std::ssize(want));
    EXPECT_TRUE(WithinContract(got, want, columns, kBound));
    const DType narrow = OneOf({DType::kF16, DType::kBF16});
    EXPECT_TRUE(Near(Result(op, std::ssize(want), narrow), Rounded(got, narrow)))
        << Info(narrow).name;
  }
};

}  // namespace ballast::kernels
