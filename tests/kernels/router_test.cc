// A mixture's router, from its norm to its choice, against float64.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "tests/kernels/op_test.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

class RouterTest : public WeightTest {
 protected:
  struct Shape {
    int64_t m;
    int64_t experts;
    int64_t k;
    int used;
  };

  static constexpr float kEpsilon = 1e-5F;

  static Doubles Normalized(Doubles x, const Doubles& gains) {
    const int64_t k = std::ssize(gains);
    for (auto row = x.begin(); row != x.end(); row += k) {
      const double mean = std::inner_product(row, row + k, row, 0.0) / static_cast<double>(k);
      for (int64_t i = 0; i < k; ++i) row[i] *= gains[i] / std::sqrt(mean + kEpsilon);
    }
    return x;
  }

  void Check(const Shape& shape, DType dtype, bool normalizes, bool softmax_first) {
    const auto [m, experts, k, used] = shape;
    const Weights weights = RandomWeights(dtype, experts, k);
    const Doubles bias = Random(experts);
    Doubles x = Random(m * k, DType::kF32, 0.05);
    Router op = {
        .scores = {Input(x), weights.matrix, m, 0, experts, Input(bias), Output(m * experts)}};
    if (normalizes) {
      const Doubles gains = Random(k, DType::kF32, 0.05);
      op.norm = {Norm::kRms, op.scores.x, m, k, kEpsilon, Input(gains), {}, Output(m * k)};
      op.scores.x = {op.norm->out.data};
      x = Normalized(x, gains);
    }
    auto* chosen = static_cast<int32_t*>(Output(m * used, DType::kI32).data);
    const In scores = {op.scores.y.data};
    const Out inner = Output(m * experts);
    const Out shares = Output(m * used);
    op.choice = softmax_first ? TopKAndSoftmax{{{inner.data}, m, experts, used, shares, chosen},
                                               {scores, m, experts, 1, inner},
                                               true}
                              : TopKAndSoftmax{{scores, m, experts, used, inner, chosen},
                                               {{inner.data}, m, used, 1, shares}};
    Execute(op);
    Execute(op);  // The first must leave nothing behind.

    std::vector<int32_t> indices;
    Doubles want;
    for (auto row = x.begin(); row != x.end(); row += k) {
      Doubles terms;
      for (int64_t i = 0; i < experts; ++i) {
        terms.push_back(
            std::exp(std::inner_product(row, row + k, weights.values.data() + i * k, bias[i])));
      }
      std::vector<int32_t> order(experts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, std::greater(), [&](int32_t i) { return terms[i]; });
      double sum = 0;
      for (int64_t i = 0; i < (softmax_first ? experts : used); ++i) sum += terms[order[i]];
      for (int i = 0; i < used; ++i) want.push_back(terms[order[i]] / sum);
      indices.insert(indices.end(), order.begin(), order.begin() + used);
    }
    SCOPED_TRACE(testing::Message()
                 << m << " x " << experts << " x " << k << ", " << Info(dtype).name);
    EXPECT_EQ(Download(chosen, m * used), indices);
    EXPECT_TRUE(WithinContract(Values(shares, m * used), want, used, kBound));
    if (normalizes) {
      EXPECT_TRUE(WithinContract(Values(op.norm->out, m * k), x, k, kBound));
    }
  }
};
BALLAST_ON_EVERY_BACKEND(RouterTest);

TEST_P(RouterTest, AFewTokensMatchFloat64) {
  for (const Shape& shape : {Shape{1, 128, 2048, 8},
                             {3, 6, 64, 2},
                             {2, 385, 1028, 32},
                             {2, 30, 7168, 4},
                             {5, 9, 4100, 9},
                             {2, 7, 33, 1},
                             {0, 8, 64, 2}}) {
    for (const bool normalizes : {false, true}) {
      Check(shape, DType::kF32, normalizes, /*softmax_first=*/normalizes);
      Check(shape, normalizes ? DType::kBF16 : DType::kF16, normalizes, !normalizes);
    }
  }
}

// These reach each size of a GPU's tiles.
TEST_P(RouterTest, ManyTokensMatchFloat64) {
  Check({70, 60, 1028, 4}, DType::kF32, true, true);
  if (!OnGpu()) return;
  Check({530, 100, 1024, 2}, DType::kF32, false, false);
  Check({1700, 70, 1024, 2}, DType::kF32, true, false);
}

}  // namespace
}  // namespace ballast::kernels
