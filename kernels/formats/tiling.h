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

enum class Coding {
  kIntegers,  // A code stands for code - zero.
  kLevels,    // For the format's Level(code). Each half of the codes has one sign.
  kE4M3,
  kE2M1,      // Doubled, as in MXFP4.
  kCodebook,  // See Codebook.
  kTernary,   // The bytes of TQ1_0. It needs no CodeBit().
};

enum class Scaling {
  kHalf,   // A group has an F16 scale, and then perhaps an F16 offset.
  kSteps,  // A block has those. Each run has a step, and then perhaps a min, to multiply them.
  kScatteredSteps,  // The same, in the four words that IQ1_M has for its steps and its scale.
  kPowerOfTwo,      // A group has a byte, which the format's HalfScale() turns into a scale.
  kE4M3,            // A run has a byte, as in NVFP4.
  kBlockFloat,      // A block has an F32 scale, and a group nothing.
  kFloat,           // A block of 32 or 128 has an F32 scale, and then perhaps a byte, its zero.
  kShortFloat,      // A group has the top half of one, and then a byte: 4 bits more, over its zero.
};

// A format that looks its values up (see codebook.h) declares, in place of CodeBit(),
//
//     static constexpr const auto& kCodebook;
//     static constexpr int IndexBit(int index, int bit);
//     static constexpr int SignBit(int octet, int value);  // Or else ShiftBit(int shift).
//
// Its step s stands for 2s + 1 units.
struct Codebook {
  int entry_values = 8;
  int entry_levels[3] = {};  // The bytes that occur in entries of 8.
  int index_bits = 8;
  int signs = 0;      // That are stored for each octet.
  int shifts = 0;     // For each group.
  int unit_bits = 0;  // A unit is the block's scale over this power of two.
};

struct Tiling {
  int code_bits;  // 1 to 6, or 8. Integers of 8 are in two's complement.
  int zero = 0;   // The code that stands for 0.
  Coding coding = Coding::kIntegers;
  Scaling scaling = Scaling::kHalf;
  bool has_offset = false;
  bool has_zero = false;  // Among its scale fields.
  int runs = 1;           // Of equal length in a group, each with scale fields of its own.
  int step_bits = 0;      // Eight are in two's complement. With none, every step is 1.
  int step_zero = 0;
  int block_scale_at = 0;  // In bytes.
  int sum_bits = 0;        // For each group: kept to be read back, and never computed with.
  int sums_at = 0;
  Codebook codebook = {};  // Its code_bits count only the indices' low bytes and a bit for a sign.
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
