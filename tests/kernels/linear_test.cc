#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "kernels/formats/random_weights.h"
#include "tests/kernels/weight_fixture.h"

namespace ballast::kernels {
namespace {

using enum DType;

// A number of tokens for each kernel that a GPU chooses between.
constexpr int64_t kEveryPath[] = {1, 3, 8, 20, 70};

// One of each way in which weights are stored.
constexpr DType kEveryKind[] = {kQ4_0, kQ6_K, kIQ3_S, kFP8_G128, kQ2_0, kF32, kF16, kBF16};

struct Options {
  DType x_type = kF32;
  DType y_type = kF32;
  int64_t first_row = 0;
  int64_t n = -1;  // By default, all rows.
  std::vector<double> bias;
  DType bias_type = kF32;
};

int64_t Rows(const Weights& weights, const Options& options) {
  return options.n < 0 ? weights.matrix.rows : options.n;
}

double Bound(const Weights& weights) { return weights.matrix.dtype == kF32 ? 1e-9 : 1e-5; }

std::vector<double> Reference(const Weights& weights, std::span<const double> x, int64_t m,
                              const Options& options = {}) {
  const int64_t k = weights.matrix.columns;
  const int64_t n = Rows(weights, options);
  std::vector<double> y(m * n);
  for (int64_t i = 0; i < m * n; ++i) {
    const float* row = weights.values.data() + (options.first_row + i % n) * k;
    const double* token = x.data() + i / n * k;
    double sum = options.bias.empty() ? 0 : options.bias[i % n];
    for (int64_t j = 0; j < k; ++j) sum += row[j] * token[j];
    y[i] = sum;
  }
  return y;
}

// Q4_0 rows in which every weight is the row's entry of `values`, from -8 to 7.
std::vector<uint8_t> ConstantRows(const std::vector<int>& values, int64_t k) {
  std::vector<uint8_t> file;
  for (const int value : values) {
    for (int64_t block = 0; block < k / 32; ++block) {
      file.insert(file.end(), {0x00, 0x3c});
      file.insert(file.end(), 16, static_cast<uint8_t>(0x11 * (value + 8)));
    }
  }
  return file;
}

class LinearTest : public WeightTest {
 protected:
  Linear MakeOp(const Weights& weights, std::span<const double> x, int64_t m,
                const Options& options = {}) {
    const int64_t n = Rows(weights, options);
    return {.x = Input(x.first(m * weights.matrix.columns), options.x_type),
            .weight = weights.matrix,
            .m = m,
            .first_row = options.first_row,
            .n = n,
            .bias = options.bias.empty() ? In{} : Input(options.bias, options.bias_type),
            .y = Output(m * n, options.y_type)};
  }

  // Of the first `m` tokens of x.
  std::vector<double> Product(const Weights& weights, std::span<const double> x, int64_t m,
                              const Options& options = {}) {
    const Linear op = MakeOp(weights, x, m, options);
    Execute(op);
    return Values(op.y, m * op.n);
  }

  // Checks the product of the first m tokens of x, for each m of `counts`, which ascend.
  void ExpectContract(const Weights& weights, std::span<const double> x,
                      std::span<const int64_t> counts, const Options& options = {}) {
    const int64_t n = Rows(weights, options);
    const std::vector<double> want = Reference(weights, x, counts.back(), options);
    for (const int64_t m : counts) {
      EXPECT_TRUE(WithinContract(Product(weights, x, m, options), std::span(want).first(m * n), n,
                                 Bound(weights), options.y_type))
          << weights.Name() << ", " << m << " tokens of " << Info(options.x_type).name << " to "
          << Info(options.y_type).name;
    }
  }

  std::vector<double> Tokens(const Weights& weights, int64_t m = std::ranges::max(kEveryPath),
                             DType dtype = kF32, double scale = 1) {
    return Random(m * weights.matrix.columns, dtype, scale);
  }

  Weights Ones(int64_t n, int64_t k) {
    return Store(kQ4_0, n, k, ConstantRows(std::vector(n, 1), k));
  }

