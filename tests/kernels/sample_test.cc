#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/sample_math.h"
#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

// One row's operands.
struct Draw {
  Doubles logits;
  SampleSettings settings;
  std::vector<bool> allowed;  // Empty if all are.
  std::vector<int32_t> prompt, written;
};

Doubles PenalizedLogits(const Draw& draw) {
  const SampleSettings& s = draw.settings;
  Doubles scores = draw.logits;
  std::map<int32_t, int> times;
  for (const int32_t token : draw.prompt) times[token] = 0;
  for (const int32_t token : draw.written) ++times[token];
  for (const auto& [token, count] : times) {
    if (token < 0 || token >= std::ssize(scores)) continue;
    scores[token] *= scores[token] > 0 ? 1.0 / s.repetition_penalty : s.repetition_penalty;
    if (count > 0) scores[token] -= s.presence_penalty + count * double{s.frequency_penalty};
  }
  for (size_t i = 0; i < draw.allowed.size(); ++i) scores[i] = draw.allowed[i] ? scores[i] : -kInf;
  return scores;
}

// Each token's chance, by sorting.
Doubles ChancesOf(const Draw& draw) {
  const SampleSettings& s = draw.settings;
  const Doubles scores = PenalizedLogits(draw);
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
  Doubles chances(scores.size());
  chances[order[0]] = 1;
  if (s.temperature == 0) return chances;

  const auto total = [&] { return std::reduce(chances.begin(), chances.end()); };
  const auto keep_while = [&](auto keeps) {
    double before = 0;
    size_t kept = 0;
    for (; kept < order.size(); before += chances[order[kept++]]) {
      if (kept > 0 && !keeps(kept, before) && scores[order[kept]] < scores[order[kept - 1]]) break;
    }
    for (; kept < order.size(); ++kept) chances[order[kept]] = 0;
  };
  for (const int i : order) chances[i] = std::exp((scores[i] - scores[order[0]]) / s.temperature);
  keep_while([&](size_t i, double) { return s.top_k == 0 || i < static_cast<size_t>(s.top_k); });
  const double wanted = s.top_p * total();
  keep_while([&](size_t, double before) { return s.top_p == 1 || before < wanted; });
  keep_while([&](size_t i, double) { return chances[order[i]] >= s.min_p; });
  const double sum = total();
  for (double& chance : chances) chance /= sum;
  return chances;
}

class SampleTest : public OpTest {
 protected:
  struct Drawn {
    std::vector<int32_t> tokens;
    std::vector<float> log_probabilities, log_sums;
    IndexFault fault;
  };

  // Row i has the seed i. All have lists of one length.
  Sample Describe(const std::vector<Draw>& draws, DType dtype = DType::kF32) {
    const int64_t columns = std::ssize(draws[0].logits);
    Doubles logits;
    std::vector<SampleSettings> settings;
    std::vector<uint32_t> mask;
    std::vector<int32_t> prompts, written;
    for (const Draw& draw : draws) {
      logits.insert(logits.end(), draw.logits.begin(), draw.logits.end());
      settings.push_back(draw.settings);
      prompts.insert(prompts.end(), draw.prompt.begin(), draw.prompt.end());
      written.insert(written.end(), draw.written.begin(), draw.written.end());
      for (size_t i = 0; i < draw.allowed.size(); ++i) {
        if (i % 32 == 0) mask.push_back(0);
        mask.back() |= (draw.allowed[i] ? 1U : 0U) << i % 32;
      }
    }
    std::vector<uint64_t> seeds(draws.size());
    std::iota(seeds.begin(), seeds.end(), 0);
    return {.x = Input(logits, dtype),
            .rows = std::ssize(draws),
            .columns = columns,
            .settings = Upload(settings),
            .seeds = Upload(seeds),
            .mask = mask.empty() ? nullptr : Upload(mask),
            .prompt = {Upload(prompts), std::ssize(draws[0].prompt)},
            .written = {Upload(written), std::ssize(draws[0].written)}};
  }

