// Random weights in the file's layout, for tests and benchmarks. Every code and step is uniformly
// random, so all bit patterns occur; only the floating-point scales are kept finite and sane.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/formats/formats.h"

namespace ballast::kernels::formats {
namespace internal {

inline void FillBytes(void* target, size_t bytes, std::mt19937_64& random) {
  for (size_t done = 0; done < bytes; done += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(static_cast<uint8_t*>(target) + done, &word, std::min(sizeof(word), bytes - done));
  }
}

// Makes the block's values proportional to `scale`, as nearly as the format can.
template <class Block>
void SetScale(Block& block, float scale) {
  block.scale = static_cast<decltype(block.scale)>(scale);
  if constexpr (requires { block.offset; }) block.offset = Half(-9.7F * scale);
  if constexpr (requires { block.min_scale; }) block.min_scale = Half(2.9F * scale);
  if constexpr (requires { block.sum; }) block.sum = Half(scale);
}

inline void SetScale(INT4_G32::Block& block, float scale) {
  block.scale = ShortScale(scale, block.scale.Zero());
}

inline void SetScale(IQ1_M::Block& block, float scale) {
  for (int i = 0; i < 4; ++i) {
    block.steps[i] = Bits(block.steps[i], 0, 12) | Bits(Half(scale).bits, 4 * i, 4) << 12;
  }
}

inline void SetScale(MXFP4::Block& block, float scale) {
  block.exponent = std::clamp(std::ilogb(scale), -127, 120) + 127;
}

inline void SetScale(NVFP4::Block& block, float scale) {
  const int exponent = std::clamp(std::ilogb(scale), -7, 7) + 7;
  for (uint8_t& bits : block.scales) bits = exponent << 3 | (bits & 7);
}

// About the largest value that a block with a scale of 1 holds.
template <class F>
float UnitPeak() {
  std::mt19937_64 random(0);
  float peak = 0;
  for (int sample = 0; sample < 32; ++sample) {
    typename F::Block block;
    FillBytes(&block, sizeof(block), random);
    SetScale(block, 1.0F);
    float values[kGroupSize];
    F::Decode(block, 0, values);
    for (const float value : values) peak = std::max(peak, std::abs(value));
  }
  return peak;
}

}  // namespace internal

// `values` values (whole blocks) of any IsWeightFormat(). The largest are about `peak`.
inline std::vector<uint8_t> RandomWeights(DType dtype, int64_t values, std::mt19937_64& random,
                                          float peak = 1) {
  std::vector<uint8_t> bytes(ByteSize(dtype, values));
  std::uniform_real_distribution<float> uniform(-1, 1);
  if (IsFloat(dtype)) {
    for (int64_t i = 0; i < values; ++i) StoreFloat(bytes.data(), dtype, i, peak * uniform(random));
    return bytes;
  }
  internal::FillBytes(bytes.data(), bytes.size(), random);
  WithFormat(dtype, [&]<class F>(F) {
    const float largest = peak / internal::UnitPeak<F>();
    auto* blocks = reinterpret_cast<typename F::Block*>(bytes.data());
    for (int64_t i = 0; i < values / kBlockValues<F>; ++i) {
      const float draw = uniform(random);  // To a quarter of `largest` or more, of either sign.
      internal::SetScale(blocks[i], largest * (0.75F * draw + std::copysign(0.25F, draw)));
    }
  });
  return bytes;
}

}  // namespace ballast::kernels::formats
