// Attention over separate sets of keys can be merged, so a tile with many keys is split among
// blocks. Split s of n takes pages s, s + n, ... and leaves its result in scratch. The last block
// to finish merges them all, always in the same order.
#pragma once

#include "kernels/cuda/attention/work.cuh"

namespace ballast::kernels::cuda::attention {

inline constexpr int kSplitTileRows = 16;
inline constexpr int kMergedTogether = 16;  // Splits, whose loads are in flight at once.

// Four columns of one row's attention over some of the keys.
struct Partial {
  float4 sum = {};            // Of weighted values.
  float largest = -INFINITY;  // The score to which weights are relative.
  float total = 0;            // Of weights.
};

// A warp's Partials of one row, in scratch.
struct alignas(32) SplitRecord {
  static constexpr int kColumns = 4 * kWarpSize;

  float4 sums[kWarpSize];
  float2 statistics;  // The largest and the total.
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

// How many blocks share `keys` keys. A second page costs a block less than a second trip costs the
// merge. A long sequence is split even on a full device, lest it finish long after its neighbours.
BALLAST_HOST_DEVICE int CountSplits(const Splitting& splitting, int keys) {
  constexpr int kMostPagesUnsplit = 64;
  const int pages = CeilDiv(keys, kPageTokens);
  const int useful = pages <= 2 * kMergedTogether ? std::min(pages, int{kMergedTogether}) : pages;
  const int wanted =
      std::max(std::min(splitting.to_fill_device, useful), CeilDiv(pages, kMostPagesUnsplit));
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

  // Called by the whole block. `result(row, column)` is its Partial at a multiple of 4 columns, in
  // which the largest score has the weight 2^headroom.
  template <class Result>
  BALLAST_DEVICE void Finish(float headroom, Result result) const {
    ForEachQuad([&](int row, int column, SplitRecord* records) {
      const Partial partial = result(row, column);
      if (splits_ == 1) return Store(row, column, partial, headroom);
      records[blockIdx.y].sums[Lane()] = partial.sum;
      if (Lane() == 0) records[blockIdx.y].statistics = {partial.largest, partial.total};
    });
    if (splits_ == 1) return;
    __syncthreads();
    uint32_t* counter = &work_.splitting.counters[blockIdx.x];
    if (__syncthreads_or(threadIdx.x == 0 && ptx::ArriveLast(counter, splits_)) == 0) return;
    ForEachQuad([&](int row, int column, const SplitRecord* records) {
      Store(row, column, MergeSplits(records), headroom);
    });
  }

  // Likewise, once each warp has left its own sums and statistics in `shared`.
  template <int kWarps, class Shared>
  BALLAST_DEVICE void FinishWarps(float headroom, const Shared& shared) const {
    __syncthreads();
    Finish(headroom, [&](int row, int column) {
      Partial parts[kWarps];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const float2 statistics = shared.statistics[i][row];
        parts[i] = {*reinterpret_cast<const float4*>(&shared.warps[i].sums[row][column]),
                    statistics.x, statistics.y};
      }
      return Merge(parts, work_.exponent_scale);
    });
  }

 private:
  // A warp takes a row, and a lane four columns, for which `body` gets the record of every split.
  template <class Body>
  BALLAST_DEVICE void ForEachQuad(Body body) const {
    const int size = work_.op.value_size;
#pragma unroll 1
    for (int row = threadIdx.x / kWarpSize; row < tile_.rows(); row += blockDim.x / kWarpSize) {
      unsigned record = blockIdx.x * work_.splitting.block_records +
                        row * CeilDiv<unsigned>(size, SplitRecord::kColumns);
#pragma unroll 1
      for (int column = 4 * Lane(); column < size; column += SplitRecord::kColumns, ++record) {
        body(row, column, work_.splitting.records + record * gridDim.y);
      }
    }
  }

  BALLAST_DEVICE Partial MergeSplits(const SplitRecord* records) const {
    constexpr int kBatch = kMergedTogether;
    Partial merged;
#pragma unroll 1
    for (int left = splits_; left > 0; left -= kBatch, records += kBatch) {
      Partial parts[1 + kBatch] = {merged};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i >= left) continue;
        const float2 statistics = __ldcg(&records[i].statistics);
        parts[1 + i] = {__ldcg(&records[i].sums[Lane()]), statistics.x, statistics.y};
      }
      merged = Merge(parts, work_.exponent_scale);
    }
    return merged;
  }

  BALLAST_DEVICE void Store(int row, int column, const Partial& whole, float headroom) const {
    const Attention& op = work_.op;
    const float factor = tile_.Factor(row, whole.largest, whole.total, headroom);
    const float4& sum = whole.sum;
    const float values[] = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    WithFloatType(op.out.dtype, [&]<class Target>(Target) {
      Target* out =
          static_cast<Target*>(op.out.data) + tile_.QueryRow(row) * op.value_size + column;
      if (op.value_size % 4 == 0) {
        StorePair(out, values[0], values[1]);
        StorePair(out + 2, values[2], values[3]);
        return;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i < op.value_size) out[i] = Target(values[i]);
      }
    });
  }

  const Work& work_;
  const RowTile& tile_;
  KeyRange keys_;
  int splits_;
};

}  // namespace ballast::kernels::cuda::attention