  Drawn Run(Sample op) {
    op.tokens = static_cast<int32_t*>(Allocate(4 * op.rows));
    op.log_probabilities = static_cast<float*>(Allocate(4 * op.rows));
    op.log_sums = static_cast<float*>(Allocate(4 * op.rows));
    op.fault = Upload(std::vector<IndexFault>(1));
    op.tag = 7;
    Execute(op);
    return {Download(op.tokens, op.rows), Download(op.log_probabilities, op.rows),
            Download(op.log_sums, op.rows), Download(op.fault, 1)[0]};
  }

  std::vector<int32_t> SomeTokens(int count, int64_t columns) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % (columns + 2)) - 1;
    return tokens;
  }

  // Pearson's test, at about five standard deviations.
  static void ExpectDistribution(const std::vector<int32_t>& tokens, const Doubles& chances) {
    Doubles counts(chances.size());
    for (const int32_t token : tokens) {
      ASSERT_GT(chances.at(token), 0) << token;
      ++counts[token];
    }
    double statistic = 0;
    double cells = 0;
    for (size_t i = 0; i < chances.size(); ++i) {
      const double expected = chances[i] * static_cast<double>(tokens.size());
      if (expected < 5) continue;
      statistic += (counts[i] - expected) * (counts[i] - expected) / expected;
      ++cells;
    }
    EXPECT_GT(cells, 2);
    EXPECT_LT(statistic, cells + 5 * std::sqrt(2 * cells));
  }
};
BALLAST_ON_EVERY_BACKEND(SampleTest);

TEST_P(SampleTest, TokensComeWithTheirChancesOverSeedsAndOverPositions) {
  constexpr int kRows = 6000;
  constexpr int kColumns = 41;
  std::vector<int32_t> positions(kRows);
  std::iota(positions.begin(), positions.end(), 0);
  for (const SampleSettings& settings :
       std::vector<SampleSettings>{{},
                                   {.temperature = 0.6F, .top_k = 9},
                                   {.temperature = 1.7F, .top_k = 20, .top_p = 0.7F},
                                   {.min_p = 0.2F,
                                    .repetition_penalty = 2,
                                    .presence_penalty = 1,
                                    .frequency_penalty = -1}}) {
    Draw draw = {Random(kColumns), settings, {}, SomeTokens(9, kColumns), SomeTokens(12, kColumns)};
    for (int i = 0; i < kColumns; ++i) draw.allowed.push_back(i % 7 != 3);
    Sample op = Describe(std::vector(kRows, draw));
    ExpectDistribution(Run(op).tokens, ChancesOf(draw));
    op.seeds = Upload(std::vector<uint64_t>(kRows, 5));
    op.positions = op.token_sequences = Upload(positions);
    ExpectDistribution(Run(op).tokens, ChancesOf(draw));
  }
}

// With the noise known, each draw has one right answer, which an edge in the wrong place changes.
TEST_P(SampleTest, EachRowDrawsTheLuckiestOfWhatItsOwnSettingsKeep) {
  for (const int64_t columns : {1, 33, 4096, 4097, 9001, 40000}) {
    const DType dtype = AnyFloat();
    SetScratchAllowance(OneOf({1, 1 << 20, 1 << 28}));
    const bool masked = Maybe();
    std::vector<Draw> draws(columns > 9001 && !OnGpu() ? 6 : 40);
    for (Draw& draw : draws) {
      draw.logits = Random(columns, dtype, OneOf({0.01, 1.0, 4.0}));
      draw.settings = {.temperature = OneOf({0.0F, 1e-30F, 0.5F, 1.0F, 3.0F, 1e6F}),
                       .top_k = OneOf({0.0F, 0.0F, 1.0F, 2.0F, 40.0F, 3000.0F, 1e9F}),
                       .top_p = OneOf({1.0F, 1.0F, 1e-9F, 0.13F, 0.91F}),
                       .min_p = OneOf({0.0F, 0.0F, 0.05F, 1.0F}),
                       .repetition_penalty = OneOf({1.0F, 0.5F, 2.0F}),
                       .presence_penalty = OneOf({0.0F, -2.0F, 0.5F}),
                       .frequency_penalty = OneOf({0.0F, -1.0F, 0.25F})};
      draw.prompt = SomeTokens(700, columns);
      draw.written = SomeTokens(90, std::min<int64_t>(columns, 60));
      const uint64_t one_in = OneOf({1, 2, 5000});
      for (int64_t i = 0; masked && i < columns; ++i) {
        draw.allowed.push_back(i == columns / 2 || random_() % one_in == 0);
      }
    }
    const Drawn got = Run(Describe(draws, dtype));
    ASSERT_EQ(got.fault.raised, 0);
    for (size_t row = 0; row < draws.size(); ++row) {
      const GumbelNoise noise(row, 0);
      Doubles leads = ChancesOf(draws[row]);
      for (uint32_t i = 0; i < columns; ++i) leads[i] = std::log(leads[i]) + noise(i);
      const int64_t want = std::ranges::max_element(leads) - leads.begin();
      ASSERT_EQ(got.tokens[row], want) << "row " << row << " of " << columns << " columns";

      double sum = 0;
      for (const double logit : draws[row].logits) sum += std::exp(logit);
      EXPECT_NEAR(got.log_sums[row], std::log(sum), 1e-5);
      EXPECT_NEAR(got.log_probabilities[row], draws[row].logits[want] - std::log(sum), 1e-5);
    }
  }
}

