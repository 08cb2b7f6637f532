#include "kernels/formats/formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/formats/checkpoint.h"
#include "kernels/formats/random_weights.h"

namespace ballast::kernels::formats {
namespace {

// Decodes one block that is zero but for `bytes`, and expects `values` at their positions.
void ExpectBlock(DType dtype, const std::map<int, uint8_t>& bytes,
                 const std::map<int, float>& values) {
  std::vector<uint8_t> block(Info(dtype).block_bytes);
  for (const auto& [offset, byte] : bytes) block.at(offset) = byte;
  std::vector<float> decoded(Info(dtype).block_values, NAN);
  cpu::Decode(dtype, block.data(), std::ssize(decoded), decoded.data());
  for (const auto& [index, value] : values) {
    EXPECT_EQ(decoded.at(index), value) << Info(dtype).name << ", value " << index;
  }
}

// The high bytes of F16 numbers whose low byte is zero.
constexpr uint8_t kHalf = 0x38;
constexpr uint8_t kOne = 0x3c;
constexpr uint8_t kTwo = 0x40;

TEST(FormatsTest, SmallBlocksDecodeAsWorkedOut) {
  ExpectBlock(DType::kQ4_0, {{1, kHalf}, {2, 0xf9}}, {{0, 0.5}, {1, -4}, {16, 3.5}});
  ExpectBlock(DType::kQ4_1, {{1, kTwo}, {3, kHalf}, {19, 0x31}}, {{0, 0.5}, {15, 2.5}, {31, 6.5}});
  ExpectBlock(DType::kQ5_0, {{1, kOne}, {4, 0x02}, {7, 0x53}}, {{0, -16}, {1, -13}, {17, 5}});
  ExpectBlock(DType::kQ8_1, {{1, kTwo}, {3, kOne}, {4, 0x80}, {35, 0x7f}}, {{0, -256}, {31, 254}});
  ExpectBlock(DType::kIQ4_NL, {{1, kOne}, {2, 0xf8}}, {{0, 1}, {1, -127}, {16, 113}});
  ExpectBlock(DType::kQ1_0, {{1, kTwo}, {17, 0x80}}, {{0, -2}, {126, -2}, {127, 2}});
  ExpectBlock(DType::kQ2_0, {{1, kOne}, {17, 0xe4}}, {{60, -1}, {61, 0}, {62, 1}, {63, 2}});
}

TEST(FormatsTest, BlocksWithStepsDecodeAsWorkedOut) {
  // Group 5 has step 0x21 and min 0x12, each from two bytes; its fourth code is 7.
  ExpectBlock(DType::kQ4_K, {{1, kOne}, {3, kHalf}, {5, 0x80}, {9, 0x40}, {13, 0x21}, {83, 0x70}},
              {{0, 0}, {160, -9}, {163, 33 * 7 - 9}});
  // Value 112 has the code 0x25, in run 7, whose step is -2.
  ExpectBlock(DType::kQ6_K, {{48, 0x50}, {144, 0x80}, {199, 0xfe}, {209, kOne}},
              {{112, -2 * (37 - 32)}, {113, 64}});
  // Entry 0 of the codebook is all 8s. One stored minus sign makes the eighth one minus too.
  ExpectBlock(DType::kIQ2_XXS, {{1, kOne}, {6, 0x01}, {9, 0x10}},
              {{0, -3}, {1, 3}, {7, -3}, {8, 3}, {32, 1}});
  // 0xb5 / 256 is 0.2010... in base 3.
  ExpectBlock(DType::kTQ1_0, {{0, 0xb5}, {53, kOne}}, {{0, 1}, {32, -1}, {64, 0}});
}

TEST(FormatsTest, MicroscaledBlocksCoverTheirScalesRange) {
  ExpectBlock(DType::kMXFP4, {{0, 128}, {1, 0xf1}}, {{0, 1}, {1, 0}, {16, -12}});
  ExpectBlock(DType::kMXFP4, {{0, 0}, {1, 0x02}}, {{0, 0x1p-127F}});
  ExpectBlock(DType::kNVFP4, {{0, 0x7e}, {1, 0x01}, {2, 0x7f}, {4, 0xa7}, {12, 0x02}, {20, 0x02}},
              {{0, 448 * 6}, {8, -448}, {16, 0x1p-9F}, {32, 0}});
}

double E4M3(int bits) {
  const int exponent = bits >> 3 & 15;
  const double size =
      exponent == 0 ? std::ldexp(bits & 7, -9) : std::ldexp(8 + (bits & 7), exponent - 10);
  return bits >= 128 ? -size : size;
}

std::vector<float> ThroughBlocks(DType dtype, const std::vector<uint8_t>& codes,
                                 const std::vector<float>& scales,
                                 const std::vector<uint8_t>& zeros, int64_t group) {
  std::vector<uint8_t> blocks(ByteSize(dtype, std::ssize(codes)));
  EncodeRow(dtype, codes, scales, zeros, group, blocks.data());
  std::vector<float> values(codes.size(), NAN);
  cpu::Decode(dtype, blocks.data(), std::ssize(values), values.data());
  return values;
}

TEST(FormatsTest, CheckpointsKeepEveryValueToTheBit) {
  constexpr int kColumns = 1920;
  std::mt19937_64 random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (const CodeType type : {CodeType::kFp8, CodeType::kInt4, CodeType::kInt8}) {
    const auto draw = [&] {
      const int code = static_cast<int>(random() % (type == CodeType::kInt4 ? 16 : 256));
      return static_cast<uint8_t>(type == CodeType::kFp8 && code % 128 == 127 ? code - 1 : code);
    };
    for (const DType scale_dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const int group : {32, 64, 96, 128, kColumns}) {
        std::vector<uint8_t> codes(kColumns);
        std::vector<uint8_t> zeros(kColumns / group);
        std::vector<float> scales(kColumns / group);
        std::ranges::generate(codes, draw);
        std::ranges::generate(zeros, draw);
        std::ranges::generate(scales, [&] {
          const float scale = std::ldexp(uniform(random), -static_cast<int>(random() % 24));
          return WithFloatType(scale_dtype,
                               [&]<class X>(X) { return static_cast<float>(X(scale)); });
        });
        std::vector<float> want(kColumns);
        for (int i = 0; i < kColumns; ++i) {
          const double code = type == CodeType::kFp8 ? E4M3(codes[i]) : codes[i] - zeros[i / group];
          want[i] = static_cast<float>(code * scales[i / group]);
        }
        const DType dtype = CheckpointFormat(type, group, scale_dtype).value_or(DType::kF32);
        EXPECT_TRUE(ThroughBlocks(dtype, codes, scales, zeros, group) == want)
            << Info(dtype).name << ", " << Info(scale_dtype).name << " scales for " << group;
      }
    }
    EXPECT_EQ(CheckpointFormat(type, 48, DType::kF16), std::nullopt);
  }
}

TEST(FormatsTest, NanInAnFp8CheckpointStaysNan) {
  std::vector<uint8_t> codes(64, 0x38);
  codes[40] = 0xff;
  const std::vector<float> values = ThroughBlocks(DType::kFP8_G32, codes, {3}, {}, 64);
  EXPECT_EQ(values[0], 3);
  EXPECT_TRUE(std::isnan(values[40]));
}

// The GPU and the tests' references use Format::Decode, and the CPU kernels their own vector code.
TEST(FormatsTest, VectorDecodingEqualsEachFormatsOwn) {
  constexpr int kValues = 4096;
  std::mt19937_64 random(1);
  for (const DTypeInfo& info : kDTypes) {
    if (!IsQuantized(info.dtype)) continue;
    const std::vector<uint8_t> bytes = RandomWeights(info.dtype, kValues, random);
    std::vector<float> got(kValues, NAN);
    std::vector<float> want(kValues, NAN);
    cpu::Decode(info.dtype, bytes.data(), kValues, got.data());
    WithFormat(info.dtype, [&]<class F>(F) {
      const auto* blocks = reinterpret_cast<const typename F::Block*>(bytes.data());
      for (int start = 0; start < kValues; start += kGroupSize) {
        F::Decode(blocks[start / kBlockValues<F>], start % kBlockValues<F> / kGroupSize,
                  &want[start]);
      }
    });
    EXPECT_TRUE(got == want) << info.name;
    EXPECT_GT(std::ranges::max(want), 0.2) << info.name;
    EXPECT_LT(std::ranges::max(want), 2) << info.name;
  }
}

}  // namespace
}  // namespace ballast::kernels::formats
