// One lane's share of a slab (see tile.cuh), in registers, and the three ways to read it: as bytes
// for integer MMAs, as F16 fragments, and as exact floats. A weight is
//
//     BlockScale() * Step(run) * (code - Zero()) + BlockOffset() * Min(run)
//
// In a float2 or a half2, x belongs to row g and y to row g + 8, which are `row` 0 and 1 here.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/linear/codebook_codes.cuh"
#include "kernels/cuda/linear/lane_codes.cuh"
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

  // Both 2^-(e + more), where that sum is from -15 to 14.
  BALLAST_DEVICE half2 Inverses(int more) const {
    return AsHalves(((127 + 15 - more) * 0x00010001 - __byte_perm(biased_, 0, 0x4140)) << 10);
  }

 private:
  BALLAST_DEVICE uint32_t Biased(int row) const { return biased_ >> 8 * row & 0xff; }

  uint32_t biased_;
};

template <class F>
using CodesOf = std::conditional_t<Tile<F>::kHasCodebook, CodebookCodes<F>,
                                   std::conditional_t<Tile<F>::kCoding == formats::Coding::kTernary,
                                                      TernaryCodes<F>, FieldCodes<F>>>;

template <class F>
class Slab {
  using T = Tile<F>;
  using Coding = formats::Coding;
  using Scaling = formats::Scaling;

 public:
  // Whether scales are F16 values. All weights are then multiples of F16's smallest (or of that
  // over a codebook's unit), so they never underflow, and no row's exponent need be lower than
  // that.
  static constexpr bool kHalfScales =
      T::kScaling == Scaling::kHalf || T::kHasSteps || T::kScaling == Scaling::kE4M3;

  // What a scale is multiplied by at most. For E2M1 it is more: the scale itself, times
  // kCodeFactor, must fit in F16 too.
  static constexpr int kPeakCode = T::kCoding == Coding::kE4M3   ? 480
                                   : T::kCoding == Coding::kE2M1 ? 1 << 14
                                   : T::kCoding == Coding::kTernary
                                       ? 1
                                       : std::max(T::kZero, (1 << T::kValueBits) - 1 - T::kZero);

  // Slab t + 4 * half. One that a short tile lacks is garbage, which a scale of zero silences.
  BALLAST_DEVICE Slab(const uint8_t* tile, const LanePlace<F>& place, int half, bool present = true)
      : codes_(tile, place, half) {
    const uint8_t* scales = tile + T::kScalesAt;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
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
    if constexpr (T::kHasZeros) {
      const uint8_t* zeros = tile + T::kZerosAt + place.zeros + T::Zeros::PairAt(4 * half, 0);
      zeros_ = present ? T::Zeros::Load(zeros, nullptr, 0) : 0;
    }
    if constexpr (T::kScaling == Scaling::kScatteredSteps) GatherSteps(place.t, half);
  }

  static constexpr BALLAST_DEVICE int RunOf(int quad) { return quad * T::kRuns / kSlabQuads; }

  // A quad's four codes, each times 2^T::Shift(row).
  BALLAST_DEVICE uint32_t Bytes(int quad, int row) const {
    static_assert(!T::kHasFloatCodes);
    return Unmasked(quad, row) & (((1U << T::kValueBits) - 1) << T::Shift(row)) * 0x01010101;
  }

  BALLAST_DEVICE float2 Zero() const {
    if constexpr (!T::kHasZeros) return {T::kZero, T::kZero};
    return __half22float2(FieldsToHalves(Zeros(), 0, T::kValueBits, 0));
  }

  BALLAST_DEVICE float2 Step(int run) const {
    if constexpr (T::kScaling == Scaling::kPowerOfTwo) {
      return {F::HalfScale(scales_[0] & 0xff), F::HalfScale(scales_[0] >> 16)};
    } else if constexpr (T::kScaling == Scaling::kFloat) {
      return JoinHalves(scales_[0], scales_[1]);
    } else if constexpr (T::kScaling == Scaling::kShortFloat) {
      return JoinHalves(zeros_ << 8 & 0xf000f000, scales_[0]);
    } else if constexpr (kHasFields) {
      return __half22float2(Field(run * T::kRunFields));
    } else {
      return {1, 1};
    }
  }

  BALLAST_DEVICE float2 Min(int run) const { return __half22float2(Field(2 * run + 1)); }

  BALLAST_DEVICE float2 BlockScale() const {
    if constexpr (T::kScaling == Scaling::kBlockFloat) {
      return JoinHalves(block_scales_[0], block_scales_[1]);
    } else if constexpr (T::kHasSteps) {
      const float2 scale = __half22float2(AsHalves(block_scales_[0]));
      constexpr float kUnit = 1.0F / (1 << T::kUnitBits);
      return {scale.x * kUnit, scale.y * kUnit};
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
      const float code = OfRow(__half22float2(CentredCodes(quad, row, column / 2 % 2)), column % 2);
      // GGUF's E2M1 has no negative zero.
      const float value = code * kCodeFactor + (T::kCoding == Coding::kE2M1 ? 0.0F : -0.0F);
      out[column] = Scale(RunOf(quad), row) * value + Offset(RunOf(quad), row);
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
        half2 scale = exponents.Inverses(T::kUnitBits - kCodeFactorBits);
        half2 offset = scale;
        if constexpr (T::kHasSteps) {
          scale = __hmul2(scale, AsHalves(block_scales_[0]));
          if (T::kHasOffset) offset = __hmul2(offset, __hneg2(AsHalves(block_scales_[1])));
        }
        out.scale[run] = kHasFields ? __hmul2(scale, Field(run * T::kRunFields)) : scale;
        if (T::kHasOffset) out.offset[run] = __hmul2(offset, Field(2 * run + 1));
      } else {
        out.scale[run] = __floats2half2_rn(Scale(run, 0) * exponents.Inverse(0) * kCodeFactor,
                                           Scale(run, 1) * exponents.Inverse(1) * kCodeFactor);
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
      const half2 codes = CentredCodes(quad, row, i / 2);
      const half2 scale = Spread(scales.scale[RunOf(quad)], row);
      a[i] = AsWord(T::kHasOffset ? __hfma2(codes, scale, Spread(scales.offset[RunOf(quad)], row))
                                  : __hmul2(codes, scale));
    }
  }

