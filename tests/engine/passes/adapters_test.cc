// Which low-rank updates become data. tests/python/test_adapters.py checks what they compute.
#include "engine/passes/adapters.h"

#include <map>

#include "engine/ops/op.h"
#include "engine/passes/passes.h"
#include "tests/engine/matchers.h"
#include "tests/engine/statements.h"

namespace ballast {
namespace {

class AdaptedProgram {
 public:
  // Each of these gives the name of its result.
  std::string Add(Statement statement) {
    statements_.push_back(std::move(statement));
    return Cat(statements_.size() - 1);
  }

  std::string Apply(ops::Function function, Operand a, Operand b) {
    return Add(ops::Map(function, {std::move(a), std::move(b)}));
  }

  std::string Linear(std::string x, int64_t rows, int64_t columns, DType dtype = DType::kBF16) {
    const std::string name = Cat("w", types_.size());
    types_.emplace(name, TensorType::Make(dtype, {rows, columns}).value());
    return Add(ops::Linear(std::move(x), name));
  }

  std::string Update(const std::string& x, int64_t rank, DType dtype = DType::kBF16) {
    return Linear(Linear(x, rank, kWidth), kWidth, rank, dtype);
  }

  std::string Adapted(const std::string& x, int64_t rank = 16, double scale = 2) {
    const std::string y = Linear(x, kWidth, kWidth, DType::kQ4_0);
    const std::string update = Apply(ops::Function::kMul, V(Update(x, rank)), scale);
    return Apply(ops::Function::kAdd, V(y), V(update));
  }

  Graph Found(std::vector<std::string> more_outputs = {}) const {
    const auto program = MakeProgram({{"x", {DType::kF32, {kTokensAxis, kWidth}}}}, statements_,
                                     std::move(more_outputs));
    std::vector<TensorType> types;
    for (const std::string& name : program->weights()) types.push_back(types_.at(name));
    return FindAdapters(DropDead(Check(*program, {.weights = types}).value()));
  }

  // The ops of each kernel.
  std::vector<std::string> Fused(std::vector<std::string> more_outputs = {}) const {
    const Graph graph = FuseAdapters(SplitLinears(Found(std::move(more_outputs))));
    std::vector<std::string> kernels;
    for (const Node& node : graph.nodes) {
      std::string& kernel = kernels.emplace_back(node.members.empty() ? node.op->name : "");
      for (const Node& member : node.members)
        kernel += Cat(kernel.empty() ? "" : " ", member.op->name);
    }
    return kernels;
  }

  static constexpr int64_t kWidth = 64;

 private:
  std::vector<Statement> statements_;
  std::map<std::string, TensorType> types_;
};

TEST(Adapters, TheirRanksAndScalesAreNotInTheNodes) {
  AdaptedProgram one;
  AdaptedProgram other;
  one.Adapted("x", 8, 0.5);
  other.Adapted("x", kernels::kMaxAdapterRank, 3);
  EXPECT_TRUE(one.Found().nodes == other.Found().nodes);
  EXPECT_THAT(one.Found().adapters, ::testing::ElementsAre(::testing::FieldsAre(1, 2, 0.5F)));
  EXPECT_THAT(other.Found().adapters, ::testing::ElementsAre(::testing::FieldsAre(1, 2, 3.0F)));
}

TEST(Adapters, AreFoundInAnyOrderAndWithTheScaleAnywhere) {
  AdaptedProgram p;
  const std::string shrunk = p.Apply(ops::Function::kMul, int64_t{3}, V(p.Linear("x", 4, 64)));
  const std::string first = p.Apply(ops::Function::kAdd, V(p.Linear(shrunk, 64, 4)), V("x"));
  p.Apply(ops::Function::kAdd, V(first), V(p.Update("x", 1)));
  EXPECT_THAT(p.Fused(), ::testing::ElementsAre("low_rank", "low_rank"));
  EXPECT_EQ(p.Found().adapters[0].scale, 3);
  EXPECT_EQ(p.Found().adapters[1].scale, 1);
}

TEST(Adapters, WhatTheKernelCannotTakeStaysAsWritten) {
  const auto found = [](int64_t rank, DType dtype, std::vector<std::string> more_outputs = {}) {
    AdaptedProgram p;
    p.Apply(ops::Function::kAdd, V("x"), V(p.Update("x", rank, dtype)));
    return p.Found(std::move(more_outputs)).adapters.size();
  };
  EXPECT_EQ(found(32, DType::kBF16), 1);
  EXPECT_EQ(found(32, DType::kBF16, {"0"}), 0);
  EXPECT_EQ(found(32, DType::kF16), 0);
  EXPECT_EQ(found(32, DType::kQ8_0), 0);
  EXPECT_EQ(found(kernels::kMaxAdapterRank + 1, DType::kBF16), 0);
}

TEST(Adapters, LinearsOfOneInputStayOneKernel) {
  AdaptedProgram attention;
  const std::vector<std::string> q_and_k = {attention.Adapted("x"), attention.Linear("x", 64, 64)};
  attention.Adapted("x");
  EXPECT_THAT(attention.Fused(q_and_k),
              ::testing::ElementsAre("linear linear linear low_rank low_rank"));

  AdaptedProgram network;
  const std::string up = network.Adapted("x");
  const std::string hidden = network.Apply(ops::Function::kSwiGlu, V(network.Adapted("x")), V(up));
  network.Apply(ops::Function::kAdd, V(network.Adapted(hidden)), V("x"));
  EXPECT_THAT(network.Fused(), ::testing::ElementsAre("linear linear low_rank low_rank elementwise",
                                                      "linear low_rank elementwise"));
  EXPECT_THAT(network.Fused({up, hidden}),
              ::testing::ElementsAre("linear linear low_rank low_rank", "elementwise",
                                     "linear low_rank elementwise"));
}

TEST(Adapters, AMatrixThatHoldsSeveralProjectionsReachesTheSameKernel) {
  AdaptedProgram p;
  const std::string both = p.Adapted("x");
  const auto half = [&](int64_t start) {
    return V(p.Add(ops::On("slice", both, {{"axis", -1}, {"start", start}, {"stop", start + 32}})));
  };
  const Operand gate = half(0);
  p.Apply(ops::Function::kSwiGlu, gate, half(32));
  EXPECT_THAT(p.Fused(), ::testing::ElementsAre("linear linear low_rank low_rank elementwise"));
}

}  // namespace
}  // namespace ballast