  void ExpectAll(const std::vector<double>& got, double value) {
    EXPECT_TRUE(WithinContract(got, std::vector(got.size(), value), 1, 1e-5));
  }
};
BALLAST_ON_EVERY_BACKEND(LinearTest);

TEST_P(LinearTest, EveryFormatMeetsTheContractAtEveryBatchSize) {
  constexpr int64_t kCounts[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 65, 130};
  for (const DType format : WeightFormats()) {
    const Weights weights = RandomWeights(format, 139, 667);
    ExpectContract(weights, Tokens(weights, 130), kCounts);
  }
}

TEST_P(LinearTest, FewRowsOfEveryFormatMeetTheContract) {
  for (const DType format : WeightFormats()) {
    const Weights weights = RandomWeights(format, 13, 1100);
    ExpectContract(weights, Tokens(weights), kEveryPath);
  }
}

TEST_P(LinearTest, ARoutersFloatsMeetTheContractWithEveryFloatType) {
  for (const DType format : {kF32, kF16, kBF16}) {
    const Weights weights = RandomWeights(format, 70, 2052);
    for (const DType type : {kF32, kF16, kBF16}) {
      ExpectContract(weights, Tokens(weights, 70, type), {{1, 4, 7, 70}},
                     {type, type, 3, 65, Random(65, type), type});
    }
  }
}

TEST_P(LinearTest, TakesAndGivesEveryFloatTypeWithOrWithoutBias) {
  for (const DType format : kEveryKind) {
    const Weights weights = RandomWeights(format, 200, 256);
    for (const DType x_type : {kF32, kF16, kBF16}) {
      const std::vector<double> x = Tokens(weights, 70, x_type);
      for (const DType y_type : {kF32, kF16, kBF16}) {
        ExpectContract(weights, x, {{1, 70}}, {x_type, y_type});
        ExpectContract(weights, x, {{5, 20}},
                       {x_type, y_type, 0, -1, Random(200, x_type, 10), x_type});
      }
    }
  }
}

TEST_P(LinearTest, MultipliesOneExpertThatStartsInsideATile) {
  for (const DType format : kEveryKind) {
    const Weights experts = RandomWeights(format, 3 * 75, 2081);
    const std::vector<double> x = Tokens(experts);
    for (const int64_t expert : {1, 2}) {
      ExpectContract(experts, x, kEveryPath,
                     {.first_row = 75 * expert, .n = 75, .bias = Random(75)});
    }
  }
}

TEST_P(LinearTest, RandomShapesMeetTheContract) {
  const std::vector<DType> formats = WeightFormats();
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random_() % limit); };
  for (int trial = 0; trial < 90; ++trial) {
    const int64_t first_row = below(40);
    const int64_t n = 64 + below(200);
    const int64_t m = 1 + below(trial % 4 == 0 ? 80 : 10);
    const Weights weights =
        RandomWeights(formats[trial % formats.size()], first_row + n + below(20), 1 + below(5000));
    ExpectContract(weights, Tokens(weights, m), {{m}}, {.first_row = first_row, .n = n});
  }
}

// Enough work for the widest kernels, and for each block to take several pieces. Tokens repeat,
// times a power of two, which keeps the reference cheap.
TEST_P(LinearTest, LargeProductsMeetTheContract) {
  constexpr int64_t kDistinct = 13;
  struct Shape {
    int64_t n, k, m;
  };
  for (const auto [n, k, m] :
       {Shape{70001, 64, 1}, Shape{20001, 288, 7}, Shape{17001, 544, 60}, Shape{8200, 544, 250},
        Shape{4200, 288, 2030}, Shape{130, 32, 4200}}) {
    const Weights weights = RandomWeights(kQ5_1, n, k);
    std::vector<double> x = Tokens(weights, kDistinct);
    std::vector<double> want = Reference(weights, x, kDistinct);
    for (std::vector<double>* rows : {&x, &want}) {
      const int64_t width = std::ssize(*rows) / kDistinct;
      rows->resize(m * width);
      for (int64_t token = kDistinct; token < m; ++token) {
        const double factor = 1 << token % 11;
        const double* source = rows->data() + token % kDistinct * width;
        for (int64_t i = 0; i < width; ++i) (*rows)[token * width + i] = factor * source[i];
      }
    }
    EXPECT_TRUE(WithinContract(Product(weights, x, m), want, n, 1e-5)) << weights.Name();
  }
}

