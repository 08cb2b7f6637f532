// Routed Linear, alone and as the experts of a mixture, against float64.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "tests/kernels/op_test.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

using enum DType;
using Indices = std::vector<int64_t>;

// One of each way that a GPU stores a matrix.
constexpr DType kStorages[] = {kQ4_0, kIQ2_XXS, kFP8_G128, kQ2_0, kBF16, kF32};

// What a product chooses from: one weight, or one for each matrix.
struct Experts {
  std::vector<Weights> weights;
  RoutedLinear op;  // With the fields that describe them.
  Doubles bias;

  int64_t k() const { return op.weight.columns; }

  Doubles Times(int64_t matrix, const double* x) const {
    const bool separate = op.table != nullptr;
    const Weights& own = weights[separate ? matrix : 0];
    const int64_t columns = own.matrix.columns;
    Doubles y(op.n);
    if (!bias.empty()) std::copy_n(bias.begin() + matrix * op.n, op.n, y.begin());
    for (int64_t row = 0; row < std::min(op.n, own.matrix.rows); ++row) {
      const float* values = own.values.data() + ((separate ? 0 : matrix * op.n) + row) * columns;
      y[row] += std::inner_product(x, x + columns, values, 0.0);
    }
    return y;
  }
};

struct Routing {
  int choices;
  Indices indices;

  int64_t slots() const { return std::ssize(indices); }
  int64_t m() const { return slots() / choices; }
};

// A row for each slot.
Doubles Multiplied(const Experts& experts, const Routing& routing, const Doubles& x,
                   bool by_choice) {
  Doubles y;
  for (int64_t slot = 0; slot < routing.slots(); ++slot) {
    const int64_t row = by_choice ? slot : slot / routing.choices;
    const Doubles own = experts.Times(routing.indices[slot], x.data() + row * experts.k());
    y.insert(y.end(), own.begin(), own.end());
  }
  return y;
}

Doubles Mixed(const Doubles& rows, int64_t n, int choices, const Doubles& scales) {
  if (scales.empty()) return rows;
  Doubles y(rows.size() / choices);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    y[i / n / choices * n + i % n] += scales[i / n] * rows[i];
  }
  return y;
}

class RoutedTest : public WeightTest {
 protected:
  struct Problem {
    RoutedLinear op;
    Doubles want;
  };

  struct Form {
    bool by_choice = false;
    bool scaled = false;
    DType input = kF32;
    DType output = kF32;
  };

  Experts Stacked(DType dtype, int matrices, int64_t n, int64_t k) {
    Experts experts = {{RandomWeights(dtype, matrices * n, k)}};
    experts.op = {.weight = experts.weights[0].matrix, .matrices = matrices, .n = n};
    return experts;
  }

  Experts Separate(DType dtype, const std::vector<std::pair<int64_t, int64_t>>& shapes) {
    Experts experts;
    Matrix largest = {nullptr, dtype};
    std::vector<Matrix> table;
    for (const auto& [n, k] : shapes) {
      table.push_back(experts.weights.emplace_back(RandomWeights(dtype, n, k)).matrix);
      largest.rows = std::max(largest.rows, n);
      largest.columns = std::max(largest.columns, table.back().columns);
    }
    experts.op = {.weight = largest,
                  .table = Upload(table),
                  .matrices = static_cast<int>(table.size()),
                  .n = largest.rows};
    return experts;
  }

  Experts Either(bool separate, DType dtype, int matrices, int64_t n, int64_t k) {
    return separate ? Separate(dtype, std::vector(matrices, std::pair(n, k)))
                    : Stacked(dtype, matrices, n, k);
  }

  Experts Biased(Experts experts, DType dtype = kF32) {
    experts.bias = Random(experts.op.matrices * experts.op.n, dtype);
    experts.op.bias = Input(experts.bias, dtype);
    return experts;
  }

  // A token may choose a matrix twice.
  Routing AtRandom(int64_t m, int choices, int matrices) {
    Routing routing = {choices, Indices(m * choices)};
    for (int64_t& index : routing.indices) index = static_cast<int64_t>(random_() % matrices);
    return routing;
  }

  // All but x, the scales and y.
  RoutedLinear Routed(const Experts& experts, const Routing& routing) {
    RoutedLinear op = experts.op;
    op.m = routing.m();
    op.choices = routing.choices;
    op.indices = Input(Doubles(routing.indices.begin(), routing.indices.end()),
                       random_() % 2 == 0 ? kI32 : kI64);
    op.fault = Upload(std::vector<IndexFault>(1));
    op.tag = 7;
    return op;
  }

