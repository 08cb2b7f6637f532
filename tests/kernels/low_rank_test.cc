// Low-rank updates against float64, alone and behind their Linears.
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "tests/kernels/op_test.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

// One sequence of a batch. Those with the same `adapter` number have the same matrices.
struct AdaptedSequence {
  int tokens;
  int adapter;
  int16_t rank;
  DType dtype = DType::kBF16;
};
using AdaptedBatch = std::vector<AdaptedSequence>;

// rows[m, k] times rows [first, first + n) of a matrix of that width.
template <class T>
Doubles TimesRows(const Doubles& rows, const std::vector<T>& matrix, int64_t k, int64_t first,
                  int64_t n) {
  Doubles product;
  for (auto row = rows.begin(); row != rows.end(); row += k) {
    for (int64_t j = first; j < first + n; ++j) {
      product.push_back(std::inner_product(row, row + k, matrix.begin() + j * k, 0.0));
    }
  }
  return product;
}

class LowRankTest : public WeightTest {
 protected:
  static constexpr int kPadding = 3;  // Rows, and sequences too.
  static constexpr int kStride = 2;

  struct Update {
    LowRank op;
    Doubles want;
  };

  static int64_t TokensOf(const AdaptedBatch& batch) {
    int64_t tokens = 0;
    for (const AdaptedSequence& sequence : batch) tokens += sequence.tokens;
    return tokens;
  }

  // With padding, as a batch has.
  In Rows(Doubles values, int64_t columns, DType dtype = DType::kF32) {
    values.resize(values.size() + kPadding * columns, kNan);
    return Input(values, dtype);
  }

  // All of it but its x, y and out.
  Update Pose(const AdaptedBatch& batch, const Doubles& x, const Doubles& y,
              int64_t first_row = 0) {
    const int64_t m = TokensOf(batch);
    const int64_t k = std::ssize(x) / m;
    const int64_t n = std::ssize(y) / m;
    std::vector<Adapter> table((batch.size() + kPadding) * kStride);
    std::vector<int32_t> starts = {0};
    std::vector<int32_t> owners;
    Doubles want = y;
    Doubles a;
    Doubles b;
    for (size_t s = 0; s < batch.size(); ++s) {
      const auto [tokens, number, rank, dtype] = batch[s];
      Adapter& adapter = table[s * kStride];
      if (s > 0 && number == batch[s - 1].adapter) {
        adapter = table[(s - 1) * kStride];
      } else if (rank > 0) {
        a = Random(rank * k, dtype, 1 / std::sqrt(k));
        b = Random((first_row + n) * rank, dtype, 1 / std::sqrt(rank));
        adapter = {Input(a, dtype).data, Input(b, dtype).data, 1.5F + static_cast<float>(number),
                   rank, dtype};
      }
      const int first = starts.back();
      starts.push_back(first + tokens);
      owners.resize(starts.back(), static_cast<int32_t>(s));
      if (rank == 0) continue;
      const Doubles own(x.begin() + first * k, x.begin() + starts.back() * k);
      const Doubles update = TimesRows(TimesRows(own, a, k, 0, rank), b, rank, first_row, n);
      for (size_t i = 0; i < update.size(); ++i) want[first * n + i] += adapter.scale * update[i];
    }
    starts.resize(starts.size() + kPadding, starts.back());
    owners.resize(m + kPadding, -1);
    return {{.m = m + kPadding,
             .k = k,
             .first_row = first_row,
             .n = n,
             .adapters = Upload(table),
             .stride = kStride,
             .sequences = std::ssize(batch) + kPadding,
             .query_starts = Upload(starts),
             .token_sequences = Upload(owners)},
            want};
  }

  Doubles Apply(LowRank op, const Doubles& x, const Doubles& y, DType dtype = DType::kF32) {
    op.x = Rows(x, op.k, dtype);
    op.y = Rows(y, op.n, dtype);
    op.out = Output(op.m * op.n, dtype);
    Execute(op);
    return Values(op.out, std::ssize(y));
  }

  void ExpectUpdate(const AdaptedBatch& batch, int64_t k, int64_t n, double bound,
                    DType dtype = DType::kF32, int64_t first_row = 0) {
    const Doubles x = Random(TokensOf(batch) * k, dtype);
    const Doubles y = Random(TokensOf(batch) * n, dtype);
    const auto [op, want] = Pose(batch, x, y, first_row);
    const Doubles got = Apply(op, x, y, dtype);
    EXPECT_TRUE(WithinContract(got, want, n, bound, dtype)) << "k " << k << ", n " << n;
    EXPECT_TRUE(Near(Apply(op, x, y, dtype), got));
  }

