// The arithmetic of a draw that does not depend on how a device shares out the work.
//
// A draw is a race (the Gumbel-max trick): each token that is kept adds noise to its score, and the
// highest wins. The noise is a hash of the seed, the position and the token. So rounding changes a
// draw only if the best two nearly tie, or if the winner is at the edge of what is kept.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/common.h"
#include "kernels/row_math.h"
#include "kernels/sample.h"

namespace ballast::kernels {

// Negative for padding.
BALLAST_HOST_DEVICE int32_t PositionOfRow(const Sample& op, int64_t row) {
  if (op.positions == nullptr) return 0;
  if (op.starts == nullptr) return op.token_sequences[row] < 0 ? -1 : op.positions[row];
  return op.starts[row] == op.starts[row + 1] ? -1 : op.positions[op.starts[row + 1] - 1];
}

BALLAST_HOST_DEVICE bool AreValid(const SampleSettings& s) {
  return s.temperature >= 0 && s.temperature < kInfinity && s.top_k >= 0 &&
         s.top_k == floorf(s.top_k) && s.top_p > 0 && s.top_p <= 1 && s.min_p >= 0 &&
         s.min_p <= 1 && s.repetition_penalty > 0 && s.repetition_penalty < kInfinity &&
         fabsf(s.presence_penalty) < kInfinity && fabsf(s.frequency_penalty) < kInfinity;
}

BALLAST_HOST_DEVICE bool CutsByCount(const SampleSettings& s, int64_t columns) {
  return s.top_k > 0 && s.top_k < static_cast<float>(columns);
}

// How a token occurs in a row's lists: the times that it was written, and this bit for the prompt.
inline constexpr uint32_t kInPrompt = 1U << 31;

// A logit after the penalties and the mask.
BALLAST_HOST_DEVICE float ScoreOf(const Sample& op, const SampleSettings& s, int64_t row,
                                  uint32_t token, float logit, uint32_t occurrences) {
  if (op.mask != nullptr) {
    const uint32_t word = op.mask[row * CeilDiv(op.columns, kMaskWordBits) + token / kMaskWordBits];
    if ((word >> token % kMaskWordBits & 1) == 0) return -kInfinity;
  }
  if (occurrences == 0 || logit == -kInfinity) return logit + 0.0F;  // The sum makes -0 into 0.
  float score = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
  if (const uint32_t times = occurrences & ~kInPrompt; times > 0) {
    score -= s.presence_penalty + s.frequency_penalty * static_cast<float>(times);
  }
  constexpr float kLargest = std::numeric_limits<float>::max();
  return fminf(fmaxf(score, -kLargest), kLargest) + 0.0F;
}

// The logarithm of a token's chance over that of the best score.
class Tempering {
 public:
  BALLAST_HOST_DEVICE Tempering(float temperature, float best)
      : factor_(1 / fmaxf(temperature, std::numeric_limits<float>::min())), best_(best) {}

  BALLAST_HOST_DEVICE float operator()(float score) const { return (score - best_) * factor_; }

 private:
  float factor_;
  float best_;
};

// The least score that min-p keeps.
BALLAST_HOST_DEVICE float FloorOfMinP(const SampleSettings& s, float best) {
  return s.min_p > 0 ? best + s.temperature * logf(s.min_p) : -kInfinity;
}

// Standard Gumbel noise for each token of one draw. It is SplitMix64, started from the draw's key.
class GumbelNoise {
 public:
  BALLAST_HOST_DEVICE GumbelNoise(uint64_t seed, int32_t position)
      : key_(Mix(Mix(seed + kStride) + static_cast<uint32_t>(position))) {}

  BALLAST_HOST_DEVICE float operator()(uint32_t token) const {
    // Small values win, and there a float is finest. It stays below 1, so the noise is finite.
    const auto bits =
        static_cast<float>(static_cast<int64_t>(Mix(key_ + token * kStride) >> 1 | 1));
    const float uniform = fminf(bits * 0x1p-63F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
  }

 private:
  static constexpr uint64_t kStride = 0x9e3779b97f4a7c15;

  static BALLAST_HOST_DEVICE uint64_t Mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

BALLAST_HOST_DEVICE void StoreToken(const Sample& op, int64_t row, uint32_t token, float peak,
                                    float sum_of_terms) {
  const float logit = LoadFloat(op.x.data, op.x.dtype, row * op.columns + token);
  op.tokens[row] = static_cast<int32_t>(token);
  op.log_probabilities[row] = logit - peak - logf(sum_of_terms);
  op.log_sums[row] = peak + logf(sum_of_terms);
}

BALLAST_HOST_DEVICE void StoreNoToken(const Sample& op, int64_t row) {
  op.tokens[row] = -1;
  op.log_probabilities[row] = 0;
  op.log_sums[row] = 0;
}

}  // namespace ballast::kernels
