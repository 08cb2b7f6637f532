#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <numeric>

#include "tests/kernels/attention_fixture.h"
#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

using Layout = Attention::Layout;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kLayouts = {Layout::kDense, Layout::kPacked, Layout::kPaged};
constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

// Each of `rows`, `size` times over.
std::vector<double> ConstantRows(std::initializer_list<double> rows, int size) {
  std::vector<double> values;
  for (const double row : rows) values.insert(values.end(), size, row);
  return values;
}

// Q = K = 0, so that a query averages the values that it sees.
AttentionProblem Averaging(Layout layout, DType dtype, int queries,
                           std::initializer_list<double> values) {
  const int keys = static_cast<int>(values.size());
  AttentionProblem problem = {
      .layout = layout, .sequences = {{queries, keys}}, .heads = 1, .kv_heads = 1, .dtype = dtype};
  problem.q.resize(size_t{1} * queries * problem.head_size);
  problem.k.resize(size_t{1} * keys * problem.head_size);
  problem.v = ConstantRows(values, problem.value_size);
  return problem;
}

class AttentionTest : public AttentionFixture {
 protected:
  int Between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool OneIn(int count) { return Between(1, count) == 1; }

  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return std::data(choices)[random_() % choices.size()];
  }

  // Lengths gather at the edges of tiles and pages.
  int RandomLength(int most) {
    const int edge = OneOf({0, 1, 16, 32, 64, 128, 256}) + Between(-1, 1);
    return std::clamp(OneIn(2) ? edge : Between(1, most), 0, most);
  }

  AttentionProblem RandomProblem() {
    AttentionProblem problem;
    problem.layout = kLayouts[Between(0, 2)];
    problem.dtype = kTypes[Between(0, 2)];
    problem.paged_query_type = OneIn(2) ? DType::kF32 : kTypes[Between(0, 2)];
    problem.output_type = OneIn(2) ? DType::kF32 : kTypes[Between(0, 2)];
    problem.kv_heads = Between(1, 3);
    problem.heads = problem.kv_heads * OneOf({1, 1, 2, 3, 4, 7});
    const auto size = [&] { return OneOf({Between(1, 70), 8 * Between(1, 40), 64, 64, 128, 256}); };
    problem.head_size = size();
    problem.value_size = OneIn(4) ? size() : problem.head_size;
    problem.scale =
        OneOf({1.0F, 1.0F, 1.0F, 3.0F, -1.0F}) / std::sqrt(static_cast<float>(problem.head_size));
    problem.soft_cap = OneIn(6) ? OneOf({1.5F, 30.0F}) : 0;
    problem.causal = OneIn(2);
    problem.window = OneIn(3) ? 1 + RandomLength(200) : 0;
    problem.padding_rows = Between(0, 3);
    // Fewer queries as they grow dearer, to keep the reference quick.
    const int most_queries = 60000 / problem.heads / (problem.head_size + problem.value_size + 100);
    for (int count = Between(1, 3); count > 0; --count) {
      problem.sequences.push_back({OneIn(3) ? 1 : RandomLength(most_queries), RandomLength(400)});
    }
    if (problem.layout == Layout::kDense)
      std::ranges::fill(problem.sequences, problem.sequences[0]);
    if (OneIn(4)) {
      AddMask(problem, OneIn(2) ? DType::kBool : kTypes[Between(0, 2)],
              {OneIn(2), OneIn(2), OneIn(2), !OneIn(8)});
    }
    return problem;
  }
};

BALLAST_ON_EVERY_BACKEND(AttentionTest);

TEST_P(AttentionTest, MatchesTheDefinitionOnRandomProblems) {
  for (int trial = 0; trial < 200; ++trial) EXPECT_TRUE(SolvesRandomInputs(RandomProblem()));
}

// Reaches every kernel of a backend and is small, which makes it the one to run under a sanitizer.
TEST_P(AttentionTest, DecodesAndPrefillsShareABatch) {
  for (const DType dtype : kTypes) {
    for (const int size : {64, 128, 256}) {
      const Layout layout = dtype == DType::kBF16 ? Layout::kPacked : Layout::kPaged;
      for (const float soft_cap : {0.0F, 20.0F}) {
        EXPECT_TRUE(SolvesRandomInputs({.layout = layout,
                                        .sequences = {{1, 300}, {70, 400}, {0, 9}, {9, 65}},
                                        .heads = 2,
                                        .kv_heads = 1,
                                        .head_size = size,
                                        .value_size = size,
                                        .dtype = dtype,
                                        .soft_cap = soft_cap,
                                        .causal = true,
                                        .padding_rows = 2}));
      }
    }
  }
}

