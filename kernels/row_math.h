// The mathematics of norms, softmax, RoPE and top-k that does not depend on how a device shares out
// the work.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "kernels/common.h"
#include "kernels/float16.h"
#include "kernels/functions.h"
#include "kernels/ops.h"

namespace ballast::kernels {

BALLAST_HOST_DEVICE float LoadOr(const In& array, int64_t index, float absent) {
  return array.data != nullptr ? LoadFloat(array.data, array.dtype, index) : absent;
}

// What a row is multiplied by, given the sum of its squares (about its mean, for a layer norm).
template <class Real>
BALLAST_HOST_DEVICE Real NormFactor(const Normalize& op, Real squares) {
  if (op.norm != Norm::kL2)
    return 1 / std::sqrt(squares / static_cast<Real>(op.columns) + op.epsilon);
  const Real length = std::sqrt(squares);
  return 1 / (length < op.epsilon ? op.epsilon : length);
}

inline constexpr float kSmallSquares = 1e-25F;  // A smaller sum may have lost terms to underflow.

// Whether a norm's sum of squares has lost nothing that matters to overflow or underflow.
BALLAST_HOST_DEVICE bool IsTrustworthy(float squares, float epsilon) {
  constexpr float kDominantEpsilon = 1e-12F;
  return squares < kInfinity && (squares > kSmallSquares || epsilon >= kDominantEpsilon);
}

// A channel's batch norm, as (x - mean) * factor + bias. No float's square overflows a double.
struct ChannelNorm {
  double mean;
  double factor;
  double bias;

  BALLAST_HOST_DEVICE float operator()(float x) const {
    return static_cast<float>((x - mean) * factor + bias);
  }
};

// Sums of a channel's values less its first. That keeps the variance from cancelling when the mean
// is large, and takes one pass.
struct ShiftedSums {
  double values = 0;
  double squares = 0;

  BALLAST_HOST_DEVICE void Add(float x, float first) {
    const double difference = static_cast<double>(x) - first;
    values += difference;
    squares += difference * difference;
  }

  BALLAST_HOST_DEVICE ShiftedSums operator+(const ShiftedSums& other) const {
    return {values + other.values, squares + other.squares};
  }
};

BALLAST_HOST_DEVICE float FirstOfChannel(const BatchNormalize& op, int64_t channel) {
  return LoadFloat(op.x.data, op.x.dtype, channel * op.inner);
}

// `sums` is ignored if the op has statistics of its own.
BALLAST_HOST_DEVICE ChannelNorm NormOfChannel(const BatchNormalize& op, int64_t channel,
                                              const ShiftedSums& sums) {
  double mean = LoadOr(op.mean, channel, 0);
  double variance = LoadOr(op.variance, channel, 0);
  if (op.mean.data == nullptr) {
    const auto count = static_cast<double>(op.outer * op.inner);
    const double shift = sums.values / count;
    mean = FirstOfChannel(op, channel) + shift;
    variance = sums.squares / count - shift * shift;
  }
  return {mean, LoadOr(op.weight, channel, 1) / std::sqrt(variance + op.epsilon),
          LoadOr(op.bias, channel, 0)};
}

// The terms of softmax(scale * x). The peak is subtracted before scaling, where it is exact.
class SoftmaxTerms {
 public:
  BALLAST_HOST_DEVICE explicit SoftmaxTerms(float scale)
      : sign_(scale < 0 ? -1 : 1), magnitude_(fmaxf(fabsf(scale), kLeastScale)) {}

  // A row's peak is its largest logit that is not NaN.
  BALLAST_HOST_DEVICE float Logit(float x) const { return sign_ * x; }

  BALLAST_HOST_DEVICE float Term(float x, float peak) const {
    return Decay((Logit(x) - fmaxf(peak, std::numeric_limits<float>::lowest())) * magnitude_);
  }

  static BALLAST_HOST_DEVICE float Factor(float sum) { return sum == 0 ? 0 : 1 / sum; }

