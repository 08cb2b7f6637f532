// The layout of a repacked matrix. It holds the file's bits and no others, in the order in which
// tensor cores want them.
//
// A matrix is its row tiles (16 rows; the last is padded), and then a byte for each row, its
// exponent. A row tile is its tiles (256 columns) from left to right. A tile is 8 slabs (32
// columns), or fewer at the right edge, which is why that edge wastes nothing.
//
// One warp takes a tile. Lane (g, t) owns rows g and g + 8 of slabs t and t + 4, so it holds whole
// scale groups and needs nothing from other lanes. A dot product does not care that these are not
// the columns that an MMA fragment nominally has: activations are permuted to match.
//
//              slab 0   1      2      3      4      5      6      7
//             +------+------+------+------+------+------+------+------+
//   row g     | g, 0 | g, 1 | g, 2 | g, 3 | g, 0 | g, 1 | g, 2 | g, 3 |
//   row g + 8 | g, 0 | g, 1 | g, 2 | g, 3 | g, 0 | g, 1 | g, 2 | g, 3 |
//             +------+------+------+------+------+------+------+------+
//
// In memory, with blocks of 256:  | codes, by slab | scale fields, by slab | block scales | sums |
//            with smaller ones:   | codes, scale fields | codes, scale fields | ...       | sums |
//
// The latter go slab by slab, or by four if those share their fields. So a short tile is the start
// of a whole one, but for the sums, which no product reads.
//
// A slab is 8 quads (4 columns). The four bytes of a word of codes belong to columns 0, 2, 1, 3 of
// a quad, so a mask makes four 8-bit operands of it, or two 16-bit ones that are neighbours. With a
// for row g, and b for row g + 8, a byte of the word of quad j is:
//
//   2 bits   bbaabbaa   quads 2i + 1 and 2i share a word
//   3 bits   ..bbbaaa   quads 3 and 7 fill the gaps in the three words before them
//   4 bits   bbbbaaaa
//   5 bits   bbbaaaaa   from here on, the low bits of b follow in words of their own
//   6 bits   bbaaaaaa
//   8 bits   aaaaaaaa
//
// Codes that pick levels are instead a nibble each, row g in the low half: that is what a byte
// permute takes as indices. E2M1 codes are F16s once masked. A word has a quad: each half has one
// code in place, and others in the bits that this leaves (capitals are signs).
//
//   ACDBaaabbbcccddd   a and b of row g, c and d of row g + 8
//
// E4M3 codes are plain bytes, with a word for each quad of each row. Where four slabs share a
// scale, they are 16 rows of 128 bytes with the 128-byte swizzle, which wgmma reads as they lie.
//
// Digits and codebooks have layouts of their own (lane_codes.cuh, codebook_codes.cuh). Every other
// field has row g in the low half of a word and row g + 8 in the high one.
//
// A row's exponent e is the only thing derived. Its weights times 2^-e lie within F16's range, and
// its lowest bit may say how they are decoded (Slab::kSubnormalCodes).
#pragma once

#include <cstdint>

#include "kernels/common.h"
#include "kernels/cuda/linear/operands.h"
#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::cuda {

inline constexpr int kSlabQuads = 8;

// The column of a quad that a byte holds, and the reverse.
BALLAST_HOST_DEVICE constexpr int QuadOrder(int i) { return i / 2 + i % 2 * 2; }

// Where a row's exponent is among the 16 of its row tile: rows g and g + 8 are neighbours.
BALLAST_HOST_DEVICE constexpr int ExponentSlot(int row) { return row % 8 * 2 + row / 8; }

