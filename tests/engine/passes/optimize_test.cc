// Which kernels a program becomes. tests/python/test_fusion.py checks what they compute.
#include <set>

#include "engine/passes/passes.h"
#include "engine/run/arena.h"
#include "tests/engine/matchers.h"
#include "tests/engine/statements.h"

namespace ballast {
namespace {

using ops::CachedAttention;
using ops::Function;
using ops::Linear;
using ops::Map;
using ops::On;
using ::testing::ElementsAre;
using Statements = std::vector<Statement>;

Statement Norm(std::string x) { return On("normalize", std::move(x), {{"kind", ops::kRms}}); }
Statement Rope(std::string x) { return On("rope", std::move(x)); }
Statement HeadNorm(std::string x) { return ops::With(Norm(std::move(x)), "weight", V("gains")); }

Statement Binary(Function function, std::string a, std::string b) {
  return Map(function, {V(std::move(a)), V(std::move(b))});
}
Statement Add(std::string a, std::string b) {
  return Binary(Function::kAdd, std::move(a), std::move(b));
}
Statement SwiGlu(std::string a, std::string b) {
  return Binary(Function::kSwiGlu, std::move(a), std::move(b));
}
Statement Columns(std::string x, int64_t start, int64_t stop) {
  return On("slice", std::move(x), {{"axis", -1}, {"start", start}, {"stop", stop}});
}

// Every weight is [64, 64].
Graph Optimized(Statements statements, std::vector<std::string> more_outputs = {}) {
  const auto program = MakeProgram({{"x", {DType::kF32, {kTokensAxis, 64}}},
                                    {"half", {DType::kF16, {kTokensAxis, 64}}},
                                    {"row", {DType::kF32, {64}}},
                                    {"at", {DType::kI32, {kTokensAxis}}},
                                    {"gains", {DType::kF32, {32}}},
                                    {"q", {DType::kF32, {kTokensAxis, 2, 32}}},
                                    {"k", {DType::kF32, {kTokensAxis, 2, 32}}}},
                                   std::move(statements), std::move(more_outputs));
  const std::vector types(program->weights().size(), *TensorType::Make(DType::kQ4_0, {64, 64}));
  return Fuse(Simplify(Check(*program, {.weights = types}).value(), /*will_fuse=*/true, 1 << 20));
}

// The statement that each of a batch's kernels is filed under.
std::vector<int> Kernels(Statements statements, std::vector<std::string> more_outputs = {}) {
  const Graph graph = Optimized(std::move(statements), std::move(more_outputs));
  std::vector<int> origins;
  for (const Node& node : std::span(graph.nodes).subspan(graph.folded))
    origins.push_back(node.origin);
  return origins;
}

TEST(Fusion, ATransformersChainsAreOneKernelEach) {
  EXPECT_THAT(
      Kernels({Norm("x"), Linear("0", "a"), Linear("0", "b"), Linear("0", "c")}, {"1", "2"}),
      ElementsAre(1));
  EXPECT_THAT(Kernels({Norm("x"), Linear("0", "a"), Linear("0", "b"), SwiGlu("1", "2"), Linear("3"),
                       Add("x", "4")}),
              ElementsAre(1, 4));
  EXPECT_THAT(Kernels({Linear("x"), Add("0", "x")}), ElementsAre(0));
  EXPECT_THAT(Kernels({Rope("q"), Rope("k"), CachedAttention("0", "1", "k")}), ElementsAre(2));
}

TEST(Fusion, HeadNormsJoinTheRotationThatFollowsThem) {
  EXPECT_THAT(
      Kernels({HeadNorm("q"), HeadNorm("k"), Rope("0"), Rope("1"), CachedAttention("2", "3", "k")}),
      ElementsAre(4));
}

// A GPU's fused attention reads them before the kernel that computes them has ended.
TEST(Fusion, ComputedPositionsKeepAttentionApartFromItsAppend) {
  const auto kernels = [](const std::string& positions) {
    const auto rope = [&](std::string x) {
      return ops::With(Rope(std::move(x)), "positions", V(positions));
    };
    return Kernels({Add("at", "at"), rope("q"), rope("k"), CachedAttention("1", "2", "k")});
  };
  EXPECT_THAT(kernels("at"), ElementsAre(3));
  EXPECT_THAT(kernels("0"), ElementsAre(0, 3, 3));
}

TEST(Fusion, GoesByDataFlowAndNotByPosition) {
  EXPECT_THAT(
      Kernels({Norm("x"), Linear("0", "a"), On("softmax", "x"), Linear("0", "b"), SwiGlu("3", "1")},
              {"2"}),
      ElementsAre(2, 1));
  EXPECT_THAT(Kernels({Rope("k"), On("softmax", "q"), Rope("q"), CachedAttention("2", "0", "1")}),
              ElementsAre(1, 3));
}

TEST(Fusion, AMatrixThatHoldsSeveralProjectionsReachesTheSameKernels) {
  EXPECT_THAT(Kernels({Norm("x"), Linear("0"), Columns("1", 0, 32), Columns("1", 32, 64),
                       SwiGlu("2", "3")}),
              ElementsAre(1));
}

TEST(Fusion, TakesEveryGateButNoOtherProduct) {
  const auto kernels = [](Function function) {
    return Kernels({Linear("x", "a"), Linear("x", "b"), Binary(function, "0", "1")});
  };
  EXPECT_THAT(kernels(Function::kGeGlu), ElementsAre(0));
  EXPECT_THAT(kernels(Function::kGeGluTanh), ElementsAre(0));
  EXPECT_THAT(kernels(Function::kMul), ElementsAre(0, 2));
}

TEST(Fusion, AChainOfMapsIsOneKernelThroughViewsToo) {
  EXPECT_THAT(
      Kernels({Add("x", "row"), Map(Function::kTanh, {V("0")}), Binary(Function::kMul, "0", "1"),
               Map(Function::kGt, {V("x"), 0.0}), Map(Function::kWhere, {V("3"), V("2"), 1.0})}),
      ElementsAre(4));
  EXPECT_THAT(Kernels({Add("q", "k"), On("transpose", "0", {{"first", 1}, {"second", 2}}),
                       Map(Function::kExp, {V("1")})}),
              ElementsAre(2));
}

TEST(Fusion, AValueThatIsNeededElsewhereIsStillWritten) {
  EXPECT_THAT(Kernels({Norm("x"), Linear("0")}, {"0"}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Norm("x"), Linear("0"), Add("0", "1")}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Linear("x"), Add("x", "0"), Add("0", "1")}), ElementsAre(0, 2));
  EXPECT_THAT(Kernels({Linear("x"), Add("0", "0")}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Linear("x", "a"), Linear("x", "b"), SwiGlu("0", "1")}, {"0"}),
              ElementsAre(0, 2));
  EXPECT_THAT(Kernels({Add("x", "row"), Add("0", "x")}, {"0"}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Rope("q"), CachedAttention("0", "0", "k")}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Rope("q"), Rope("0"), CachedAttention("1", "0", "k")}),
              ElementsAre(0, 1, 2));
}

