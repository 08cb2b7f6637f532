#include <numeric>
#include <vector>

#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

class GatherTest : public WeightTest {
 protected:
  static constexpr int32_t kTag = 7;

  // Expects the rows bit for bit as `out_type` rounds them, and zeros for a bad index.
  IndexFault ExpectRows(const Weights& table, const std::vector<double>& indices,
                        DType index_type = DType::kI32, DType out_type = DType::kF32) {
    const int64_t columns = table.matrix.columns;
    const int64_t count = std::ssize(indices);
    std::vector<double> want(count * columns);
    for (int64_t i = 0; i < count; ++i) {
      const auto row = static_cast<int64_t>(indices[i]);
      if (row < 0 || row >= table.matrix.rows) continue;
      std::copy_n(table.values.data() + row * columns, columns, want.data() + i * columns);
    }
    IndexFault* fault = Upload(std::vector<IndexFault>(1));
    const Out out = Output(count * columns, out_type);
    Execute(Gather{table.matrix, Input(indices, index_type), count, out, fault, kTag});
    EXPECT_TRUE(Values(out, count * columns) == Widen(Encode(want, out_type), out_type))
        << table.Name();
    return Download(fault, 1).front();
  }
};
BALLAST_ON_EVERY_BACKEND(GatherTest);

TEST_P(GatherTest, DecodesEveryFormatExactly) {
  for (const DType format : WeightFormats()) {
    for (const int64_t rows : {3, 37}) {
      std::vector<double> indices(rows);
      std::iota(indices.rbegin(), indices.rend(), 0);
      EXPECT_EQ(ExpectRows(RandomWeights(format, rows, 1115), indices).raised, 0);
    }
  }
}

TEST_P(GatherTest, TakesEitherIndexTypeAndRoundsToAnyFloat) {
  for (const DType format : {DType::kF32, DType::kQ5_K, DType::kIQ2_S}) {
    const Weights table = RandomWeights(format, 20, 256);
    ExpectRows(table, {19, 0, 19, 8}, DType::kI64, DType::kF16);
    ExpectRows(table, {5, 5}, DType::kI32, DType::kBF16);
    ExpectRows(table, {});
  }
}

TEST_P(GatherTest, BadIndexRaisesTheFaultAndGivesZeros) {
  for (const DType format : {DType::kF16, DType::kQ4_0, DType::kQ2_0}) {
    for (const int64_t rows : {2, 20}) {
      const Weights table = RandomWeights(format, rows, 64);
      for (const int64_t bad : {rows, int64_t{-1}, int64_t{1} << 32}) {
        const IndexFault fault = ExpectRows(table, {1, static_cast<double>(bad), 0}, DType::kI64);
        EXPECT_NE(fault.raised, 0);
        EXPECT_EQ(fault.tag, kTag);
        EXPECT_EQ(fault.index, bad);
      }
    }
  }
}

}  // namespace
}  // namespace ballast::kernels
