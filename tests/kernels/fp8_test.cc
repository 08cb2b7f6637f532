// Linears with fp8_activations, against float64 on activations that the test rounds for itself.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "kernels/formats/fp8_g128.h"
#include "kernels/formats/random_weights.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

using enum DType;

constexpr int64_t kFewestRounded = 129;  // On a GPU.

// A token scaled to a peak of 448, with each value rounded to 4 digits, or to a multiple of 2^-9.
void RoundToken(std::span<double> token) {
  float peak = 0x1p-116F;
  for (const double value : token) peak = std::max(peak, std::abs(static_cast<float>(value)));
  for (double& value : token) {
    const double scaled = static_cast<float>(value) * (448 / peak);
    const double step = std::ldexp(1.0, std::max(std::ilogb(scaled), -6) - 3);
    value = std::nearbyint(scaled / step) * step * peak / 448;
  }
}

struct Fp8Chain {
  struct Member {
    const Weights* weights;
    int64_t first_row = 0;
    int64_t n = -1;  // By default, all rows.
    bool fp8_activations = true;
  };
  std::vector<Member> members;
  std::optional<DType> norm;  // Of its weight.
  std::optional<Function> join;
  bool biases = false;
  DType input = kF32;
  DType output = kF32;
};

class Fp8Test : public WeightTest {
 protected:
  struct Problem {
    FusedLinears op;
    std::vector<Out> results;
    std::vector<Doubles> want;
  };

  bool Rounds([[maybe_unused]] const Linear& op) const {
#ifdef BALLAST_HAS_CUDA
    if (OnGpu()) {
      return op.fp8_activations && context_->has_wgmma() && op.m >= kFewestRounded &&
             op.weight.dtype == kFP8_G128;
    }
#endif
    return op.fp8_activations;
  }

  // With a scale of its own for each 128 values, and every code but E4M3's NaN.
  Weights Fp8Weights(int64_t rows, int64_t columns) {
    std::vector<uint8_t> file = formats::RandomWeights(kFP8_G128, rows * columns, random_, 0.25F);
    for (size_t i = 0; i < file.size(); ++i) {
      if (i % sizeof(formats::FP8_G128::Block) < 128 && (file[i] & 0x7f) == 0x7f) --file[i];
    }
    return Store(kFP8_G128, rows, columns, std::move(file));
  }

  // Adds the norm, and gives what it makes of x. First x is moved to where that is far from any
  // tie, so that the norm's own rounding cannot change which E4M3 is nearest.
  Doubles AddNorm(FusedLinears& op, DType weight_type, DType type, int64_t m, Doubles x) {
    const int64_t k = std::ssize(x) / m;
    Doubles weight = Random(k, weight_type);
    std::ranges::replace_if(weight, [](double value) { return std::abs(value) < 0.01; }, 1.0);
    Doubles normalized = x;
    for (int64_t start = 0; start < m * k; start += k) {
      RoundToken({&normalized[start], static_cast<size_t>(k)});
      double squares = 0;
      for (int64_t i = start; i < start + k; ++i) {
        x[i] = normalized[i] * (1 + 0.003 * std::sin(i)) / weight[i - start];
        x[i] = Rounded({x[i]}, type).front();
        squares += x[i] * x[i];
      }
      const double root = std::sqrt(squares / static_cast<double>(k) + 1e-5);
      for (int64_t i = start; i < start + k; ++i) {
        normalized[i] = x[i] * weight[i - start] / root;
      }
    }
    op.norm = {Norm::kRms, Input(x, type),     m, k, 1e-5F, Input(weight, weight_type),
               {},         Output(m * k, type)};
    return Rounded(normalized, type);
  }

  Doubles Expected(const Linear& op, const Weights& weights, Doubles x, const Doubles& bias) const {
    const int64_t k = op.weight.columns;
    Doubles y(op.m * op.n);
    for (int64_t token = 0; token < op.m; ++token) {
      double* values = &x[token * k];
      if (Rounds(op)) RoundToken({values, values + k});
      for (int64_t i = 0; i < op.n; ++i) {
        const float* row = &weights.values[(op.first_row + i) * k];
        double sum = bias.empty() ? 0 : bias[i];
        for (int64_t j = 0; j < k; ++j) sum += row[j] * values[j];
        y[token * op.n + i] = sum;
      }
    }
    return y;
  }