  Problem Pose(const Experts& experts, const Routing& routing, const Form& form, Doubles x = {}) {
    RoutedLinear op = Routed(experts, routing);
    const int64_t rows = form.by_choice ? routing.slots() : routing.m();
    if (x.empty()) x = Random(rows * experts.k(), form.input);
    const Doubles scales = Random(form.scaled ? routing.slots() : 0, form.input);
    const Doubles want =
        Mixed(Multiplied(experts, routing, x, form.by_choice), op.n, op.choices, scales);
    op.x = Input(x, form.input);
    op.x_by_choice = form.by_choice;
    if (form.scaled) op.scales = Input(scales, form.input);
    op.y = Output(std::ssize(want), form.output);
    return {op, want};
  }

  void ExpectRight(const RoutedLinear& op, const Doubles& want) {
    const double bound = op.weight.dtype == kF32 ? 1e-9 : 1e-5;
    EXPECT_TRUE(WithinContract(Values(op.y, std::ssize(want)), want, op.n, bound, op.y.dtype))
        << Info(op.weight.dtype).name << ": " << op.matrices << " x " << op.n << " x "
        << op.weight.columns << (op.table != nullptr ? ", separate, " : ", ") << op.m << " x "
        << op.choices << (op.x_by_choice ? ", by choice" : "")
        << (op.scales.data != nullptr ? ", scaled" : "");
    EXPECT_EQ(Download(op.fault, 1)[0].raised, 0);
  }

  void Check(const Experts& experts, const Routing& routing, const Form& form) {
    const Problem problem = Pose(experts, routing, form);
    Execute(problem.op);
    ExpectRight(problem.op, problem.want);
  }

  struct Block {
    bool joins = true;  // Otherwise the activation is a plain product.
    bool adds = false;
  };

  // Without `up`, the gate stands for it too.
  void CheckBlock(const Experts& gate, const Experts* up, const Experts& down,
                  const Routing& routing, const Block& block) {
    const Doubles x = Random(routing.m() * gate.k(), kF32, 0.1);
    const Doubles scales = Random(routing.slots());
    const Doubles gates = Multiplied(gate, routing, x, false);
    Doubles hidden = up != nullptr ? Multiplied(*up, routing, x, false) : gates;
    for (size_t i = 0; i < hidden.size(); ++i) {
      hidden[i] *= gates[i] / (block.joins ? 1 + std::exp(-gates[i]) : 1);
    }
    Doubles want =
        Mixed(Multiplied(down, routing, hidden, true), down.op.n, routing.choices, scales);

    const auto binary = [&](Function function, const void* a, const void* b, int64_t count) {
      return Elementwise{.function = function,
                         .shape = {count},
                         .a = {.array = {a}, .strides = {1}},
                         .b = {.array = {b}, .strides = {1}},
                         .out = Output(count)};
    };
    RoutedFeedForward op = {.gate = Routed(gate, routing), .joins = block.joins};
    op.gate.x = Input(x);
    op.gate.y = Output(std::ssize(hidden));
    const auto like_gate = [&](const Experts& experts, int64_t count) {
      RoutedLinear linear = Routed(experts, routing);
      linear.x = op.gate.x;
      linear.indices = op.gate.indices;
      linear.fault = op.gate.fault;
      linear.y = Output(count);
      return linear;
    };
    if (up != nullptr) op.up = like_gate(*up, std::ssize(hidden));
    const Elementwise activation =
        binary(block.joins ? Function::kSwiGlu : Function::kMul, op.gate.y.data,
               op.up.value_or(op.gate).y.data, std::ssize(hidden));
    op.activation = activation;
    op.down = like_gate(down, std::ssize(want));
    op.down.x = {activation.out.data};
    op.down.x_by_choice = true;
    op.down.scales = Input(scales);
    RoutedLinear result = op.down;
    if (block.adds) {
      Doubles residual = Random(std::ssize(want));
      for (size_t i = 0; i < want.size(); ++i) residual[i] *= std::abs(want[i]) / 4;
      residual = Rounded(residual);
      for (size_t i = 0; i < want.size(); ++i) want[i] += residual[i];
      op.add = binary(Function::kAdd, Input(residual).data, op.down.y.data, std::ssize(want));
      result.y = op.add->out;
    }
    Execute(op);
    ExpectRight(result, want);
  }
};
BALLAST_ON_EVERY_BACKEND(RoutedTest);

TEST_P(RoutedTest, EveryFormatMatchesFloat64) {
  for (const DType dtype : WeightFormats()) {
    for (const bool separate : {false, true}) {
      const Experts experts = Biased(Either(separate, dtype, 5, 72, 288));
      for (const int64_t m : {1, 3, 20}) {
        Check(experts, AtRandom(m, 3, 5), {.by_choice = separate, .scaled = random_() % 2 == 0});
      }
    }
  }
}

