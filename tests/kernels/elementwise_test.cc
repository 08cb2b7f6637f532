#include <numbers>
#include <numeric>

#include "kernels/float16.h"
#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

using enum Function;

constexpr Function kFunctions[] = {
    kAdd, kSub, kMul,  kDiv,   kMin,  kMax,     kPow,  kSwiGlu, kGeGlu, kGeGluTanh, kNeg, kAbs,
    kExp, kLog, kSqrt, kRsqrt, kTanh, kSigmoid, kRelu, kSilu,   kGelu,  kGeluTanh,  kCast};

double Reference(Function function, double a, double b) {
  const bool nan = std::isnan(a) || std::isnan(b);
  const double u = std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a);
  switch (function) {
      // clang-format off
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kMin: return nan ? kNan : std::min(a, b);
    case kMax: return nan ? kNan : std::max(a, b);
    case kPow: return std::pow(a, b);
    case kSwiGlu: return Reference(kSilu, a, 0) * b;
    case kGeGlu: return Reference(kGelu, a, 0) * b;
    case kGeGluTanh: return Reference(kGeluTanh, a, 0) * b;
    case kNeg: return -a;
    case kAbs: return std::abs(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    case kSqrt: return std::sqrt(a);
    case kRsqrt: return 1 / std::sqrt(a);
    case kTanh: return std::tanh(a);
    case kSigmoid: return 1 / (1 + std::exp(-a));
    case kRelu: return std::isnan(a) ? a : std::max(a, 0.0);
    case kSilu: return a / (1 + std::exp(-a));
    case kGelu: return a * std::erfc(-a / std::numbers::sqrt2) / 2;
    case kGeluTanh: return a / (1 + std::exp(-2 * u));  // 1 + tanh(u) would cancel, even here.
    default: return a;
      // clang-format on
  }
}

Doubles Reference(Function function, const Doubles& a, const Doubles& b) {
  Doubles want(a.size());
  for (size_t i = 0; i < a.size(); ++i) want[i] = Reference(function, a[i], b[i]);
  return want;
}

class ElementwiseTest : public OpTest {
 protected:
  Elementwise Dense(Function function, const Doubles& a, const Doubles& b,
                    DType dtype = DType::kF32) {
    Elementwise op = {
        .function = function, .shape = {std::ssize(a)}, .a = {Input(a, dtype), 0, {1}}};
    if (IsBinary(function)) op.b = {Input(b, dtype), 0, {1}};
    return op;
  }

  // A scalar, or an array that broadcasts along random axes. Returns its value at each output.
  Doubles RandomOperand(const Elementwise& op, int64_t count, bool positive,
                        Elementwise::Operand& operand) {
    const bool scalar = random_() % 8 == 0;
    int64_t size = OneOf({1, 1, 1, 1, 1, 2});  // Sometimes only every other value is used.
    for (int axis = op.rank - 1; axis >= 0 && !scalar; --axis) {
      if (random_() % 3 == 0) continue;
      operand.strides[axis] = size;
      size *= op.shape[axis];
    }
    const DType dtype = AnyFloat();
    Doubles values = Random(size, dtype, 2);
    for (double& value : values) value = positive ? std::abs(value) : value;
    operand.scalar = static_cast<float>(values[0]);
    if (!scalar) operand.array = Input(values, dtype);

    Doubles expanded;
    Extents at{};
    for (int64_t i = 0; i < count; ++i) {
      expanded.push_back(
          values[std::inner_product(at.begin(), at.end(), operand.strides.begin(), int64_t{0})]);
      for (int axis = op.rank - 1; axis >= 0 && ++at[axis] == op.shape[axis]; --axis) at[axis] = 0;
    }
    return expanded;
  }

  void CheckRandomOperands(Function function, const std::vector<int64_t>& shape) {
    Elementwise op = {.function = function, .rank = static_cast<int>(shape.size())};
    std::ranges::copy(shape, op.shape.begin());
    const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const bool positive =
        function == kPow || function == kLog || function == kSqrt || function == kRsqrt;
    const Doubles a = RandomOperand(op, count, positive, op.a);
    const Doubles b = IsBinary(function) ? RandomOperand(op, count, false, op.b) : a;
    SCOPED_TRACE(
        ::testing::PrintToString(std::tuple(int(function), shape, op.a.strides, op.b.strides)));
    ExpectResult(op, Reference(function, a, b), shape.back());
  }
};
BALLAST_ON_EVERY_BACKEND(ElementwiseTest);

TEST_P(ElementwiseTest, EveryFunctionMatchesFloat64UnderBroadcasting) {
  for (const Function function : kFunctions) {
    CheckRandomOperands(function, {OneOf({1, 3, 4, 1027, 4096})});
    CheckRandomOperands(function, {OneOf({2, 7, 33}), OneOf({5, 8, 64, 1100})});
    CheckRandomOperands(function, {OneOf({2, 3}), OneOf({1, 5}), 3, OneOf({1, 4, 12, 67})});
  }
  CheckRandomOperands(kSub, {2, 3, 2, 1, 3, 2, 2, 4});
}

