// One lane's share of a slab (see tile.cuh), in registers, and the three ways to read it: as bytes
// for integer MMAs, as F16 fragments, and as exact floats. A weight is
//
//     BlockScale() * Step(run) * (code - kZero) + BlockOffset() * Min(run)
//
// In a float2 or a half2, x belongs to row g and y to row g + 8, which are `row` 0 and 1 here.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/cuda/linear/tile.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

BALLAST_DEVICE float OfRow(float2 both, int row) { return row == 0 ? both.x : both.y; }

// Bits [first, first + count) of each half of `word`, less `zero`, exactly. They become mantissa
// bits of the power of two whose bit `first` is worth 1, and that power is then subtracted.
BALLAST_DEVICE half2 FieldsToHalves(uint32_t word, int first, int count, int zero) {
  constexpr uint32_t kBothHalves = 0x00010001;
  const uint32_t power = (25 - first) << 10;
  const uint32_t mask = ((1U << count) - 1) << first;
  return __hsub2(AsHalves(ptx::MaskOr(word, mask * kBothHalves, power * kBothHalves)),
                 AsHalves((power + (zero << first)) * kBothHalves));
}

// The stored exponents of rows g and g + 8.
class RowExponents {
 public:
  BALLAST_DEVICE RowExponents(const uint8_t* of_row_tile, int g)
      : biased_(reinterpret_cast<const uint16_t*>(of_row_tile)[g]) {}

  // 2^e, and 2^-e.
  BALLAST_DEVICE float Factor(int row) const { return __uint_as_float(Biased(row) << 23); }
  BALLAST_DEVICE float Inverse(int row) const { return __uint_as_float((254 - Biased(row)) << 23); }

  // Both 2^-e, where e is from 0 to 14.
  BALLAST_DEVICE half2 Inverses() const {
    constexpr uint32_t kBothBiases = (127 + 15) * 0x00010001;
    return AsHalves((kBothBiases - __byte_perm(biased_, 0, 0x4140)) << 10);
  }

 private:
  BALLAST_DEVICE uint32_t Biased(int row) const { return biased_ >> 8 * row & 0xff; }

  uint32_t biased_;
};

// Where in a tile the parts of lane (g, t)'s first slab are, in bytes.
template <class F>
struct LanePlace {
  using T = Tile<F>;

  BALLAST_DEVICE LanePlace(int g, int t)
      : wide_codes(T::FirstPieceAt(t, g, 16)),
        narrow_codes(T::FirstPieceAt(t, g, 8)),
        scales(T::Scales::PairAt(t, g)),
        scale_nibbles(T::Scales::NibblePairAt(t, g)),
        block_scales(T::BlockScales::PairAt(0, g)) {}

  int wide_codes;
  int narrow_codes;
  int scales;
  int scale_nibbles;
  int block_scales;
};

template <class F>
class Slab {
  using T = Tile<F>;
  using Scaling = formats::Scaling;

 public:
  // Whether scales are F16 values. All weights are then multiples of F16's smallest, so they never
  // underflow, and a row's exponent is never negative.
  static constexpr bool kHalfScales =
      T::kScaling == Scaling::kHalf || T::kScaling == Scaling::kSteps;

