// Attention over separate sets of keys can be merged, so a tile with many keys is split among
// blocks. Split s of n takes pages s, s + n, ... and leaves its result in scratch. The last block
// to finish merges them all, always in the same order.
#pragma once

#include "kernels/cuda/attention/work.cuh"

namespace ballast::kernels::cuda::attention {

inline constexpr int kSplitTileRows = 16;

// Four columns of one row's attention over some of the keys.
struct Partial {
  float4 sum = {};            // Of weighted values.
  float largest = -INFINITY;  // The score to which weights are relative.
  float total = 0;            // Of weights.
};

template <int kCount>
BALLAST_DEVICE Partial Merge(const Partial (&parts)[kCount], float exponent_scale) {
  Partial merged;
#pragma unroll
  for (const Partial& part : parts) merged.largest = fmaxf(merged.largest, part.largest);
  const float pivot = Pivot(merged.largest);
#pragma unroll
  for (const Partial& part : parts) {
    const float weight = ptx::Exp2((part.largest - pivot) * exponent_scale);
    merged.total += weight * part.total;
    merged.sum.x += weight * part.sum.x;
    merged.sum.y += weight * part.sum.y;
    merged.sum.z += weight * part.sum.z;
    merged.sum.w += weight * part.sum.w;
  }
  return merged;
}

// How many blocks share `keys` keys. A long sequence is split even on a full device, lest it finish
// long after its neighbours.
BALLAST_HOST_DEVICE int CountSplits(const Splitting& splitting, int keys) {
  constexpr int kMostPagesUnsplit = 64;
  const int pages = CeilDiv(keys, kPageTokens);
  const int wanted =
      std::max(std::min(splitting.to_fill_device, pages), CeilDiv(pages, kMostPagesUnsplit));
  return std::max(1, std::min(wanted, splitting.most));
}

// One block's part of a tile's keys: pages from first_key(), stride() apart, up to end_key().
class Split {
 public:
  BALLAST_DEVICE Split(const Work& work, const RowTile& tile)
      : work_(work),
        tile_(tile),
        keys_(tile.rows() > 0 ? tile.VisibleToAny() : KeyRange{}),
        splits_(CountSplits(work.splitting, keys_.end - keys_.begin)) {}

  BALLAST_DEVICE bool needed() const { return tile_.rows() > 0 && blockIdx.y < splits_; }
  BALLAST_DEVICE int first_key() const { return keys_.begin + blockIdx.y * kPageTokens; }
  BALLAST_DEVICE int end_key() const { return keys_.end; }
  BALLAST_DEVICE int stride() const { return splits_ * kPageTokens; }

  // Called by the whole block. `result(row, column)` is its Partial at a multiple of 4 columns.
  template <class Result>
  BALLAST_DEVICE void Finish(Result result) const {
    const Splitting& splitting = work_.splitting;
    ForEachQuad([&](int row, int quad) {
      const Partial partial = result(row, 4 * quad);
      if (splits_ == 1) return Store(row, quad, partial);
      const int64_t slot = ScratchRow(blockIdx.y, row);
      splitting.sums[slot * Quads() + quad] = partial.sum;
      if (quad == 0) splitting.statistics[slot] = {partial.largest, partial.total};
    });
    if (splits_ == 1) return;
    __syncthreads();
    const bool last = threadIdx.x == 0 && ptx::ArriveLast(&splitting.counters[blockIdx.x], splits_);
    if (__syncthreads_or(last) == 0) return;
    ForEachQuad([&](int row, int quad) { Store(row, quad, MergeSplits(row, quad)); });
  }

 private:
  BALLAST_DEVICE unsigned Quads() const { return CeilDiv(work_.op.value_size, 4); }

  template <class Body>
  BALLAST_DEVICE void ForEachQuad(Body body) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < tile_.rows() * Quads(); i += blockDim.x) {
      body(i / Quads(), i % Quads());
    }
  }

  BALLAST_DEVICE int64_t ScratchRow(int split, int row) const {
    return (blockIdx.x * gridDim.y + split) * work_.splitting.rows + row;
  }

  BALLAST_DEVICE Partial MergeSplits(int row, int quad) const {
    constexpr int kBatch = 16;  // Loads in flight together: their latency is most of the cost.
    Partial merged;
#pragma unroll 1
    for (int first = 0; first < splits_; first += kBatch) {
      Partial parts[1 + kBatch] = {merged};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t slot = ScratchRow(min(first + i, splits_ - 1), row);
        const float2 statistics = __ldcg(&work_.splitting.statistics[slot]);
        parts[1 + i] = {__ldcg(&work_.splitting.sums[slot * Quads() + quad]),
                        first + i < splits_ ? statistics.x : -INFINITY, statistics.y};
      }
      merged = Merge(parts, work_.exponent_scale);
    }
    return merged;
  }

  BALLAST_DEVICE void Store(int row, int quad, const Partial& whole) const {
    const Attention& op = work_.op;
    const float factor = Normalizer(whole.total);
    const float sums[] = {whole.sum.x, whole.sum.y, whole.sum.z, whole.sum.w};
    const int64_t offset = tile_.QueryRow(row) * op.value_size;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 4 * quad + i;
      if (column < op.value_size) {
        StoreFloat(op.out.data, op.out.dtype, offset + column, sums[i] * factor);
      }
    }
  }

  const Work& work_;
  const RowTile& tile_;
  KeyRange keys_;
  int splits_;
};

}  // namespace ballast::kernels::cuda::attention
