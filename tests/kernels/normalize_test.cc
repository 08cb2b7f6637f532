#include <utility>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

constexpr Norm kNorms[] = {Norm::kRms, Norm::kLayer, Norm::kL2};

// Rows and columns that reach narrow and wide teams, few rows and many, odd lengths, and rows that
// do not fit in registers.
constexpr std::pair<int64_t, int64_t> kShapes[] = {
    {150, 3},   {150, 13},   {9, 21},   {140, 1031}, {9, 33'003}, {1, 1},
    {0, 8},     {3, 0},      {5, 3},    {300, 8},    {150, 128},  {2, 172},
    {140, 577}, {135, 1032}, {1, 4096}, {2, 4099},   {2, 33000}};

double At(const Doubles& optional, int64_t i, double absent) {
  return optional.empty() ? absent : optional[i];
}

double Mean(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value;
  return sum / static_cast<double>(values.size());
}

double MeanSquare(std::span<const double> values, double center) {
  double sum = 0;
  for (const double value : values) sum += (value - center) * (value - center);
  return sum / static_cast<double>(values.size());
}

Doubles Reference(const Normalize& op, const Doubles& x, const Doubles& weight = {},
                  const Doubles& bias = {}) {
  Doubles want;
  for (int64_t start = 0; start < std::ssize(x); start += op.columns) {
    const auto row = std::span(x).subspan(start, op.columns);
    const double center = op.norm == Norm::kLayer ? Mean(row) : 0;
    const double square = MeanSquare(row, center);
    const double divisor =
        op.norm == Norm::kL2
            ? std::max<double>(std::sqrt(square * static_cast<double>(op.columns)), op.epsilon)
            : std::sqrt(square + op.epsilon);
    for (int64_t i = 0; i < op.columns; ++i)
      want.push_back((row[i] - center) / divisor * At(weight, i, 1) + At(bias, i, 0));
  }
  return want;
}

using NormalizeTest = OpTest;
BALLAST_ON_EVERY_BACKEND(NormalizeTest);

TEST_P(NormalizeTest, MatchesFloat64) {
  for (const Norm norm : kNorms) {
    for (const auto& [rows, columns] : kShapes) {
      SCOPED_TRACE(::testing::Message() << int(norm) << ": " << rows << " x " << columns);
      const DType dtype = AnyFloat();
      const DType weight_type = AnyFloat();
      const Doubles x = Random(rows * columns, dtype, 3);
      const Doubles weight = Random(Maybe() ? columns : 0, weight_type);
      const Doubles bias = Random(Maybe() ? columns : 0, weight_type, 0.01);
      const Normalize op = {norm,
                            Input(x, dtype),
                            rows,
                            columns,
                            OneOf({1e-5F, 0.5F}),
                            Optional(weight, weight_type),
                            Optional(bias, weight_type)};
      ExpectResult(op, Reference(op, x, weight, bias), columns);
    }
  }
}

TEST_P(NormalizeTest, ExtremeRowsKeepTheirPrecision) {
  constexpr std::pair<double, double> kMeansAndSpreads[] = {{0, 1e-30}, {0, 1e-20}, {0, 1},
                                                            {0, 1e20},  {0, 5e37},  {1.9, 1},
                                                            {2.1, 1},   {1e5, 1},   {-3e38, 1e35}};
  for (const int64_t columns : {64, 1000}) {
    Doubles x;
    for (int copy = 0; copy < 20; ++copy) {
      for (const auto& [mean, spread] : kMeansAndSpreads) {
        for (const double value : Random(columns))
          x.push_back(static_cast<float>(mean + spread * value));
      }
    }
    for (const Norm norm : kNorms) {
      const Normalize op = {norm, Input(x), std::ssize(x) / columns, columns, OneOf({0.0F, 1e-6F})};
      EXPECT_TRUE(WithinContract(Result(op, std::ssize(x)), Reference(op, x), columns, kBound))
          << int(norm);
    }
  }
}

TEST_P(NormalizeTest, ZeroRowsGiveZerosAndNanStaysInItsRow) {
  const Doubles x = {0, 0, 0, 0, 1, kNan, 2, 3, 1, -2, 3, 5};
  for (const Norm norm : kNorms) {
    const Normalize op = {norm, Input(x), 3, 4, 1e-5F};
    EXPECT_TRUE(Near(Result(op, 12), Reference(op, x), 1e-6)) << int(norm);
  }
}

TEST_P(NormalizeTest, LayerNormOfAConstantIsZero) {
  const Normalize op = {Norm::kLayer, Input(Doubles(777, 1234.567)), 1, 777, 1e-12F};
  EXPECT_TRUE(Near(Result(op, 777), Doubles(777, 0)));
}

class BatchNormalizeTest : public OpTest {
 protected:
  void Check(int64_t outer, int64_t channels, int64_t inner, bool given, const Doubles& x,
             DType dtype) {
    SCOPED_TRACE(::testing::Message()
                 << outer << " x " << channels << " x " << inner << ", " << given);
    const DType other = AnyFloat();
    const Doubles weight = Random(Maybe() ? channels : 0, other);
    const Doubles bias = Random(Maybe() ? channels : 0, other);
    Doubles mean = Random(given ? channels : 0, other);
    Doubles variance = Random(given ? channels : 0, other);
    for (double& value : variance) value = std::abs(value);
    const BatchNormalize op = {Input(x, dtype),
                               outer,
                               channels,
                               inner,
                               1e-3F,
                               Optional(weight, other),
                               Optional(bias, other),
                               Optional(mean, other),
                               Optional(variance, other)};

    if (!given) {
      std::vector<Doubles> members(channels);
      for (size_t i = 0; i < x.size(); ++i) members[i / inner % channels].push_back(x[i]);
      for (const Doubles& channel : members) {
        mean.push_back(Mean(channel));
        variance.push_back(MeanSquare(channel, mean.back()));
      }
    }
    Doubles want;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t c = i / inner % channels;
      want.push_back((x[i] - mean[c]) / std::sqrt(variance[c] + op.epsilon) * At(weight, c, 1) +
                     At(bias, c, 0));
    }
    ExpectResult(op, want, inner);
  }
};
BALLAST_ON_EVERY_BACKEND(BatchNormalizeTest);