  // Slab t + 4 * half. One that a short tile lacks is garbage, which a scale of zero silences.
  BALLAST_DEVICE Slab(const uint8_t* tile, const LanePlace<F>& place, int half,
                      bool present = true) {
    const uint8_t* codes = tile + 4 * half * T::kCodeStride;
#pragma unroll
    for (int i = 0; i < T::kCodeWords; i += 4) {
      const uint8_t* pieces = codes + i / 4 * T::kPieceStride;
      if (i < T::kWideWords) {
        reinterpret_cast<uint4&>(codes_[i]) =
            *reinterpret_cast<const uint4*>(pieces + place.wide_codes);
      } else {
        reinterpret_cast<uint2&>(codes_[i]) =
            *reinterpret_cast<const uint2*>(pieces + place.narrow_codes);
      }
    }
    const uint8_t* scales = tile + T::kScalesAt;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < T::Scales::kWords) {
        const uint32_t word =
            T::Scales::Load(scales + place.scales + T::Scales::PairAt(4 * half, 0),
                            scales + place.scale_nibbles + T::Scales::NibblePairAt(4 * half, 0), i);
        scales_[i] = present ? word : 0;
      }
      if (i < T::BlockScales::kWords) {
        block_scales_[i] =
            T::BlockScales::Load(tile + T::kBlockScalesAt + place.block_scales, nullptr, i);
      }
    }
  }

  // How far up in their bytes the codes of a row are.
  static constexpr BALLAST_DEVICE int Shift(int row) {
    return row * (T::kValueBits <= 4 ? T::kValueBits : 8 - T::kValueBits);
  }

  static constexpr BALLAST_DEVICE int RunOf(int quad) { return quad * T::kRuns / kSlabQuads; }

  // A quad's four codes, each times 2^Shift(row).
  BALLAST_DEVICE uint32_t Bytes(int quad, int row) const {
    return Unmasked(quad, row) & (((1U << T::kValueBits) - 1) << Shift(row)) * 0x01010101;
  }

  BALLAST_DEVICE float2 Step(int run) const {
    if constexpr (T::kScaling == Scaling::kPowerOfTwo) {
      return {F::HalfScale(scales_[0] & 0xff), F::HalfScale(scales_[0] >> 16)};
    } else if constexpr (T::kScaling == Scaling::kBlockFloat) {
      return {1, 1};
    } else {
      return __half22float2(Field(run * T::kRunFields));
    }
  }

  BALLAST_DEVICE float2 Min(int run) const { return __half22float2(Field(2 * run + 1)); }

  BALLAST_DEVICE float2 BlockScale() const {
    if constexpr (T::kScaling == Scaling::kBlockFloat) {
      return {__uint_as_float(__byte_perm(block_scales_[0], block_scales_[1], 0x5410)),
              __uint_as_float(__byte_perm(block_scales_[0], block_scales_[1], 0x7632))};
    } else if constexpr (T::kScaling == Scaling::kSteps) {
      return __half22float2(AsHalves(block_scales_[0]));
    } else {
      return {1, 1};
    }
  }

  BALLAST_DEVICE float2 BlockOffset() const {
    if constexpr (T::kScaling != Scaling::kSteps) return {1, 1};
    const float2 min_scale = __half22float2(AsHalves(block_scales_[1]));
    return {-min_scale.x, -min_scale.y};
  }

  BALLAST_DEVICE float Scale(int run, int row) const {
    return OfRow(BlockScale(), row) * OfRow(Step(run), row);
  }

  BALLAST_DEVICE float Offset(int run, int row) const {
    if constexpr (T::kHasOffset) return OfRow(BlockOffset(), row) * OfRow(Min(run), row);
    return -0.0F;  // Adding it changes no float.
  }

  // One row's 32 weights, exactly.
  BALLAST_DEVICE void Decode(int row, float* out) const {
#pragma unroll
    for (int column = 0; column < kSlabColumns; ++column) {
      const int quad = column / 4;
      const int code =
          Bytes(quad, row) >> (8 * QuadOrder(column % 4) + Shift(row)) & ((1 << T::kValueBits) - 1);
      out[column] =
          Scale(RunOf(quad), row) * static_cast<float>(code - T::kZero) + Offset(RunOf(quad), row);
    }
  }

  // Scales and offsets for Fragment(), divided by the rows' powers of two.
  struct HalfScales {
    half2 scale[T::kRuns];
    half2 offset[T::kRuns];
  };

  BALLAST_DEVICE HalfScales Scaled(RowExponents exponents) const {
    HalfScales out;
#pragma unroll
    for (int run = 0; run < T::kRuns; ++run) {
      if constexpr (kHalfScales) {
        half2 scale = exponents.Inverses();
        half2 offset = scale;
        if constexpr (T::kScaling == Scaling::kSteps) {
          scale = __hmul2(scale, AsHalves(block_scales_[0]));
          if (T::kHasOffset) offset = __hmul2(offset, __hneg2(AsHalves(block_scales_[1])));
        }
        out.scale[run] = __hmul2(scale, Field(run * T::kRunFields));
        if (T::kHasOffset) out.offset[run] = __hmul2(offset, Field(2 * run + 1));
      } else {
        out.scale[run] = __floats2half2_rn(Scale(run, 0) * exponents.Inverse(0),
                                           Scale(run, 1) * exponents.Inverse(1));
      }
    }
    return out;
  }

  // A quad of both rows as the `a` of an F16 MMA. The code's zero comes off in a step of its own:
  // folded into the offset, it would cancel most of F16's digits.
  BALLAST_DEVICE void Fragment(int quad, const HalfScales& scales, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const auto spread = [&](half2 both) {
        return row == 0 ? __low2half2(both) : __high2half2(both);
      };
      const half2 codes = CentredCodes(quad, row, i / 2);
      const half2 scale = spread(scales.scale[RunOf(quad)]);
      a[i] = AsWord(T::kHasOffset ? __hfma2(codes, scale, spread(scales.offset[RunOf(quad)]))
                                  : __hmul2(codes, scale));
    }
  }

 private:
  // Bytes(), but with garbage in the other bits.
  BALLAST_DEVICE uint32_t Unmasked(int quad, int row) const {
    if constexpr (T::kHasLevels) {
      return Levels(codes_[quad], row);
    } else if constexpr (T::kCodeBits == 2) {
      return codes_[quad / 2] >> quad % 2 * 4;
    } else if constexpr (T::kCodeBits == 3) {
      const uint32_t* three = codes_ + quad / 4 * 3;
      if (quad % 4 < 3) return three[quad % 4];
      return Blend(0x03, three[0] >> 6, Blend(0x0c, three[1] >> 4, three[2] >> 2));
    } else if constexpr (T::kCodeBits == 4) {
      return codes_[quad];
    } else {
      if (row == 0) return codes_[quad];
      const int spilled = quad * T::kSpilledBits;
      const uint32_t low = codes_[kSlabQuads + spilled / 8];
      const int up = Shift(1) - spilled % 8;
      return Blend((1 << T::kCodeBits) - 1, up >= 0 ? low << (up & 31) : low >> (-up & 31),
                   codes_[quad]);
    }
  }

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

  // code - kZero for columns 2 * pair and 2 * pair + 1 of a quad.
  BALLAST_DEVICE half2 CentredCodes(int quad, int row, int pair) const {
    const uint32_t word = Unmasked(quad, row);
    if constexpr (T::kValueBits == 8) {
      constexpr uint32_t k1024 = 0x64006400;
      return __hsub2(AsHalves(__byte_perm(word, k1024, pair == 0 ? 0x5250 : 0x5351)),
                     AsHalves(k1024 + T::kZero * 0x00010001));
    } else {
      return FieldsToHalves(word >> 8 * pair, Shift(row), T::kValueBits, T::kZero);
    }
  }

  // The index-th of the slab's scale fields.
  BALLAST_DEVICE half2 Field(int index) const {
    if constexpr (T::kScaling == Scaling::kSteps) {
      constexpr bool kSigned = T::kStepBits == 8;
      constexpr int kStepZero = kSigned ? 128 : F::kTiling.step_zero;
      const uint32_t word = kSigned ? scales_[0] ^ 0x80808080 : scales_[0];
      return FieldsToHalves(word >> index * T::kStepBits, 0, T::kStepBits, kStepZero);
    } else {
      return AsHalves(scales_[index]);
    }
  }

  alignas(16) uint32_t codes_[T::kCodeWords];
  uint32_t scales_[2] = {};
  uint32_t block_scales_[2] = {};
};

// Both slabs of a lane: one from each half of the tile's columns.
template <class F>
struct LaneSlabs {
  Slab<F> half[2];
};

// Rows g and g + 8 of a row tile's `index`-th slab, from global memory.
template <class F>
BALLAST_DEVICE Slab<F> SlabOf(const TileRange& range, int64_t row_tile, int index, int g) {
  const uint8_t* tile =
      range.tiles + Tile<F>::Offset(range.row_slabs, row_tile, index / kTileSlabs);
  return {tile, {g, index % 4}, index / 4 % 2};
}

}  // namespace ballast::kernels::cuda
