// What all quantized formats have in common. A block holds one or more groups of 32 consecutive
// values, and a value is
//
//     scale * (code - zero) + offset
//
// with a code that is a signed byte or an E4M3 float, and the rest holding for at least 16 values.
// A format only says where it keeps them. Wherever there is an offset, scale * code is exact in a
// float, so a fused multiply-add gives the same bits as a separate one.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/common.h"
#include "kernels/dtype.h"
#include "kernels/float16.h"

namespace ballast::kernels::formats {

static_assert(std::endian::native == std::endian::little);

inline constexpr int kGroupSize = 32;
inline constexpr uint64_t kEveryByte = 0x0101010101010101;

template <class Word>
BALLAST_HOST_DEVICE Word LoadUnaligned(const void* bytes) {
  Word word;
  memcpy(&word, bytes, sizeof(word));
  return word;
}

// Bits [first, first + count) of `word`.
BALLAST_HOST_DEVICE constexpr int Bits(uint32_t word, int first, int count) {
  return static_cast<int>(word >> first & ((1U << count) - 1));
}

// Byte i of the result is bit i of `bits`.
BALLAST_HOST_DEVICE uint64_t BitsToBytes(uint8_t bits) {
  static constexpr auto kTable = [] {
    std::array<uint64_t, 256> table{};
    for (int i = 1; i < 256; ++i) table[i] = table[i / 2] << 8 | (i & 1);
    return table;
  }();
  return kTable[bits];
}

// A group's codes, a byte each. They are worked on eight at a time, as octets.
struct Codes {
  uint64_t octets[4];

  template <class OctetAt>
  static BALLAST_HOST_DEVICE Codes FromOctets(OctetAt octet_at) {
    return {{octet_at(0), octet_at(1), octet_at(2), octet_at(3)}};
  }

  template <class CodeAt>
  static BALLAST_HOST_DEVICE Codes FromEach(CodeAt code_at) {
    int8_t codes[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i) codes[i] = static_cast<int8_t>(code_at(i));
    return LoadUnaligned<Codes>(codes);
  }

  // Code i is bits [first, first + count) of bytes[i].
  static BALLAST_HOST_DEVICE Codes FromField(const uint8_t* bytes, int first, int count) {
    const uint64_t mask = kEveryByte * ((1U << count) - 1);
    return FromOctets(
        [&](int j) { return LoadUnaligned<uint64_t>(bytes + 8 * j) >> first & mask; });
  }

  // The low nibbles of 16 bytes, then their high nibbles.
  static BALLAST_HOST_DEVICE Codes FromNibbles(const uint8_t* bytes) {
    return FromOctets([&](int j) {
      return LoadUnaligned<uint64_t>(bytes + j % 2 * 8) >> (j / 2 * 4) & kEveryByte * 15;
    });
  }

  // Code i is bit i of four bytes.
  static BALLAST_HOST_DEVICE Codes FromBits(const uint8_t* bytes) {
    return FromOctets([&](int j) { return BitsToBytes(bytes[j]); });
  }

  // These codes, with `high`'s from bit `first` up.
  BALLAST_HOST_DEVICE Codes WithHighBits(const Codes& high, int first) const {
    return FromOctets([&](int j) { return octets[j] | high.octets[j] << first; });
  }

  // For codes under 128. Biasing by 128 keeps a borrow from reaching the next byte.
  BALLAST_HOST_DEVICE Codes Minus(int zero) const {
    return FromOctets(
        [&](int j) { return (octets[j] + kEveryByte * (128 - zero)) ^ kEveryByte * 128; });
  }

  // Each code replaced by level(code).
  template <class Level>
  BALLAST_HOST_DEVICE Codes Map(Level level) const {
    return FromOctets([&](int j) {
      uint64_t octet = 0;
      for (int shift = 0; shift < 64; shift += 8) {
        octet |= uint64_t{static_cast<uint8_t>(level(static_cast<uint8_t>(octets[j] >> shift)))}
                 << shift;
      }
      return octet;
    });
  }
};

// A factor of a whole group, or one for its first 16 values and one for its last 16. `count` is a
// constant once a format is inlined, so kernels may branch on it freely.
struct Halves {
  Halves() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  BALLAST_HOST_DEVICE Halves(float both) : of{both, both}, count(1) {}
  BALLAST_HOST_DEVICE Halves(float first, float second) : of{first, second}, count(2) {}

  float of[2] = {-0.0F, -0.0F};  // Adding -0 changes no float, so the compiler drops the addition.
  int count = 0;
};

struct Group {
  Codes codes;
  Halves scale;
  Halves offset = {};
  float zero = 0;
  bool is_e4m3 = false;
};

// An E4M3 float is this many times the F16 that has its bits as E4M3Bits() places them.
inline constexpr float kE4M3Factor = 256;

// Of a code, or of a vector of them, extended with its sign to 16 bits or more.
template <class Signed>
BALLAST_HOST_DEVICE Signed E4M3Bits(Signed code) {
  return code * 128 & static_cast<int16_t>(0xbf80);
}

// Half's own conversion is made for loops. For a lone scale, the compiler's is one instruction.
BALLAST_HOST_DEVICE float ToFloat(Half value) {
#if defined(__x86_64__) && defined(__FLT16_MAX__) && !defined(__CUDACC__)
  return std::bit_cast<_Float16>(value);
#else
  return static_cast<float>(value);
#endif
}

// `factor` times a small integer.
BALLAST_HOST_DEVICE float Times(Half factor, int multiple) {
  return ToFloat(factor) * static_cast<float>(multiple);
}

// The base of every format, which adds `kDType`, `Block` and
//
//     static Group GroupAt(const Block& block, int group);
template <class Self>
struct Format {
  // Writes the 32 values of the block's `group`-th group.
  template <class Block>
  static BALLAST_HOST_DEVICE void Decode(const Block& block, int group, float* out) {
    const Group parts = Self::GroupAt(block, group);
    int8_t codes[kGroupSize];
    memcpy(codes, &parts.codes, kGroupSize);
    for (int half = 0; half < 2; ++half) {
      for (int i = 16 * half; i < 16 * half + 16; ++i) {
        Half bits;
        bits.bits = static_cast<uint16_t>(E4M3Bits(int{codes[i]}));
        const float code = parts.is_e4m3 ? static_cast<float>(bits) * kE4M3Factor
                                         : static_cast<float>(codes[i]) - parts.zero;
        out[i] = parts.scale.of[half] * code + parts.offset.of[half];
      }
    }
  }
};

template <class F>
inline constexpr int kBlockValues = Info(F::kDType).block_values;

template <class F>
inline constexpr int kBlockGroups = kBlockValues<F> / kGroupSize;

template <class F>
inline constexpr bool kHasDeclaredSize = sizeof(typename F::Block) == Info(F::kDType).block_bytes;

}  // namespace ballast::kernels::formats
