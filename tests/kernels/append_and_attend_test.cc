#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>

#include "tests/kernels/attention_fixture.h"
#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

// What happens to the heads of queries, or of keys, on their way into attention.
struct Treatment {
  Doubles norm_weight;  // Empty if there is no norm.
  float epsilon = 1e-6F;
  int rotary_size = 0;
  bool split_halves = false;
  double base = 10000;
  float amplitude = 1;
  Doubles factors;

  void Apply(std::span<double> head, int position) const {
    if (!norm_weight.empty()) {
      const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
      const double root = std::sqrt(squares / static_cast<double>(head.size()) + epsilon);
      for (size_t i = 0; i < head.size(); ++i) head[i] *= norm_weight[i] / root;
    }
    for (int pair = 0; pair < rotary_size / 2; ++pair) {
      const double angle = position * std::pow(base, -2.0 * pair / rotary_size) /
                           (factors.empty() ? 1 : factors[pair]);
      const int first = split_halves ? pair : 2 * pair;
      double& a = head[first];
      double& b = head[first + (split_halves ? rotary_size / 2 : 1)];
      std::tie(a, b) = std::pair(amplitude * (a * std::cos(angle) - b * std::sin(angle)),
                                 amplitude * (a * std::sin(angle) + b * std::cos(angle)));
    }
  }
};

class AppendAndAttendTest : public AttentionFixture {
 protected:
  // The tokens of a problem's queries, then its padding.
  struct Tokens {
    std::vector<int32_t> sequences;
    std::vector<int32_t> positions;
    std::vector<int64_t> key_rows;  // In the problem's k and v.
  };

  static Tokens TokensOf(const AttentionProblem& problem) {
    Tokens tokens;
    const std::vector<int32_t> starts = problem.KeyStarts();
    for (int i = 0; i < std::ssize(problem.sequences); ++i) {
      const auto [queries, keys] = problem.sequences[i];
      for (int key = keys - queries; key < keys; ++key) {
        tokens.sequences.push_back(i);
        tokens.positions.push_back(key);
        tokens.key_rows.push_back(starts[i] + key);
      }
    }
    tokens.sequences.resize(tokens.sequences.size() + problem.padding_rows, -1);
    tokens.positions.resize(tokens.sequences.size());
    return tokens;
  }

  // Draws the new tokens' heads, and returns them as an input and as they should be after
  // `treatment`. Before a norm, their squares may overflow a float.
  std::pair<In, Doubles> Draw(const Tokens& tokens, int heads, int size,
                              const Treatment& treatment) {
    const bool huge = !treatment.norm_weight.empty() && Maybe();
    const DType dtype = huge ? DType::kF32 : AnyFloat();
    const int64_t width = int64_t{heads} * size;
    Doubles values = Random(std::ssize(tokens.positions) * width, dtype, huge ? 1e25 : 1);
    const In input = Input(values, dtype);
    values.resize(tokens.key_rows.size() * width);
    for (size_t head = 0; head < values.size() / size; ++head) {
      treatment.Apply(std::span(values).subspan(head * size, size), tokens.positions[head / heads]);
    }
    return {input, values};
  }

  // Adds the treatment's members to `rope`, which has its x.
  std::optional<Normalize> Describe(const Treatment& treatment, Rope& rope) {
    const int64_t rows = rope.tokens * rope.heads;
    rope.rotary_size = treatment.rotary_size;
    rope.split_halves = treatment.split_halves;
    rope.base = treatment.base;
    rope.amplitude = treatment.amplitude;
    rope.out = Output(rows * rope.head_size);
    if (treatment.norm_weight.empty()) return std::nullopt;
    const Normalize norm = {
        .x = rope.x,
        .rows = rows,
        .columns = rope.head_size,
        .epsilon = treatment.epsilon,
        .weight = Input(treatment.norm_weight, Maybe() ? DType::kF32 : DType::kBF16),
        .out = Output(rows * rope.head_size)};
    rope.x = {norm.out.data, norm.out.dtype};
    return norm;
  }

  // The cache starts with NaN in the new tokens' places. It is judged by a second attention.
  // Returns the op that it ran.
  AppendAndAttend ExpectStep(AttentionProblem problem, const Treatment& of_queries,
                             const Treatment& of_keys) {
    Fill(problem);
    const Tokens tokens = TokensOf(problem);
    const auto [q, queries] = Draw(tokens, problem.heads, problem.head_size, of_queries);
    const auto [k, keys] = Draw(tokens, problem.kv_heads, problem.head_size, of_keys);
    const auto [v, values] = Draw(tokens, problem.kv_heads, problem.value_size, {});
    const auto put = [&](const Doubles& rows, int size, Doubles& all) {
      const int64_t width = int64_t{problem.kv_heads} * size;
      for (int64_t i = 0; i < std::ssize(tokens.key_rows); ++i) {
        std::copy_n(rows.begin() + i * width, width, all.begin() + tokens.key_rows[i] * width);
      }
    };
    put(Doubles(keys.size(), kNan), problem.head_size, problem.k);
    put(Doubles(values.size(), kNan), problem.value_size, problem.v);
    problem.q = queries;
    const Attention plain = Prepare(problem);
    put(AsCached(keys, problem.dtype), problem.head_size, problem.k);
    put(AsCached(values, problem.dtype), problem.value_size, problem.v);
    if (OnGpu() && problem.dtype == DType::kBF16) problem.q = Rounded(queries, problem.dtype);

    AppendToCache append = {k,
                            v,
                            plain.tokens,
                            problem.kv_heads,
                            problem.head_size,
                            problem.value_size,
                            Upload(tokens.sequences),
                            Upload(tokens.positions),
                            plain.cache};
    AppendAndAttend op = {append, plain};
    op.attention.q = q;
    if (of_keys.rotary_size > 0) {
      Rope key_rope = {.x = k,
                       .tokens = plain.tokens,
                       .heads = problem.kv_heads,
                       .head_size = problem.head_size,
                       .positions = {append.positions, DType::kI32},
                       .factors = Optional(of_keys.factors, DType::kF32)};
      Rope query_rope = key_rope;
      query_rope.x = q;
      query_rope.heads = problem.heads;
      const auto query_norm = Describe(of_queries, query_rope);
      const auto key_norm = Describe(of_keys, key_rope);
      append.k = {key_rope.out.data, key_rope.out.dtype};
      op.append = RotateAndAppend{query_rope, key_rope, append, query_norm, key_norm};
      op.attention.q = {query_rope.out.data, query_rope.out.dtype};
    }
    const int64_t width = int64_t{problem.heads} * problem.value_size;
    op.attention.out = Output(plain.tokens * width);
    Execute(op);
    EXPECT_TRUE(IsSolution(Values(op.attention.out, std::ssize(tokens.key_rows) * width), problem));
    EXPECT_TRUE(IsSolution(Solve(problem, plain), problem)) << "over the cache that it left";
    return op;
  }

