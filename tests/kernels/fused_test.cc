// Fused ops: linears against float64, and the append against its members run one by one.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <utility>
#include <vector>

#include "tests/kernels/op_test.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

using enum DType;

// A number of tokens for each kernel that a GPU chooses between.
constexpr int64_t kEveryPath[] = {1, 2, 3, 8, 20, 70};

struct Chain {
  struct Member {
    const Weights* weights;
    int64_t first_row = 0;
    int64_t n = -1;  // By default, all rows.
  };
  std::vector<Member> members;
  std::optional<Norm> norm;
  std::optional<Function> join;
  bool biases = false;
  double scale = 1;  // Of x.
  float epsilon = 1e-5F;
  DType output = kF32;
  DType type = kF32;  // Of every other array but the weights.
  bool last_norm = false;
  DType norm_type = kF32;  // Of the first norm's weight.
};

Doubles Normalized(const Chain& chain, Doubles x, const Doubles& weight) {
  const auto k = static_cast<double>(weight.size());
  for (size_t start = 0; start < x.size(); start += weight.size()) {
    const std::span row(x.data() + start, weight.size());
    double mean = 0;
    for (const double value : row) mean += chain.norm == Norm::kLayer ? value / k : 0;
    double variance = 0;
    for (const double value : row) variance += (value - mean) * (value - mean) / k;
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = (row[i] - mean) / std::sqrt(variance + chain.epsilon) * weight[i];
    }
  }
  return x;
}

Doubles Multiplied(const Linear& op, const Weights& weights, const Doubles& x,
                   const Doubles& bias) {
  const int64_t k = op.weight.columns;
  Doubles y(op.m * op.n);
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    const float* row = weights.values.data() + (op.first_row + i % op.n) * k;
    const double* token = x.data() + i / op.n * k;
    double sum = bias.empty() ? 0 : bias[i % op.n];
    for (int64_t j = 0; j < k; ++j) sum += row[j] * token[j];
    y[i] = sum;
  }
  return y;
}

double Gate(Function function, double a) {
  if (function == Function::kRelu) return std::max(a, 0.0);
  if (function == Function::kSwiGlu || function == Function::kSilu) return a / (1 + std::exp(-a));
  if (function == Function::kGeGlu || function == Function::kGelu) {
    return a / 2 * std::erfc(-a / std::numbers::sqrt2);
  }
  return a / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a)));
}

Doubles Joined(Function function, const Doubles& a, Doubles b) {
  for (size_t i = 0; i < b.size(); ++i) {
    b[i] = function == Function::kAdd ? a[i] + b[i] : Gate(function, a[i]) * b[i];
  }
  return b;
}

In AsInput(const Out& out) { return {out.data, out.dtype}; }

class FusedLinearsTest : public WeightTest {
 protected:
  struct Problem {
    FusedLinears op;
    std::vector<Out> results;
    std::vector<Doubles> want;
  };

  Problem Pose(const Chain& chain, int64_t m, Doubles x) {
    const int64_t k = chain.members.front().weights->matrix.columns;
    Problem problem;
    FusedLinears& op = problem.op;
    In input = Input(x, chain.type);
    if (chain.norm) {
      const Doubles weight = Random(k, chain.norm_type);
      op.norm = {.norm = *chain.norm,
                 .x = input,
                 .rows = m,
                 .columns = k,
                 .epsilon = chain.epsilon,
                 .weight = Input(weight, chain.norm_type),
                 .out = Output(m * k, chain.type)};
      input = AsInput(op.norm->out);
      x = Normalized(chain, std::move(x), weight);
    }
    for (const auto& [weights, first_row, rows] : chain.members) {
      const int64_t n = rows < 0 ? weights->matrix.rows : rows;
      const Doubles bias = Random(chain.biases ? n : 0, chain.type);
      op.linears.push_back({input, weights->matrix, m, first_row, n,
                            chain.biases ? Input(bias, chain.type) : In{},
                            Output(m * n, chain.join ? chain.type : chain.output)});
      problem.results.push_back(op.linears.back().y);
      problem.want.push_back(Multiplied(op.linears.back(), *weights, x, bias));
    }
    if (!chain.join) return problem;

    const bool paired = op.linears.size() == 2;
    const int64_t count = std::ssize(problem.want.back());
    if (IsActivation(*chain.join)) {
      op.join = {.function = *chain.join,
                 .shape = {count},
                 .a = {.array = AsInput(op.linears.back().y), .strides = {1}},
                 .out = Output(count, chain.output)};
      problem.results = {op.join->out};
      for (double& value : problem.want.back()) value = Gate(*chain.join, value);
      return problem;
    }
    Doubles a = paired ? problem.want.front() : Random(count, chain.type);
    if (chain.last_norm && chain.type == kBF16) {  // A row whose squares a float cannot hold.
      std::ranges::copy(Random(count / m, kBF16, 1e30), a.end() - count / m);
    }
    op.join = {.function = *chain.join,
               .shape = {count},
               .a = {.array = paired ? AsInput(op.linears.front().y) : Input(a, chain.type),
                     .strides = {1}},
               .b = {.array = AsInput(op.linears.back().y), .strides = {1}},
               .out = Output(count, chain.output)};
    problem.results = {op.join->out};
    problem.want = {Joined(*chain.join, a, problem.want.back())};
    if (chain.last_norm) AddLastNorm(chain, op.join->out, problem);
    return problem;
  }

