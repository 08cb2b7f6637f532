// The online softmax of a warp's 16 rows, on the tensor cores' fragments, and its two products by
// mma.sync.
//
// mma.sync and wgmma agree on where results land. Of an array of scores or sums, lane (g, t) holds
// at index i:
//
//   row      g + 8 * (i / 2 % 2)
//   column   8 * (i / 4) + 2t + i % 2
//
// Two neighbouring groups of 8 scores are also laid out as one left operand, so the weights go from
// the first product to the second without leaving their registers.
#pragma once

#include "kernels/cuda/attention/tile.cuh"

namespace ballast::kernels::cuda::attention {

inline constexpr int kWarpRows = 16;
inline constexpr int kStep = 16;  // Of a product along its inner dimension.

// Weights are at most 1, which would waste half of F16's exponents; they are scaled by 2^this.
template <class T>
inline constexpr float kHeadroomOf = std::is_same_v<T, Half> ? 14 : 0;

BALLAST_DEVICE constexpr int HalfOf(int index) { return index / 2 % 2; }
BALLAST_DEVICE constexpr int ColumnOf(int index) { return index / 4 * 8 + index % 2; }
BALLAST_DEVICE int LaneRow() { return Lane() / 4; }
BALLAST_DEVICE int LaneColumn() { return threadIdx.x % 4 * 2; }

// For kKeys keys at a time. Each lane follows two rows, together with the rest of its quad.
template <class T, int kSize, int kKeys>
class OnlineSoftmax {
 public:
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / kStep][4];
  using Sums = float[kSize / 2];

  static constexpr float kHeadroom = kHeadroomOf<T>;

  BALLAST_DEVICE OnlineSoftmax(const Work& work, const RowTile& tile, int first_row)
      : work_(work),
        tile_(tile),
        row_(first_row + LaneRow()),
        visible_{tile.VisibleTo(row_), tile.VisibleTo(row_ + 8)} {}

  // Applies the scale, the soft cap and the mask, if the work asks for it.
  BALLAST_DEVICE void Adjust(Scores& scores, int first_key) const {
    if (!work_.adjusts_scores) return;
    const Attention& op = work_.op;
#pragma unroll
    for (float& score : scores) score *= op.scale;
    if (op.soft_cap > 0) {
#pragma unroll
      for (float& score : scores) score = op.soft_cap * tanhf(score * (1 / op.soft_cap));
    }
    if (op.mask.data == nullptr) return;
    if (op.mask.dtype == DType::kBool) return ApplyMask<uint8_t>(scores, first_key);
    WithFloatType(op.mask.dtype, [&]<class Mask>(Mask) { ApplyMask<Mask>(scores, first_key); });
  }

