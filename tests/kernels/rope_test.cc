#include <complex>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

Doubles Reference(const Rope& op, Doubles x, const Doubles& positions, const Doubles& factors) {
  const int64_t pairs = op.rotary_size / 2;
  for (int64_t head = 0; head < op.tokens * op.heads; ++head) {
    for (int64_t i = 0; i < pairs; ++i) {
      double& real = x[head * op.head_size + (op.split_halves ? i : 2 * i)];
      double& imaginary = *(&real + (op.split_halves ? pairs : 1));
      const double angle = positions[head / op.heads] * op.frequency_scale *
                           std::pow(op.base, -static_cast<double>(i) / static_cast<double>(pairs)) /
                           (factors.empty() ? 1 : factors[i]);
      const std::complex<double> turned = std::complex(real, imaginary) * std::polar(1.0, angle);
      real = turned.real();
      imaginary = turned.imag();
    }
  }
  return x;
}

using RopeTest = OpTest;
BALLAST_ON_EVERY_BACKEND(RopeTest);

TEST_P(RopeTest, BothLayoutsGiveTheKnownValues) {
  Rope op = {.x = Input(Doubles{1, 2, 3, 4}),
             .tokens = 1,
             .heads = 1,
             .head_size = 4,
             .rotary_size = 4,
             .positions = Input(Doubles{1}, DType::kI32)};
  EXPECT_TRUE(Near(Result(op, 4), {-1.14264, 1.92208, 2.95985, 4.02980}, 1e-5));
  op.split_halves = true;
  EXPECT_TRUE(Near(Result(op, 4), {-1.98411, 1.95990, 2.46238, 4.01980}, 1e-5));
}

TEST_P(RopeTest, TakesATableOfFrequenciesAndAnAmplitude) {
  const Rope op = {.x = Input(Doubles{1, 0, 0, 1, 7}),
                   .tokens = 1,
                   .heads = 1,
                   .head_size = 5,
                   .rotary_size = 4,
                   .frequency_scale = 0.5,
                   .positions = Input(Doubles{6}, DType::kI32),
                   .factors = Input(Doubles{1, 4}),
                   .frequencies = Input(Doubles{0.25, 3}, DType::kF16),
                   .amplitude = 2};
  EXPECT_TRUE(Near(
      Result(op, 5),
      {2 * std::cos(0.75), 2 * std::sin(0.75), -2 * std::sin(2.25), 2 * std::cos(2.25), 7}, 1e-6));
}

TEST_P(RopeTest, MatchesFloat64AtAnyPosition) {
  for (int trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    Rope op = {.tokens = OneOf({0, 1, 1, 3, 18}),
               .heads = OneOf({1, 3, 4, 9}),
               .head_size = OneOf({2, 7, 64, 128, 258})};
    op.rotary_size = op.head_size / OneOf({2, 2, 4}) * 2;
    op.split_halves = Maybe();
    op.base = OneOf({1e4, 5e5});
    op.frequency_scale = OneOf({1.0, 0.3});
    const DType dtype = AnyFloat();
    const Doubles x = Random(op.tokens * op.heads * op.head_size, dtype);
    Doubles positions(op.tokens);
    for (double& position : positions) position = OneOf({0, 1, -7, 4095, 131071, 2'000'000'011});
    Doubles factors = Random(Maybe() ? op.rotary_size / 2 : 0);
    for (double& factor : factors) factor = static_cast<float>(1 + std::abs(factor));
    op.x = Input(x, dtype);
    op.positions = Input(positions, OneOf({DType::kI32, DType::kI64}));
    op.factors = Optional(factors, DType::kF32);
    ExpectResult(op, Reference(op, x, positions, factors), op.head_size);
  }
}

}  // namespace
}  // namespace ballast::kernels