  void AddJoin(Problem& problem, const Fp8Chain& chain) {
    FusedLinears& op = problem.op;
    const bool paired = op.linears.size() == 2;
    Doubles b = problem.want.back();
    const Doubles a = paired ? problem.want.front() : Random(std::ssize(b), chain.input);
    const auto result = [](const Linear& linear) { return In{linear.y.data, linear.y.dtype}; };
    op.join = {
        .function = *chain.join,
        .shape = {std::ssize(b)},
        .a = {.array = paired ? result(op.linears.front()) : Input(a, chain.input), .strides = {1}},
        .b = {.array = result(op.linears.back()), .strides = {1}},
        .out = Output(std::ssize(b), chain.output)};
    for (size_t i = 0; i < b.size(); ++i) {
      b[i] = chain.join == Function::kAdd ? a[i] + b[i] : a[i] / (1 + std::exp(-a[i])) * b[i];
    }
    problem.results = {op.join->out};
    problem.want = {b};
  }

  Problem Pose(const Fp8Chain& chain, int64_t m, Doubles x) {
    Problem problem;
    FusedLinears& op = problem.op;
    if (chain.norm) x = AddNorm(op, *chain.norm, chain.input, m, x);
    const In input = chain.norm ? In{op.norm->out.data, chain.input} : Input(x, chain.input);
    for (const auto& [weights, first_row, rows, fp8_activations] : chain.members) {
      const int64_t n = rows < 0 ? weights->matrix.rows : rows;
      const Doubles bias = Random(chain.biases ? n : 0);
      op.linears.push_back(
          {input, weights->matrix, m, first_row, n, chain.biases ? Input(bias) : In{},
           Output(m * n, chain.join ? chain.input : chain.output), fp8_activations});
      problem.results.push_back(op.linears.back().y);
      problem.want.push_back(Expected(op.linears.back(), *weights, x, bias));
    }
    if (chain.join) AddJoin(problem, chain);
    return problem;
  }

  void ExpectContract(const Fp8Chain& chain, int64_t m, const Doubles& x) {
    const Problem problem = Pose(chain, m, x);
    Execute(problem.op);
    for (size_t i = 0; i < problem.want.size(); ++i) {
      const Doubles& want = problem.want[i];
      EXPECT_TRUE(WithinContract(Values(problem.results[i], std::ssize(want)), want,
                                 problem.op.linears[i].n, 1e-5, chain.output))
          << "result " << i << " of " << chain.members[i].weights->Name() << ", " << m << " tokens";
    }
  }

  void ExpectContract(const Fp8Chain& chain, int64_t m) {
    ExpectContract(chain, m, Random(m * chain.members[0].weights->matrix.columns, chain.input));
  }
};
BALLAST_ON_EVERY_BACKEND(Fp8Test);

TEST_P(Fp8Test, MultipliesRoundedTokensOrWhereAGpuWouldGainNothingExactOnes) {
  const Weights weights = Fp8Weights(139, 384);
  for (const int64_t m : {1, 2, 4, 20, 128, 129, 300}) ExpectContract({{{&weights}}}, m);
  const Weights short_groups = RandomWeights(kFP8_G32, 70, 160);
  ExpectContract({{{&short_groups}}}, 130);
}

TEST_P(Fp8Test, TakesAnyTypeAndRangeOfRows) {
  const Weights experts = Fp8Weights(3 * 75, 256);
  for (const DType type : {kF32, kF16, kBF16}) {
    ExpectContract({.members = {{&experts, 75, 75}}, .biases = true, .input = type, .output = type},
                   140);
  }
}

TEST_P(Fp8Test, TheNormTheGateAndTheResidualStillApply) {
  const Weights q = Fp8Weights(139, 256);
  const Weights k = Fp8Weights(70, 256);
  const Weights v = Fp8Weights(70, 256);
  ExpectContract({{{&q}, {&k}, {&v}}, kF32, {}, true}, 131);
  ExpectContract({{{&k}, {&v}}, kBF16, Function::kSwiGlu, true}, 131);
  ExpectContract({{{&q, 5, 70}, {&q, 69, 70}}, kF16, Function::kSwiGlu, true, kF32, kBF16}, 131);
  ExpectContract({{{&q, 5, 70}, {&k}}, {}, Function::kSwiGlu}, 131);
  ExpectContract({{{&q}}, {}, Function::kAdd, true}, 131);
}