// Rows of whole 16-byte pieces, which end inside a step of k.
TEST_P(LinearTest, SixteenBitWeightsMeetTheContractWithEveryFloatType) {
  for (const DType format : {kF16, kBF16}) {
    const Weights weights = RandomWeights(format, 530, 776);
    for (const DType type : {kF32, kF16, kBF16}) {
      ExpectContract(weights, Tokens(weights, 65, type), {{1, 16, 17, 33, 64, 65}},
                     {type, type, 3, 520, Random(520, type), type});
    }
  }
}

// Tensor cores truncate their sums, which shows most where all the products have one sign.
TEST_P(LinearTest, LargeProductsOfF32KeepTheirDigits) {
  if (!OnGpu()) GTEST_SKIP() << "only a GPU splits them into terms";
  constexpr int64_t kM = 130;
  for (const bool positive : {false, true}) {
    const int64_t n = positive ? 136 : 1001;
    const int64_t k = positive ? 16392 : 2072;
    std::vector<double> values = Random((n + 1) * k);
    std::vector<double> x = Random(kM * k);
    for (int64_t i = 0; i < kM * k; ++i) {
      x[i] = static_cast<float>((positive ? std::abs(x[i]) : x[i]) * std::pow(10, i / k % 41 - 20));
    }
    for (double& value : values) value = positive ? std::abs(value) : value;
    const Weights weights = Store(kF32, n + 1, k, Encode(values, kF32));
    ExpectContract(weights, x, {{kM}}, {.first_row = 1, .n = n, .bias = Random(n, kF32, 1e-20)});
  }
}