TEST_P(RoutedTest, EveryFormAndFloatType) {
  for (const DType dtype : {kQ4_K, kIQ2_XXS, kF16, kF32}) {
    const Experts experts = Biased(Stacked(dtype, 6, 80, 256), kF16);
    for (const int64_t m : {0, 1, 4, 21}) {
      const Routing routing = AtRandom(m, 2, 6);
      Check(experts, routing, {false, false, kF16, kBF16});
      Check(experts, routing, {false, true, kBF16, kF32});
      Check(experts, routing, {true, false, kBF16, kF16});
      Check(experts, routing, {true, true, kF16, kF16});
    }
  }
}

// These reach every size of group, with groups that are full, part full and absent.
TEST_P(RoutedTest, AnySkew) {
  for (const DType dtype : {kQ4_0, kBF16, kF32}) {
    const Experts experts = Stacked(dtype, 4, 64, 64);
    for (const int64_t m : {1, 2, 4, 16, 32, 64, 90, 150, 400, 1500}) {
      if (m > 150 && dtype != kQ4_0) continue;
      Check(experts, {2, Indices(2 * m, 3)}, {.scaled = true});
      Check(experts, AtRandom(m, 2, 3), {});
    }
  }
}

// A GPU multiplies only as much of a large group as is in use.
TEST_P(RoutedTest, GroupsOfEveryWidth) {
  const Indices narrow = {1, 32, 33, 48, 49, 64, 65};
  for (const Indices& counts : {narrow, Indices{32, 33, 64, 65, 96, 97, 129}}) {
    const Experts experts = Stacked(kQ4_K, 7, 272, 512);
    Routing routing = {1};
    for (int matrix = 0; matrix < 7; ++matrix) {
      routing.indices.insert(routing.indices.end(), counts[matrix], matrix);
    }
    std::ranges::shuffle(routing.indices, random_);
    Check(experts, routing, {});
  }
}

TEST_P(RoutedTest, TheMostMatricesAndChoices) {
  for (const DType dtype : {kQ8_0, kF16}) {
    const Experts experts = Stacked(dtype, kMaxRoutedMatrices, 16, 32);
    for (const auto& [m, choices] : {std::pair(13, 9), {2, kMaxChoices}, {130, kMaxChoices}}) {
      Check(experts, AtRandom(m, choices, kMaxRoutedMatrices), {.scaled = true});
    }
  }
}

// A GPU adds these up in the product, whose warps divide the choices and k in many ways.
TEST_P(RoutedTest, TheWeightedSumOfAFewTokens) {
  for (const auto& [n, k] : {std::pair(16, 32), {48, 1056}, {4400, 288}}) {
    const Experts experts = Biased(Stacked(kQ4_0, n < 100 ? 40 : 3, n, k));
    for (const auto& [m, choices] : {std::pair(1, 1), {1, 6}, {1, 32}, {1, 33}, {3, 3}}) {
      Check(experts, AtRandom(m, choices, experts.op.matrices),
            {.by_choice = choices != 6, .scaled = true});
    }
  }
}

TEST_P(RoutedTest, ShapesThatAreNotRound) {
  for (const DType dtype : {kQ5_1, kF16, kF32}) {
    for (const auto& [n, k] : {std::pair(1, 40), {9, 33}, {17, 2600}, {135, 96}, {5, 0}}) {
      for (const bool separate : {false, true}) {
        const Experts experts = Biased(Either(separate, dtype, 7, n, k));
        for (const int64_t m : {2, 30}) Check(experts, AtRandom(m, 4, 7), {.scaled = separate});
      }
    }
  }
}

TEST_P(RoutedTest, AdaptersOfDifferentRanks) {
  for (const DType dtype : {kF16, kBF16, kF32}) {
    for (const Indices& ranks : {Indices{4, 256, 0, 12, 64, 7}, {4, 4}, {16, 8}}) {
      std::vector<std::pair<int64_t, int64_t>> narrowing;
      std::vector<std::pair<int64_t, int64_t>> widening;
      for (const int64_t rank : ranks) {
        narrowing.emplace_back(rank, 520);
        widening.emplace_back(300, rank);
      }
      for (const Experts& experts : {Separate(dtype, narrowing), Separate(dtype, widening)}) {
        for (const int64_t m : {16, 40}) Check(experts, AtRandom(m, 1, experts.op.matrices), {});
      }
    }
  }
}

TEST_P(RoutedTest, InputsFarOutsideTheRangeOfF16) {
  for (const DType dtype : {kQ4_0, kF16}) {
    const Experts experts = Stacked(dtype, 4, 64, 256);
    for (const int64_t m : {2, 24}) {
      Doubles x = Random(m * 256);
      for (size_t i = 0; i < x.size(); ++i) x[i] *= i / 256 % 2 == 0 ? 0x1p66 : 0x1p-66;
      const Problem problem = Pose(experts, AtRandom(m, 3, 4), {}, x);
      Execute(problem.op);
      ExpectRight(problem.op, problem.want);
    }
  }
}

