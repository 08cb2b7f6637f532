// Attention and its cache on the host.
//
// A task takes a tile of a HeadGroup's rows through the keys, a page at a time, keeping a running
// softmax. A page holds keys as [KV head][value][token] and values as [KV head][token][value], so
// that both products run along rows and need no horizontal sums. A Q8_0 page is decoded into
// that order.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "kernels/attention_math.h"
#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/multiply.h"
#include "kernels/cpu/simd.h"
#include "kernels/functions.h"
#include "kernels/quantized_cache.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int kTileRows = 32;
static_assert(kMaxHeadSize % kStripColumns == 0 && kPageTokens % kStripColumns == 0);

int64_t HeadOffset(int kv_head, int size) { return int64_t{kv_head} * kPageTokens * size; }

// Lives on its thread's stack, so that no task allocates.
class Tile {
 public:
  Tile(const Attention& op, const HeadGroup& group, int first_row)
      : op_(op),
        group_(group),
        first_row_(first_row),
        rows_(std::min(kTileRows, group.rows() - first_row)),
        sum_pitch_(RoundUp(op.value_size, kStripColumns)) {}

  void Solve() {
    for (int row = 0; row < rows_; ++row) {
      LoadFloats(op_.q, group_.QueryRow(first_row_ + row) * op_.head_size, op_.head_size,
                 &queries_[row * op_.head_size]);
      largest_[row] = -kInfinity;
      totals_[row] = 0;
    }
    std::fill_n(sums_, rows_ * sum_pitch_, 0.0F);

    const KeyRange range = group_.VisibleToAny(first_row_, rows_);
    for (int key = range.begin; key < range.end; key += kPageTokens) {
      const int count = std::min(kPageTokens, range.end - key);
      std::fill_n(scores_, rows_ * kPageTokens, 0.0F);
      Multiply(queries_, op_.head_size, rows_, Keys(key, count), op_.head_size, kPageTokens,
               scores_);
      for (int row = 0; row < rows_; ++row) Weigh(row, key);
      Multiply(scores_, kPageTokens, rows_, Values(key, count), count, sum_pitch_, sums_);
    }

    for (int row = 0; row < rows_; ++row) {
      ScaleSums(row, Normalizer(totals_[row] + SinkWeight(row)));
      StoreFloats(&sums_[row * sum_pitch_], op_.value_size, op_.out,
                  group_.QueryRow(first_row_ + row) * op_.value_size);
    }
  }

 private:
  bool Paged() const { return op_.layout == Attention::Layout::kPaged; }

  In InPage(int key, int64_t offset) const { return {group_.Page(key) + offset, op_.cache.dtype}; }

  // Value i of a page's token t goes to t * token_stride + i * value_stride. The rest is zeros.
  const float* Decoded(int first, int count, int64_t offset, int size, int token_stride,
                       int value_stride) {
    const uint8_t* head =
        group_.Page(first) + offset + group_.kv_head() * int64_t{q8::HeadBytes(size)};
    std::fill_n(panel_, kPageTokens * RoundUp(size, kStripColumns), 0.0F);
    for (int slot = 0; slot < count; ++slot) {
      for (int block = 0; block < size; block += q8::kBlock) {
        const uint8_t* codes = head + q8::CodeAt(size, slot, block);
        const float scale = LoadFloat(head + q8::ScaleAt(size, slot, block), DType::kF16, 0);
        float* values = &panel_[slot * token_stride + block * value_stride];
        for (int i = 0; i < q8::kBlock; ++i) {
          values[i * value_stride] = static_cast<float>(codes[i] - q8::kZero) * scale;
        }
      }
    }
    return panel_;
  }

