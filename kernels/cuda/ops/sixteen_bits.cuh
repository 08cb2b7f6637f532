// Eight values of T = Half or BFloat16 in 16 bytes, for a kernel that is compiled for its type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

template <class T>
BALLAST_DEVICE float2 WidenedPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) return __half22float2(reinterpret_cast<__half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <class T>
BALLAST_DEVICE Values<8> Widened(const uint4& packet) {
  const float2 pairs[] = {WidenedPair<T>(packet.x), WidenedPair<T>(packet.y),
                          WidenedPair<T>(packet.z), WidenedPair<T>(packet.w)};
  return Packet<8>::Each([&](int i) { return i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y; });
}

// The values value_at(0) to value_at(7).
template <class T, class ValueAt>
BALLAST_DEVICE uint4 Rounded(ValueAt value_at) {
  const auto pair = [&](int i) { return ptx::RoundPair<T>(value_at(i), value_at(i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace ballast::kernels::cuda
