// What a format declares so that a GPU stores it in tiles and multiplies it on tensor cores. One
// that declares nothing stays in the file's layout. The declaration is
//
//     static constexpr Tiling kTiling;
//     static constexpr int CodeBit(int value, int bit);   // Where a block keeps a code's bit.
//     static constexpr int ScaleBit(int group, int bit);  // Likewise for a group's scale fields.
//
// Positions count bits from the start of the block. Packing and unpacking both follow them, so one
// is the other's inverse.
#pragma once

#include <cstddef>

namespace ballast::kernels::formats {

enum class Scaling {
  kHalf,        // A group has an F16 scale, and then perhaps an F16 offset.
  kSteps,       // A block has those. Each run has a step, and then perhaps a min, to multiply them.
  kPowerOfTwo,  // A group has a byte, which the format's HalfScale() turns into a scale.
  kBlockFloat,  // A block has an F32 scale, and a group nothing.
};

struct Tiling {
  int code_bits;            // 2, 3, 4, 5, 6 or 8. Eight are in two's complement.
  int zero = 0;             // The code that stands for 0.
  bool has_levels = false;  // A code stands for the format's Level(code). Each half has one sign.
  Scaling scaling = Scaling::kHalf;
  bool has_offset = false;
  int runs = 1;       // Of equal length in a group, each with scale fields of its own.
  int step_bits = 0;  // Eight are in two's complement.
  int step_zero = 0;
  int block_scale_at = 0;  // In bytes.
  int sum_bits = 0;        // For each group: kept to be read back, and never computed with.
  int sums_at = 0;
};

template <class F>
concept Tiled = requires { F::kTiling; };

constexpr int BitAt(size_t byte, int bit) { return static_cast<int>(8 * byte) + bit; }

// The arrangements of codes that several formats share, starting at byte `at`.

// A group is the low nibbles of 16 bytes, and then the high ones.
constexpr int NibbleBit(size_t at, int value, int bit) {
  return BitAt(at + value / 32 * 16 + value % 16, value / 16 % 2 * 4 + bit);
}

// Value i of a group is a field of `width` bits in byte i of 32, which the next groups share.
constexpr int FieldBit(size_t at, int width, int value, int bit) {
  const int group = value / 32;
  const int groups_a_byte = 8 / width;
  return BitAt(at + group / groups_a_byte * 32 + value % 32, group % groups_a_byte * width + bit);
}

}  // namespace ballast::kernels::formats
