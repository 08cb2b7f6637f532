#include "engine/program/fusion.h"

#include <set>

#include "engine/program/arena.h"
#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using ::testing::ElementsAre;
using Kinds = std::vector<ops::Any>;

ops::Linear Linear(std::string x) { return {V(std::move(x)), "w"}; }
ops::Normalize Norm(std::string x) { return {ops::Normalize::Kind::kRms, V(std::move(x))}; }
ops::Rope Rope(std::string x) { return {V(std::move(x))}; }

ops::Elementwise Add(std::string a, std::string b) {
  return {kernels::Function::kAdd, V(std::move(a)), V(std::move(b))};
}

ops::Elementwise SwiGlu(std::string a, std::string b) {
  return {kernels::Function::kSwiGlu, V(std::move(a)), V(std::move(b))};
}

ops::Attention Attend(std::string q, std::string k, std::string v) {
  return {.q = V(std::move(q)),
          .k = V(std::move(k)),
          .v = V(std::move(v)),
          .causal = true,
          .cache = {{"layer", DType::kF16}}};
}

// The ops' results are named "0", "1", ... The last is an output, and so is `also`.
CheckedProgram Fused(const Kinds& kinds, std::vector<std::string> also = {}) {
  std::vector<Op> steps;
  for (const ops::Any& kind : kinds) steps.push_back({kind, {Cat(steps.size())}});
  also.push_back(steps.back().outputs.front());
  const auto program = MakeProgram({{"x", {DType::kF32, {kTokensAxis, 64}}},
                                    {"half", {DType::kF16, {kTokensAxis, 64}}},
                                    {"row", {DType::kF32, {64}}},
                                    {"heads", {DType::kF32, {kTokensAxis, 2, 32}}}},
                                   steps, also);
  const std::vector types(program->weights().size(), *TensorType::Make(DType::kQ4_0, {64, 64}));
  CheckedProgram checked = Check(*program, types).value();
  Fuse(*program, checked);
  return checked;
}

// The op that each step is filed under.
std::vector<int> Steps(const Kinds& kinds, std::vector<std::string> also = {}) {
  std::vector<int> indices;
  for (const Step& step : Fused(kinds, std::move(also)).steps) indices.push_back(step.op_index);
  return indices;
}

TEST(Fusion, ATransformersChainsAreOneStepEach) {
  EXPECT_THAT(Steps({Norm("x"), Linear("0"), Linear("0"), Linear("0")}), ElementsAre(1));
  EXPECT_THAT(
      Steps({Norm("x"), Linear("0"), Linear("0"), SwiGlu("1", "2"), Linear("3"), Add("x", "4")}),
      ElementsAre(1, 4));
  EXPECT_THAT(Steps({Linear("x"), Add("0", "x")}), ElementsAre(0));
  EXPECT_THAT(Steps({Rope("heads"), Rope("heads"), Attend("0", "1", "heads")}), ElementsAre(2, 2));
  EXPECT_THAT(Steps({Rope("heads"), Rope("heads"), Attend("1", "0", "heads")}), ElementsAre(2, 2));
}

TEST(Fusion, TakesEveryGateButNoOtherProduct) {
  const auto steps = [](kernels::Function function) {
    return Steps({Linear("x"), Linear("x"), ops::Elementwise{function, V("0"), V("1")}});
  };
  EXPECT_THAT(steps(kernels::Function::kGeGlu), ElementsAre(0));
  EXPECT_THAT(steps(kernels::Function::kGeGluTanh), ElementsAre(0));
  EXPECT_THAT(steps(kernels::Function::kMul), ElementsAre(0, 2));
}

TEST(Fusion, AValueThatIsNeededElsewhereIsStillWritten) {
  EXPECT_THAT(Steps({Norm("x"), Linear("0")}, {"0"}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Norm("x"), Linear("0"), Add("0", "1")}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Linear("x"), Add("x", "0"), Add("0", "1")}), ElementsAre(0, 1, 2));
  EXPECT_THAT(Steps({Linear("x"), Add("0", "0")}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Linear("x"), Linear("x"), SwiGlu("0", "1")}, {"0"}), ElementsAre(0, 2));
  EXPECT_THAT(Steps({Rope("heads"), Attend("0", "0", "heads")}), ElementsAre(0, 1, 1));
  EXPECT_THAT(Steps({Rope("heads"), Rope("0"), Attend("1", "0", "heads")}),
              ElementsAre(0, 1, 2, 2));
}

TEST(Fusion, AStepThatNeedsAnothersResultRunsAfterIt) {
  EXPECT_THAT(Steps({Linear("x"), Linear("0")}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Linear("row"), ops::Linear{V("row"), "w", V("0")}}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Rope("heads"), Rope("0"), Attend("heads", "1", "heads")}),
              ElementsAre(0, 2, 2));
  EXPECT_THAT(Steps({Rope("heads"), Rope("heads"), Attend("heads", "1", "0")}),
              ElementsAre(0, 2, 2));
}

TEST(Fusion, LeavesBroadcastsRoundingsAndSwappedGatesAlone) {
  EXPECT_THAT(Steps({Linear("x"), Add("0", "row")}), ElementsAre(0, 1));
  EXPECT_THAT(Steps({Norm("half"), Linear("0"), Add("1", "half")}), ElementsAre(0, 1, 2));
  EXPECT_THAT(Steps({Linear("x"), Linear("x"), SwiGlu("1", "0")}), ElementsAre(0, 2));
}

TEST(Fusion, AStepsValuesShareNoMemory) {
  const CheckedProgram checked =
      Fused({Add("x", "x"), Norm("0"), Linear("1"), Linear("1"), SwiGlu("2", "3"), Norm("4")});
  ASSERT_OK_AND_ASSIGN(const ArenaLayout layout, ArenaLayout::Make(checked, {.tokens = 4}));
  std::set<int64_t> offsets;
  for (int slot = 0; slot < std::ssize(checked.slots); ++slot) {
    if (checked.slots[slot].kind != Slot::Kind::kTemporary) continue;
    offsets.insert(layout.place(slot).offset);
  }
  EXPECT_EQ(offsets.size(), 5);
}

}  // namespace
}  // namespace ballast