 private:
  // As good as zero, except that -inf stays -inf. Term() keeps the peak finite to the same end.
  static constexpr float kLeastScale = std::numeric_limits<float>::denorm_min();

  float sign_;
  float magnitude_;
};

// RoPE's angles, in whole turns and float64: at position 100,000 a float is off by 0.004 radians.
class RopeAngles {
 public:
  RopeAngles() = default;
  explicit RopeAngles(const Rope& op)
      : first_(op.frequency_scale / (2 * std::numbers::pi)),
        log2_ratio_(op.frequencies.data != nullptr
                        ? 0
                        : -2 * std::log2(op.base) / static_cast<double>(op.rotary_size)) {}

  // Turns for each step of position, before the op's tables have their say.
  BALLAST_HOST_DEVICE double Frequency(int64_t pair) const {
    return first_ * std::exp2(log2_ratio_ * static_cast<double>(pair));
  }

  static BALLAST_HOST_DEVICE double ApplyTables(const Rope& op, int64_t pair, double frequency) {
    if (op.frequencies.data != nullptr) frequency *= LoadOr(op.frequencies, pair, 1);
    if (op.factors.data != nullptr) frequency /= LoadOr(op.factors, pair, 1);
    return frequency;
  }

 private:
  double first_ = 0;
  double log2_ratio_ = 0;
};

// What a rotation does to one column of a pair.
struct Turn {
  float cosine;
  float sine;  // Negated for the pair's first column.

  BALLAST_HOST_DEVICE float operator()(float own, float other) const {
#ifdef __CUDA_ARCH__
    return fmaf(own, cosine, other * sine);  // The same bits in every kernel.
#else
    return own * cosine + other * sine;
#endif
  }
};

class Rotation {
 public:
  Rotation() = default;

  BALLAST_HOST_DEVICE Rotation(double turns, float amplitude) {
    const double fraction = turns - std::rint(turns);
#ifdef __CUDA_ARCH__
    sincospif(static_cast<float>(2 * fraction), &sine_, &cosine_);
#else
    const auto radians = static_cast<float>(2 * std::numbers::pi * fraction);
    sine_ = std::sin(radians);
    cosine_ = std::cos(radians);
#endif
    sine_ *= amplitude;
    cosine_ *= amplitude;
  }

  BALLAST_HOST_DEVICE Turn OfFirst() const { return {cosine_, -sine_}; }
  BALLAST_HOST_DEVICE Turn OfSecond() const { return {cosine_, sine_}; }
  BALLAST_HOST_DEVICE float First(float a, float b) const { return OfFirst()(a, b); }
  BALLAST_HOST_DEVICE float Second(float a, float b) const { return OfSecond()(b, a); }

 private:
  float sine_;
  float cosine_;
};

// Two columns of a head.
struct Pair {
  int64_t first;
  int64_t second;
};

BALLAST_HOST_DEVICE Pair RotatedPair(const Rope& op, int64_t pair) {
  return op.split_halves ? Pair{pair, pair + op.rotary_size / 2} : Pair{2 * pair, 2 * pair + 1};
}

// A value and its column as one integer, larger for the one that top-k puts first. Never zero.
BALLAST_HOST_DEVICE uint64_t Rank(float value, uint32_t column) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // The sum makes -0 equal to 0.
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{std::isnan(value) ? ~0U : ordered} << 32 | ~column;
}

// Writes the `place`-th result of `row`.
BALLAST_HOST_DEVICE void StoreRanked(const TopK& op, int64_t row, int place, uint64_t rank) {
  const auto column = static_cast<int32_t>(~rank);
  op.indices[row * op.k + place] = column;
  if (op.values.data == nullptr) return;
  StoreFloat(op.values.data, op.values.dtype, row * op.k + place,
             LoadFloat(op.x.data, op.x.dtype, row * op.columns + column));
}

}  // namespace ballast::kernels
