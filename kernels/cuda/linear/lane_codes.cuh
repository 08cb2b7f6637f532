// One lane's codes of one slab (see tile.cuh), in registers. Each Coding has a class with
//
//   ForEachBit(slab, row, pair)   calls pair(bit of the file's block, bit of the tile, inverted)
//   Unmasked(quad, row, ...)      a quad's four codes, a byte each, with garbage in the other bits
//
// Those for codebooks are in codebook_codes.cuh.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/tile.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

// Where in a tile the parts of lane (g, t)'s first slab are, in bytes.
template <class F>
struct LanePlace {
  using T = Tile<F>;

  // `has_codebook` says that the block has a copy of it in shared memory.
  BALLAST_DEVICE LanePlace(int g, int t, bool has_codebook = false)
      : g(g),
        t(t),
        wide_codes(T::FirstPieceAt(t, g, 16)),
        narrow_codes(T::FirstPieceAt(t, g, 8)),
        scales(T::Scales::PairAt(T::ScaleOwner(t), g)),
        scale_nibbles(T::Scales::NibblePairAt(t, g)),
        zeros(T::Zeros::PairAt(T::ScaleOwner(t), g)),
        block_scales(T::BlockScales::PairAt(0, g)),
        has_codebook(has_codebook) {}

  int g;
  int t;
  int wide_codes;
  int narrow_codes;
  int scales;
  int scale_nibbles;
  int zeros;
  int block_scales;
  bool has_codebook;
};

// The lane's words of slab t + 4 * half.
template <class F>
struct LaneWords {
  using T = Tile<F>;

  BALLAST_DEVICE LaneWords(const uint8_t* tile, const LanePlace<F>& place, int half) {
#pragma unroll
    for (int i = 0; i < T::kCodeWords; i += 4) {
      const uint8_t* pieces = tile + half * T::kHalfStride;
      if (i < T::kWideWords) {
        reinterpret_cast<uint4&>(at[i]) =
            *reinterpret_cast<const uint4*>(pieces + T::PieceAt(place.wide_codes, i / 4));
      } else {
        reinterpret_cast<uint2&>(at[i]) =
            *reinterpret_cast<const uint2*>(pieces + T::PieceAt(place.narrow_codes, i / 4));
      }
    }
  }

  alignas(16) uint32_t at[T::kCodeWords];
};

// Codes that have bits of their own: integers, levels and floats.
template <class F>
class FieldCodes {
  using T = Tile<F>;
  using Coding = formats::Coding;

 public:
  template <class Pair>
  static BALLAST_DEVICE void ForEachBit(int slab, int row, Pair pair) {
    const int first = slab % formats::kBlockGroups<F> * kSlabColumns;
#pragma unroll 1
    for (int column = 0; column < kSlabColumns; ++column) {
#pragma unroll
      for (int bit = 0; bit < T::kCodeBits; ++bit) {
        // Inverting the sign of a byte adds 128 to it.
        pair(F::CodeBit(first + column, bit), T::CodeBit(slab, row, column, bit),
             bit == 7 && T::kCoding == Coding::kIntegers);
      }
    }
  }

  BALLAST_DEVICE FieldCodes(const uint8_t* tile, const LanePlace<F>& place, int half)
      : words_(tile, place, half) {}

  BALLAST_DEVICE uint32_t Unmasked(int quad, int row, uint32_t /*fields*/) const {
    const uint32_t* words = words_.at;
    if constexpr (T::kCoding == Coding::kLevels) {
      return Levels(words[quad], row);
    } else if constexpr (T::kCodeBits == 2) {
      return words[quad / 2] >> quad % 2 * 4;
    } else if constexpr (T::kCodeBits == 3) {
      const uint32_t* three = words + quad / 4 * 3;
      if (quad % 4 < 3) return three[quad % 4];
      return Blend(0x03, three[0] >> 6, Blend(0x0c, three[1] >> 4, three[2] >> 2));
    } else if constexpr (T::kCodeBits == 4) {
      return words[quad];
    } else {
      if (row == 0) return words[quad];
      const int spilled = quad * T::kSpilledBits;
      const uint32_t low = words[kSlabQuads + spilled / 8];
      const int up = T::Shift(1) - spilled % 8;
      return Blend((1 << T::kCodeBits) - 1, up >= 0 ? low << (up & 31) : low >> (-up & 31),
                   words[quad]);
    }
  }

