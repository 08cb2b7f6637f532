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

inline constexpr uint32_t kBothHalves = 0x00010001;

BALLAST_DEVICE float OfRow(float2 both, int row) { return row == 0 ? both.x : both.y; }

// Bits [first, first + count) of each half of `word`, less `zero`, exactly. They become mantissa
// bits of the power of two whose bit `first` is worth 1, and that power is then subtracted.
BALLAST_DEVICE half2 FieldsToHalves(uint32_t word, int first, int count, int zero) {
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

  // Where Slab::kSubnormalCodes, a wide row tile is one whose lower rows have odd exponents.
  BALLAST_DEVICE bool SayWide() const { return Biased(1) % 2 == 0; }

  // Both -(e + more), as F16's exponent field has them.
  BALLAST_DEVICE uint32_t Negated(int more) const {
    return (127 + 15 - more) * kBothHalves - __byte_perm(biased_, 0, 0x4140);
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

  // Whether Fragment() may take codes as subnormal F16s, which they are once masked. One FMA then
  // makes a weight, and rounds only once, since the code's zero is a power of two. But scales are
  // 2^24 times as large, which leaves little of F16's range. So a row tile with groups of very
  // different sizes is *wide*, and has its codes made whole numbers first.
  static constexpr bool kSubnormalCodes = kHalfScales && !T::kHasFloatCodes && !T::kHasZeros;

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

  // The largest weight that a run may have.
  BALLAST_DEVICE double Peak(int run, int row) const {
    return fabs(double{Scale(run, row)}) * kPeakCode + fabs(double{Offset(run, row)});
  }

  // About four times the size of a typical weight there.
  BALLAST_DEVICE float Size(int run, int row) const {
    constexpr int kSpan =
        T::kHasCodebook ? 16 : 1 << (T::kCoding == Coding::kLevels ? 7 : T::kCodeBits);
    const float scale = fabsf(Scale(run, row));
    return scale * kSpan + fabsf(Offset(run, row)) * (scale == 0 ? 4 : 1);
  }

  // The most that Scaled() holds for subnormal codes, if the row's exponent is 0.
  BALLAST_DEVICE float SubnormalPeak(int run, int row) const {
    float factor = fabsf(Scale(run, row));
    if constexpr (T::kHasSteps) {
      factor = fmaxf(factor * (1 + 0x1p-10F), fabsf(OfRow(BlockScale(), row)));  // It is rounded.
      if (T::kHasOffset) factor = fmaxf(factor, fabsf(OfRow(BlockOffset(), row)));
    }
    return factor * (1 << (kSubnormalBits - T::Shift(row)));
  }

  // What divides the rows' scales by their powers of two, and by what a code of 1 is worth.
  struct RowScales {
    // By a whole warp.
    BALLAST_DEVICE explicit RowScales(RowExponents of_rows) : exponents(of_rows) {
      if constexpr (kSubnormalCodes) {
        wide = __any_sync(kAllLanes, exponents.SayWide());
        unit = wide ? __float2half2_rn(1) : AsCodes(1);
        // Up to 2^25, which takes two F16s.
        const uint32_t both = exponents.Negated(T::kUnitBits - 15) +
                              (wide ? 0 : kSubnormalBits * kBothHalves - (T::Shift(1) << 16));
        const uint32_t half = both >> 1 & 0x001f001f;
        first = AsHalves(half << 10);
        second = AsHalves((both - half) << 10);
      } else if constexpr (kHalfScales) {
        first = AsHalves(exponents.Negated(T::kUnitBits - kCodeFactorBits) << 10);
      }
    }

    BALLAST_DEVICE half2 Apply(half2 scale) const {
      return kSubnormalCodes ? __hmul2(__hmul2(scale, first), second) : __hmul2(scale, first);
    }

    RowExponents exponents;
    bool wide = true;
    half2 unit = {};
    half2 first = {};
    half2 second = {};
  };

  // Scales and offsets for Fragment().
  struct HalfScales {
    half2 scale[T::kRuns];
    half2 offset[T::kRuns];
  };

  BALLAST_DEVICE HalfScales Scaled(const RowScales& rows) const {
    static_assert(!T::kHasOffset || (kSubnormalCodes && T::kZero == 0));
    static_assert((T::kZero & (T::kZero - 1)) == 0);
    HalfScales out;
#pragma unroll
    for (int run = 0; run < T::kRuns; ++run) {
      half2& scale = out.scale[run];
      if constexpr (!kHalfScales) {
        scale = __floats2half2_rn(Scale(run, 0) * rows.exponents.Inverse(0) * kCodeFactor,
                                  Scale(run, 1) * rows.exponents.Inverse(1) * kCodeFactor);
      } else if constexpr (T::kHasSteps) {
        scale = rows.Apply(AsHalves(block_scales_[0]));
        if constexpr (kHasFields) scale = __hmul2(scale, Field(run * T::kRunFields));
      } else {
        scale = rows.Apply(Field(run * T::kRunFields));
      }

      if constexpr (T::kHasOffset && T::kHasSteps) {
        // As in FieldsToHalves(), and times the unit.
        const uint32_t mins = ptx::MaskOr(scales_[0] >> (2 * run + 1) * T::kStepBits,
                                          ((1U << T::kStepBits) - 1) * kBothHalves, 0x64006400);
        const half2 as_codes =
            __hfma2(AsHalves(mins), rows.unit, __hmul2(rows.unit, __float2half2_rn(-1024)));
        out.offset[run] = __hmul2(rows.Apply(__hneg2(AsHalves(block_scales_[1]))), as_codes);
      } else if constexpr (T::kHasOffset) {
        out.offset[run] = __hmul2(Field(2 * run + 1), rows.Apply(rows.unit));
      } else if constexpr (kSubnormalCodes) {
        out.offset[run] = __hmul2(scale, __hneg2(AsCodes(T::kZero)));
      }
    }
    return out;
  }

  // A quad of both rows as the `a` of an F16 MMA. kNarrow is quicker, and not for a wide row tile.
  // A branch here would cost more than that saves, so a kernel has a loop of each kind.
  template <bool kNarrow>
  BALLAST_DEVICE void Fragment(int quad, const HalfScales& scales, const RowScales& rows,
                               uint32_t (&a)[4]) const {
    static_assert(kSubnormalCodes || !kNarrow);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      half2 codes;
      if constexpr (kNarrow) {
        codes = AsHalves(MaskedCodes(quad, row, i / 2, 0));
      } else if constexpr (kSubnormalCodes) {
        // CentredCodes() times the unit, exactly.
        const half2 zeros = AsHalves(kPowers + AsWord(AsCodes(T::kZero)));
        codes = __hfma2(AsHalves(MaskedCodes(quad, row, i / 2, PowerOf(row))),
                        Spread(rows.unit, row), Spread(__hmul2(rows.unit, __hneg2(zeros)), row));
      } else {
        codes = CentredCodes(quad, row, i / 2);
      }
      const half2 scale = Spread(scales.scale[RunOf(quad)], row);
      a[i] = AsWord(kNarrow || T::kHasOffset
                        ? __hfma2(codes, scale, Spread(scales.offset[RunOf(quad)], row))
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

  // What a scale is multiplied by at most. For E2M1 it is more: the scale itself, times
  // kCodeFactor, must fit in F16 too.
  static constexpr int kPeakCode = T::kCoding == Coding::kE4M3   ? 480
                                   : T::kCoding == Coding::kE2M1 ? 1 << 14
                                   : T::kCoding == Coding::kTernary
                                       ? 1
                                       : std::max(T::kZero, (1 << T::kValueBits) - 1 - T::kZero);

  static constexpr int kSubnormalBits = 24;  // F16's lowest bit is worth 2 to the minus this.

  // As in FieldsToHalves(): for both rows, and for one row in both halves.
  static constexpr uint32_t kPowers = 25 << 10 | (25 - T::Shift(1)) << 26;
  static BALLAST_DEVICE uint32_t PowerOf(int row) { return (25 - T::Shift(row)) * 0x04000400; }

  // The subnormals that this code is in the two rows.
  static BALLAST_DEVICE half2 AsCodes(uint32_t code) {
    return AsHalves(code | code << (16 + T::Shift(1)));
  }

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

  // Columns 2 * pair and 2 * pair + 1 of a quad, each times 2^T::Shift(row), under the high bytes
  // of `power`.
  BALLAST_DEVICE uint32_t MaskedCodes(int quad, int row, int pair, uint32_t power) const {
    const uint32_t word = Unmasked(quad, row);
    const uint32_t mask = (((1U << T::kValueBits) - 1) << T::Shift(row)) * kBothHalves;
    if (T::kValueBits == 8) return __byte_perm(word, power, pair == 0 ? 0x5250 : 0x5351);
    return power == 0 ? word >> 8 * pair & mask : ptx::MaskOr(word >> 8 * pair, mask, power);
  }

  // (code - Zero()) / kCodeFactor for columns 2 * pair and 2 * pair + 1 of a quad.
  BALLAST_DEVICE half2 CentredCodes(int quad, int row, int pair) const {
    if constexpr (T::kHasFloatCodes) {
      return AsHalves(codes_.Floats(quad, row, pair));
    } else {
      const uint32_t codes = MaskedCodes(quad, row, pair, PowerOf(row));
      if constexpr (T::kHasZeros) {
        const uint32_t zeros = (Zeros() & 0xffff) + (Zeros() >> 16 << (16 + T::Shift(1)));
        return __hsub2(AsHalves(codes), Spread(AsHalves(kPowers + zeros), row));
      } else {
        return __hsub2(AsHalves(codes),
                       AsHalves(PowerOf(row) + (T::kZero << T::Shift(row)) * kBothHalves));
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

// Calls body() with the kNarrow for Slab::Fragment(), as a std::bool_constant.
template <class F, class Body>
BALLAST_DEVICE void WithNarrowness(bool wide, Body body) {
  if constexpr (Slab<F>::kSubnormalCodes) {
    if (!wide) return body(std::true_type());
  }
  body(std::false_type());
}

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