TEST_P(BatchNormalizeTest, MatchesFloat64) {
  constexpr int64_t kSizes[][3] = {{1, 1, 1},     {0, 3, 2},     {2, 0, 2},   {2, 3, 0},
                                   {500, 131, 1}, {301, 520, 1}, {7, 70, 3},  {9, 5, 64},
                                   {3, 4, 196},   {2, 3, 1029},  {5, 2, 4100}};
  for (const auto& [outer, channels, inner] : kSizes) {
    for (const bool given : {false, true}) {
      const DType dtype = AnyFloat();
      Check(outer, channels, inner, given, Random(outer * channels * inner, dtype), dtype);
    }
  }
}

TEST_P(BatchNormalizeTest, ExtremeChannelsKeepTheirPrecision) {
  SetScratchAllowance(1);
  Doubles x = Random(3000);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % 2 == 0 ? x[i] + 1e6 : x[i] * 1e37;
  Check(1500, 2, 1, false, Rounded(x), DType::kF32);
}

Doubles Reference(const Softmax& op, const Doubles& x) {
  Doubles want = x;
  for (double& value : want) value *= op.scale;
  for (int64_t start = 0; start < std::ssize(x); start += op.columns) {
    const auto row = std::span(want).subspan(start, op.columns);
    const double peak = std::ranges::max(row);
    for (double& value : row) value = std::exp(value - peak);
    const double sum = Mean(row) * static_cast<double>(op.columns);
    for (double& value : row) value /= sum;
  }
  return want;
}

using SoftmaxTest = OpTest;
BALLAST_ON_EVERY_BACKEND(SoftmaxTest);

TEST_P(SoftmaxTest, MatchesFloat64) {
  for (const float scale : {1.0F, 0.125F, -3.0F}) {
    for (const auto& [rows, columns] : kShapes) {
      SCOPED_TRACE(::testing::Message() << scale << ": " << rows << " x " << columns);
      const DType dtype = AnyFloat();
      const Doubles x = Random(rows * columns, dtype, 4);
      const Softmax op = {Input(x, dtype), rows, columns, scale};
      ExpectResult(op, Reference(op, x), columns);
    }
  }
}

TEST_P(SoftmaxTest, LargeLogitsKeepTheirPrecision) {
  Doubles x = Random(200);
  for (double& value : x) value = static_cast<float>(value + 1e5);
  const Softmax op = {Input(x), 2, 100, 0.7F};
  ExpectResult(op, Reference(op, x), 100);
}

TEST_P(SoftmaxTest, ScaleOfZeroKeepsMaskedValuesOut) {
  const Softmax op = {Input(Doubles{-kInf, 7, -100, -kInf, -kInf, -kInf}), 2, 3, 0};
  EXPECT_TRUE(Near(Result(op, 6), {0, 0.5, 0.5, 0, 0, 0}));
}

TEST_P(SoftmaxTest, MaskedValuesGiveZerosAndNanStaysInItsRow) {
  const Doubles x = {-kInf, -kInf, 5, -kInf, kNan, 1, kNan, -kInf, 3e38, -3e38, 2, 2};
  EXPECT_TRUE(Near(Result(Softmax{Input(x), 6, 2}, 12),
                   {0, 0, 1, 0, kNan, kNan, kNan, kNan, 1, 0, 0.5, 0.5}));
}

}  // namespace
}  // namespace ballast::kernels