  // [head_size, kPageTokens]. The scores of the columns from `count` on are never used.
  const float* Keys(int first, int count) {
    const int size = op_.head_size;
    if (KeyType(op_) == DType::kQ8_0) {
      return Decoded(first, count, op_.cache.key_offset, size, 1, kPageTokens);
    }
    if (Paged()) {
      return ViewFloats(InPage(first, op_.cache.key_offset), HeadOffset(group_.kv_head(), size),
                        int64_t{size} * kPageTokens, panel_);
    }
    if (count < kPageTokens) std::fill_n(panel_, size * kPageTokens, 0.0F);
    for (int key = 0; key < count; ++key) {
      float buffer[kMaxHeadSize];
      const float* row = ViewFloats(op_.k, group_.KeyRow(first + key) * size, size, buffer);
      for (int i = 0; i < size; ++i) panel_[i * kPageTokens + key] = row[i];
    }
    return panel_;
  }

  // [count, sum_pitch_].
  const float* Values(int first, int count) {
    const int size = op_.value_size;
    if (KeyType(op_) == DType::kQ8_0) {
      return Decoded(first, count, op_.cache.value_offset, size, sum_pitch_, 1);
    }
    const In source = Paged() ? InPage(first, op_.cache.value_offset) : op_.v;
    const auto start = [&](int key) {
      return Paged() ? HeadOffset(group_.kv_head(), size) + int64_t{key} * size
                     : group_.KeyRow(first + key) * size;
    };
    if (size == sum_pitch_ && op_.layout != Attention::Layout::kPacked) {
      return ViewFloats(source, start(0), int64_t{count} * size, panel_);
    }
    for (int key = 0; key < count; ++key) {
      float* row = &panel_[key * sum_pitch_];
      LoadFloats(source, start(key), size, row);
      std::fill(row + size, row + sum_pitch_, 0.0F);
    }
    return panel_;
  }

  // Turns a row's products into weights, relative to its largest score so far.
  void Weigh(int row, int first_key) {
    float* scores = &scores_[row * kPageTokens];
    const KeyRange visible = group_.VisibleTo(first_row_ + row);
    const int begin = std::clamp(visible.begin - first_key, 0, kPageTokens);
    const int end = std::clamp(visible.end - first_key, begin, kPageTokens);
    std::fill(scores, scores + begin, -kInfinity);
    std::fill(scores + end, scores + kPageTokens, -kInfinity);
    float scale = op_.scale;
    if (AdjustsScores(op_)) {
      const int64_t mask_offset = group_.MaskOffset(first_row_ + row);
      for (int i = begin; i < end; ++i) {
        scores[i] = AdjustScore(op_, scores[i], mask_offset, first_key + i);
      }
      scale = 1;
    }

    Vectorized([&, scores, scale] {
      const auto score = [=](int64_t i) { return scores[i]; };
      const float largest = std::max(largest_[row], Max(kPageTokens, score));
      const float pivot = Pivot(largest);
      if (largest > largest_[row]) {
        const float decay = Weight((largest_[row] - pivot) * scale);
        ScaleSums(row, decay);
        totals_[row] *= decay;
        largest_[row] = largest;
      }
      for (int i = 0; i < kPageTokens; ++i) scores[i] = Weight((scores[i] - pivot) * scale);
      totals_[row] += Sum(kPageTokens, score);
    });
  }

  float SinkWeight(int row) const {
    if (op_.sinks.data == nullptr || totals_[row] == 0) return 0;
    const float scale = AdjustsScores(op_) ? 1 : op_.scale;
    return Exp(group_.Sink(first_row_ + row) - largest_[row] * scale);
  }

  // Weights too small to matter become zero: arithmetic on subnormals is many times slower.
  static float Weight(float exponent) {
    constexpr float kLeastExponent = -64;
    return Exp(exponent < kLeastExponent ? -kInfinity : exponent);
  }

  void ScaleSums(int row, float factor) {
    float* sums = &sums_[row * sum_pitch_];
    for (int i = 0; i < sum_pitch_; ++i) sums[i] *= factor;
  }

  const Attention& op_;
  const HeadGroup group_;
  const int first_row_;
  const int rows_;
  const int sum_pitch_;

  alignas(64) float queries_[kTileRows * kMaxHeadSize];
  alignas(64) float panel_[kPageTokens * kMaxHeadSize];
  alignas(64) float scores_[kTileRows * kPageTokens];
  alignas(64) float sums_[kTileRows * kMaxHeadSize];
  float largest_[kTileRows];
  float totals_[kTileRows];
};