TEST(Fusion, AKernelThatNeedsAnothersResultRunsAfterIt) {
  EXPECT_THAT(Kernels({Linear("x"), Linear("0")}), ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Linear("row"), ops::With(Linear("row"), "bias", V("0"))}),
              ElementsAre(0, 1));
  EXPECT_THAT(Kernels({Rope("k"), Rope("0"), CachedAttention("q", "1", "k")}), ElementsAre(0, 2));
  EXPECT_THAT(Kernels({Rope("q"), Rope("k"), CachedAttention("q", "1", "0")}), ElementsAre(0, 2));
}

TEST(Fusion, LeavesBroadcastsAlone) {
  EXPECT_THAT(Kernels({Linear("x"), Add("0", "row")}), ElementsAre(0, 1));
}

TEST(Fusion, TakesValuesOf16Bits) {
  EXPECT_THAT(Kernels({Norm("half"), Linear("0"), Add("1", "half")}), ElementsAre(1));
}

TEST(Fusion, AKernelsValuesShareNoMemory) {
  const Graph graph = Optimized(
      {Add("x", "x"), Norm("0"), Linear("1", "a"), Linear("1", "b"), SwiGlu("2", "3"), Norm("4")});
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout,
                       ArenaLayout::Make(graph, {BatchShape{.tokens = 4}}));
  std::set<int64_t> offsets;
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    if (graph.buffers[i].kind == Buffer::Kind::kTemporary) offsets.insert(layout.place(i).offset);
  }
  EXPECT_EQ(offsets.size(), 5);
}