TEST_P(AttentionTest, AnEncodersTextsOfAnyLengthShareABatch) {
  for (const DType dtype : kTypes) {
    for (const int size : {32, 64, 96}) {
      const int longest = OnGpu() && size != 32 ? 900 : 130;
      EXPECT_TRUE(SolvesRandomInputs({.layout = Layout::kPacked,
                                      .sequences = {{1, 1}, {longest, longest}, {17, 17}, {65, 65}},
                                      .heads = 1,
                                      .kv_heads = 1,
                                      .head_size = size,
                                      .value_size = size,
                                      .dtype = dtype,
                                      .output_type = dtype}));
    }
  }
}

// Tensor cores truncate their sums, and see only some of a float's digits at a time.
TEST_P(AttentionTest, F32KeepsItsDigitsWithLargeScoresAndOverManyKeys) {
  AttentionProblem sharp = {.sequences = {{70, 300}}, .dtype = DType::kF32, .scale = 2};
  EXPECT_TRUE(SolvesRandomInputs(sharp));
  AttentionProblem even = {
      .sequences = {{70, OnGpu() ? 30'000 : 500}}, .heads = 1, .kv_heads = 1, .dtype = DType::kF32};
  Fill(even);
  for (double& value : even.v) value = std::abs(value);
  EXPECT_TRUE(IsSolution(Solve(even), even));
}

TEST_P(AttentionTest, SinksMatchTheDefinition) {
  for (int trial = 0; trial < 60; ++trial) {
    AttentionProblem problem = RandomProblem();
    problem.sinks = Random(problem.heads, DType::kF32, 2);
    problem.sinks[0] = OneOf({problem.sinks[0], 5.0, -kInfinity});
    EXPECT_TRUE(SolvesRandomInputs(problem));
  }
}

TEST_P(AttentionTest, ASinkTakesItsShareAndHasNoValue) {
  for (const DType dtype : kTypes) {
    AttentionProblem problem = Averaging(Layout::kPaged, dtype, 1, {2, 4});
    problem.sinks = {0};
    EXPECT_TRUE(Near(Solve(problem), ConstantRows({2}, 64), 1e-6)) << problem;
    problem.sinks = {1000};
    EXPECT_TRUE(Near(Solve(problem), ConstantRows({0}, 64))) << problem;
  }
}

TEST_P(AttentionTest, PartsDivideEvenOneHeadOfOneSequence) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : {DType::kF32, DType::kF16}) {
      AttentionProblem problem = {.layout = layout,
                                  .sequences = {{700, 750}},
                                  .heads = 1,
                                  .kv_heads = 1,
                                  .dtype = dtype,
                                  .causal = true};
      Fill(problem);
      Attention op = Prepare(problem);
      const Doubles want = Solve(problem, op);
      for (const int parts : {3, OneOf({2, 50})}) {
        Doubles whole(want.size(), kNaN);
        for (op.part = {0, parts}; op.part.index < parts; ++op.part.index) {
          EXPECT_LT(MergePart(Solve(problem, op), whole), std::ssize(want) * 0.6) << problem;
        }
        EXPECT_TRUE(Near(whole, want)) << problem;
      }
    }
  }
}

TEST_P(AttentionTest, PartsWriteWhatTheWholeDoes) {
  for (int trial = 0; trial < 30; ++trial) {
    AttentionProblem problem = RandomProblem();
    Fill(problem);
    Attention op = Prepare(problem);
    const Doubles want = Solve(problem, op);
    Doubles whole(want.size(), kNaN);
    for (op.part = {0, Between(2, 5)}; op.part.index < op.part.count; ++op.part.index) {
      MergePart(Solve(problem, op), whole);
    }
    EXPECT_TRUE(Near(whole, want)) << problem;
  }
}

TEST_P(AttentionTest, FullyMaskedRowGivesZeros) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kTypes) {
      AttentionProblem problem = Averaging(layout, dtype, 3, {2, 4});
      problem.mask_type = DType::kF32;
      problem.mask_strides = {0, 0, 2, 1};
      problem.mask = {0, 0, -kInfinity, -kInfinity, 0, -kInfinity};
      EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({3, 0, 2}, 64), 64, 1e-9)) << problem;
    }
  }
}

