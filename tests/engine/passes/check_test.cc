#include <map>
#include <random>

#include "engine/ops/op.h"
#include "engine/passes/passes.h"
#include "engine/run/arena.h"
#include "tests/engine/matchers.h"
#include "tests/engine/statements.h"

namespace ballast {
namespace {

using ops::Function;
using ops::List;
using ops::Map;
using ops::On;

// For a request of 6 tokens in 2 sequences.
absl::StatusOr<Graph> CheckOps(std::vector<Statement> statements) {
  const std::map<std::string, TensorType> known = {
      {"w", *TensorType::Make(DType::kQ4_0, {8, 64})},
      {"experts", *TensorType::Make(DType::kF16, {3, 5, 64})},
      {"doubles", *TensorType::Make(DType::kF64, {8, 64})}};
  const auto program = MakeProgram({{"x", {DType::kF32, {kTokensAxis, 64}}},
                                    {"flat", {DType::kF32, {kTokensAxis}}},
                                    {"ids", {DType::kI32, {kTokensAxis}}},
                                    {"heads", {DType::kF16, {kTokensAxis, 4, 16}}},
                                    {"dense", {DType::kF16, {2, 4, 7, 16}}},
                                    {"vast", {DType::kF16, {1, 4, 1 << 29, 1}}},
                                    {"tiny", {DType::kF16, {1, 1, 1, 1}}},
                                    {"fixed", {DType::kF32, {3, 63}}}},
                                   std::move(statements));
  std::vector<TensorType> types;
  for (const std::string& name : program->weights()) types.push_back(known.at(name));
  return Check(*program, {.weights = types, .request = {.tokens = 6, .sequences = 2}});
}

std::string ResultOf(std::vector<Statement> statements) {
  const auto graph = CheckOps(std::move(statements));
  return graph.ok() ? graph->outputs[0].ToString() : std::string(graph.status().message());
}

Statement Reshape(std::string x, List shape) {
  return On("reshape", std::move(x), {{"shape", std::move(shape)}});
}

TEST(Check, ShapesFollowTheOps) {
  const std::vector<std::pair<Statement, std::string>> cases = {
      {ops::Linear("x"), "f32[tokens,8]"},
      {ops::Linear("x", "experts"), "f32[tokens,15]"},
      {ops::Linear("x", "experts", {{"index", 2}}), "f32[tokens,5]"},
      {{"linear", {{"x", WeightName{"w"}}, {"weight", WeightName{"experts"}}}}, "f32[8,15]"},
      {ops::Gather("experts", "ids"), "f32[tokens,64]"},
      {Map(Function::kSub, {1.0, V("heads")}), "f16[tokens,4,16]"},
      {Map(Function::kMod, {V("ids"), int64_t{3}}), "i32[tokens]"},
      {Map(Function::kLt, {V("ids"), V("flat")}), "bool[tokens]"},
      {Reshape("x", {-1, 4, 16}), "f32[tokens,4,16]"},
      {Reshape("x", {-1, 32}), "f32[2*tokens,32]"},
      {Reshape("fixed", {9, -1}), "f32[9,21]"},
      {On("slice", "x", {{"axis", -1}, {"start", -10}, {"stop", -2}}), "f32[tokens,8]"},
      {On("slice", "x", {{"axis", 1}, {"step", 3}}), "f32[tokens,22]"},
      {ops::Join({"heads", "heads"}, 1), "f16[tokens,8,16]"},
      {On("pool", "heads", {{"kind", ops::kMean}}), "f16[sequences,4,16]"},
      {On("argmax", "x"), "i32[tokens]"},
      {ops::Attention("dense", "dense", "dense"), "f16[2,4,7,16]"}};
  for (const auto& [statement, type] : cases) EXPECT_EQ(ResultOf({statement}), type);
}

TEST(Check, WorkAlongTheTokensFixesTheirNumber) {
  EXPECT_EQ(ResultOf({On("softmax", "flat")}), "f32[6]");
  EXPECT_EQ(ResultOf({On("transpose", "x", {{"second", 1}})}), "f32[64,6]");
  EXPECT_EQ(
      ResultOf({On("unsqueeze", "flat", {{"axis", 1}}), Map(Function::kSub, {V("0"), V("flat")})}),
      "f32[6,6]");
  EXPECT_TRUE(FailsWith(
      CheckOps({On("cumsum", "heads"), ops::CachedAttention("0", "heads", "heads")}),
      absl::StatusCode::kInvalidArgument, "a program with a KV cache must keep its tokens apart"));
}

TEST(Check, ErrorsNameTheOpAndTheShapes) {
  EXPECT_EQ(ResultOf({On("softmax", "fixed"), ops::Linear("0")}),
            "op 1 (linear): x is f32[3,63] and so has 63 columns, but weight 'w' is q4_0[8,64] and "
            "needs 64");
  Statement to_half = On("slice", "x", {{"axis", 1}});
  to_half.output_dtype = DType::kF16;
  const std::vector<std::pair<Statement, std::string>> cases = {
      {ops::Linear("nobody"), "'nobody', which is neither an input"},
      {ops::Linear("x", "doubles"), "f64[8,64], which can be held"},
      {ops::With(ops::Linear("x"), "bias", V("fixed")),
       "bias is f32[3,63], and must have shape [8]"},
      {ops::Linear("x", "experts", {{"index", 3}}), "index 3 picks no matrix"},
      {ops::Linear("x", "w", {{"index", 0}}), "not 3-D"},
      {ops::Gather("w", "x"), "must be i32 or i64"},
      {Map(Function::kAdd, {V("x"), V("fixed")}), "do not broadcast"},
      {Map(Function::kAdd, {V("x"), V("flat")}), "do not broadcast"},
      {Map(Function::kAdd, {V("x")}), "b is missing"},
      {Map(Function::kExp, {V("x"), 1.0}), "takes one operand"},
      {Map(Function::kCast, {V("x")}), "cast needs an output dtype"},
      {On("normalize", "x", {{"kind", ops::kRms}, {"epsilon", -1.0}}), "epsilon is -1"},
      {On("rope", "heads", {{"rotary_size", 18}}), "cannot rotate 18"},
      {On("rope", "heads", {{"base", 0.0}}), "base is 0"},
      {Reshape("fixed", {-1, 32}), "the sizes differ"},
      {Reshape("x", {6, 64}), "must be -1"},
      {Reshape("fixed", {-1, -1}), "negative"},
      {Reshape("fixed", {-1, 0}), "the sizes differ"},
      {On("slice", "x", {{"axis", 1}, {"start", INT64_MIN}, {"stop", 65}}), "has no range"},
      {ops::Join({"x", "fixed"}, 1), "cannot join f32[tokens,64] and f32[3,63]"},
      {On("pool", "fixed", {{"kind", ops::kMean}}), "needs the tokens axis"},
      {ops::Attention("heads", "dense", "dense"), "all must be"},
      {ops::With(ops::Attention("dense", "dense", "dense"), "mask", V("fixed")),
       "scores' [2,4,7,7]"},
      {ops::Attention("vast", "tiny", "tiny"), "these heads allow 268435456"},
      {On("top_k", "x", {{"k", 2}}), "it has 2 result(s), and 1 output name(s)"},
      {On("append", "x"), "a program cannot name this op"},
      {to_half, "add a cast"}};
  for (const auto& [statement, text] : cases) {
    EXPECT_TRUE(FailsWith(CheckOps({statement}), absl::StatusCode::kInvalidArgument, text));
  }
}

TEST(Check, EachOpLimitsWhereTokensMayBeCut) {
  const std::vector<std::pair<Statement, Cut>> cases = {
      {ops::Linear("x"), Cut::kAnywhere},
      {ops::CachedAttention("heads", "heads", "heads"), Cut::kAnywhere},
      {ops::Attention("heads", "heads", "heads", {{"cache", 1}, {"cache.name", "0"}}),
       Cut::kBetweenSequences},
      {ops::Attention("heads", "heads", "heads"), Cut::kBetweenSequences},
      {On("pool", "x", {{"kind", ops::kMean}}), Cut::kBetweenSequences},
      {On("normalize", "x", {{"kind", ops::kBatch}}), Cut::kNowhere}};
  for (const auto& [statement, cut] : cases) {
    const Node node = CheckOps({statement}).value().nodes.back();
    EXPECT_EQ(node.op->batch(node).cut, cut) << node.ToString();
  }
}

TEST(Check, ViewsMakeNoNodes) {
  ASSERT_OK_AND_ASSIGN(
      const Graph graph,
      CheckOps({Reshape("x", {-1, 8, 8}), On("transpose", "0", {{"first", 1}, {"second", 2}}),
                On("slice", "1", {{"axis", 2}, {"step", 2}}), On("select", "2", {{"axis", 1}}),
                Map(Function::kExp, {V("3")})}));
  EXPECT_EQ(graph.nodes.size(), 1) << graph.ToString();
}

absl::StatusOr<ArenaLayout> LayOut(const Graph& graph, int64_t tokens) {
  return ArenaLayout::Make(graph, {BatchShape{.tokens = tokens}});
}

TEST(Arena, ALongChainReusesTheMemoryOfDeadValues) {
  std::vector<Statement> chain = {On("softmax", "x")};
  for (int i = 0; i < 100; ++i) chain.push_back(On("softmax", Cat(i)));
  ASSERT_OK_AND_ASSIGN(const Graph graph, CheckOps(chain));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, LayOut(graph, 10));
  EXPECT_EQ(layout.bytes() - layout.outputs_end(), 2 * 10 * 64 * 4);
}

TEST(Arena, NoValueIsOverwrittenBeforeItsLastUse) {
  std::mt19937 random(1);
  std::vector<Statement> statements = {On("softmax", "x")};
  while (statements.size() < 300) {
    statements.push_back(ops::Join({Cat(random() % statements.size()), "x"}, 1));
  }
  ASSERT_OK_AND_ASSIGN(const Graph graph, CheckOps(statements));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, LayOut(graph, 3));

  std::vector<int> owners(layout.bytes() / kernels::kAlignment, -1);
  const auto blocks = [&](const View& view) {
    const auto [offset, bytes] = layout.place(view.buffer);
    return std::span(owners).subspan(offset / kernels::kAlignment,
                                     CeilDiv(bytes, kernels::kAlignment));
  };
  for (const View& input : graph.inputs) std::ranges::fill(blocks(input), input.buffer);
  for (const Node& node : graph.nodes) {
    std::ranges::fill(blocks(node.outputs[0]), node.outputs[0].buffer);
    for (const View& input : node.inputs) {
      ASSERT_EQ(std::ranges::count(blocks(input), input.buffer), blocks(input).size());
    }
  }
}

TEST(Arena, AValueLivesAsLongAsItsViews) {
  ASSERT_OK_AND_ASSIGN(const Graph graph,
                       CheckOps({On("softmax", "x"), Reshape("0", {-1, 64}), On("softmax", "x"),
                                 On("softmax", "2"), Map(Function::kAdd, {V("1"), V("3")})}));
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, LayOut(graph, 10));
  EXPECT_EQ(layout.bytes() - layout.outputs_end(), 3 * 10 * 64 * 4);
}

}  // namespace
}  // namespace ballast