  void AddLastNorm(const Chain& chain, const Out& sum, Problem& problem) {
    const auto [m, n] = std::pair(problem.op.linears[0].m, problem.op.linears[0].n);
    const Doubles weight = Random(n, chain.type);
    const Doubles bias = Random(n, chain.type);
    problem.results.push_back(Output(m * n, chain.output));
    problem.op.last_norm = {Norm::kLayer,
                            AsInput(sum),
                            m,
                            n,
                            chain.epsilon,
                            Input(weight, chain.type),
                            Input(bias, chain.type),
                            problem.results.back()};
    Doubles want = Normalized({.norm = Norm::kLayer}, problem.want[0], weight);
    for (int64_t i = 0; i < m * n; ++i) want[i] += bias[i % n];
    problem.want.push_back(std::move(want));
  }

  Problem Pose(const Chain& chain, int64_t m) {
    return Pose(chain, m,
                Random(m * chain.members[0].weights->matrix.columns, chain.type, chain.scale));
  }

  void ExpectContract(const Chain& chain, std::span<const int64_t> counts = kEveryPath) {
    // Each inner array in BF16 may be rounded.
    const double bound = chain.type == kBF16 ? 4e-5 : 1e-5;
    for (const int64_t m : counts) {
      const Problem problem = Pose(chain, m);
      Execute(problem.op);
      for (size_t i = 0; i < problem.want.size(); ++i) {
        const Doubles& want = problem.want[i];
        EXPECT_TRUE(WithinContract(Values(problem.results[i], std::ssize(want)), want,
                                   std::ssize(want) / std::max<int64_t>(m, 1), bound, chain.output))
            << "result " << i << " of " << chain.members[0].weights->Name() << ", " << m
            << " tokens";
      }
    }
  }

  // Small enough that a gate stays where its function bends.
  Weights Small(DType dtype, int64_t rows, int64_t columns) {
    return RandomWeights(dtype, rows, columns, 0.125F);
  }
};
BALLAST_ON_EVERY_BACKEND(FusedLinearsTest);

TEST_P(FusedLinearsTest, ATransformersThreeChainsMeetTheContractInEveryFormat) {
  for (const DType format : WeightFormats()) {
    const Weights q = Small(format, 139, 420);
    const Weights k = Small(format, 70, 420);
    const Weights v = Small(format, 70, 420);
    ExpectContract({{{&q}, {&k}, {&v}}, Norm::kRms});
    ExpectContract({{{&k}, {&v}}, Norm::kRms, Function::kSwiGlu});
    ExpectContract({{{&q}}, {}, Function::kAdd});
  }
}