// Some libraries mask with the lowest float, which overflows if it is scaled.
TEST_P(AttentionTest, LowestFloatIsAnOrdinaryMaskValue) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  for (const DType dtype : kTypes) {
    AttentionProblem problem = Averaging(Layout::kDense, dtype, 2, {2, 4});
    problem.mask_type = DType::kF32;
    problem.mask_strides = {0, 0, 2, 1};
    problem.mask = {kLowest, kLowest, kLowest, 0};
    EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({3, 4}, 64), 64, 1e-9)) << problem;
  }
}

TEST_P(AttentionTest, CausalMaskIsAlignedToTheLastKey) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kTypes) {
      AttentionProblem problem = Averaging(layout, dtype, 2, {1, 2, 3, 4, 5});
      problem.causal = true;
      EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({2.5, 3}, 64), 64, 1e-9)) << problem;
    }
  }
}

TEST_P(AttentionTest, WindowReachesBothWaysUnlessCausal) {
  AttentionProblem problem = Averaging(Layout::kDense, DType::kF16, 4, {1, 3, 8, 16});
  problem.window = 2;
  EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({2, 4, 9, 12}, 64), 64, 1e-9));
  problem.causal = true;
  EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({1, 2, 5.5, 12}, 64), 64, 1e-9));
  problem.window = std::numeric_limits<int64_t>::max();
  EXPECT_TRUE(WithinContract(Solve(problem), ConstantRows({1, 2, 4, 7}, 64), 64, 1e-9));
}

TEST_P(AttentionTest, LongPrefillHoldsUnderAWindow) {
  for (const Layout layout : kLayouts) {
    EXPECT_TRUE(SolvesRandomInputs({.layout = layout,
                                    .sequences = {{300, 1100}},
                                    .heads = 2,
                                    .kv_heads = 2,
                                    .causal = layout != Layout::kDense,
                                    .window = 700}));
  }
}

TEST_P(AttentionTest, OneLongSequenceDecodesAmongManyShortOnes) {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    AttentionProblem problem = {.dtype = dtype, .causal = true};
    for (int i = 0; i < 150; ++i) problem.sequences.push_back({1, i == 77 ? 9000 : Between(1, 20)});
    EXPECT_TRUE(SolvesRandomInputs(problem));
  }
}

TEST_P(AttentionTest, ManySequencesFindTheirRows) {
  AttentionProblem problem = {.layout = Layout::kPacked, .head_size = 8, .value_size = 8};
  for (int i = 0; i < 1100; ++i) {
    const int length = i % 400 == 7 ? 150 : Between(0, 3);
    problem.sequences.push_back({length, length});
  }
  for (const DType dtype : kTypes) {
    problem.dtype = dtype;
    EXPECT_TRUE(SolvesRandomInputs(problem));
  }
}

TEST_P(AttentionTest, LongDecodeWorksWithAnyScratchAllowance) {
  AttentionProblem problem = {
      .sequences = {{1, 5000}}, .heads = 8, .head_size = 128, .value_size = 128, .causal = true};
  Fill(problem);
  const Attention op = Prepare(problem);
  for (const int64_t allowance : {0, 10 << 10, 60 << 10, 64 << 20}) {
    SetScratchAllowance(allowance);
    EXPECT_TRUE(IsSolution(Solve(problem, op), problem));
  }
}

TEST_P(AttentionTest, ManyHeadsShareOneKeyHead) {
  EXPECT_TRUE(SolvesRandomInputs({.sequences = {{1, 300}, {2, 70}}, .heads = 71, .kv_heads = 1}));
}

TEST_P(AttentionTest, TakesTheLargestHeadSize) {
  for (const DType dtype : kTypes) {
    EXPECT_TRUE(SolvesRandomInputs({.sequences = {{1, 200}, {9, 40}},
                                    .kv_heads = 1,
                                    .head_size = kMaxHeadSize,
                                    .value_size = dtype == DType::kF32 ? kMaxHeadSize : 512,
                                    .dtype = dtype,
                                    .scale = 0.04F,
                                    .causal = true}));
  }
}

TEST_P(AttentionTest, EmptyBatchesAndSequencesAreFine) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kTypes) {
      AttentionProblem problem = {.layout = layout, .dtype = dtype, .padding_rows = 5};
      using Sequences = std::vector<AttentionProblem::Sequence>;
      for (const Sequences& sequences :
           {Sequences{}, Sequences{{0, 7}}, Sequences{{1, 0}}, Sequences{{90, 0}, {90, 0}}}) {
        problem.sequences = sequences;
        EXPECT_TRUE(SolvesRandomInputs(problem));
      }
    }
  }
}