  // Linears of `widths` rows, each with an update, and maybe a join.
  void ExpectChain(const AdaptedBatch& batch, const std::vector<int64_t>& widths,
                   std::optional<Function> join) {
    constexpr int64_t k = 1024;
    const int64_t m = TokensOf(batch);
    const Doubles x = Random(m * k);
    const In input = Rows(x, k);
    AdaptedLinears op;
    std::vector<Doubles> wants;
    for (const int64_t n : widths) {
      const Weights weights = RandomWeights(DType::kQ4_K, n, k, 0.1F);
      const Out y = Output((m + kPadding) * n);
      op.base.linears.push_back({input, weights.matrix, m + kPadding, 0, n, {}, y});
      auto [update, want] = Pose(batch, x, TimesRows(x, weights.values, k, 0, n));
      update.x = input;
      update.y = {y.data};
      update.out = Output(update.m * n);
      op.updates.push_back(update);
      wants.push_back(std::move(want));
    }
    for (LowRank& update : op.updates) {
      update.query_starts = op.updates[0].query_starts;
      update.token_sequences = op.updates[0].token_sequences;
    }
    if (!join) {
      Execute(op);
      for (size_t i = 0; i < wants.size(); ++i) {
        const Doubles got = Values(op.updates[i].out, m * widths[i]);
        EXPECT_TRUE(WithinContract(got, wants[i], widths[i], 1e-5)) << m << " tokens";
      }
      return;
    }
    const int64_t n = widths.back();
    const bool paired = widths.size() == 2;
    Doubles want = paired ? wants[0] : Random(m * n);
    op.join = {.function = *join,
               .shape = {(m + kPadding) * n},
               .a = {.array = paired ? In{op.updates[0].out.data} : Rows(want, n), .strides = {1}},
               .b = {.array = {op.updates.back().out.data}, .strides = {1}},
               .out = Output((m + kPadding) * n)};
    for (size_t i = 0; i < want.size(); ++i) {
      const double b = wants.back()[i];
      want[i] = join == Function::kAdd ? want[i] + b : want[i] / (1 + std::exp(-want[i])) * b;
    }
    Execute(op);
    EXPECT_TRUE(WithinContract(Values(op.join->out, m * n), want, n, 1e-5)) << m << " tokens";
  }
};
BALLAST_ON_EVERY_BACKEND(LowRankTest);

TEST_P(LowRankTest, EachSequenceHasItsOwnMatricesRankAndDType) {
  using enum DType;
  const AdaptedBatch batch = {{1, 0, 16}, {1, 1, 8, kF16},         {0, 2, 16},
                              {3, 3, 0},  {21, 4, 24, kF16},       {1, 5, 1, kF32},
                              {2, 6, 12}, {3, 7, kMaxAdapterRank}, {9, 8, 40, kF32}};
  ExpectUpdate(batch, 8, 5, 1e-5);
  ExpectUpdate(batch, 1064, 700, 1e-5);
  ExpectUpdate(batch, 256, 130, 1e-5, kF16, /*first_row=*/37);
  ExpectUpdate(batch, 256, 130, 1e-5, kBF16);
}

TEST_P(LowRankTest, F32MatricesKeepTheirBound) {
  ExpectUpdate({{2, 0, 16, DType::kF32}, {9, 1, 5, DType::kF32}}, 14336, 64, kBound);
  ExpectUpdate({{600, 0, 8, DType::kF32}}, 512, 64, kBound);
}

TEST_P(LowRankTest, NeighboursThatShareAnAdapterGetTheSameAsAlone) {
  for (const int16_t rank : {int16_t{16}, int16_t{64}}) {
    AdaptedBatch batch;
    for (int s = 0; s < 40; ++s) batch.push_back({s % 7 == 3 ? s % 4 : 1, s / 11, rank});
    ExpectUpdate(batch, 512, 2100, 1e-5);
  }
}

TEST_P(LowRankTest, RowsMayBeSequences) {
  const AdaptedBatch batch = {{1, 0, 16}, {1, 0, 16}, {1, 1, 0}, {1, 2, 4}};
  const Doubles x = Random(4 * int64_t{64});
  const Doubles y = Random(4 * int64_t{900});
  auto [op, want] = Pose(batch, x, y);
  op.query_starts = op.token_sequences = nullptr;
  EXPECT_TRUE(WithinContract(Apply(op, x, y), want, op.n, 1e-5));
}

TEST_P(LowRankTest, InputsOfAnyMagnitudeKeepTheirDigits) {
  for (const double scale : {1e-20, 1e20}) {
    const Doubles x = Random(3 * int64_t{256}, DType::kF32, scale);
    const Doubles y(3 * size_t{64});
    const auto [op, want] = Pose({{1, 0, 16, DType::kF16}, {2, 1, 16}}, x, y);
    EXPECT_TRUE(WithinContract(Apply(op, x, y), want, op.n, 1e-5));
  }
}

TEST_P(LowRankTest, ANanStaysInItsRow) {
  constexpr int64_t kWidth = 64;
  Doubles x = Random(3 * kWidth);
  const Doubles y = Random(3 * kWidth);
  const LowRank op = Pose({{1, 0, 16}, {1, 0, 16}, {1, 1, 16}}, x, y).op;
  Doubles want = Apply(op, x, y);
  x[kWidth] = kNan;
  std::fill_n(want.begin() + kWidth, kWidth, kNan);
  EXPECT_TRUE(Near(Apply(op, x, y), want));
}

TEST_P(LowRankTest, UpdatesComeBetweenLinearsAndTheirJoin) {
  const std::vector<AdaptedBatch> batches = {{{1, 0, 16}},
                                             {{1, 0, 16}, {1, 1, 0}, {19, 2, 8, DType::kF32}}};
  for (const AdaptedBatch& batch : batches) {
    ExpectChain(batch, {528, 64, 48}, std::nullopt);
    ExpectChain(batch, {528, 528}, Function::kSwiGlu);
    ExpectChain(batch, {80}, Function::kAdd);
  }
}

}  // namespace
}  // namespace ballast::kernels