TEST_P(FusedLinearsTest, TakesMixedFormatsBiasesExpertsAndEveryJoin) {
  const Weights a = Small(kQ4_K, 3 * 75, 768);
  const Weights b = Small(kQ6_K, 75, 768);
  const Weights c = Small(kF16, 75, 768);
  const Chain::Member first = {&a, 0, 75};
  const Chain::Member second = {&a, 75, 75};
  const Chain::Member aligned_with_second = {&a, 75 + 64, 75};
  ExpectContract({{first, second, {&b}}, Norm::kRms, {}, true});
  ExpectContract({{first, second, first, second, {&c}}, Norm::kRms, {}, true});
  ExpectContract({{second, first}, Norm::kLayer, {}, true});
  for (const Function join :
       {Function::kAdd, Function::kSwiGlu, Function::kGeGlu, Function::kGeGluTanh}) {
    ExpectContract({{second}, Norm::kRms, join, true});
    ExpectContract({{second, aligned_with_second}, Norm::kRms, join, true});
    ExpectContract({{first, second}, {}, join, true});
    ExpectContract({{{&c}, {&b}}, {}, join, true});
    ExpectContract({{{&b}, {&c}}, Norm::kRms, join, true});
    ExpectContract({.members = {{&b}, {&b}}, .join = join, .output = kBF16});
  }
}

TEST_P(FusedLinearsTest, AModelsChainsMayBeInAnyFloatType) {
  for (const DType format : {kF32, kF16, kBF16, kQ4_0}) {
    const Weights a = Small(format, 136, 544);
    const Weights b = Small(format, 72, 544);
    const Weights c = Small(format, 72, 544);
    for (const DType type : {kF32, kF16, kBF16}) {
      const auto expect = [&](Chain chain) {
        chain.biases = true;
        chain.output = chain.type = type;
        ExpectContract(chain, {{1, 20, 70}});
      };
      expect({{{&a}, {&b}, {&c}}, Norm::kRms});
      expect({{{&b}, {&c}}, Norm::kRms, Function::kSwiGlu});
      for (const Function join : {Function::kAdd, Function::kRelu, Function::kSilu, Function::kGelu,
                                  Function::kGeluTanh}) {
        expect({{{&b}}, {}, join});
      }
    }
  }
}

// Several pieces for each block, with every edge inside one.
TEST_P(FusedLinearsTest, LargeProductsOf16BitsApplyTheirFunction) {
  if (!OnGpu()) GTEST_SKIP() << "the members' own tests cover the CPU";
  using enum Function;
  for (const DType type : {kF16, kBF16}) {
    const Weights weights = Small(type, 2 * 2056 + 3, 72);
    const Chain::Member first = {&weights, 3, 2056};
    const Chain::Member second = {&weights, 2056 + 3, 2056};
    for (const Function join : {kRelu, kSilu, kGelu, kGeluTanh, kSwiGlu, kGeGlu, kGeGluTanh}) {
      Chain chain = {.members = {first},
                     .join = join,
                     .biases = join != kSwiGlu,
                     .output = type,
                     .type = type};
      if (IsJoin(join)) chain.members.push_back(second);
      ExpectContract(chain, {{join == kGelu ? 2200 : join == kSwiGlu ? 1100 : 900}});
    }
  }
}

TEST_P(FusedLinearsTest, LargeProductsOf16BitsShareALaunch) {
  if (!OnGpu()) GTEST_SKIP() << "the members' own tests cover the CPU";
  for (const DType type : {kF16, kBF16}) {
    const Weights q = Small(type, 4096 + 5, 136);
    const Weights k = Small(type, 1000, 136);
    ExpectContract({.members = {{&q, 5, 4096}, {&k}, {&k, 8, 992}},
                    .biases = type == kF16,
                    .output = type,
                    .type = type},
                   {{512, type == kF16 ? 620 : 2100}});
  }
}

