// The heads of new tokens on their way into attention: an RMS norm or none, and then RoPE.
//
// A thread has one chunk of one head, and a head takes a power of two of neighbouring lanes. They
// trade the values that RoPE pairs by shuffles. A block works a token's angles out once, for all of
// its heads.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/fused_ops.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda::attention {

using Chunk = Values<kChunkValues>;

struct NewHeads {
  static constexpr int kMostSize = kWarpSize * kChunkValues;
  enum Kind { kQueries, kKeys, kValues };

  struct Source {
    In x;
    int heads = 0;
    int size = 0;
    In norm_weight;  // Optional.
    float epsilon = 0;
  };

  // Each of these gives nothing unless heads, and the runs of columns that RoPE pairs, are whole
  // chunks. Queries and keys must also turn alike.
  static std::optional<NewHeads> Of(const AppendToCache& op) {
    const int size = std::max(op.head_size, op.value_size);
    if ((op.head_size | op.value_size) % kChunkValues != 0 || size > kMostSize) return std::nullopt;
    return NewHeads{
        .of = {{}, {op.k, op.kv_heads, op.head_size}, {op.v, op.kv_heads, op.value_size}},
        .lane_bits = static_cast<int>(std::bit_width((size - 1U) / kChunkValues))};
  }

  static std::optional<NewHeads> Of(const RotateAndAppend& op) {
    const auto settings = [](const Rope& rope) {
      return std::tie(rope.tokens, rope.head_size, rope.rotary_size, rope.split_halves, rope.base,
                      rope.frequency_scale, rope.amplitude, rope.positions.data, rope.factors.data,
                      rope.frequencies.data);
    };
    const auto source = [](const Rope& rope, const std::optional<Normalize>& norm) {
      const Normalize first = norm.value_or(Normalize{.x = rope.x});
      return Source{first.x, static_cast<int>(rope.heads), static_cast<int>(rope.head_size),
                    first.weight, first.epsilon};
    };
    std::optional<NewHeads> heads = Of(op.append);
    if (!heads || (op.queries && settings(*op.queries) != settings(op.keys)) ||
        op.keys.rotary_size % (op.keys.split_halves ? 2 * kChunkValues : kChunkValues) != 0) {
      return std::nullopt;
    }
    if (op.queries) heads->of[kQueries] = source(*op.queries, op.query_norm);
    heads->of[kKeys] = source(op.keys, op.key_norm);
    heads->normalizes = op.query_norm || op.key_norm;
    heads->rope = op.keys;
    heads->angles = RopeAngles(op.keys);
    return heads;
  }

  Source of[3];   // By Kind.
  int lane_bits;  // A head has 2^this lanes.
  bool normalizes = false;
  Rope rope;  // Only its settings and its positions count. It may rotate nothing.
  RopeAngles angles;
};

// A thread's pair of columns, for a table of what RoPE does to each column of one token.
class PairAngle {
 public:
  BALLAST_DEVICE PairAngle(const NewHeads& heads, int pair)
      : rope_(heads.rope), pair_(pair), frequency_(Exists() ? heads.angles.Frequency(pair) : 0) {}

  // This reads the positions and the tables.
  BALLAST_DEVICE void Write(int64_t token, Turn* table) const {
    if (!Exists()) return;
    const auto position = static_cast<double>(LoadInteger(rope_.positions, token));
    const Rotation rotation(position * RopeAngles::ApplyTables(rope_, pair_, frequency_),
                            rope_.amplitude);
    const Pair columns = RotatedPair(rope_, pair_);
    table[columns.first] = rotation.OfFirst();
    table[columns.second] = rotation.OfSecond();
  }

 private:
  BALLAST_DEVICE bool Exists() const { return pair_ < rope_.rotary_size / 2; }

  const Rope& rope_;
  int pair_;
  double frequency_;
};

class HeadChunk {
 public:
  // Of that row of a source, if `present`. Otherwise, and past the head's end, it is zeros.
  BALLAST_DEVICE HeadChunk(const NewHeads& heads, NewHeads::Kind kind, int64_t row, int chunk,
                           bool present)
      : heads_(heads),
        source_(heads.of[kind]),
        column_(chunk * kChunkValues),
        index_(row * source_.size + column_),
        present_(present && column_ < source_.size),
        rotates_(kind != NewHeads::kValues && column_ < heads.rope.rotary_size) {}

  BALLAST_DEVICE bool present() const { return present_; }
  BALLAST_DEVICE int64_t index() const { return index_; }  // Within its source.

  BALLAST_DEVICE void FetchWeight() {
    if (HasNorm()) weight_.Fetch(source_.norm_weight, column_);
  }

  BALLAST_DEVICE void Fetch() {
    if (present_) x_.Fetch(source_.x, index_);
  }

  // Called by whole warps, after both of those.
  BALLAST_DEVICE Chunk Finish(const Turn* table) const {
    Chunk own = x_.Widen(source_.x.dtype);
    if (heads_.normalizes) Normalize(own);

    Chunk other = Packet<kChunkValues>::Each([&](int i) { return own.at[i ^ 1]; });
    if (heads_.rope.split_halves) {
      const int half = static_cast<int>(heads_.rope.rotary_size) / 2;
      const int lane = Lane() + (column_ < half ? half : -half) / kChunkValues;
      Unrolled<kChunkValues>([&](int i) { other.at[i] = __shfl_sync(kAllLanes, own.at[i], lane); });
    }
    if (!rotates_) return own;
    struct alignas(16) Turns {
      Turn at[kChunkValues];
    };
    const Turns turns = *reinterpret_cast<const Turns*>(table + column_);
    return Packet<kChunkValues>::Each([&](int i) { return turns.at[i](own.at[i], other.at[i]); });
  }

 private:
  BALLAST_DEVICE bool HasNorm() const { return present_ && source_.norm_weight.data != nullptr; }

  template <class Real>
  BALLAST_DEVICE Real SquaresOfHead(const Chunk& x) const {
    Real squares = 0;
    for (const Real value : x.at) squares += value * value;
#pragma unroll
    for (int bit = 0; 1 << bit < kWarpSize; ++bit) {
      if (bit < heads_.lane_bits) squares += __shfl_xor_sync(kAllLanes, squares, 1 << bit);
    }
    return squares;
  }

  BALLAST_DEVICE void Normalize(Chunk& x) const {
    const float squares = SquaresOfHead<float>(x);
    float factor = rsqrtf(__fdividef(squares, source_.size) + source_.epsilon);
    const bool is_lost = HasNorm() && !IsTrustworthy(squares, source_.epsilon);
    if (__builtin_expect(__any_sync(kAllLanes, is_lost), false)) {
      const double mean = SquaresOfHead<double>(x) / source_.size;
      if (is_lost) factor = static_cast<float>(rsqrt(mean + source_.epsilon));
    }
    if (!HasNorm()) return;
    const Chunk weight = weight_.Widen(source_.norm_weight.dtype);
    Unrolled<kChunkValues>([&](int i) { x.at[i] = x.at[i] * factor * weight.at[i]; });
  }

  const NewHeads& heads_;
  const NewHeads::Source& source_;
  int column_;
  int64_t index_;
  bool present_;
  bool rotates_;
  Packet<kChunkValues> x_ = {};
  Packet<kChunkValues> weight_ = {};
};

}  // namespace ballast::kernels::cuda::attention