TEST_P(SampleTest, RowDrawsAlikeAsATokenOrASequenceAndPaddingIsSkipped) {
  const Draw draw = {.logits = Random(5000)};
  const Draw padding = {.logits = Doubles(5000, kNan), .settings = {.top_p = 0}};
  Sample by_token = Describe({draw, draw, padding});
  by_token.seeds = Upload(std::vector<uint64_t>{9, 9, 9});
  Sample by_sequence = by_token;
  by_token.positions = Upload(std::vector{12, 700, 0});
  by_token.token_sequences = Upload(std::vector{0, 1, -1});
  by_sequence.positions = Upload(std::vector{10, 11, 12, 700});
  by_sequence.starts = Upload(std::vector{0, 3, 4, 4});
  const Drawn first = Run(by_token);
  const Drawn second = Run(by_sequence);
  EXPECT_EQ(first.tokens, second.tokens);
  EXPECT_NE(first.tokens[0], first.tokens[1]);
  EXPECT_EQ(first.tokens[2], -1);
  EXPECT_EQ(first.fault.raised + second.fault.raised, 0);
}

TEST_P(SampleTest, RowWithNothingToDrawRaisesAFaultAndSparesTheOthers) {
  const Draw good = {.logits = Random(5000), .allowed = std::vector(5000, true)};
  const int32_t want = Run(Describe({good, good})).tokens[1];
  const auto expect = [&](SampleFault fault, auto spoil) {
    Draw bad = good;
    spoil(bad);
    const Drawn got = Run(Describe({bad, good}));
    EXPECT_EQ(got.tokens, (std::vector{-1, want}));
    EXPECT_EQ(std::tuple(got.fault.raised, got.fault.tag, got.fault.index),
              std::tuple(1, 7, static_cast<int64_t>(fault)));
  };
  expect(SampleFault::kBadLogit, [](Draw& draw) { draw.logits[4999] = kNan; });
  expect(SampleFault::kBadLogit, [](Draw& draw) { draw.logits[3] = kInf; });
  expect(SampleFault::kNothingLeft, [](Draw& draw) { draw.allowed.flip(); });
  expect(SampleFault::kNothingLeft, [](Draw& draw) { draw.logits.assign(5000, -kInf); });
  for (const SampleSettings& settings :
       std::vector<SampleSettings>{{.temperature = -1},
                                   {.temperature = static_cast<float>(kNan)},
                                   {.top_k = 1.5F},
                                   {.top_p = 0},
                                   {.min_p = 2},
                                   {.repetition_penalty = 0},
                                   {.frequency_penalty = kInfinity}}) {
    expect(SampleFault::kBadSettings, [&](Draw& draw) { draw.settings = settings; });
  }
}

}  // namespace
}  // namespace ballast::kernels