// On a GPU, the last sizes give each block all the rows of its tokens, in each width of piece.
TEST_P(FusedLinearsTest, ALayerNormMayFollowTheResidual) {
  const auto expect = [&](DType format, DType type, int64_t m, int64_t n) {
    const Weights weights = Small(format, n, IsFloat(format) ? 24 : 256);
    ExpectContract({.members = {{&weights}},
                    .join = Function::kAdd,
                    .biases = true,
                    .output = type,
                    .type = type,
                    .last_norm = true},
                   {{m}});
  };
  for (const int64_t m : {1, 70}) {
    for (const DType type : {kF32, kF16, kBF16}) expect(type, type, m, 136);
    expect(kQ4_K, kF32, m, 136);
  }
  if (!OnGpu()) return;
  expect(kF16, kF16, 16'300, 384);
  expect(kBF16, kBF16, 33'100, 216);
  expect(kF16, kF16, 16'001, 728);
}

// Rows end inside a stage of a GPU's ring, and tokens fill only a part of it.
TEST_P(FusedLinearsTest, AFewTokensOf16BitsTakeEveryChain) {
  using enum Function;
  const int64_t rows = OnGpu() ? 2205 : 70;
  for (const DType type : {kF16, kBF16}) {
    const Weights weights = Small(type, 2 * rows, type == kF16 ? 520 : 2568);
    const Chain::Member first = {&weights, 0, rows};
    const Chain::Member second = {&weights, rows, rows};
    const auto expect = [&](Chain chain, const std::vector<int64_t>& counts) {
      chain.output = chain.type = type;
      ExpectContract(chain, counts);
    };
    expect({{first, {&weights, 3, 67}, second}, Norm::kRms, {}, true}, {1, 3, 8});
    expect({{first}, {}, kAdd, true}, {1, 8});
    expect({{first, {&weights, 16, rows}}, Norm::kRms, kSwiGlu}, {1, 5});
    for (const Function join : {kRelu, kSilu, kGelu, kGeluTanh, kGeGlu, kGeGluTanh}) {
      expect({{first}, {}, join, true}, {2});
    }
    if (type == kF16) continue;
    for (const double scale : {1e-30, 1e30}) {
      expect({.members = {first}, .norm = Norm::kRms, .scale = scale, .epsilon = 0}, {2});
    }
  }
}

TEST_P(FusedLinearsTest, LargeProductsOfF32ShareTheirInputAndAddTheirResidual) {
  if (!OnGpu()) GTEST_SKIP() << "only a GPU splits them into terms";
  const Weights a = Small(kF32, 1024, 2056);
  const Weights b = Small(kF32, 1100, 2056);
  for (const int64_t allowance : {1 << 26, 1 << 21}) {
    SetScratchAllowance(allowance);
    ExpectContract({.members = {{&a}, {&b}}, .biases = true}, {{130}});
    ExpectContract({.members = {{&a}}, .join = Function::kAdd, .biases = true}, {{130}});
  }
}

TEST_P(FusedLinearsTest, TheNormTakesAnyMagnitudeAndAnyWidth) {
  const Weights narrow = Small(kQ4_0, 80, 96);
  for (const double scale : {1e-30, 1e-20, 1e20, 1e36}) {
    ExpectContract({.members = {{&narrow}}, .norm = Norm::kRms, .scale = scale, .epsilon = 0});
  }
  for (const int64_t k : {3072, 3104, 6144, 6176, 8192, 8224}) {
    const Weights wide = Small(kQ8_0, 64, k);
    ExpectContract({{{&wide}, {&wide}}, Norm::kRms, Function::kSwiGlu}, {{1, 2, 9}});
  }
}

TEST_P(FusedLinearsTest, TheNormsWeightMayBeIn16Bits) {
  for (const int64_t k : {96, 2080, 6176}) {
    const Weights weights = Small(kQ4_0, 64, k);
    for (const DType type : {kF16, kBF16}) {
      for (const double scale : {1.0, 1e30}) {
        ExpectContract(
            {.members = {{&weights}}, .norm = Norm::kRms, .scale = scale, .norm_type = type});
      }
    }
  }
}

TEST_P(FusedLinearsTest, TakesMoreRowsThanTheDeviceHasRoomForAtOnce) {
  const Weights tall = Small(kQ4_0, 20'000, 64);
  const Weights other = Small(kQ4_0, 20'000, 64);
  const Weights few = Small(kQ4_0, 64, 64);
  ExpectContract({{{&few}, {&tall}, {&other}}, Norm::kRms}, {{1, 4, 8, 33}});
  ExpectContract({{{&tall}, {&other}}, Norm::kRms, Function::kSwiGlu}, {{1, 4, 8, 33}});
}

TEST_P(FusedLinearsTest, MeetsTheContractAtAModelsWidth) {
  if (!OnGpu()) GTEST_SKIP() << "the members' own tests cover the CPU";
  const Weights q = Small(kQ4_K, 4096, 4096);
  const Weights k = Small(kQ4_K, 1024, 4096);
  const Weights v = Small(kQ6_K, 1024, 4096);
  const Weights up = Small(kQ4_K, 4096, 4096);
  ExpectContract({{{&q}, {&k}, {&k}}, Norm::kRms}, {{1, 4, 16}});
  ExpectContract({{{&q}, {&k}, {&v}}, Norm::kRms}, {{1, 4, 16}});
  ExpectContract({{{&q}, {&up}}, Norm::kRms, Function::kSwiGlu}, {{1, 4, 16}});
  ExpectContract({{{&k}}, {}, Function::kAdd}, {{1, 4, 16, 61}});
}

// On Hopper their launches divide the multiprocessors, in another way at each of these sizes.
TEST_P(FusedLinearsTest, FormatsOfOneInputRunSideBySide) {
  if (!OnGpu()) GTEST_SKIP() << "the members' own tests cover the CPU";
  const Weights q = Small(kQ4_K, 4096, 1280);
  const Weights k = Small(kQ5_K, 1024, 1280);
  const Weights v = Small(kQ6_K, 1024, 1280);
  ExpectContract({{{&q}, {&q, 0, 1024}, {&v}}, Norm::kRms}, {{30, 64, 128, 300}});
  ExpectContract({{{&v}, {&q, 16, 2000}, {&k}}, {}, {}, true}, {{9, 64, 250}});
  const Weights long_k = Small(kQ4_K, 200, 8448);
  const Weights long_v = Small(kQ6_K, 100, 8448);
  ExpectContract({{{&long_k}, {&long_v}}}, {{9, 64, 130}});
}

// The two warps of a pair trade their sums in each size of block.
TEST_P(FusedLinearsTest, AGatedPairTakesManyTokens) {
  if (!OnGpu()) GTEST_SKIP() << "the members' own tests cover the CPU";
  for (const DType format : {kQ2_K, kQ8_0}) {
    const Weights gate = Small(format, 4100, 256);
    const Weights up = Small(format, 4100, 256);
    ExpectContract({{{&gate}, {&up}}, Norm::kRms, Function::kSwiGlu, true},
                   {{31, 64, 125, 250, 512}});
  }
}

TEST_P(FusedLinearsTest, WorksInPanelsWithinAnyScratchAllowance) {
  const Weights gate = Small(kQ5_K, 130, 256);
  const Weights up = Small(kQ5_K, 130, 256);
  for (const int64_t allowance : {0, 20'000, 100'000, 1 << 24}) {
    SetScratchAllowance(allowance);
    ExpectContract({{{&gate}, {&up}}, Norm::kRms, Function::kSwiGlu}, {{0, 301}});
    ExpectContract({{{&up}}, Norm::kRms, Function::kAdd}, {{301}});
  }
}

TEST_P(FusedLinearsTest, ANanStaysWithItsToken) {
  const Weights gate = Small(kQ4_K, 64, 256);
  const Weights up = Small(kQ4_K, 64, 256);
  for (const int64_t m : kEveryPath) {
    Doubles x = Random(m * 256);
    x[5] = kNan;
    const Problem problem = Pose({{{&gate}, {&up}}, Norm::kRms, Function::kSwiGlu}, m, x);
    Execute(problem.op);
    const Doubles got = Values(problem.results[0], m * 64);
    EXPECT_TRUE(std::all_of(got.begin(), got.begin() + 64, [](double y) { return std::isnan(y); }));
    EXPECT_TRUE(WithinContract(std::span(got).subspan(64), std::span(problem.want[0]).subspan(64),
                               64, 1e-5));
  }
}

// If a GPU ran the members one by one, every other test would still pass.
TEST_P(FusedLinearsTest, AGpuSkipsTheInnerArrays) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU runs the members";
  const Weights floats = Small(kBF16, 64, 256);
  for (const int64_t m : {1, 70}) {
    const Problem added = Pose({.members = {{&floats}},
                                .join = Function::kAdd,
                                .biases = true,
                                .output = kBF16,
                                .type = kBF16},
                               m);
    Execute(added.op);
    EXPECT_TRUE(std::isnan(Values(added.op.linears[0].y, 1)[0]));
  }
  const Weights weights = Small(kQ4_K, 64, 256);
  Chain gated = {{{&weights}, {&weights}}, Norm::kRms, Function::kSwiGlu};
  for (const DType type : {kF32, kBF16}) {
    gated.norm_type = type;
    const Problem problem = Pose(gated, 1);
    Execute(problem.op);
    EXPECT_TRUE(std::isnan(Values(problem.op.norm.value_or(Normalize{}).out, 1)[0]));
    EXPECT_TRUE(std::isnan(Values(problem.op.linears[1].y, 1)[0]));
  }
}

}  // namespace
}  // namespace ballast::kernels