// Fields of kBits bits, one for each row of each slab. Twelve bits are stored as eight and four.
// The slabs are kStride bytes apart, or else next to each other.
template <int kBits, int kStride = 0>
struct FieldPlane {
  static constexpr int kFieldBits = kBits;
  static constexpr int kWords = CeilDiv(kBits, 16);
  static constexpr int kPairBytes = kBits >= 16 ? 4 * kWords : 2;  // Of rows g and g + 8.
  static constexpr int kSlabBytes = kTileRows * (kBits == 12 ? 12 : RoundUp(kBits, 8)) / 8;
  static constexpr int kNibblesAt = kTileSlabs * 8 * kPairBytes;

  static BALLAST_HOST_DEVICE constexpr int PairAt(int slab, int g) {
    return slab * (kStride != 0 ? kStride : 8 * kPairBytes) + g * kPairBytes;
  }

  static BALLAST_HOST_DEVICE constexpr int NibblePairAt(int slab, int g) { return slab * 8 + g; }

  static BALLAST_HOST_DEVICE int Bit(int slab, int row, int bit) {
    const int pair = 8 * PairAt(slab, row % 8);
    if (kBits >= 16) return pair + bit / 16 * 32 + row / 8 * 16 + bit % 16;
    if (bit < 8) return pair + row / 8 * 8 + bit;
    return 8 * (kNibblesAt + NibblePairAt(slab, row % 8)) + row / 8 * 4 + bit - 8;
  }

  // Bits [16 * word, 16 * word + 16) of rows g and g + 8.
  static __device__ __forceinline__ uint32_t Load(const uint8_t* pair, const uint8_t* nibbles,
                                                  int word) {
    if (kBits >= 16) return reinterpret_cast<const uint32_t*>(pair)[word];
    const uint32_t low = __byte_perm(*reinterpret_cast<const uint16_t*>(pair), 0, 0x4140);
    if (kBits <= 8) return low;
    return low | (nibbles[kNibblesAt] * 0x100100 & 0x0f000f00);
  }
};

// How many bits a row of a slab has for its scales, and with a codebook, for what its words lack.
constexpr int ScaleFieldBits(const formats::Tiling& tiling) {
  using enum formats::Scaling;
  const int fields = tiling.runs * (tiling.has_offset ? 2 : 1);
  const formats::Codebook& book = tiling.codebook;
  const int of_codebook = kSlabColumns / book.entry_values * (book.index_bits - 8) + book.shifts -
                          (book.signs == 7 ? tiling.step_bits : 0);
  switch (tiling.scaling) {
    case kHalf:
    case kShortFloat:
      return 16 * fields;
    case kSteps:
      return fields * tiling.step_bits + of_codebook;
    case kPowerOfTwo:
    case kE4M3:
      return 8 * fields;
    case kFloat:
      return 32;
    default:
      return of_codebook;
  }
}

template <formats::Tiled F>
struct Tile {
  using Coding = formats::Coding;
  using Scaling = formats::Scaling;

  static constexpr int kCodeBits = F::kTiling.code_bits;
  static constexpr int kCodeWords = 2 * kCodeBits;  // Of one lane, in one slab.
  static constexpr Coding kCoding = F::kTiling.coding;
  static constexpr bool kHasCodebook = kCoding == Coding::kCodebook;
  static constexpr bool kHasFloatCodes = kCoding == Coding::kE4M3 || kCoding == Coding::kE2M1;
  static constexpr bool kHasOffset = F::kTiling.has_offset;
  static constexpr bool kHasZeros = F::kTiling.has_zero;
  static constexpr Scaling kScaling = F::kTiling.scaling;
  static constexpr bool kHasSteps =
      kScaling == Scaling::kSteps || kScaling == Scaling::kScatteredSteps;
  static constexpr int kRuns = F::kTiling.runs;
  static constexpr int kStepBits = F::kTiling.step_bits;
  static constexpr int kUnitBits = F::kTiling.codebook.unit_bits;
  static constexpr int kSumBits = F::kTiling.sum_bits;
  static constexpr bool kMayBeShort = formats::kBlockValues<F> < kTileColumns;

