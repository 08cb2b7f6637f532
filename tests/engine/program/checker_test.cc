#include <random>

#include "engine/program/arena.h"
#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using kernels::Function;

// Checks ops whose results are named "0", "1", ... over these inputs and weights.
absl::StatusOr<CheckedProgram> CheckOps(std::vector<ops::Any> kinds,
                                        std::optional<DType> output_dtype = {}) {
  const std::map<std::string, TensorType> known = {
      {"w", *TensorType::Make(DType::kQ4_0, {8, 64})},
      {"experts", *TensorType::Make(DType::kF16, {3, 5, 64})},
      {"doubles", *TensorType::Make(DType::kF64, {8, 64})}};
  std::vector<Op> steps;
  for (ops::Any& kind : kinds)
    steps.push_back({std::move(kind), {Cat(steps.size())}, output_dtype});
  const auto program = MakeProgram({{"x", {DType::kF32, {kTokensAxis, 64}}},
                                    {"flat", {DType::kF32, {kTokensAxis}}},
                                    {"ids", {DType::kI32, {kTokensAxis}}},
                                    {"heads", {DType::kF16, {kTokensAxis, 4, 16}}},
                                    {"dense", {DType::kF16, {2, 4, 7, 16}}},
                                    {"vast", {DType::kF16, {1, 4, 1 << 29, 1}}},
                                    {"tiny", {DType::kF16, {1, 1, 1, 1}}},
                                    {"fixed", {DType::kF32, {3, 63}}}},
                                   steps, {steps.back().outputs});
  std::vector<TensorType> types;
  for (const std::string& name : program->weights()) types.push_back(known.at(name));
  return Check(*program, types);
}

std::string ResultOf(std::vector<ops::Any> kinds) {
  const auto checked = CheckOps(std::move(kinds));
  return checked.ok() ? checked->outputs[0].ToString() : std::string(checked.status().message());
}

TEST(Checker, ShapesFollowTheOps) {
  const std::vector<std::pair<ops::Any, std::string>> cases = {
      {ops::Linear{V("x"), "w"}, "f32[tokens,8]"},
      {ops::Linear{V("x"), "experts"}, "f32[tokens,15]"},
      {ops::Linear{.x = V("x"), .weight = "experts", .index = 2}, "f32[tokens,5]"},
      {ops::Linear{WeightName{"w"}, "experts"}, "f32[8,15]"},
      {ops::Gather{"experts", V("ids")}, "f32[tokens,64]"},
      {ops::Elementwise{Function::kSub, 1.0, V("heads")}, "f16[tokens,4,16]"},
      {ops::Reshape{V("x"), {-1, 4, 16}}, "f32[tokens,4,16]"},
      {ops::Reshape{V("fixed"), {9, -1}}, "f32[9,21]"},
      {ops::Slice{V("x"), -1, -10, -2}, "f32[tokens,8]"},
      {ops::Concat{{V("heads"), V("heads")}, 1}, "f16[tokens,8,16]"},
      {ops::Pool{kernels::Pooling::kMean, V("heads")}, "f16[sequences,4,16]"},
      {ops::Argmax{V("x")}, "i32[tokens]"},
      {ops::Attention{V("dense"), V("dense"), V("dense")}, "f16[2,4,7,16]"}};
  for (const auto& [op, type] : cases) EXPECT_EQ(ResultOf({op}), type);
}

