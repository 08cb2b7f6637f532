#include "engine/base/tensor.h"

#include "tests/engine/matchers.h"

namespace ballast {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST(TensorType, LeadingDimensionsFlattenIntoRows) {
  ASSERT_OK_AND_ASSIGN(const TensorType type, TensorType::Make(DType::kQ4_K, {3, 5, 512}));
  EXPECT_EQ(type.rows(), 15);
  EXPECT_EQ(type.bytes(), 15 * 2 * 144);
  EXPECT_EQ(type.ToString(), "q4_k[3,5,512]");
}

TEST(TensorType, ScalarsAndEmptyTensorsAreSound) {
  EXPECT_EQ(TensorType::Make(DType::kF16, {})->bytes(), 2);
  EXPECT_EQ(TensorType::Make(DType::kF32, {4, 0})->bytes(), 0);
  EXPECT_EQ(TensorType::Make(DType::kF4, {2, 3})->bytes(), 3);
}

TEST(TensorType, UnsoundShapesAreRefusedWithTheNumbers) {
  const int64_t huge = int64_t{1} << 32;
  EXPECT_TRUE(
      FailsWith(TensorType::Make(DType::kQ4_0, {32, 48}), kInvalid, "48 is not a multiple"));
  EXPECT_TRUE(FailsWith(TensorType::Make(DType::kF32, {huge, huge}), kInvalid, "overflows"));
  EXPECT_TRUE(FailsWith(TensorType::Make(DType::kF32, {huge, huge, 0}), kInvalid, "overflows"));
  EXPECT_TRUE(FailsWith(TensorType::Make(DType::kF32, {-1}), kInvalid, "negative"));
  EXPECT_TRUE(FailsWith(TensorType::Make(DType::kF32, Shape(9, 1)), kInvalid, "9 dimensions"));
}

TEST(Quote, ControlCharactersAndBrokenTextAreEscaped) {
  EXPECT_EQ(Quote("a\n\x1b[2J\xff\xc2\x9b"), "'a\\n\\x1b[2J\\xff\\xc2\\x9b'");
  EXPECT_EQ(Quote("größe/重"), "'größe/重'");
  EXPECT_LT(Quote(std::string(100000, 'x')).size(), 400);
}

}  // namespace
}  // namespace ballast