TEST_P(RoutedTest, ANanStaysInItsTokenAndTheBitsRepeat) {
  for (const DType dtype : kStorages) {
    const Experts experts = Stacked(dtype, 3, 64, 256);
    for (const int64_t m : {2, 70}) {
      Doubles x = Random(m * 256);
      auto [op, want] = Pose(experts, AtRandom(m, 4, 3), {.scaled = true}, x);
      Execute(op);
      Doubles first = Values(op.y, m * 64);
      std::fill_n(first.begin(), 64, kNan);
      x[5] = kNan;
      op.x = Input(x);
      op.y = Output(m * 64);
      Execute(op);
      EXPECT_TRUE(Near(Values(op.y, m * 64), first)) << Info(dtype).name << ", " << m;
      EXPECT_EQ(std::ranges::count_if(first, [](double v) { return std::isnan(v); }), 64);
    }
  }
}

TEST_P(RoutedTest, ABadIndexRaisesTheFaultAndHarmsNoOtherToken) {
  for (const DType dtype : kStorages) {
    const Experts experts = Either(/*separate=*/dtype != kBF16, dtype, 3, 64, 256);
    for (const int64_t m : {2, 20}) {
      for (const int64_t bad : {int64_t{-1}, int64_t{3}, int64_t{1} << 32}) {
        Routing routing = AtRandom(m, 2, 3);
        routing.indices.back() = 0;
        auto [op, want] = Pose(experts, routing, {.scaled = true});
        routing.indices.back() = bad;
        op.indices = {Upload(routing.indices), kI64};
        Execute(op);
        const IndexFault fault = Download(op.fault, 1)[0];
        EXPECT_EQ((Indices{fault.raised, fault.tag, fault.index}), (Indices{1, 7, bad}));
        EXPECT_TRUE(WithinContract(Values(op.y, m * 64), want, 64, 1e-5));
      }
    }
  }
}

TEST_P(RoutedTest, InPartsOrWithLittleScratch) {
  for (const DType dtype : kStorages) {
    const Experts experts = Stacked(dtype, 3, 64, 256);
    for (const int64_t allowance : {0, 100 << 10}) {
      SetScratchAllowance(allowance);
      auto [op, want] = Pose(experts, AtRandom(101, 2, 3), {.by_choice = true, .scaled = true});
      for (op.part = {0, 2}; op.part.index < 2; ++op.part.index) {
        EXPECT_TRUE(std::isnan(Values(op.y, std::ssize(want)).back()));
        Execute(op);
      }
      ExpectRight(op, want);
    }
  }
}

TEST_P(RoutedTest, AWholeBlock) {
  struct Case {
    DType gate, up, down;
    int64_t hidden;
  };
  for (const Case& block : {Case{kQ4_K, kQ4_K, kQ6_K, 256},
                            {kMXFP4, kMXFP4, kMXFP4, 96},
                            {kQ4_0, kQ8_0, kQ4_0, 64},
                            {kIQ2_XXS, kIQ2_XXS, kQ4_0, 32},
                            {kBF16, kBF16, kF16, 72},
                            {kF32, kF32, kF32, 50}}) {
    for (const bool separate : {false, true}) {
      const Experts gate = Biased(Either(separate, block.gate, 5, block.hidden, 256));
      const Experts up = Biased(Either(separate, block.up, 5, block.hidden, 256));
      const Experts down = Biased(Either(separate, block.down, 5, 72, block.hidden));
      for (const int64_t m : {1, 4, 30}) {
        CheckBlock(gate, &up, down, AtRandom(m, 2, 5), {.adds = separate});
        CheckBlock(gate, separate ? &up : nullptr, down, AtRandom(m, 2, 5), {false, !separate});
      }
    }
  }
}

// Each block of a GPU has several pieces of work, and scratch holds only some of the tokens.
TEST_P(RoutedTest, ALargeBlock) {
  if (!OnGpu()) GTEST_SKIP() << "size changes nothing on a CPU";
  const Experts gate = Stacked(kQ4_K, 40, 768, 512);
  const Experts up = Stacked(kQ4_K, 40, 768, 512);
  const Experts down = Stacked(kQ6_K, 40, 1040, 768);
  for (const int64_t m : {1, 2, 16, 200}) {
    CheckBlock(gate, &up, down, AtRandom(m, 4, 40), {.adds = true});
    CheckBlock(gate, &up, down, AtRandom(m, 4, 40), {.joins = false});
  }
  SetScratchAllowance(2 << 20);
  for (const bool joins : {false, true}) {
    CheckBlock(gate, &up, down, AtRandom(64, 4, 40), {joins, true});
  }
}

}  // namespace
}  // namespace ballast::kernels