  // As the kernels see them, all integers are unsigned, and what is not a field of bits is a byte.
  static constexpr int kValueBits = kCoding == Coding::kIntegers ? kCodeBits : 8;
  static constexpr int kZero = kHasZeros || kHasFloatCodes                     ? 0
                               : kValueBits < 8 || kCoding == Coding::kTernary ? F::kTiling.zero
                                                                               : 128;

  // How far up in their bytes the codes of a row are.
  static BALLAST_HOST_DEVICE constexpr int Shift(int row) {
    return row * (kValueBits <= 4 ? kValueBits : 8 - kValueBits);
  }

  static constexpr int kRunFields = kHasOffset ? 2 : 1;
  static constexpr int kScaleBits = ScaleFieldBits(F::kTiling);
  static constexpr int kZeroBits = kHasZeros ? 8 : 0;
  static constexpr int kBlockScaleBits = kScaling == Scaling::kSteps            ? 16 * kRunFields
                                         : kScaling == Scaling::kScatteredSteps ? 64
                                         : kScaling == Scaling::kBlockFloat     ? 32
                                                                                : 0;
  using BlockScales = FieldPlane<kBlockScaleBits>;  // As if of one slab.
  using Sums = FieldPlane<kSumBits>;
  static_assert(!kMayBeShort || (kBlockScaleBits == 0 && kScaleBits != 12));

  // So many slabs have the scale fields of the first among them.
  static constexpr int kSharingSlabs = kScaling == Scaling::kFloat ? formats::kBlockGroups<F> : 1;
  static_assert(kSharingSlabs == 1 || kSharingSlabs == kTileSlabs / 2);
  static BALLAST_HOST_DEVICE constexpr int ScaleOwner(int slab) {
    return slab / kSharingSlabs * kSharingSlabs;
  }

  static constexpr int kSlabCodeBytes = kCoding == Coding::kTernary
                                            ? kTileRows * F::kTiling.block_scale_at / kTileSlabs
                                            : 8 * kCodeWords * 4;
  static constexpr int kSlabScaleBytes =
      (FieldPlane<kScaleBits>::kSlabBytes + FieldPlane<kZeroBits>::kSlabBytes) / kSharingSlabs;
  // A slab's share of what multiplying reads, and of the whole.
  static constexpr int kSlabLiveBytes =
      kSlabCodeBytes + kSlabScaleBytes + BlockScales::kSlabBytes / kTileSlabs;
  static constexpr int kSlabBytes = kSlabLiveBytes + Sums::kSlabBytes;
  static constexpr int kLiveBytes = kTileSlabs * kSlabLiveBytes;
  static constexpr int kBytes = kTileSlabs * kSlabBytes;
  // Of a block's static shared memory.
  static constexpr int kCodebookBytes = kHasCodebook ? 4 << F::kTiling.codebook.index_bits : 0;

  // How many slabs tile `k_tile` has, in a matrix that is `row_slabs` wide.
  static BALLAST_HOST_DEVICE int Slabs(int row_slabs, int k_tile) {
    const int left = row_slabs - k_tile * kTileSlabs;
    return kMayBeShort && left < kTileSlabs ? left : kTileSlabs;
  }

  static BALLAST_HOST_DEVICE int64_t Offset(int row_slabs, int64_t row_tile, int k_tile) {
    return row_tile * (row_slabs * kSlabBytes) + k_tile * kBytes;
  }

  // Byte offsets within a tile.
  static constexpr int kCodeStride =
      kMayBeShort && kSharingSlabs == 1 ? kSlabLiveBytes : kSlabCodeBytes;
  static constexpr int kHalfStride = 4 * (kMayBeShort ? kSlabLiveBytes : kSlabCodeBytes);
  static constexpr int kScalesAt = (kMayBeShort ? kSharingSlabs : kTileSlabs) * kSlabCodeBytes;
  using Scales = FieldPlane<kScaleBits, kMayBeShort ? kSlabLiveBytes : 0>;
  static constexpr int kZerosAt = kScalesAt + Scales::kSlabBytes;
  using Zeros = FieldPlane<kZeroBits, kSlabLiveBytes>;
  static constexpr int kBlockScalesAt = kTileSlabs * (kSlabCodeBytes + kSlabScaleBytes);
  static BALLAST_HOST_DEVICE int SumsAt(int slabs) { return slabs * kSlabLiveBytes; }