  // Turns scores into weights, relative to the largest score so far. Rescale() must follow before
  // they are added to the sums.
  BALLAST_DEVICE void Weigh(Scores& scores, int first_key) {
    HideInvisible(scores, first_key);
    float largest[2] = {largest_[0], largest_[1]};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) largest[HalfOf(i)] = fmaxf(largest[HalfOf(i)], scores[i]);
    float pivots[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = fmaxf(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 1));
      largest[half] = fmaxf(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 2));
      pivots[half] = Pivot(largest[half]);
      decay_[half] = ptx::Exp2((largest_[half] - pivots[half]) * work_.exponent_scale);
      largest_[half] = largest[half];
      totals_[half] *= decay_[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = ptx::Exp2(fmaf(scores[i] - pivots[HalfOf(i)], work_.exponent_scale, kHeadroom));
      totals_[HalfOf(i)] += scores[i];
    }
  }

  BALLAST_DEVICE void Rescale(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) sums[i] *= decay_[HalfOf(i)];
  }

  static BALLAST_DEVICE void Round(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights[i / 4][i % 4] = ptx::RoundPair<T>(scores[2 * i], scores[2 * i + 1]);
    }
  }

  BALLAST_DEVICE float Largest(int half) const { return largest_[half]; }

  // Called by the whole warp.
  BALLAST_DEVICE float Total(int half) const {
    const float pair = totals_[half] + __shfl_xor_sync(kAllLanes, totals_[half], 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }

  // Writes the output, once every key has been seen.
  BALLAST_DEVICE void Store(const Sums& sums) const {
    const Attention& op = work_.op;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + 8 * half;
      const float factor = tile_.Factor(row, largest_[half], Total(half), kHeadroom);
      const int columns = row < tile_.rows() ? op.value_size : 0;
      const int64_t offset = tile_.QueryRow(row) * op.value_size;
      WithFloatType(op.out.dtype, [&]<class Target>(Target) {
        StoreRow(sums + 2 * half, factor, columns, static_cast<Target*>(op.out.data) + offset);
      });
    }
  }

 private:
  // It has no branches, so that its loads overlap. A key past the end reads the last one's value.
  template <class Mask>
  BALLAST_DEVICE void ApplyMask(Scores& scores, int first_key) const {
    const auto* mask = static_cast<const Mask*>(work_.op.mask.data);
    const Mask* rows[2] = {mask + tile_.MaskOffset(row_), mask + tile_.MaskOffset(row_ + 8)};
    const int last = max(visible_[1].end - 1, 0);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int key = min(first_key + LaneColumn() + ColumnOf(i), last);
      const Mask value = rows[HalfOf(i)][key * work_.op.mask_strides[3]];
      if constexpr (std::is_same_v<Mask, uint8_t>) {
        if (value == 0) scores[i] = -INFINITY;
      } else {
        scores[i] += static_cast<float>(value);
      }
    }
  }

  // Neighbouring lanes swap pairs of 16-bit values, so that a quad writes whole sectors.
  template <class Target>
  static BALLAST_DEVICE void StoreRow(const float* sums, float factor, int columns, Target* row) {
    const bool odd = Lane() % 2 != 0;
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 8) {
      const float2 first = {sums[i] * factor, sums[i + 1] * factor};
      const float2 second = {sums[i + 4] * factor, sums[i + 5] * factor};
      const int column = ColumnOf(i) + LaneColumn();
      if constexpr (std::is_same_v<Target, float>) {
        if (column < columns) *reinterpret_cast<float2*>(row + column) = first;
        if (column + 8 < columns) *reinterpret_cast<float2*>(row + column + 8) = second;
      } else {
        const uint32_t low = ptx::RoundPair<Target>(first.x, first.y);
        const uint32_t high = ptx::RoundPair<Target>(second.x, second.y);
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        const int start = column + (odd ? 6 : 0);
        if (start < columns)
          *reinterpret_cast<uint2*>(row + start) = {odd ? other : low, odd ? high : other};
      }
    }
  }

  BALLAST_DEVICE void HideInvisible(Scores& scores, int first_key) const {
    const bool whole = first_key >= visible_[1].begin && first_key + kKeys <= visible_[0].end;
    if (__all_sync(kAllLanes, whole)) return;
    const int key = first_key + LaneColumn();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const KeyRange& range = visible_[HalfOf(i)];
      if (ColumnOf(i) < range.begin - key || ColumnOf(i) >= range.end - key) scores[i] = -INFINITY;
    }
  }

  const Work& work_;
  const RowTile& tile_;
  int row_;
  KeyRange visible_[2];
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  // This lane's share.
  float decay_[2] = {};   // By which the last Weigh() devalued what came before it.
};

template <int kCount>
BALLAST_DEVICE auto& Fragment(float (&values)[kCount], int index) {
  return reinterpret_cast<float (&)[4]>(values[4 * index]);
}

// scores = 16 queries times kKeys keys, by their first kUsed values. Tiles start on 1 KiB
// boundaries.
template <class T, int kSize, int kKeys, int kUsed = kSize>
BALLAST_DEVICE void MultiplyKeys(uint32_t queries, uint32_t keys, float (&scores)[kKeys / 2]) {
  const unsigned lane = Lane();
  queries += TileOffset(kSize, lane % 16, lane / 16);
  keys += TileOffset(kSize, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) scores[i] = 0;
#pragma unroll
  for (int step = 0; step < kUsed / kStep; ++step) {
    uint32_t q[4];
    ptx::LoadMatrices(q, AtStep(queries, step));
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      uint32_t k[4];
      ptx::LoadMatrices(k, AtStep(keys, step) + TileBytes(16 * i, kSize));
      ptx::Mma<T>(Fragment(scores, 2 * i), q, k[0], k[1]);
      ptx::Mma<T>(Fragment(scores, 2 * i + 1), q, k[2], k[3]);
    }
  }
}

// sums += weights times kKeys values.
template <class T, int kSize, int kKeys, int kUsed = kSize>
BALLAST_DEVICE void MultiplyValues(const uint32_t (&weights)[kKeys / kStep][4], uint32_t values,
                                   float (&sums)[kUsed / 2]) {
  const unsigned lane = Lane();
  values += TileOffset(kSize, lane % 16, lane / 16);
#pragma unroll
  for (int step = 0; step < kKeys / kStep; ++step) {
#pragma unroll
    for (int i = 0; i < kUsed / 16; ++i) {
      uint32_t v[4];
      ptx::LoadMatrices</*kTranspose=*/true>(v, AtStep(values, i) + TileBytes(kStep * step, kSize));
      ptx::Mma<T>(Fragment(sums, 2 * i), weights[step], v[0], v[1]);
      ptx::Mma<T>(Fragment(sums, 2 * i + 1), weights[step], v[2], v[3]);
    }
  }
}

}  // namespace ballast::kernels::cuda::attention