  AppendAndAttend ExpectStep(const AttentionProblem& problem, const Treatment& of_both) {
    return ExpectStep(problem, of_both, of_both);
  }
};

BALLAST_ON_EVERY_BACKEND(AppendAndAttendTest);

TEST_P(AppendAndAttendTest, AStepOfDecodingSeesItsOwnToken) {
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    const DType dtype = OneOf({DType::kF16, DType::kF16, DType::kBF16, DType::kQ8_0});
    const int size = OneOf({32, 64, dtype == DType::kQ8_0 ? 96 : 72, 128, 128, 256});
    AttentionProblem problem = {.kv_heads = OneOf({1, 2}),
                                .head_size = size,
                                .value_size = OneOf({size, size, 32}),
                                .dtype = dtype,
                                .scale = 1 / std::sqrt(static_cast<float>(size)),
                                .soft_cap = OneOf({0.0F, 0.0F, 2.0F}),
                                .causal = Maybe(),
                                .window = OneOf({0, 0, 1, 100}),
                                .padding_rows = OneOf({0, 3})};
    problem.heads = problem.kv_heads * OneOf({1, 4, 7, 16});
    for (int i = OneOf({1, 3}); i > 0; --i) {
      problem.sequences.push_back({1, OneOf({1, 2, 17, 64, 65, 129, 300})});
    }
    if (Maybe()) problem.sequences.push_back({0, 0});
    if (Maybe()) problem.sinks = Random(problem.heads);
    if (trial % 5 == 0)
      AddMask(problem, OneOf({DType::kBool, DType::kF32}), {true, true, false, true});

    Treatment of_queries = {.rotary_size = OneOf({0, 6, size / 2, size, size}),
                            .split_halves = Maybe(),
                            .amplitude = OneOf({1.0F, 1.25F})};
    if (Maybe()) of_queries.factors.assign(of_queries.rotary_size / 2, 8);
    Treatment of_keys = of_queries;
    for (Treatment* treatment : {&of_queries, &of_keys}) {
      if (treatment->rotary_size == 0 || Maybe()) continue;
      treatment->norm_weight = Random(size, DType::kBF16);
      treatment->epsilon = OneOf({1e-6F, 0.5F});
    }
    ExpectStep(problem, of_queries, of_keys);
  }
}

TEST_P(AppendAndAttendTest, LongTextsAreSplitAmongBlocks) {
  for (const DType dtype : {DType::kF16, DType::kQ8_0}) {
    ExpectStep({.sequences = {{1, 1025}, {1, 4500}},
                .heads = 8,
                .kv_heads = 1,
                .head_size = 128,
                .value_size = 128,
                .dtype = dtype,
                .causal = true},
               {.rotary_size = 128, .split_halves = true});
  }
}

TEST_P(AppendAndAttendTest, ManyTextsTakeNarrowBlocks) {
  for (const int size : {64, 128, 256}) {
    AttentionProblem problem = {.heads = 16, .kv_heads = 4, .head_size = size, .value_size = size};
    for (int i = 0; i < 80; ++i) problem.sequences.push_back({1, 1 + 2 * i});
    ExpectStep(problem, {.norm_weight = Random(size, DType::kBF16), .rotary_size = size});
  }
}

#ifdef BALLAST_HAS_CUDA
// If it ran the members one by one, every other test would still pass.
TEST_P(AppendAndAttendTest, HopperNeverStoresTheRotatedQueries) {
  if (!OnGpu() || context_->architecture() < 90) GTEST_SKIP() << "others run the members";
  const In q = ExpectStep({.sequences = {{1, 1024}, {1, 5}}}, {.rotary_size = 64}).attention.q;
  EXPECT_TRUE(std::isnan(Download(static_cast<const float*>(q.data), 1)[0]));
}
#endif

TEST_P(AppendAndAttendTest, TakesWhatOneKernelCannot) {
  const Treatment plain = {.rotary_size = 64};
  ExpectStep({.sequences = {{1, 70}, {5, 9}, {80, 80}}, .causal = true}, plain);
  ExpectStep({.sequences = {{1, 70}}, .heads = 20, .kv_heads = 1}, plain);
  ExpectStep({.sequences = {{1, 70}}, .dtype = DType::kF32}, plain);
  ExpectStep({.sequences = {{1, 70}}}, plain, {.rotary_size = 32, .base = 100});
}

}  // namespace
}  // namespace ballast::kernels
