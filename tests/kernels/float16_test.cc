#include "kernels/float16.h"

#include <gtest/gtest.h>

#include <cmath>

namespace ballast {
namespace {

float ToFloat(int bits) {
  return static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(bits)));
}

TEST(Half, EveryFiniteValueFollowsTheStandard) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const int fraction = bits & 1023;
    const double want =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(ToFloat(bits), want);
    ASSERT_EQ(ToFloat(bits | 0x8000), -want);
    ASSERT_EQ(Half(ToFloat(bits)).bits, bits);
  }
}

TEST(Half, TiesRoundToEven) {
  for (int bits = 0; bits < 0x7bff; ++bits) {
    const float middle = (ToFloat(bits) + ToFloat(bits + 1)) / 2;
    ASSERT_EQ(Half(middle).bits, bits + (bits & 1));
    ASSERT_EQ(Half(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Half(std::nextafter(middle, 1e9F)).bits, bits + 1);
  }
}

TEST(Half, OverflowIsInfiniteAndNanStaysNan) {
  EXPECT_EQ(static_cast<float>(Half(65519.0F)), 65504.0F);
  EXPECT_EQ(static_cast<float>(Half(-65520.0F)), -INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
}

TEST(BFloat16, TiesRoundToEvenAndNanStaysNan) {
  EXPECT_EQ(static_cast<float>(BFloat16(257.0F)), 256.0F);
  EXPECT_EQ(static_cast<float>(BFloat16(259.0F)), 260.0F);
  EXPECT_TRUE(std::isnan(static_cast<float>(BFloat16(std::bit_cast<float>(0x7f800001)))));
}

}  // namespace
}  // namespace ballast