TEST(Simplifying, DropsWhatNothingNeedsAndWhatRepeats) {
  EXPECT_THAT(Kernels({On("softmax", "x"), Norm("x")}), ElementsAre(1));
  EXPECT_THAT(Kernels({Norm("x"), Norm("x"), Add("0", "1")}), ElementsAre(0, 2));
  EXPECT_THAT(Kernels({CachedAttention("q", "k", "k"), Norm("x")}), ElementsAre(0, 1));
}

TEST(Simplifying, WhatDependsOnWeightsAloneIsNotComputedForEachBatch) {
  const Statements statements = {Map(Function::kAdd, {WeightName{"w"}, 1.0}), On("select", "0"),
                                 ops::With(Norm("x"), "weight", V("1"))};
  EXPECT_THAT(Kernels(statements), ElementsAre(2));
}

TEST(Graph, IsPlainData) {
  const auto make = [](std::string weight) {
    return Optimized({Norm("x"), Linear("0", "a"), Linear("0", std::move(weight))}, {"1"});
  };
  EXPECT_TRUE(make("b") == make("b"));
  EXPECT_FALSE(make("b") == make("a"));
  EXPECT_EQ(Optimized({Linear("x")}).ToString(),
            "%8 = linear(%0 q4_0[64,64], %1 f32[tokens,64], none) first_row=0 -> f32[tokens,64]\n");
}

// The axis of each Linear's rows, in order.
std::vector<Axis> RowsOfLinears(Statements statements, std::vector<std::string> more_outputs = {}) {
  std::vector<Axis> axes;
  for (const Node& fused : Optimized(std::move(statements), std::move(more_outputs)).nodes) {
    for (const Node& node : fused.members.empty() ? std::span(&fused, 1) : fused.members) {
      if (node.Is("linear")) axes.push_back(node.outputs[0].rows().axis);
    }
  }
  return axes;
}

TEST(PoolEarly, WhatFollowsTheLastAttentionRunsOnOneRowOfEachSequence) {
  using enum Axis;
  const auto layer = [](ops::Kind pooling) {
    return Statements{Linear("x", "qkv"),
                      On("reshape", "0", {{"shape", ops::List{-1, 2, 32}}}),
                      CachedAttention("1", "1", "1"),
                      On("reshape", "2", {{"shape", ops::List{-1, 64}}}),
                      Linear("3", "output"),
                      Add("x", "4"),
                      Norm("5"),
                      Linear("6", "up"),
                      Add("5", "7"),
                      On("pool", "8", {{"kind", pooling}})};
  };
  EXPECT_THAT(RowsOfLinears(layer(ops::kLast)), ElementsAre(kTokens, kSequences, kSequences));
  EXPECT_THAT(RowsOfLinears(layer(ops::kFirst)), ElementsAre(kTokens, kSequences, kSequences));
  EXPECT_THAT(Kernels(layer(ops::kLast)), ElementsAre(0, 2, 9, 9, 4, 7, 9));
  EXPECT_THAT(RowsOfLinears(layer(ops::kMean)), ElementsAre(kTokens, kTokens, kTokens));
  EXPECT_THAT(RowsOfLinears(layer(ops::kLast), {"5"}), ElementsAre(kTokens, kTokens, kSequences));
}

TEST(PoolEarly, LeavesIndicesAndCheapNodesAlone) {
  const Statement last = On("pool", "1", {{"kind", ops::kLast}});
  EXPECT_THAT(Kernels({ops::Gather("table", "at"), Linear("0"), last}), ElementsAre(0, 2, 1, 2));
  EXPECT_THAT(Kernels({Norm("x"), On("softmax", "0"), last}), ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace ballast