 private:
  static constexpr bool kHasFields = kHalfScales && (!T::kHasSteps || T::kStepBits > 0);
  // A float code stands for its F16 times this power of two.
  static constexpr int kCodeFactorBits = T::kCoding == Coding::kE2M1 ? 15
                                         : T::kHasFloatCodes         ? 8
                                                                     : 0;
  static constexpr float kCodeFactor = 1 << kCodeFactorBits;

  static BALLAST_DEVICE half2 Spread(half2 both, int row) {
    return row == 0 ? __low2half2(both) : __high2half2(both);
  }

  // Two F32s from their low and their high halves.
  static BALLAST_DEVICE float2 JoinHalves(uint32_t low, uint32_t high) {
    return {__uint_as_float(__byte_perm(low, high, 0x5410)),
            __uint_as_float(__byte_perm(low, high, 0x7632))};
  }

  // Makes the four words into the block's scale and the slab's steps.
  BALLAST_DEVICE void GatherSteps(int t, int half) {
    const uint32_t* words = block_scales_;
    const uint32_t own = half == 0 ? (t < 2 ? words[0] : words[1]) : (t < 2 ? words[2] : words[3]);
    const uint32_t low = ptx::Select(0xf000f000, words[1], words[0] >> 4);
    const uint32_t high = ptx::Select(0xf000f000, words[3], words[2] >> 4);
    block_scales_[0] = __byte_perm(low, high, 0x7351);
    scales_[1] = own >> t % 2 * T::kRuns * T::kStepBits;
  }

  BALLAST_DEVICE uint32_t Unmasked(int quad, int row) const {
    return codes_.Unmasked(quad, row, scales_[0]);
  }

  // As unsigned as the codes.
  BALLAST_DEVICE uint32_t Zeros() const {
    return T::kValueBits == 8 ? zeros_ ^ 0x00800080 : zeros_ & 0x000f000f;
  }

  // (code - Zero()) / kCodeFactor for columns 2 * pair and 2 * pair + 1 of a quad.
  BALLAST_DEVICE half2 CentredCodes(int quad, int row, int pair) const {
    if constexpr (T::kHasFloatCodes) {
      return AsHalves(codes_.Floats(quad, row, pair));
    } else {
      const uint32_t word = Unmasked(quad, row);
      // As in FieldsToHalves().
      const int shift = T::Shift(row);
      constexpr uint32_t kPowers = 25 << 10 | (25 - T::Shift(1)) << 26;
      const uint32_t power = (25 - shift) * 0x04000400;
      const uint32_t mask = (((1U << T::kValueBits) - 1) << shift) * 0x00010001;
      const uint32_t codes = T::kValueBits == 8
                                 ? __byte_perm(word, power, pair == 0 ? 0x5250 : 0x5351)
                                 : ptx::MaskOr(word >> 8 * pair, mask, power);
      if constexpr (T::kHasZeros) {
        const uint32_t zeros = (Zeros() & 0xffff) + (Zeros() >> 16 << (16 + T::Shift(1)));
        return __hsub2(AsHalves(codes), Spread(AsHalves(kPowers + zeros), row));
      } else {
        return __hsub2(AsHalves(codes), AsHalves(power + (T::kZero << shift) * 0x00010001));
      }
    }
  }

  // The index-th of the slab's scale fields.
  BALLAST_DEVICE half2 Field(int index) const {
    if constexpr (T::kHasCodebook) {
      const uint32_t steps = T::kScaling == Scaling::kSteps ? codes_.Steps(index, scales_[0])
                                                            : scales_[1] >> index * T::kStepBits;
      return FieldsToHalves(steps << 1 | 0x00010001, 0, T::kStepBits + 1, 0);
    } else if constexpr (T::kScaling == Scaling::kSteps) {
      constexpr bool kSigned = T::kStepBits == 8;
      constexpr int kStepZero = kSigned ? 128 : F::kTiling.step_zero;
      const uint32_t word = kSigned ? scales_[0] ^ 0x80808080 : scales_[0];
      return FieldsToHalves(word >> index * T::kStepBits, 0, T::kStepBits, kStepZero);
    } else if constexpr (T::kScaling == Scaling::kE4M3) {
      // F::HalfScale(), in which only 0x7f itself is zero.
      const uint32_t bytes = scales_[0] >> 8 * index & 0x00ff00ff;
      const uint32_t kept = __hne2_mask(AsHalves(bytes), AsHalves(0x007f007f));
      return __hmul2(AsHalves(bytes << 7 & 0x3f803f80 & kept),
                     __float2half2_rn(formats::kE4M3Factor / 2));
    } else {
      return AsHalves(scales_[index]);
    }
  }

  CodesOf<F> codes_;
  uint32_t scales_[4] = {};
  uint32_t block_scales_[4] = {};
  uint32_t zeros_ = 0;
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