TEST_P(AttentionTest, ExtremeScalesAreExact) {
  for (const DType dtype : kTypes) {
    for (const float scale : {0.0F, 1e12F}) {
      EXPECT_TRUE(SolvesRandomInputs(
          {.sequences = {{1, 200}, {40, 140}}, .dtype = dtype, .scale = scale, .causal = true}));
    }
  }
}

// Trained models park most of their attention on a first key whose value is nearly zero. The
// weights that matter are then too small for F16 unless they are scaled.
TEST_P(AttentionTest, FaintKeysCountBesideAnAttentionSink) {
  AttentionProblem problem = {.sequences = {{80, 200}}, .heads = 1, .kv_heads = 1};
  Fill(problem);
  std::fill_n(problem.v.begin(), problem.value_size, 0);
  problem.mask_type = DType::kF32;
  problem.mask_strides = {0, 0, 0, 1};
  problem.mask.resize(200);
  problem.mask[0] = 16;
  EXPECT_TRUE(IsSolution(Solve(problem), problem));
}

TEST_P(AttentionTest, NaNStaysInItsSequence) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kTypes) {
      for (const int queries : {1, 45}) {
        AttentionProblem problem = {
            .layout = layout, .sequences = {3, {queries, 75}}, .dtype = dtype};
        Fill(problem);
        const auto middle = [](std::vector<double>& values) {
          return std::span(values).subspan(values.size() / 3, values.size() / 3);
        };
        std::vector<double> clean = Solve(problem);
        std::ranges::fill(middle(problem.k), kNaN);
        std::ranges::fill(middle(problem.v), kNaN);
        std::vector<double> got = Solve(problem);
        EXPECT_TRUE(std::ranges::all_of(middle(got), [](double x) { return std::isnan(x); }));
        std::ranges::copy(middle(clean), middle(got).begin());
        EXPECT_TRUE(got == clean) << problem;
      }
    }
  }
}

TEST_P(AttentionTest, PagedKeyTotalsMayWrap) {
  AttentionProblem problem = {.sequences = {{1, 70}, {2, 9}}};
  Fill(problem);
  Attention op = Prepare(problem);
  using Limits = std::numeric_limits<int32_t>;
  op.key_starts = Upload<int32_t>({Limits::max() - 9, Limits::min() + 60, Limits::min() + 69});
  EXPECT_TRUE(IsSolution(Solve(problem, op), problem));
}

TEST_P(AttentionTest, SameOpGivesTheSameBits) {
  for (const DType dtype : kTypes) {
    AttentionProblem problem = {
        .sequences = {{1, 3000}, {100, 500}}, .dtype = dtype, .causal = true};
    Fill(problem);
    const Attention op = Prepare(problem);
    const std::vector<double> first = Solve(problem, op);
    for (int run = 0; run < 3; ++run) EXPECT_TRUE(Solve(problem, op) == first) << problem;
  }
}

// What a sequence does when it is truncated and then continued.
TEST_P(AttentionTest, AppendRoundsAndOverwritesOnlyItsOwnSlots) {
  constexpr int kKept = 61;
  constexpr int kNew = 9;
  for (const DType dtype : kTypes) {
    AttentionProblem problem = {.sequences = {{kNew, kKept + kNew}}, .dtype = dtype};
    Fill(problem);
    const Attention op = Prepare(problem);
    const int token_values = problem.kv_heads * problem.head_size;
    const auto replace_tail = [&](std::vector<double>& cached) {
      const std::vector<double> fresh = Random(int64_t{kNew} * token_values);
      std::ranges::copy(Widen(Encode(fresh, dtype), dtype), cached.end() - std::ssize(fresh));
      return Input(fresh);
    };
    std::vector<int32_t> positions(kNew);
    std::iota(positions.begin(), positions.end(), kKept);
    Execute(AppendToCache{.k = replace_tail(problem.k),
                          .v = replace_tail(problem.v),
                          .tokens = kNew,
                          .kv_heads = problem.kv_heads,
                          .head_size = problem.head_size,
                          .value_size = problem.value_size,
                          .token_sequences = Upload(std::vector<int32_t>(kNew, 0)),
                          .positions = Upload(positions),
                          .cache = op.cache});
    EXPECT_TRUE(IsSolution(Solve(problem, op), problem));
  }
}

}  // namespace
}  // namespace ballast::kernels