TEST_P(LinearTest, RowsTooWideToRepackMeetTheContract) {
  const Weights weights = RandomWeights(kQ8_0, 16, 500'000);
  ExpectContract(weights, Tokens(weights, 4), {{4}});
}

TEST_P(LinearTest, EachTokenMayHaveItsOwnMagnitudeAndOutliers) {
  for (const DType format : {kQ4_K, kQ5_0, kQ8_0, kMXFP4, kIQ2_XS, kF32, kF16, kBF16}) {
    const Weights weights = RandomWeights(format, 64, 768);
    for (const int first_exponent : {-20, 17}) {
      std::vector<double> x = Tokens(weights);
      for (int64_t i = 0; i < std::ssize(x); ++i) {
        const int64_t exponent = (first_exponent + 20 + 7 * (i / 768)) % 38 - 20;
        x[i] = static_cast<float>(x[i] * std::pow(10, exponent) * (i % 768 == 301 ? 1000 : 1));
      }
      ExpectContract(weights, x, kEveryPath);
    }
  }
}

// Experts of very different sizes share a row tile.
TEST_P(LinearTest, WeightsMayHaveAnyMagnitudeThatTheFormatHolds) {
  struct Range {
    DType format;
    float least, most;
  };
  for (const auto [format, least, most] :
       {Range{kQ4_0, 1e-6F, 5e5F}, Range{kQ5_1, 1e-5F, 1e5F}, Range{kQ2_K, 1e-5F, 5e5F},
        Range{kQ4_K, 1e-4F, 1e7F}, Range{kQ6_K, 1e-3F, 2e8F}, Range{kQ8_K, 1e-30F, 1e30F},
        Range{kIQ4_XS, 1e-3F, 2e8F}, Range{kMXFP4, 1e-30F, 1e30F}, Range{kIQ2_S, 1e-4F, 5e6F},
        Range{kIQ1_M, 1e-5F, 5e5F}, Range{kFP8_G32, 1e-30F, 1e30F}, Range{kINT4_G32, 1e-30F, 1e30F},
        Range{kINT8_G128, 1e-30F, 1e30F}, Range{kQ2_0, 1e-6F, 1e5F}, Range{kBF16, 1e-30F, 1e30F},
        Range{kF16, 1e-6F, 6e4F}}) {
    std::vector<uint8_t> file = formats::RandomWeights(format, 72 * 512, random_, least);
    const std::vector<uint8_t> large = formats::RandomWeights(format, 72 * 512, random_, most);
    file.insert(file.end(), large.begin(), large.end());
    const Weights experts = Store(format, 2 * 72, 512, file);
    const std::vector<double> x = Tokens(experts);
    ExpectContract(experts, x, kEveryPath, {.first_row = 0, .n = 72});
    ExpectContract(experts, x, kEveryPath, {.first_row = 72, .n = 72});
  }
}

// The first 256 columns of each row are far larger than the rest, and meet only zeros.
TEST_P(LinearTest, SmallWeightsCountBesideLargeOnesInTheirRow) {
  constexpr int64_t kRows = 64;
  constexpr int64_t kPart = 256;
  for (const DType format : {kQ4_0, kQ4_1, kQ2_K, kQ4_K, kQ6_K, kQ8_0, kIQ2_XS, kTQ2_0}) {
    for (const float ratio : {30.0F, 300.0F, 3e3F, 1e5F}) {
      const auto large = formats::RandomWeights(format, kRows * kPart, random_, 0.01F * ratio);
      const auto small = formats::RandomWeights(format, kRows * kPart, random_, 0.01F);
      const int64_t bytes = ByteSize(format, kPart);
      std::vector<uint8_t> file;
      for (int64_t at = 0; at < kRows * bytes; at += bytes) {
        file.insert(file.end(), large.begin() + at, large.begin() + at + bytes);
        file.insert(file.end(), small.begin() + at, small.begin() + at + bytes);
      }
      const Weights weights = Store(format, kRows, 2 * kPart, file);
      std::vector<double> x = Tokens(weights);
      for (auto token = x.begin(); token != x.end(); token += 2 * kPart) {
        std::fill_n(token, kPart, 0);
      }
      ExpectContract(weights, x, kEveryPath);
    }
  }
}

// A GPU converts such tokens in parts, each with a scale of its own.
TEST_P(LinearTest, ALongTokenMayGrowAlongItsLength) {
  const Weights weights = RandomWeights(kQ4_0, 140, 8992);
  std::vector<double> x = Tokens(weights);
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= 1 << i % 8992 / 2000;
  ExpectContract(weights, x, kEveryPath);
}

TEST_P(LinearTest, NanAndInfinityStayInTheirTokens) {
  for (const DType format : kEveryKind) {
    const Weights weights = RandomWeights(format, 64, 800);
    const int64_t k = weights.matrix.columns;
    for (const double poison : {std::nan(""), std::numeric_limits<double>::infinity()}) {
      for (const int64_t m : kEveryPath) {
        std::vector<double> x = Tokens(weights, m);
        const std::vector<double> want = Reference(weights, x, m);
        x[m / 2 * k] = poison;
        std::vector<double> got = Product(weights, x, m);
        for (int64_t i = m / 2 * 64; i < (m / 2 + 1) * 64; ++i) {
          ASSERT_FALSE(std::isfinite(got[i])) << weights.Name() << ", " << m << " tokens";
          got[i] = want[i];
        }
        EXPECT_TRUE(WithinContract(got, want, 64, Bound(weights))) << weights.Name();
      }
    }
  }
}

TEST_P(LinearTest, SameBatchGivesSameBits) {
  for (const DType format : kEveryKind) {
    const Weights weights = RandomWeights(format, 64, 8192);
    const std::vector<double> x = Tokens(weights);
    for (const int64_t m : kEveryPath) {
      EXPECT_TRUE(Product(weights, x, m) == Product(weights, x, m)) << weights.Name();
    }
  }
}

// Few rows and a long k, which a GPU splits among blocks that meet in memory of the context's.
TEST_P(LinearTest, AProductOfNansLeavesNothingForTheNext) {
  const Weights weights = RandomWeights(kQ4_K, 1100, 2304);
  const std::vector<double> nans(130 * weights.matrix.columns, std::nan(""));
  for (const int64_t m : {130, 64, 57, 31, 9}) {
    EXPECT_TRUE(std::isnan(Product(weights, nans, m).back()));
    ExpectContract(weights, Tokens(weights, m - 3), {{m - 3}});
  }
}

TEST_P(LinearTest, WorksWithinASmallScratchAllowance) {
  constexpr int64_t kAllowance = 128 << 10;
  SetScratchAllowance(kAllowance);
  for (const DType format : kEveryKind) {
    for (const int64_t k : {500, 4500}) {
      const Weights weights = RandomWeights(format, k == 500 ? 333 : 70, k);
      const int64_t m = k == 500 ? 290 : 70;
      const Options options = {.x_type = kF32,
                               .y_type = kF16,
                               .first_row = 3,
                               .n = weights.matrix.rows - 3,
                               .bias = Random(weights.matrix.rows - 3)};
      const std::vector<double> x = Tokens(weights, m);
      ExpectContract(weights, x, {{m}}, options);
#ifdef BALLAST_HAS_CUDA
      if (OnGpu()) {
        EXPECT_LE(cuda::ScratchBytes(MakeOp(weights, x, m, options), *context_), kAllowance);
      }
#endif
    }
  }
}

TEST_P(LinearTest, AnyCountMayBeZero) {
  for (const DType format : kEveryKind) {
    const Weights weights = RandomWeights(format, 20, 256);
    EXPECT_TRUE(Product(weights, {}, 0).empty());
    EXPECT_TRUE(Product(weights, Tokens(weights), 70, {.n = 0}).empty());
    const Options biased = {.bias = std::vector(20, 3.0)};
    ExpectAll(Product(RandomWeights(format, 20, 0), {}, 70, biased), 3);
  }
}

TEST_P(LinearTest, OutputBeyondTwoBillionValuesIsReached) {
  constexpr int64_t kSide = 47'000;
  if (!IsGpuWithFreeBytes(4 * kSide * kSide)) GTEST_SKIP() << "needs a GPU with 9 GB";
  const Weights weights = RandomWeights(kQ4_0, kSide, 32);
  const std::vector<double> x = Tokens(weights, kSide);
  const Linear op = MakeOp(weights, x, kSide, {.y_type = kF16});
  Execute(op);
  const Out last = {static_cast<uint16_t*>(op.y.data) + (kSide - 1) * kSide, kF16};
  EXPECT_TRUE(WithinContract(Values(last, kSide), Reference(weights, std::span(x).last(32), 1),
                             kSide, 1e-5, kF16));
}

// The rest are inputs that broke other systems, each with too few rows to repack and with enough.
// Fresh memory here is full of NaN, as if a weight of NaN had just been freed.

TEST_P(LinearTest, RowLengthMayBeOffTheTileSize) {
  for (const int64_t n : {4, 20}) {
    for (const int64_t k : {32, 96, 192, 3200}) {
      for (const int64_t m : {1, 9, 65}) {
        ExpectAll(Product(Ones(n, k), std::vector(m * k, 1.0), m), static_cast<double>(k));
      }
    }
  }
}

TEST_P(LinearTest, RowCountMayBeOdd) {
  std::vector<double> x(96, 1);
  x.resize(2 * 96, 2);
  for (const int64_t first_row : {0, 14}) {
    std::vector<int> rows(first_row, 7);
    rows.insert(rows.end(), {1, 2, 3});
    const Weights weights = Store(kQ4_0, first_row + 3, 96, ConstantRows(rows, 96));
    EXPECT_TRUE(WithinContract(Product(weights, x, 2, {.first_row = first_row, .n = 3}),
                               {{96, 192, 288, 192, 384, 576}}, 3, 1e-5));
  }
}

TEST_P(LinearTest, NothingOverflowsF16OnTheWay) {
  for (const int64_t n : {4, 20}) {
    const Weights ones = Ones(n, 256);
    for (const int64_t m : {1, 2, 63, 64, 512}) {
      ExpectAll(Product(ones, std::vector(m * 256, 4096.0), m), 1048576);
      std::vector<double> spikes(m * 256);
      for (int64_t token = 0; token < m; ++token) spikes[token * 256] = 100000;
      ExpectAll(Product(ones, spikes, m), 100000);
    }
  }
}

TEST_P(LinearTest, SumsAreNotKeptInF16) {
  const Weights ones = Store(kF16, 20, 4096, Encode(std::vector(20 * 4096, 1.0), kF16));
  for (const int64_t m : kEveryPath) {
    for (const DType type : {kF32, kF16}) {
      ExpectAll(Product(ones, std::vector(m * 4096, 1.0), m, {type, type}), 4096);
    }
  }
}

TEST_P(LinearTest, ResultMayExceedFourMebibytes) {
  ExpectAll(Product(Ones(1024, 32), std::vector(1025 * 32, 1.0), 1025), 32);
}

}  // namespace
}  // namespace ballast::kernels
