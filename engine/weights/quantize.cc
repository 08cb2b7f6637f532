#include "engine/weights/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/float16.h"

namespace ballast {
namespace {

constexpr int kBlockValues = 32;
using Block = std::array<float, kBlockValues>;

// Zero also for a scale so small that it has no inverse, and is zero as an F16.
float InverseOf(float scale) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  return std::isfinite(inverse) ? inverse : 0;
}

// These write a block's codes, and return its scale.

float ToEightBits(const Block& values, float peak, std::byte* codes) {
  const float scale = std::abs(peak) / 127;
  const float inverse = InverseOf(scale);
  for (int i = 0; i < kBlockValues; ++i) {
    // To the nearest, and halves away from zero. Unlike std::round(), this is vectorized.
    const float steps = values[i] * inverse;
    codes[i] = static_cast<std::byte>(static_cast<int>(2 * steps) - static_cast<int>(steps));
  }
  return scale;
}

// The steps run from -8 to 7, so the scale's sign puts the peak at the longer end.
float ToFourBits(const Block& values, float peak, std::byte* codes) {
  const float scale = peak / -8;
  const float inverse = InverseOf(scale);
  const auto code = [&](int i) {
    return std::min(static_cast<int>(values[i] * inverse + 8.5F), 15);
  };
  for (int i = 0; i < kBlockValues / 2; ++i) {
    codes[i] = static_cast<std::byte>(code(i) | code(i + kBlockValues / 2) << 4);
  }
  return scale;
}

// Infinities and NaNs are kept, but nothing may become one.
template <class Narrow>
bool ToSixteenBits(DType from, std::span<const std::byte> values, std::span<std::byte> rounded) {
  const size_t count = rounded.size() / sizeof(Narrow);
  std::vector<float> wide(count);
  std::vector<Narrow> narrow(count);
  kernels::cpu::Decode(from, values.data(), std::ssize(wide), wide.data());
  int overflows = 0;
  for (size_t i = 0; i < count; ++i) {
    narrow[i] = Narrow(wide[i]);
    overflows += std::isinf(static_cast<float>(narrow[i])) != std::isinf(wide[i]) ? 1 : 0;
  }
  std::ranges::copy(std::as_bytes(std::span(narrow)), rounded.begin());
  return overflows == 0;
}

}  // namespace

bool IsQuantizable(const TensorType& type, DType to) {
  if (IsFloat(to)) return IsFloat(type.dtype()) && type.dtype() != to && type.rank() > 0;
  return IsFloat(type.dtype()) && type.rank() == 2 && type.columns() % kBlockValues == 0;
}

bool Quantize(DType from, std::span<const std::byte> values, DType to,
              std::span<std::byte> blocks) {
  if (to == DType::kF16) return ToSixteenBits<Half>(from, values, blocks);
  if (to == DType::kBF16) return ToSixteenBits<BFloat16>(from, values, blocks);
  const auto round_block = to == DType::kQ8_0 ? ToEightBits : ToFourBits;
  for (; !blocks.empty(); blocks = blocks.subspan(Info(to).block_bytes)) {
    Block block;
    kernels::cpu::Decode(from, values.data(), kBlockValues, block.data());
    values = values.subspan(ByteSize(from, kBlockValues));
    if (!std::ranges::all_of(block, [](float value) { return std::isfinite(value); })) return false;

    const float peak = std::ranges::max(block, {}, [](float value) { return std::abs(value); });
    const Half scale(round_block(block, peak, blocks.data() + sizeof(Half)));
    if (!std::isfinite(static_cast<float>(scale))) return false;
    std::memcpy(blocks.data(), &scale, sizeof(Half));
  }
  return true;
}

}  // namespace ballast
