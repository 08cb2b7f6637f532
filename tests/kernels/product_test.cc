#include "tests/kernels/view_test.h"

namespace ballast::kernels {
namespace {

using Pair = std::array<int64_t, 2>;

template <class AnyOp>
struct Problem {
  AnyOp op;
  Doubles want;
};

class ProductTest : public ViewTest {
 protected:
  Problem<Product> Pose(const Shape& batch, int64_t m, int64_t n, int64_t k) {
    Product op = {static_cast<int>(batch.size()), ExtentsOf(batch), m, n, k};
    const Doubles a = Draw(batch, m, k, op.a);
    const Doubles b = Draw(batch, k, n, op.b);
    Doubles want(CountOf(batch) * m * n);
    for (int64_t row = 0; row < CountOf(batch) * m; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        for (int64_t j = 0; j < n; ++j)
          want[row * n + j] += a[row * k + i] * b[(row / m * k + i) * n + j];
      }
    }
    return {op, want};
  }

 private:
  Doubles Draw(Shape shape, int64_t rows, int64_t columns, Strided& operand) {
    shape.insert(shape.end(), {rows, columns});
    const Placement placement = Place(shape);
    const DType dtype = AnyFloat();
    const Doubles array = Random(placement.size, dtype);
    operand = placement.View(Input(array, dtype));
    return placement.Elements(array);
  }
};

BALLAST_ON_EVERY_BACKEND(ProductTest);

TEST_P(ProductTest, MatchesFloat64InAnyLayout) {
  for (int trial = 0; trial < 80; ++trial) {
    SCOPED_TRACE(trial);
    const Shape batch = OneOf<Shape>({{}, {}, {}, {0}, {3}, {2, 1, 2}});
    const auto [op, want] = Pose(batch, OneOf({0, 1, 1, 5, 17, 33, 100}), OneOf({1, 7, 64, 211}),
                                 OneOf({0, 1, 16, 65, 300}));
    ExpectResult(op, want, op.m * op.n);
  }
}

TEST_P(ProductTest, HasUpToSixBatchAxes) {
  const auto [op, want] = Pose({2, 1, 3, 2, 1, 2}, 3, 4, 5);
  ExpectResult(op, want, 1);
}

TEST_P(ProductTest, LargeOnesMatchFloat64) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU has one kernel for all sizes";
  for (int trial = 0; trial < 8; ++trial) {
    const auto [op, want] = Pose({OneOf({33, 70})}, 250, OneOf({253, 256}), OneOf({19, 130}));
    ExpectResult(op, want, op.m * op.n);
  }
}

TEST_P(ProductTest, ALongSumNeedsNoScratch) {
  SetScratchAllowance(0);
  const auto [op, want] = Pose({}, 2, 40, 9000);
  ExpectResult(op, want, 1);
}

TEST_P(ProductTest, AnInfinityStaysInItsRow) {
  const Product op = {.m = 2,
                      .n = 1,
                      .k = 2,
                      .a = {Input(Doubles{kInf, 1, 2, 3}), {2, 1}},
                      .b = {Input(Doubles{1, 2}), {1, 1}}};
  EXPECT_EQ(Result(op, 2), (Doubles{kInf, 8}));
}

TEST_P(ProductTest, PartsWriteWhatTheWholeDoes) {
  for (const auto& [op, want] : {Pose({}, 1, 2000, 200), Pose({}, 700, 3, 9), Pose({9}, 4, 4, 4)}) {
    const int64_t count = std::ssize(want);
    for (const int parts : {3, 40})
      EXPECT_TRUE(Near(ResultInParts(op, count, parts, count / 2), Result(op, count)));
  }
}

double Convolve(const Convolution& op, const Doubles& x, const Doubles& weight, int64_t image,
                int64_t filter, Pair pixel) {
  const int64_t channels = op.in_channels / op.groups;
  const int64_t first_plane =
      image * op.in_channels + filter / (op.out_channels / op.groups) * channels;
  int64_t tap = filter * channels * op.kernel[0] * op.kernel[1];
  double sum = 0;
  for (int64_t plane = first_plane; plane < first_plane + channels; ++plane) {
    for (int64_t i = 0; i < op.kernel[0]; ++i) {
      for (int64_t j = 0; j < op.kernel[1]; ++j, ++tap) {
        const int64_t row = pixel[0] * op.stride[0] + i * op.dilation[0] - op.padding[0];
        const int64_t column = pixel[1] * op.stride[1] + j * op.dilation[1] - op.padding[1];
        if (row < 0 || row >= op.size[0] || column < 0 || column >= op.size[1]) continue;
        sum += weight[tap] * x[(plane * op.size[0] + row) * op.size[1] + column];
      }
    }
  }
  return sum;
}