  // A lane's words lie in pieces of 16 bytes (the last may be 8), beside those of the other seven
  // values of g. Those are rotated so that slabs start 32 bytes apart in the banks.
  static constexpr int kWideWords = kCodeWords / 4 * 4;
  static constexpr int kPieceStride = 8 * 16;
  static constexpr bool kSwizzled = kCoding == Coding::kE4M3 && kSharingSlabs > 1;
  static BALLAST_HOST_DEVICE int FirstPieceAt(int slab, int g, int piece_bytes) {
    if (kSwizzled) return slab / 4 * kHalfStride + g * kPieceStride + (slab % 4 * 2 ^ g) * 16;
    constexpr unsigned kRotation = (2U - kCodeStride / 16) % 8;
    constexpr int kBetweenHalves = kHalfStride - 4 * kCodeStride;
    return slab * kCodeStride + slab / 4 * kBetweenHalves +
           (g + slab % 4 * kRotation) % 8 * piece_bytes;
  }

  static BALLAST_HOST_DEVICE int PieceAt(int first_at, int piece) {
    if (kSwizzled) return (first_at ^ piece % 2 * 16) + piece / 2 * 8 * kPieceStride;
    return first_at + piece * kPieceStride;
  }

  static BALLAST_HOST_DEVICE int CodeWordAt(int slab, int g, int word) {
    return PieceAt(FirstPieceAt(slab, g, word < kWideWords ? 16 : 8), word / 4) + word % 4 * 4;
  }

  // Above 4 bits, how many of row g + 8's are in the words that follow the quads' own.
  static constexpr int kSpilledBits = 2 * kCodeBits - 8;

  // Where in the tile a bit of a code is.
  static BALLAST_HOST_DEVICE int CodeBit(int slab, int row, int column, int bit) {
    const int quad = column / 4;
    const int byte = QuadOrder(column % 4);
    const int lower = row / 8;
    const int in_pair = lower * kCodeBits + bit;
    const auto at = [&](int word, int position) {
      return 8 * CodeWordAt(slab, row % 8, word) + position;
    };
    if constexpr (kCoding == Coding::kLevels) {
      return at(quad, 16 * lower + 4 * byte + bit);
    } else if constexpr (kCoding == Coding::kE4M3) {
      return at(lower * kSlabQuads + quad, column % 4 * 8 + bit);
    } else if constexpr (kCoding == Coding::kE2M1) {
      const int code = 2 * lower + column / 2 % 2;
      const int sign = code < 2 ? 15 - 3 * code : 16 - code;
      return at(quad, column % 2 * 16 + (bit == 3 ? sign : 9 - 3 * code + bit));
    } else if constexpr (kCodeBits == 2) {
      return at(quad / 2, 8 * byte + quad % 2 * 4 + in_pair);
    } else if constexpr (kCodeBits == 3) {
      if (quad % 4 < 3) return at(quad / 4 * 3 + quad % 4, 8 * byte + in_pair);
      return at(quad / 4 * 3 + in_pair / 2, 8 * byte + 6 + in_pair % 2);
    } else if constexpr (kCodeBits == 4) {
      return at(quad, 8 * byte + in_pair);
    } else {
      if (lower == 0) return at(quad, 8 * byte + bit);
      if (bit >= kSpilledBits) return at(quad, 8 * byte + in_pair - kSpilledBits);
      const int spilled = quad * kSpilledBits + bit;
      return at(kSlabQuads + spilled / 8, 8 * byte + spilled % 8);
    }
  }
};

}  // namespace ballast::kernels::cuda
