// The parts of attention's definition that do not depend on how a device shares out the work.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/common.h"
#include "kernels/float16.h"
#include "kernels/ops.h"

namespace ballast::kernels {

struct KeyRange {
  int begin;
  int end;
};

inline DType KeyType(const Attention& op) {
  return op.layout == Attention::Layout::kPaged ? op.cache.dtype : op.k.dtype;
}

// One sequence of an op, as one KV head sees it. The heads that share a KV head read the same keys,
// so their queries form one matrix, whose row r is query r / group of head r % group.
class HeadGroup {
 public:
  HeadGroup() = default;

  BALLAST_HOST_DEVICE HeadGroup(const Attention& op, int sequence, int kv_head)
      : op_(&op),
        sequence_(sequence),
        kv_head_(kv_head),
        group_(op.heads / op.kv_heads),
        queries_(static_cast<int>(op.queries)),
        keys_(static_cast<int>(op.keys)) {
    if (op.layout == Attention::Layout::kDense) {
      first_query_row_ = (int64_t{sequence} * op.heads + kv_head * group_) * queries_;
      head_stride_ = queries_;
      return;
    }
    query_start_ = op.query_starts[sequence];
    key_start_ = op.key_starts[sequence];
    queries_ = op.query_starts[sequence + 1] - query_start_;
    // The totals of a paged op may wrap.
    keys_ = static_cast<int>(static_cast<uint32_t>(op.key_starts[sequence + 1]) - key_start_);
    first_query_row_ = int64_t{query_start_} * op.heads + kv_head * group_;
    query_stride_ = op.heads;
  }

  BALLAST_HOST_DEVICE int kv_head() const { return kv_head_; }
  BALLAST_HOST_DEVICE int query_start() const { return query_start_; }
  BALLAST_HOST_DEVICE int queries() const { return queries_; }
  BALLAST_HOST_DEVICE int rows() const { return queries_ * group_; }

  // Which row of q and of the output this is.
  BALLAST_HOST_DEVICE int64_t QueryRow(unsigned row) const {
    return first_query_row_ + int64_t{Query(row)} * query_stride_ +
           int64_t{Member(row)} * head_stride_;
  }

  // Which row of k and of v this key is, unless they are paged.
  BALLAST_HOST_DEVICE int64_t KeyRow(int key) const {
    return op_->layout == Attention::Layout::kDense
               ? (int64_t{sequence_} * op_->kv_heads + kv_head_) * keys_ + key
               : int64_t{key_start_ + key} * op_->kv_heads + kv_head_;
  }

  BALLAST_HOST_DEVICE const uint8_t* Page(int key) const {
    const PagedCache& cache = op_->cache;
    return static_cast<const uint8_t*>(
        cache.pages[sequence_ * cache.pages_per_sequence + key / kPageTokens]);
  }

  BALLAST_HOST_DEVICE int64_t MaskOffset(unsigned row) const {
    const auto& strides = op_->mask_strides;
    return sequence_ * strides[0] + (kv_head_ * group_ + Member(row)) * strides[1] +
           Query(row) * strides[2];
  }

  // The logit of the row's sink. The op has sinks.
  BALLAST_HOST_DEVICE float Sink(unsigned row) const {
    return LoadFloat(op_->sinks.data, op_->sinks.dtype, kv_head_ * group_ + Member(row));
  }

  // What the sequence's length, the causal mask and the window leave. Neither end ever falls from
  // one row to the next.
  BALLAST_HOST_DEVICE KeyRange VisibleTo(unsigned row) const {
    const bool windowed = op_->window > 0 && op_->window < kMaxSequenceRows;
    const int window = static_cast<int>(windowed ? op_->window : kMaxSequenceRows);
    const int position = Query(row) + keys_ - queries_;
    const int end = std::min(keys_, position + (op_->causal ? 1 : window));
    return {std::max(0, position - window + 1), std::max(0, end)};
  }

  // Covers what any of these rows sees, from the start of a page.
  BALLAST_HOST_DEVICE KeyRange VisibleToAny(int first_row, int rows) const {
    return {VisibleTo(first_row).begin / kPageTokens * kPageTokens,
            VisibleTo(first_row + rows - 1).end};
  }

 private:
  BALLAST_HOST_DEVICE int Query(unsigned row) const { return static_cast<int>(row / group_); }
  BALLAST_HOST_DEVICE int Member(unsigned row) const { return static_cast<int>(row % group_); }

  const Attention* op_ = nullptr;
  int sequence_ = 0;
  int kv_head_ = 0;
  int group_ = 0;
  int queries_ = 0;
  int keys_ = 0;
  int query_start_ = 0;
  int key_start_ = 0;
  int64_t first_query_row_ = 0;
  int query_stride_ = 1;
  int head_stride_ = 1;
};

// Numbers the tiles of `tile_rows` rows in a ragged batch with no prefix sum: each sequence gets a
// spare slot, which leaves room for its last, partial tile.
BALLAST_HOST_DEVICE int64_t FirstTileSlot(int64_t sequence, int64_t query_start, int group,
                                          int tile_rows) {
  return query_start * group / tile_rows + sequence;
}

// If not, scores can stay raw products, and the scale joins the exponent for free.
BALLAST_HOST_DEVICE bool AdjustsScores(const Attention& op) {
  return op.mask.data != nullptr || op.soft_cap > 0 || !(op.scale > 0);
}

// cap(scale * product) + mask, for a key of the sequence.
BALLAST_HOST_DEVICE float AdjustScore(const Attention& op, float product, int64_t mask_offset,
                                      int key) {
  float score = product * op.scale;
  if (op.soft_cap > 0) score = op.soft_cap * tanhf(score * (1 / op.soft_cap));
  if (op.mask.data == nullptr) return score;
  const int64_t index = mask_offset + key * op.mask_strides[3];
  if (op.mask.dtype != DType::kBool) return score + LoadFloat(op.mask.data, op.mask.dtype, index);
  return static_cast<const uint8_t*>(op.mask.data)[index] != 0 ? score : -INFINITY;
}

// What is subtracted from a row's scores. Not -inf, which would make NaN of hidden keys.
BALLAST_HOST_DEVICE float Pivot(float largest_score) {
  return largest_score == -INFINITY ? 0 : largest_score;
}

// What turns a row's weighted sum into its output. A row that saw no key gives zeros.
BALLAST_HOST_DEVICE float Normalizer(float total_weight) {
  return total_weight == 0 ? 0 : 1 / total_weight;
}

}  // namespace ballast::kernels