class ConvolutionTest : public OpTest {
 protected:
  // Draws the arrays of `op`, and finds its out_size.
  Problem<Convolution> Pose(Convolution op) {
    for (const int axis : {0, 1}) {
      const int64_t room =
          op.size[axis] + 2 * op.padding[axis] - op.dilation[axis] * (op.kernel[axis] - 1);
      op.out_size[axis] = std::max<int64_t>(room + op.stride[axis] - 1, 0) / op.stride[axis];
    }
    const Doubles x = Draw(op.batch * op.in_channels * op.size[0] * op.size[1], op.x);
    const Doubles weight =
        Draw(op.out_channels * op.in_channels / op.groups * op.kernel[0] * op.kernel[1], op.weight);
    const Doubles bias = Maybe() ? Draw(op.out_channels, op.bias) : Doubles(op.out_channels);
    const int64_t pixels = op.out_size[0] * op.out_size[1];
    Doubles want(op.batch * op.out_channels * pixels);
    for (int64_t i = 0; i < std::ssize(want); ++i) {
      const int64_t filter = i / pixels % op.out_channels;
      want[i] = bias[filter] + Convolve(op, x, weight, i / pixels / op.out_channels, filter,
                                        {i % pixels / op.out_size[1], i % op.out_size[1]});
    }
    return {op, want};
  }

 private:
  Doubles Draw(int64_t count, In& operand) {
    const DType dtype = AnyFloat();
    Doubles values = Random(count, dtype);
    operand = Input(values, dtype);
    return values;
  }
};

BALLAST_ON_EVERY_BACKEND(ConvolutionTest);

TEST_P(ConvolutionTest, CorrelatesWithoutFlipping) {
  const Convolution op = {.x = Input(Doubles{1, 2, 3}),
                          .weight = Input(Doubles{1, 10}),
                          .batch = 1,
                          .in_channels = 1,
                          .out_channels = 1,
                          .size = {1, 3},
                          .kernel = {1, 2},
                          .padding = {0, 1},
                          .out_size = {1, 5}};
  EXPECT_EQ(Result(op, 5), (Doubles{10, 21, 32, 3, 0}));
}

TEST_P(ConvolutionTest, MatchesFloat64) {
  for (int trial = 0; trial < 80; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t groups = OneOf({1, 1, 3});
    const auto [op, want] = Pose({.batch = OneOf({0, 1, 1, 1, 2, 2}),
                                  .in_channels = groups * OneOf({1, 2, 15}),
                                  .out_channels = groups * OneOf({1, 2, 5, 40}),
                                  .groups = groups,
                                  .size = OneOf<Pair>({{1, 230}, {7, 7}, {16, 13}}),
                                  .kernel = {OneOf({1, 1, 3}), OneOf({1, 3, 6})},
                                  .stride = {OneOf({1, 2}), OneOf({1, 1, 3})},
                                  .padding = {OneOf({0, 1}), OneOf({0, 1, 4})},
                                  .dilation = {OneOf({1, 1, 2}), OneOf({1, 1, 2})}});
    ExpectResult(op, want, 1);
  }
}

TEST_P(ConvolutionTest, ALargeOneMatchesFloat64) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU has one kernel for all sizes";
  const auto [op, want] = Pose({.batch = 6,
                                .in_channels = 5,
                                .out_channels = 120,
                                .size = {55, 57},
                                .kernel = {3, 3},
                                .padding = {1, 1}});
  ExpectResult(op, want, op.size[0] * op.size[1]);
}

TEST_P(ConvolutionTest, PartsWriteWhatTheWholeDoes) {
  for (const int64_t filters : {1, 8}) {
    const auto [op, want] = Pose({.batch = 1,
                                  .in_channels = 2,
                                  .out_channels = filters,
                                  .size = {50, 50},
                                  .kernel = {3, 3}});
    const int64_t count = std::ssize(want);
    for (const int parts : {3, 40})
      EXPECT_TRUE(Near(ResultInParts(op, count, parts, count / 2), Result(op, count)));
  }
}

}  // namespace
}  // namespace ballast::kernels
