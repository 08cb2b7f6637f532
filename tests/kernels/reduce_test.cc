#include "tests/kernels/view_test.h"

namespace ballast::kernels {
namespace {

using enum DType;
using enum Reduction;

// Outer, length and inner.
constexpr std::array<int64_t, 3> kShapes[] = {
    {0, 3, 2},     {2, 3, 0},     {1, 1, 1}, {300, 3, 1}, {70, 260, 1},  {3, 1001, 1},
    {1, 40000, 1}, {2, 30001, 1}, {5, 7, 3}, {2, 900, 8}, {1, 2000, 33}, {3, 2, 1100}};

// The running results along the middle axis.
Doubles Running(Reduction reduction, Doubles x, int64_t length, int64_t inner) {
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    if (i / inner % length == 0) continue;
    const double before = x[i - inner];
    x[i] = reduction == kMax   ? std::max(before, x[i])
           : reduction == kMin ? std::min(before, x[i])
                               : before + x[i];
  }
  return x;
}

using ReduceTest = ViewTest;
BALLAST_ON_EVERY_BACKEND(ReduceTest);

TEST_P(ReduceTest, MatchesFloat64) {
  for (const auto [outer, length, inner] : kShapes) {
    for (const DType dtype : {AnyFloat(), OneOf({kI32, kI64})}) {
      const Doubles x = RandomValues(outer * length * inner, dtype);
      for (const Reduction reduction : {kSum, kMax, kMin, IsFloat(dtype) ? kMean : kSum}) {
        SCOPED_TRACE(testing::Message() << outer << "x" << length << "x" << inner << " "
                                        << static_cast<int>(reduction));
        SetScratchAllowance(OneOf({0, 1 << 20, 1 << 20}));
        const Placement ends = {{outer, inner}, {length * inner, 1}, (length - 1) * inner};
        Doubles want = ends.Elements(Running(reduction, x, length, inner));
        for (double& value : want) value /= reduction == kMean ? static_cast<double>(length) : 1;
        const Reduce op = {reduction, Input(x, dtype), outer, length, inner};
        if (IsFloat(dtype)) {
          ExpectResult(op, want, inner);
        } else {
          EXPECT_TRUE(Near(Result(op, outer * inner, OneOf({kI32, kI64})), want));
        }
      }
    }
  }
}

TEST_P(ReduceTest, RunningSumsMatchFloat64) {
  for (const auto [outer, length, inner] : kShapes) {
    for (const DType dtype : {AnyFloat(), OneOf({kI32, kI64})}) {
      SCOPED_TRACE(testing::Message() << outer << "x" << length << "x" << inner);
      const Doubles x = RandomValues(outer * length * inner, dtype);
      const Doubles want = Running(kSum, x, length, inner);
      const CumulativeSum op = {Input(x, dtype), outer, length, inner};
      if (IsFloat(dtype)) {
        ExpectResult(op, want, length * inner);
      } else {
        EXPECT_TRUE(Near(Result(op, std::ssize(x), OneOf({kI32, kI64})), want));
      }
    }
  }
}

TEST_P(ReduceTest, ANanReachesItsOwnRowAlone) {
  constexpr int64_t kLength = 20000;
  Doubles x(2 * kLength, -kInf);
  x[777] = kNan;
  for (const Reduction reduction : {kSum, kMean, kMax, kMin}) {
    EXPECT_TRUE(Near(Result(Reduce{reduction, Input(x), 2, kLength, 1}, 2), {kNan, -kInf}));
  }
}

TEST_P(ReduceTest, TheSumOfNothingIsZero) {
  EXPECT_EQ(Result(Reduce{kSum, Input({}), 2, 0, 1}, 2), Doubles(2));
  EXPECT_EQ(Result(Reduce{kSum, Input({}, kI32), 1, 0, 3}, 3, kI64), Doubles(3));
}

TEST_P(ReduceTest, LongSumsLoseNothing) {
  constexpr int64_t kLength = 300'000;
  SetScratchAllowance(0);
  EXPECT_TRUE(
      Near(Result(Reduce{kMean, Input(Doubles(kLength, 0.1)), 1, kLength, 1}, 1), {0.1}, 2e-7));
  EXPECT_EQ(Result(Reduce{kSum, Input(Doubles(3, 0x1p31 - 1), kI32), 1, 3, 1}, 1, kI64),
            Doubles{3 * (0x1p31 - 1)});
}

}  // namespace
}  // namespace ballast::kernels