TEST_P(Fp8Test, ANormOfSixteenBitsIsRoundedToThemFirst) {
  const Weights weights = Fp8Weights(70, 256);
  for (const DType type : {kF16, kBF16}) {
    for (const int64_t m : {3, 131}) ExpectContract({{{&weights}}, type, {}, false, type}, m);
  }
}

// Other paths round each Linear's result before the join, and so have a looser bound.
TEST_P(Fp8Test, AGpuJoinsSixteenBitValuesToItsSums) {
  const Weights weights = Fp8Weights(140, 256);
  if (!OnGpu() ||
      !Rounds({.weight = weights.matrix, .m = kFewestRounded, .fp8_activations = true})) {
    GTEST_SKIP();
  }
  for (const DType type : {kF16, kBF16}) {
    ExpectContract({{{&weights}}, {}, Function::kAdd, true, type, type}, 300);
    ExpectContract(
        {{{&weights, 0, 70}, {&weights, 64, 70}}, type, Function::kSwiGlu, true, type, type}, 131);
  }
}

TEST_P(Fp8Test, ALinearWithoutTheOptionStaysExactBesideOneWithIt) {
  const Weights weights = Fp8Weights(70, 256);
  const Fp8Chain::Member exact = {.weights = &weights, .fp8_activations = false};
  ExpectContract({{{&weights}, exact, {&weights}}, kF32}, 130);
  ExpectContract({{exact, {&weights}}, {}, Function::kSwiGlu}, 130);
}

TEST_P(Fp8Test, EachTokenHasAScaleOfItsOwnWhateverItsMagnitudeAndOutliers) {
  constexpr int64_t kM = 135;
  constexpr int64_t kK = 256;
  const Weights weights = Fp8Weights(70, kK);
  Doubles x = Random(kM * kK);
  for (int64_t i = 0; i < kM * kK; ++i) {
    const auto exponent = static_cast<int>(i / kK - kM / 2);
    x[i] = std::ldexp(x[i], exponent + (i % kK == 77 && exponent % 2 == 0 ? 10 : 0));
  }
  ExpectContract({{{&weights}}}, kM, x);
}

TEST_P(Fp8Test, ANeighbourChangesNoBitEvenIfItIsNotFinite) {
  constexpr int64_t kM = 130;
  constexpr int64_t kK = 256;
  constexpr int64_t kN = 40;
  const Weights weights = Fp8Weights(kN, kK);
  const auto product = [&](const Doubles& x) {
    const Linear op = {Input(x), weights.matrix, kM, 0, kN, {}, Output(kM * kN), true};
    Execute(op);
    return Values(op.y, kM * kN);
  };
  Doubles x = Random(kM * kK);
  const Doubles before = product(x);
  x[9] = kNan;
  x[kK + 200] = kInf;
  std::fill_n(&x[2 * kK], kK, 0);
  const Doubles after = product(x);
  for (int64_t i = 0; i < 2 * kN; ++i) ASSERT_FALSE(std::isfinite(after[i])) << i;
  for (int64_t i = 2 * kN; i < kM * kN; ++i) ASSERT_EQ(after[i], i < 3 * kN ? 0 : before[i]) << i;
}

TEST_P(Fp8Test, AGpuTakesRowsOfAnyLength) {
  if (!OnGpu()) GTEST_SKIP();
  for (const int64_t k : {128, 4096, 4224, 8320, 16512}) {
    const Weights weights = Fp8Weights(16, k);
    for (const DType type : {kF32, kBF16}) {
      ExpectContract({.members = {{&weights}}, .input = type}, kFewestRounded);
      ExpectContract({.members = {{&weights}}, .norm = kBF16, .input = type}, kFewestRounded);
    }
  }
}

TEST_P(Fp8Test, AGpuTakesWholeAndDividedPiecesAndWorksInPanels) {
  if (!OnGpu()) GTEST_SKIP();
  const Weights tall = Fp8Weights(6100, 384);
  for (const int64_t m : {200, 300}) ExpectContract({{{&tall}}, {}, Function::kAdd}, m);
  ExpectContract({{{&tall, 0, 4500}, {&tall, 1600, 4500}}, kF32, Function::kSwiGlu}, 400);
  const Weights weights = Fp8Weights(70, 256);
  ExpectContract({{{&weights}, {&weights}}, kF32, Function::kSwiGlu}, 2100);
  SetScratchAllowance(150'000);
  ExpectContract({{{&weights}}, kF32, Function::kAdd}, 700);
}

}  // namespace
}  // namespace ballast::kernels