int64_t FirstSlot(const Attention& op, int64_t sequence) {
  const int group = op.heads / op.kv_heads;
  return op.layout == Attention::Layout::kDense
             ? sequence * CeilDiv(op.queries * group, kTileRows)
             : FirstTileSlot(sequence, op.query_starts[sequence], group, kTileRows);
}

int SequenceOf(const Attention& op, int64_t slot) {
  int64_t first = 0;
  for (int64_t end = op.sequences; end - first > 1;) {
    const int64_t middle = std::midpoint(first, end);
    (FirstSlot(op, middle) <= slot ? first : end) = middle;
  }
  return static_cast<int>(first);
}

void AppendQuantized(const float* values, int size, uint8_t* layer, int kv_head, int slot) {
  uint8_t* head = layer + kv_head * int64_t{q8::HeadBytes(size)};
  for (int block = 0; block < size; block += q8::kBlock) {
    float largest = 0;
    for (int i = 0; i < q8::kBlock; ++i) largest = q8::Larger(largest, std::abs(values[block + i]));
    const Half scale = q8::ScaleFor(largest);
    *reinterpret_cast<Half*>(head + q8::ScaleAt(size, slot, block)) = scale;
    for (int i = block; i < block + q8::kBlock; ++i) {
      head[q8::CodeAt(size, slot, i)] = q8::Encode(values[i], scale);
    }
  }
}

void AppendToken(const AppendToCache& op, int64_t token) {
  const int sequence = op.token_sequences[token];
  if (sequence < 0) return;
  const PagedCache& cache = op.cache;
  const int position = op.positions[token];
  const int slot = position % kPageTokens;
  auto* page = static_cast<uint8_t*>(
      cache.pages[sequence * cache.pages_per_sequence + position / kPageTokens]);
  for (int head = 0; head < op.kv_heads; ++head) {
    const int64_t row = token * op.kv_heads + head;
    float buffer[kMaxHeadSize];
    const float* key = ViewFloats(op.k, row * op.head_size, op.head_size, buffer);
    if (cache.dtype == DType::kQ8_0) {
      AppendQuantized(key, op.head_size, page + cache.key_offset, head, slot);
      AppendQuantized(ViewFloats(op.v, row * op.value_size, op.value_size, buffer), op.value_size,
                      page + cache.value_offset, head, slot);
      continue;
    }
    for (int64_t i = 0; i < op.head_size; ++i) {
      StoreFloat(page + cache.key_offset, cache.dtype,
                 HeadOffset(head, op.head_size) + i * kPageTokens + slot, key[i]);
    }
    StoreFloats(ViewFloats(op.v, row * op.value_size, op.value_size, buffer), op.value_size,
                {page + cache.value_offset, cache.dtype},
                HeadOffset(head, op.value_size) + int64_t{slot} * op.value_size);
  }
}

}  // namespace

template <>
void Run(const AppendToCache& op, ThreadPool& pool) {
  // A page's tokens share cache lines, so they are better left to one thread.
  pool.ParallelFor(op.tokens, kPageTokens, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) AppendToken(op, token);
  });
}

template <>
void Run(const Attention& op, ThreadPool& pool) {
  if (op.sequences == 0 || op.queries == 0 || op.heads == 0 || op.value_size == 0) return;
  const int64_t slots = FirstSlot(op, op.sequences);
  const int64_t grain = GrainFor(op.keys * (op.head_size + op.value_size));
  ForEachTask(op.kv_heads * slots, grain, op.part, pool, [&](int64_t task) {
    const int64_t slot = task % slots;
    const int sequence = SequenceOf(op, slot);
    const HeadGroup group(op, sequence, static_cast<int>(task / slots));
    const int64_t first_row = (slot - FirstSlot(op, sequence)) * kTileRows;
    if (first_row < group.rows()) Tile(op, group, static_cast<int>(first_row)).Solve();
  });
}

}  // namespace ballast::kernels::cpu