TEST(Checker, ErrorsNameTheOpAndTheShapes) {
  EXPECT_EQ(ResultOf({ops::Softmax{V("fixed")}, ops::Linear{V("0"), "w"}}),
            "op 1 (linear): x is f32[3,63] and so has 63 columns, but weight 'w' is q4_0[8,64] and "
            "needs 64");
  const std::vector<std::pair<ops::Any, std::string>> cases = {
      {ops::Linear{V("nobody"), "w"}, "'nobody', which is neither an input"},
      {ops::Linear{V("x"), "doubles"}, "f64[8,64], which can be held"},
      {ops::Linear{V("x"), "w", V("fixed")}, "bias is f32[3,63], and must have shape [8]"},
      {ops::Linear{.x = V("x"), .weight = "experts", .index = 3}, "index 3 picks no matrix"},
      {ops::Linear{.x = V("x"), .weight = "w", .index = 0}, "not 3-D"},
      {ops::Gather{"w", V("x")}, "must be i32 or i64"},
      {ops::Elementwise{Function::kAdd, V("x"), V("fixed")}, "do not broadcast"},
      {ops::Elementwise{Function::kAdd, V("x"), V("flat")}, "do not broadcast"},
      {ops::Elementwise{Function::kAdd, V("x")}, "b is missing"},
      {ops::Elementwise{Function::kExp, V("x"), 1.0}, "takes one operand"},
      {ops::Elementwise{Function::kCast, V("x")}, "cast needs an output dtype"},
      {ops::Softmax{V("flat")}, "needs a last axis of fixed size"},
      {ops::Normalize{.x = V("x"), .epsilon = -1}, "epsilon is -1"},
      {ops::Rope{.x = V("heads"), .rotary_size = 18}, "cannot rotate 18"},
      {ops::Rope{.x = V("heads"), .base = 0}, "base is 0"},
      {ops::Reshape{V("x"), {-1, 32}}, "the sizes differ"},
      {ops::Reshape{V("x"), {64, -1}}, "must stay -1"},
      {ops::Reshape{V("fixed"), {-1, -1}}, "negative"},
      {ops::Reshape{V("fixed"), {-1, 0}}, "the sizes differ"},
      {ops::Slice{V("x"), 0, 0, 1}, "has no fixed size"},
      {ops::Slice{V("x"), 1, INT64_MIN, 65}, "has no range"},
      {ops::Concat{{V("x"), V("fixed")}, 1}, "cannot join f32[tokens,64] and f32[3,63]"},
      {ops::Pool{.x = V("fixed")}, "needs the tokens axis"},
      {ops::Attention{V("heads"), V("dense"), V("dense")}, "all must be"},
      {ops::Attention{V("dense"), V("dense"), V("dense"), V("fixed")}, "scores' [2,4,7,7]"},
      {ops::Attention{V("vast"), V("tiny"), V("tiny")}, "these heads allow 268435456"},
      {ops::TopK{V("x"), 2}, "it has 2 result(s), and 1 output name(s)"}};
  for (const auto& [op, text] : cases) {
    EXPECT_TRUE(FailsWith(CheckOps({op}), absl::StatusCode::kInvalidArgument, text));
  }
  EXPECT_TRUE(FailsWith(CheckOps({ops::Slice{V("x"), 1}}, DType::kF16),
                        absl::StatusCode::kInvalidArgument, "add a cast"));
}

TEST(Checker, EachOpLimitsWhereTokensMayBeCut) {
  const ops::Attention packed = {V("heads"), V("heads"), V("heads")};
  ops::Attention cached = packed;
  cached.cache = {"0"};
  ops::Attention causal = cached;
  causal.causal = true;
  const std::vector<std::pair<ops::Any, Cut>> cases = {
      {ops::Linear{V("x"), "w"}, Cut::kAnywhere},
      {causal, Cut::kAnywhere},
      {cached, Cut::kBetweenSequences},
      {packed, Cut::kBetweenSequences},
      {ops::Pool{kernels::Pooling::kMean, V("x")}, Cut::kBetweenSequences},
      {ops::Normalize{ops::Normalize::Kind::kBatch, V("x")}, Cut::kNowhere}};
  for (const auto& [op, cut] : cases) EXPECT_EQ(CheckOps({op}).value().cut, cut);
}

TEST(Arena, ALongChainReusesTheMemoryOfDeadValues) {
  std::vector<ops::Any> chain = {ops::Softmax{V("x")}};
  for (int i = 0; i < 100; ++i) chain.emplace_back(ops::Softmax{V(Cat(i))});
  ASSERT_OK_AND_ASSIGN(const CheckedProgram program, CheckOps(chain));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, ArenaLayout::Make(program, {.tokens = 10}));
  EXPECT_EQ(layout.bytes() - layout.outputs_end(), 2 * 10 * 64 * 4);
}

TEST(Arena, ValuesThatLiveAtOnceNeverOverlap) {
  std::mt19937 random(1);
  std::vector<ops::Any> steps = {ops::Softmax{V("x")}};
  while (steps.size() < 300) {
    const Operand earlier = V(Cat(random() % steps.size()));
    steps.emplace_back(ops::Concat{{earlier, V("x")}, 1});
  }
  ASSERT_OK_AND_ASSIGN(const CheckedProgram program, CheckOps(steps));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, ArenaLayout::Make(program, {.tokens = 3}));
  for (int i = 0; i < std::ssize(program.slots); ++i) {
    const ArenaLayout::Place& a = layout.place(i);
    ASSERT_LE(a.offset + a.bytes, layout.bytes());
    for (int j = 0; j < i; ++j) {
      const ArenaLayout::Place& b = layout.place(j);
      if (program.slots[j].last_op < program.slots[i].first_op) continue;
      ASSERT_TRUE(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset)
          << i << " " << j;
    }
  }
}

TEST(Arena, AValueLivesAsLongAsItsReshape) {
  ASSERT_OK_AND_ASSIGN(
      const CheckedProgram program,
      CheckOps({ops::Softmax{V("x")}, ops::Reshape{V("0"), {-1, 64}}, ops::Softmax{V("x")},
                ops::Softmax{V("2")}, ops::Elementwise{Function::kAdd, V("1"), V("3")}}));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, ArenaLayout::Make(program, {.tokens = 10}));
  EXPECT_EQ(layout.bytes() - layout.outputs_end(), 3 * 10 * 64 * 4);
}

}  // namespace
}  // namespace ballast
