// Pool and TopK.
#include <cmath>
#include <numeric>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

Doubles Reference(const Pool& op, const Doubles& x, const std::vector<int32_t>& starts) {
  Doubles want(op.sequences * op.columns);
  for (int64_t i = 0; i < std::ssize(want); ++i) {
    const int begin = starts[i / op.columns];
    const int end = starts[i / op.columns + 1];
    for (int row = begin; row < end; ++row) {
      const double value = x[row * op.columns + i % op.columns];
      if (op.pooling == Pooling::kMean) want[i] += value / (end - begin);
      if (op.pooling == Pooling::kSum) want[i] += value;
      if (op.pooling == Pooling::kMax && (row == begin || value > want[i])) want[i] = value;
      if (op.pooling == Pooling::kLast || (op.pooling == Pooling::kFirst && row == begin))
        want[i] = value;
    }
  }
  return want;
}

using PoolTest = OpTest;
BALLAST_ON_EVERY_BACKEND(PoolTest);

TEST_P(PoolTest, MatchesFloat64) {
  const std::vector<int32_t> starts = {0, 0, 1, 4, 4, 75, 91};
  for (const Pooling pooling :
       {Pooling::kFirst, Pooling::kLast, Pooling::kMean, Pooling::kMax, Pooling::kSum}) {
    for (const int64_t columns : {0, 1, 33, 384, 1100}) {
      SCOPED_TRACE(::testing::Message() << int(pooling) << ", " << columns);
      const DType dtype = AnyFloat();
      const Doubles x = Random(starts.back() * columns, dtype);
      const Pool op = {pooling, Input(x, dtype), Upload(starts), 6, columns};
      ExpectResult(op, Reference(op, x, starts), columns);
    }
  }
}

TEST_P(PoolTest, RowsThatArePickedAlreadyStayUnlessTheirSequenceIsEmpty) {
  for (const Pooling pooling : {Pooling::kFirst, Pooling::kLast}) {
    const Pool op = {.pooling = pooling,
                     .x = Input(Doubles{1, -0.0, kNan, 4, 5, kNan}),
                     .starts = Upload<int32_t>({0, 7, 7, 9}),
                     .sequences = 3,
                     .columns = 2,
                     .is_picked = true};
    const Doubles got = Result(op, 6);
    EXPECT_TRUE(Near(got, {1, 0, 0, 0, 5, kNan}));
    EXPECT_TRUE(std::signbit(got[1]));
  }
}

TEST_P(PoolTest, MeanDoesNotOverflowAndNanStaysInItsSequence) {
  const Pool op = {Pooling::kMean, Input(Doubles{0x1p127, 0x1p127, kNan, 1, 2}),
                   Upload<int32_t>({0, 2, 3, 5}), 3, 1};
  EXPECT_TRUE(Near(Result(op, 3), {0x1p127, kNan, 1.5}));
}

TEST_P(PoolTest, MaxKeepsNegativesAndNan) {
  const Pool op = {Pooling::kMax, Input(Doubles{-3, -2, 1, kNan, 2, -kInf}),
                   Upload<int32_t>({0, 2, 5, 5, 6}), 4, 1};
  EXPECT_TRUE(Near(Result(op, 4), {-2, kNan, 0, -kInf}));
}

class TopKTest : public OpTest {
 protected:
  void Check(const Doubles& x, DType dtype, int64_t columns, int k) {
    const int64_t rows = std::ssize(x) / columns;
    SCOPED_TRACE(::testing::Message() << k << " of " << rows << " x " << columns);
    std::vector<int32_t> indices;
    Doubles values;
    for (int64_t start = 0; start < std::ssize(x); start += columns) {
      const double* row = &x[start];
      std::vector<int32_t> order(columns);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int32_t a, int32_t b) {
        return row[a] > row[b] || (std::isnan(row[a]) && !std::isnan(row[b]));
      });
      for (int place = 0; place < k; ++place) {
        indices.push_back(order[place]);
        values.push_back(row[order[place]]);
      }
    }

    TopK op = {Input(x, dtype), rows, columns, k};
    for (const Out& out : {Out{}, Output(rows * k, OneOf({dtype, DType::kF32}))}) {
      op.values = out;
      op.indices = static_cast<int32_t*>(Output(rows * k, DType::kI32).data);
      Execute(op);
      EXPECT_EQ(Download(op.indices, rows * k), indices);
    }
    EXPECT_TRUE(Near(Values(op.values, rows * k), values));
  }
};
BALLAST_ON_EVERY_BACKEND(TopKTest);

TEST_P(TopKTest, MatchesAStableSort) {
  constexpr int kCases[][3] = {{0, 5, 2},       {1, 1, 1},       {3, 7, 7},       {9, 128, 8},
                               {5, 129, 32},    {2, 512, 10},    {2, 513, 10},    {2, 60, 33},
                               {2, 1024, 1024}, {2, 4096, 40},   {3, 4097, 40},   {3, 8200, 1},
                               {1, 128256, 1},  {1, 128256, 40}, {2, 41000, 1024}};
  for (const auto& [rows, columns, k] : kCases) {
    const DType dtype = AnyFloat();
    Check(Random(int64_t{rows} * columns, dtype), dtype, columns, k);
  }
}

TEST_P(TopKTest, ItsSoftmaxMatchesFloat64) {
  constexpr int kCases[][3] = {{0, 5, 2}, {1, 8, 2}, {9, 128, 8}, {6, 384, 32}, {3, 600, 4}};
  for (const auto& [rows, columns, k] : kCases) {
    const Doubles x = Random(int64_t{rows} * columns);
    const float scale = OneOf({1.0F, -2.5F});
    std::vector<int32_t> indices;
    Doubles want;
    for (int64_t start = 0; start < std::ssize(x); start += columns) {
      std::vector<int32_t> order(columns);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, std::greater(), [&](int32_t i) { return x[start + i]; });
      order.resize(k);
      double sum = 0;
      for (const int32_t i : order) sum += std::exp(scale * x[start + i]);
      for (const int32_t i : order) want.push_back(std::exp(scale * x[start + i]) / sum);
      indices.insert(indices.end(), order.begin(), order.end());
    }
    const int64_t count = std::ssize(want);
    auto* chosen = static_cast<int32_t*>(Output(count, DType::kI32).data);
    const Out values = Output(count);
    const TopKAndSoftmax op = {{Input(x), rows, columns, k, values, chosen},
                               {{values.data}, rows, k, scale, Output(count)}};
    Execute(op);
    EXPECT_EQ(Download(chosen, count), indices);
    EXPECT_TRUE(WithinContract(Values(op.softmax.out, count), want, k, kBound));
  }
}

TEST_P(TopKTest, TiesGoToTheLowerIndexAndNanIsLargest) {
  const Doubles specials = {-0.0, -kInf, kNan, 0.0, kInf, -kNan, -0.0, -1};
  for (const int k : {1, 5, 8}) Check(specials, DType::kF32, 8, k);
  for (const double value : {0.5, -kInf, kNan}) Check(Doubles(9000, value), DType::kF16, 9000, 300);
}

TEST_P(TopKTest, WorksInTheLeastScratch) {
  SetScratchAllowance(1);
  Check(Random(15000), DType::kF32, 5000, 10);
}

}  // namespace
}  // namespace ballast::kernels