  // In place of that, for floats: the F16s with the bits of columns 2 * pair and 2 * pair + 1.
  BALLAST_DEVICE uint32_t Floats(int quad, int row, int pair) const {
    if constexpr (T::kCoding == Coding::kE4M3) {
      const uint32_t word = words_.at[row * kSlabQuads + quad];
      // Each code is extended with its sign, as E4M3Bits() wants it.
      return ptx::Permute(word, 0, pair == 0 ? 0x9180 : 0xb3a2) << 7 & 0xbf80bf80;
    } else {
      // One product shifts a sign and a magnitude by different amounts.
      const uint32_t word = words_.at[quad];
      const uint32_t lower =
          pair == 0 ? (word & 0x40384038) * (2 + 64) : (word & 0x20072007) * (4 + 512);
      return (row == 0 ? word << 3 * pair : lower) & 0x8e008e00;
    }
  }

 private:
  // In each byte, the bits of `mask` from `inside` and the others from `outside`.
  static BALLAST_DEVICE uint32_t Blend(uint32_t mask, uint32_t inside, uint32_t outside) {
    return mask == 0xff ? inside : ptx::Select(mask * 0x01010101, inside, outside);
  }

  // 128 + Level(code) for four codes. A permute looks up eight bytes, and gives 0 for an index
  // above 7 if they are all under 128. So each half of the table is looked up as magnitudes.
  static BALLAST_DEVICE uint32_t Levels(uint32_t word, int row) {
    const auto magnitudes = [](int first) {
      uint32_t four = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) four |= abs(F::Level(first + i)) << 8 * i;
      return four;
    };
    const uint32_t low = ptx::Permute(magnitudes(0), magnitudes(4), word >> 16 * row);
    const uint32_t high =
        ptx::Permute(magnitudes(8), magnitudes(12), (word ^ 0x88888888) >> 16 * row);
    return F::Level(15) > 0 ? 0x80808080 + high - low : 0x80808080 + low - high;
  }

  LaneWords<F> words_;
};

// TQ1_0's digits. A byte has one for each of several slabs, so the tile keeps the file's bytes and
// the lanes of those slabs all read it. The rows' first pieces of 16 bytes come first, and so on:
// two of `head`, one of `middle`, and the short `tail`.
template <class F>
class TernaryCodes {
  static constexpr int kPieceBytes = 16;
  static constexpr int kPieceStride = kTileRows * kPieceBytes;
  static constexpr int kMiddle = 2;
  static constexpr int kTail = 3;
  static constexpr int kTailBytes = 4;

 public:
  template <class Pair>
  static BALLAST_DEVICE void ForEachBit(int slab, int row, Pair pair) {
#pragma unroll 1
    for (int byte = slab; byte < kTail * kPieceBytes + kTailBytes; byte += kTileSlabs) {
      const int at = PieceAt(byte / kPieceBytes, row) + byte % kPieceBytes;
#pragma unroll 1
      for (int bit = 0; bit < 8; ++bit) pair(8 * byte + bit, 8 * at + bit, false);
    }
  }

  // Slabs 0 to 4 are the places of `head`. The last three have two places each of `middle`, and
  // where those run out, all four of `tail`.
  BALLAST_DEVICE TernaryCodes(const uint8_t* tile, const LanePlace<F>& place, int half) {
    const int slab = place.t + 4 * half;
    const bool in_head = half == 0 || place.t == 0;
    const bool has_tail = half == 1 && place.t == 3;
    const int first_place = in_head ? slab : 2 * (slab - 5);
#pragma unroll
    for (int quad = 0; quad < kSlabQuads; ++quad) {
      const int second_place = has_tail ? quad % 4 : first_place + (in_head ? 0 : 1);
      powers_[quad] = PowerOfThree(quad < 4 ? first_place : second_place);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = place.g + i / 2 * 8;
      auto piece = *reinterpret_cast<const uint4*>(tile + PieceAt(in_head ? i % 2 : kMiddle, row));
      if (i % 2 == 1 && has_tail) {
        const uint32_t tail = *reinterpret_cast<const uint32_t*>(tile + PieceAt(kTail, row));
        piece = {tail, tail, tail, tail};
      }
      reinterpret_cast<uint4&>(words_[4 * i]) = piece;
    }
  }

  // F::Digit() of two bytes at a time.
  BALLAST_DEVICE uint32_t Unmasked(int quad, int row, uint32_t /*fields*/) const {
    const auto digits = [&](uint32_t selector) {
      const uint32_t fractions = __byte_perm(words_[row * kSlabQuads + quad], 0, selector);
      return (fractions * powers_[quad] & 0x00ff00ff) * 3;
    };
    return __byte_perm(digits(0x4140), digits(0x4342), 0x7351);
  }

 private:
  static BALLAST_DEVICE int PieceAt(int piece, int row) {
    return piece * kPieceStride + row * (piece == kTail ? kTailBytes : kPieceBytes);
  }

  static BALLAST_DEVICE uint32_t PowerOfThree(int place) {
    return __byte_perm(0x1b090301, 81, 0x5550 + place);
  }

  alignas(16) uint32_t words_[2 * kSlabQuads];
  uint32_t powers_[kSlabQuads];
};

}  // namespace ballast::kernels::cuda