TEST_P(ElementwiseTest, LargeTensorsAreWrittenWhole) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const Doubles a = Random(1'200'007, dtype);
    const Doubles b(a.rbegin(), a.rend());
    Elementwise op = Dense(kSwiGlu, a, b, dtype);
    const Doubles got = Result(op, std::ssize(a));
    EXPECT_TRUE(WithinContract(got, Reference(kSwiGlu, a, b), std::ssize(a), kBound));
    EXPECT_TRUE(Near(Result(op, std::ssize(a), dtype), Rounded(got, dtype)));

    // A row vector minus a column vector.
    op = {kSub, 2, {1100, 1000}, {op.a.array, 0, {0, 1}}, {op.b.array, 0, {1, 0}}};
    Doubles want(1'100'000);
    for (size_t i = 0; i < want.size(); ++i) want[i] = a[i % 1000] - b[i / 1000];
    EXPECT_TRUE(Near(Result(op, std::ssize(want), dtype), Rounded(want, dtype)));
  }
  CheckRandomOperands(kSub, {31, 37, 1028});
}

TEST_P(ElementwiseTest, LargeTensorsBroadcastOverRowsOfAnyLength) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU has one kernel for all sizes";
  constexpr int64_t kCount = 1'200'000;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const Doubles values = Random(kCount, dtype);
    const In array = Input(values, dtype);
    for (const int64_t columns : {2, 3, 4, 5, 6, 7, 9, 1001, 1004}) {
      const int64_t rows = kCount / 3 / columns - 1;
      const Extents flat = {rows * columns, columns, 1};
      const Extents row = {columns, 0, 1};
      const Extents column = {rows, 1, 0};
      for (const auto& [a, b] : {std::pair{flat, row}, {column, flat}, {row, column}}) {
        const Elementwise op = {kSub, 3, {3, rows, columns}, {array, 0, a}, {array, 0, b}};
        Doubles want(3 * rows * columns);
        for (int64_t i = 0; i < std::ssize(want); ++i) {
          const Extents at = {i / columns / rows, i / columns % rows, i % columns};
          const auto value = [&](const Extents& strides) {
            return values[at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]];
          };
          want[i] = value(a) - value(b);
        }
        EXPECT_TRUE(Near(Result(op, std::ssize(want), dtype), Rounded(want, dtype)))
            << Info(dtype).name << ", " << columns << " columns";
      }
    }
  }
}

TEST_P(ElementwiseTest, EmptyTensorsAreFine) {
  Elementwise op = Dense(kAdd, {}, {});
  op.rank = 2;
  op.shape = {3, 0};
  EXPECT_TRUE(Result(op, 0).empty());
}

TEST_P(ElementwiseTest, UnaryFunctionsAreAccurateValueByValue) {
  Doubles x;
  for (int i = -12000; i <= 12000; ++i) x.push_back(i / 101.0);
  for (int exponent = -37; exponent <= 38; ++exponent) {
    x.insert(x.end(), {std::pow(10.0, exponent), -std::pow(10.0, exponent)});
  }
  x = Rounded(x);
  for (const Function function : kFunctions) {
    if (IsBinary(function)) continue;
    EXPECT_TRUE(Near(Result(Dense(function, x, x), std::ssize(x)),
                     Rounded(Reference(function, x, x)), 3e-5))
        << "function " << int(function);
  }
}

TEST_P(ElementwiseTest, SpecialValuesFollowIeee) {
  const Doubles specials = {0.0, -0.0, 1, -1, 0.5, -2, 0x1p127, -0x1p127, kInf, -kInf, kNan};
  Doubles a;
  Doubles b;
  for (const double first : specials) {
    a.insert(a.end(), specials.size(), first);
    b.insert(b.end(), specials.begin(), specials.end());
  }
  for (const Function function : kFunctions) {
    EXPECT_TRUE(Near(Result(Dense(function, a, b), std::ssize(a)),
                     Rounded(Reference(function, a, b)), 1e-5))
        << "function " << int(function);
  }
}

// A GPU has quicker versions of these for large tensors of 16 bits.
TEST_P(ElementwiseTest, LogAndPowOfEvery16BitValueAreWithinAnUlp) {
  const Doubles exponents = {0,     -0.0, 1,   -1,   2,    3,      -3,   0.5,   -0.5, 2.5,
                             0.125, 7,    255, -300, 1024, 0x1p15, kInf, -kInf, kNan};
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Doubles a;
    Doubles b;
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const auto pattern = static_cast<uint16_t>(bits);
      a.insert(a.end(), exponents.size(), LoadFloat(&pattern, dtype, 0));
      b.insert(b.end(), exponents.begin(), exponents.end());
    }
    const double ulp = dtype == DType::kF16 ? 0x1p-10 : 0x1p-7;
    const double least = dtype == DType::kF16 ? 0x1p-24 : 0x1p-133;
    for (const Function function : {kLog, kPow}) {
      const Doubles got = Result(Dense(function, a, b, dtype), std::ssize(a), dtype);
      const Doubles want = Rounded(Reference(function, a, b), dtype);
      for (size_t i = 0; i < a.size(); ++i) {
        const bool exact = std::isnan(want[i]) ? std::isnan(got[i]) : got[i] == want[i];
        const bool near = std::isfinite(want[i]) &&
                          std::abs(got[i] - want[i]) <= std::max(ulp * std::abs(want[i]), least);
        ASSERT_TRUE(exact || near) << "function " << int(function) << " of " << a[i] << " and "
                                   << b[i] << " is " << got[i] << ", not " << want[i];
      }
    }
  }
}

TEST_P(ElementwiseTest, GeluDoesNotOverflow) {
  EXPECT_TRUE(Near(Result(Dense(kGeluTanh, {-40, -13.5, 1, 11, 40}, {}), 5),
                   {0, 0, 0.841192, 11, 40}, 1e-6));
}

}  // namespace
}  // namespace ballast::kernels
