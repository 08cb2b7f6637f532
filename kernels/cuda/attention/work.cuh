// How an Attention op is divided among blocks, and where a block finds its operands.
//
// A block takes a tile of a HeadGroup's rows. Lengths are known only on the device: the host
// launches enough blocks for the worst case, and those that find no rows return.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention_math.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/parts.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/ops.h"
#include "kernels/quantized_cache.h"

namespace ballast::kernels::cuda::attention {

using Layout = Attention::Layout;

inline constexpr float kLog2E = 1.4426950408889634F;

BALLAST_DEVICE unsigned Lane() { return threadIdx.x % kWarpSize; }

// Stands for a Q8_0 cache where a kernel takes the type of its keys. It is multiplied as F16.
struct Quantized {};

template <class Stored>
inline constexpr bool kIsQuantized = std::is_same_v<Stored, Quantized>;
template <class Stored>
using Multiplied = std::conditional_t<kIsQuantized<Stored>, Half, Stored>;

struct SplitRecord;

// How the pages of a tile's keys are dealt out, in turn, to several blocks. See split.cuh.
struct Splitting {
  int to_fill_device = 1;
  int most = 1;           // The grid's second dimension.
  int block_records = 0;  // That a block writes at most.
  SplitRecord* records = nullptr;
  uint32_t* counters = nullptr;
};

// One launch's share of an op: the sequences that have from least_queries to most_queries queries.
struct Work {
  Attention op;
  int least_queries = 0;
  int most_queries = 0;
  int group = 0;
  int64_t tiles = 0;           // For each KV head.
  int tiles_per_sequence = 0;  // If zero, sequences have only as many as they need, or one more.
  bool reads_tiles = false;    // From pages that hold them ready made. See tile.cuh.
  bool adjusts_scores = false;
  float exponent_scale = 0;  // A key's weight is 2^(exponent_scale * score).
  Splitting splitting;

  int64_t Blocks() const { return tiles * op.kv_heads; }
};

// Keys that lie in one page, if there are pages. Quantized ones are given by their head's start.
struct KeyRun {
  const uint8_t* k;
  const uint8_t* v;
  int count;  // To the end of all that are wanted, which may be further than the run goes.
};

// Which row of a page's keys or values a token is, unless they are tiled.
BALLAST_DEVICE int64_t PageRow(int kv_head, int token) {
  return int64_t{kv_head} * kPageTokens + token;
}

// Values from one key's row of `size` values to the next key's.
BALLAST_DEVICE int64_t KeyStride(const Attention& op, int size) {
  return op.layout == Layout::kPacked ? int64_t{op.kv_heads} * size : size;
}

// Two neighbouring values of the output, at an even index.
template <class Target>
BALLAST_DEVICE void StorePair(Target* target, float first, float second) {
  if constexpr (std::is_same_v<Target, float>) {
    *reinterpret_cast<float2*>(target) = {first, second};
  } else {
    *reinterpret_cast<uint32_t*>(target) = ptx::RoundPair<Target>(first, second);
  }
}

// One block's rows. A row past the last stands for the last, so that it is safe to read.
class RowTile {
 public:
  // Called by whole warps. Only a packed op's lengths can come from the kernel before, so the
  // caller still has to await that.
  BALLAST_DEVICE RowTile(const Work& work, int tile_rows) : work_(work) {
    if (work.op.layout == Layout::kPacked) AwaitPredecessor();
    // Last tiles first: under a causal mask they take the longest.
    const unsigned block = BlockOfWhole(work.op.part);
    const int slot = static_cast<int>(work.tiles - 1 - block / work.op.kv_heads);
    const bool even = work.tiles_per_sequence > 0;
    const int sequence = even ? slot / work.tiles_per_sequence : FindSequence(slot, tile_rows);
    group_ = HeadGroup(work.op, sequence, static_cast<int>(block % work.op.kv_heads));
    const int64_t first_slot =
        even ? sequence * work.tiles_per_sequence
             : FirstTileSlot(sequence, group_.query_start(), work.group, tile_rows);
    const int64_t first_row = (slot - first_slot) * tile_rows;
    if (group_.queries() >= work.least_queries && group_.queries() <= work.most_queries &&
        first_row < group_.rows()) {
      first_row_ = static_cast<int>(first_row);
      rows_ = min(tile_rows, group_.rows() - first_row_);
    }
  }

  BALLAST_DEVICE int rows() const { return rows_; }
  BALLAST_DEVICE int64_t QueryRow(int row) const { return group_.QueryRow(InGroup(row)); }
  BALLAST_DEVICE int64_t MaskOffset(int row) const { return group_.MaskOffset(InGroup(row)); }
  BALLAST_DEVICE KeyRange VisibleTo(int row) const { return group_.VisibleTo(InGroup(row)); }
  BALLAST_DEVICE KeyRange VisibleToAny() const { return group_.VisibleToAny(first_row_, rows_); }

  // What turns a row's sums into its output, if its largest score has the weight 2^headroom.
  BALLAST_DEVICE float Factor(int row, float largest, float total, float headroom) const {
    if (work_.op.sinks.data != nullptr && total != 0) {
      const float scale = work_.adjusts_scores ? 1 : work_.op.scale;
      total += ptx::Exp2((group_.Sink(InGroup(row)) - largest * scale) * kLog2E + headroom);
    }
    return Normalizer(total);
  }

  // The keys from `first` to `end`, if there are any.
  template <class T>
  BALLAST_DEVICE KeyRun KeysFrom(int first, int end) const {
    const Attention& op = work_.op;
    const auto at = [](const void* base, int64_t values) {
      return static_cast<const uint8_t*>(base) + values * sizeof(T);
    };
    // An empty run still points into global memory, as even a copy of no bytes requires.
    if (first >= end) return {at(op.q.data, 0), at(op.q.data, 0), 0};
    const int count = end - first;
    if constexpr (kIsQuantized<T>) {
      const uint8_t* page = group_.Page(first);
      const int64_t head = group_.kv_head();
      return {page + op.cache.key_offset + head * q8::HeadBytes(op.head_size),
              page + op.cache.value_offset + head * q8::HeadBytes(op.value_size), count};
    }
    if (op.layout == Layout::kPaged) {
      const uint8_t* page = group_.Page(first);
      const int64_t row = PageRow(group_.kv_head(), first % kPageTokens);
      return {at(page + op.cache.key_offset, row * op.head_size),
              at(page + op.cache.value_offset, row * op.value_size), count};
    }
    const int64_t row = group_.KeyRow(first);
    return {at(op.k.data, row * op.head_size), at(op.v.data, row * op.value_size), count};
  }

 private:
  BALLAST_DEVICE unsigned InGroup(int row) const { return first_row_ + min(row, rows_ - 1); }

  // The last sequence that starts at or before `slot`: a search with a probe for each lane.
  BALLAST_DEVICE int FindSequence(int slot, int tile_rows) const {
    int first = 0;
    for (int count = static_cast<int>(work_.op.sequences); count > 1;) {
      const int step = CeilDiv(count, kWarpSize);
      const int probe = first + static_cast<int>(Lane()) * step;
      const bool started =
          probe - first < count &&
          FirstTileSlot(probe, work_.op.query_starts[probe], work_.group, tile_rows) <= slot;
      const int skipped = (__popc(__ballot_sync(kAllLanes, started)) - 1) * step;
      first += skipped;
      count = min(step, count - skipped);
    }
    return first;
  }

  const Work& work_;
  HeadGroup group_;
  int first_row_ = 0;
  int rows_ = 0;
};

}  // namespace ballast::kernels::cuda::attention
