// Only a GPU repacks, but sizes can be checked without one.
#ifdef BALLAST_HAS_CUDA

#include "kernels/cuda/packing.h"

#include <algorithm>
#include <vector>

#include "kernels/common.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

using cuda::LayoutOf;
using cuda::StoredLayout;

TEST(LayoutTest, ModelSizedMatricesTakeWithinThreePercentOfTheFile) {
  for (const DType format : WeightFormats()) {
    for (const int64_t rows : {1, 128, 1000, 50257}) {
      for (const int64_t width : {256, 576, 896, 2880, 11008}) {
        const int64_t columns = RoundUp(width, Info(format).block_values);
        const int64_t file_bytes = ByteSize(format, rows * columns);
        const StoredLayout layout = LayoutOf(format, rows, columns);
        EXPECT_GE(layout.bytes, file_bytes);
        // 1000 rows are padded too, which only the narrowest matrices cannot also afford.
        if (rows == 1000 && width == 256) continue;
        EXPECT_LE(layout.bytes, file_bytes + file_bytes * 3 / 100)
            << Info(format).name << " [" << rows << ", " << columns << "]";
      }
    }
  }
}

TEST(LayoutTest, GranuleIsWholeBlocksAndBounded) {
  for (const DType format : WeightFormats()) {
    for (const int64_t columns : {int64_t{0}, int64_t{256}, int64_t{1} << 19, int64_t{1} << 33}) {
      const StoredLayout layout = LayoutOf(format, 64, columns);
      EXPECT_GT(layout.granule, 0);
      EXPECT_LE(layout.granule, cuda::kMaxGranuleBytes);
      EXPECT_EQ(layout.granule % Info(format).block_bytes, 0);
    }
  }
}

using PackingTest = WeightTest;
INSTANTIATE_TEST_SUITE_P(, PackingTest, ::testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

// Noise has NaN scales, and sums that match nothing.
TEST_P(PackingTest, AnyBytesComeBackUnchanged) {
  constexpr int64_t kRows = 53;
  int repacked = 0;
  for (const DType format : WeightFormats()) {
    for (const int64_t width : {32, 480, 544}) {
      const int64_t columns = RoundUp(width, Info(format).block_values);
      const StoredLayout layout = LayoutOf(format, kRows, columns);
      if (!layout.repacked) continue;
      ++repacked;
      std::vector<uint8_t> noise(ByteSize(format, kRows * columns));
      std::ranges::generate(noise, [&] { return static_cast<uint8_t>(random_()); });
      const Weights weights = Store(format, kRows, columns, noise);

      const int64_t bytes = std::ssize(noise);
      auto* back = static_cast<uint8_t*>(Allocate(bytes));
      for (int64_t offset = 0; offset < bytes; offset += layout.granule) {
        ASSERT_EQ(cuda::Unpack(weights.matrix, offset, std::min(layout.granule, bytes - offset),
                               back + offset, nullptr),
                  cudaSuccess);
      }
      EXPECT_TRUE(Download(back, bytes) == noise) << weights.Name();
    }
  }
  EXPECT_EQ(repacked, 32 * 3);
}

TEST_P(PackingTest, PieceOffTheGranuleIsRefused) {
  const Weights weights = RandomWeights(DType::kQ4_0, 40, 64);
  const int64_t granule = LayoutOf(DType::kQ4_0, 40, 64).granule;
  void* piece = Allocate(3 * granule);
  EXPECT_EQ(cuda::Pack(weights.matrix, 18, granule, piece, nullptr), cudaErrorInvalidValue);
  EXPECT_EQ(cuda::Pack(weights.matrix, 0, granule / 2, piece, nullptr), cudaErrorInvalidValue);
  EXPECT_EQ(cuda::Unpack(weights.matrix, 0, 3 * granule, piece, nullptr), cudaErrorInvalidValue);
}

// Only the last rows of the matrix are filled and used.
TEST_P(PackingTest, RowsBeyondFourGibibytesAreReached) {
  constexpr int64_t kRows = 1'000'000;
  constexpr int64_t kUsed = 32;
  constexpr int64_t kColumns = 4096;
  const StoredLayout layout = LayoutOf(DType::kQ8_0, kRows, kColumns);
  if (!IsGpuWithFreeBytes(2 * layout.bytes)) GTEST_SKIP() << "too little memory";
  const Weights last = RandomWeights(DType::kQ8_0, kUsed, kColumns);
  const Matrix matrix = {Allocate(layout.bytes), DType::kQ8_0, kRows, kColumns};
  const int64_t offset = ByteSize(DType::kQ8_0, (kRows - kUsed) * kColumns);
  ASSERT_GT(offset, int64_t{1} << 32);
  ASSERT_EQ(cuda::Pack(matrix, offset, std::ssize(last.file), Upload(last.file), nullptr),
            cudaSuccess);

  const Out row = Output(kColumns);
  Execute(Gather{matrix, Input(std::vector<double>{kRows - 1}, DType::kI32), 1, row,
                 Upload(std::vector<IndexFault>(1))});
  EXPECT_TRUE(std::ranges::equal(Values(row, kColumns), std::span(last.values).last(kColumns)));

  for (const int64_t m : {1, 4, 100}) {
    const In x = Input(Random(m * kColumns));
    const Out got = Output(m * kUsed);
    const Out want = Output(m * kUsed);
    Execute(Linear{x, matrix, m, kRows - kUsed, kUsed, {}, got});
    Execute(Linear{x, last.matrix, m, 0, kUsed, {}, want});
    EXPECT_EQ(Values(got, m * kUsed), Values(want, m * kUsed));
  }
}

}  // namespace
}  // namespace ballast::kernels

#endif  // BALLAST_HAS_CUDA
