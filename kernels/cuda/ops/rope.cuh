// RoPE, apart from where its results go. A thread has one pair of columns of a few heads, which
// share an angle. Past rotary_size, pairs are only copied. With a norm, a head takes whole warps,
// and each of them finds its sum of squares.
#pragma once

#include <optional>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

inline constexpr int kRotatorThreads = 128;
inline constexpr int kManyHeads = 4;  // For a thread to take, when there is work enough.

// A norm's heads are read in packets of this many values, and must be whole packets.
inline constexpr int kHeadPacket = 4;

template <int kHeadsPerThread, bool kMayNormalize>
class Rotator {
 public:
  // `norm`, if any, is the RMS norm of heads that makes op.x, and is computed here too.
  explicit Rotator(const Rope& op, const std::optional<Normalize>& norm = {})
      : op_(op),
        norm_(norm.value_or(Normalize{.x = op.x})),
        inverse_size_(1 / static_cast<float>(op.head_size)),
        angles_(op),
        pairs_(std::max<int64_t>(Pairs(op, norm), 1)),
        head_groups_(std::max<int64_t>(HeadGroups(op), 1)),
        blocks_(CeilDiv(op.tokens * HeadGroups(op) * Pairs(op, norm), kRotatorThreads)) {}

  BALLAST_HOST_DEVICE int64_t blocks() const { return blocks_; }

  // Calls open(token) before it awaits the predecessor, which gives a store(head, column, value).
  template <class Open>
  __device__ __forceinline__ void Run(int64_t block, Open open) const {
    const auto [group, pair] = pairs_.Divide(block * kRotatorThreads + threadIdx.x);
    const auto [token, head_group] = head_groups_.Divide(group);
    const int64_t first_head = head_group * kHeadsPerThread;
    const bool rotated = 2 * pair < op_.rotary_size;
    const int64_t last = op_.head_size - 1;
    const Pair columns =
        rotated ? RotatedPair(op_, pair) : Pair{min(2 * pair, last), min(2 * pair + 1, last)};
    double frequency = rotated ? angles_.Frequency(pair) : 0;
    const auto store = open(min(token, op_.tokens - 1));
    const bool normalizes = kMayNormalize && norm_.weight.data != nullptr;
    if (normalizes) {  // A layer's weights have pushed it out of L2 since the last step.
      const int64_t value_bytes = norm_.weight.dtype == DType::kF32 ? 4 : 2;
      const auto* weight = static_cast<const uint8_t*>(norm_.weight.data);
      ptx::PrefetchLine(weight + columns.first * value_bytes);
      ptx::PrefetchLine(weight + columns.second * value_bytes);
    }
    AwaitPredecessor();
    if (token >= op_.tokens) return;

    const auto for_each_head = [&](auto visit) {
      Unrolled<kHeadsPerThread>([&](int h) {
        if (first_head + h < op_.heads) visit(h, first_head + h);
      });
    };
    Packet<1> firsts[kHeadsPerThread];
    Packet<1> seconds[kHeadsPerThread];
    for_each_head([&](int h, int64_t head) {
      const int64_t start = (token * op_.heads + head) * op_.head_size;
      firsts[h].Fetch(norm_.x, start + columns.first);
      seconds[h].Fetch(norm_.x, start + columns.second);
    });
    const int64_t position = LoadInteger(op_.positions, token);
    float weights[2];
    Values<kHeadsPerThread> factors;
    if (normalizes) {
      Packet<1> stored[2];
      stored[0].Fetch(norm_.weight, columns.first);
      stored[1].Fetch(norm_.weight, columns.second);
      factors = NormFactors(token, first_head);
      Unrolled<2>([&](int i) { weights[i] = stored[i].Widen(norm_.weight.dtype).at[0]; });
      if (2 * pair > last) return;
    }
    if (rotated) frequency = RopeAngles::ApplyTables(op_, pair, frequency);
    const Rotation rotation(static_cast<double>(position) * frequency, op_.amplitude);

    for_each_head([&](int h, int64_t head) {
      float a = firsts[h].Widen(norm_.x.dtype).at[0];
      float b = seconds[h].Widen(norm_.x.dtype).at[0];
      if (normalizes) {
        a = a * factors.at[h] * weights[0];
        b = b * factors.at[h] * weights[1];
      }
      store(head, columns.first, rotated ? rotation.First(a, b) : a);
      store(head, columns.second, rotated ? rotation.Second(a, b) : b);
    });
  }

  // Into the op's own output.
  __device__ __forceinline__ void Run(int64_t block) const {
    Run(block, [this](int64_t token) {
      return [this, token](int64_t head, int64_t column, float value) {
        const int64_t index = (token * op_.heads + head) * op_.head_size + column;
        StoreFloat(op_.out.data, op_.out.dtype, index, value);
      };
    });
  }

 private:
  static int64_t Pairs(const Rope& op, const std::optional<Normalize>& norm) {
    return RoundUp(CeilDiv(op.head_size, 2), norm ? kWarpSize : 1);
  }
  static int64_t HeadGroups(const Rope& op) { return CeilDiv(op.heads, kHeadsPerThread); }

  // Called by whole warps. A head past the last stands for the last.
  __device__ __forceinline__ Values<kHeadsPerThread> NormFactors(int64_t token,
                                                                 int64_t first_head) const {
    const In& x = norm_.x;
    const int size = static_cast<int>(op_.head_size);
    const auto start = [&](int h) {
      return (token * op_.heads + min(first_head + h, op_.heads - 1)) * size;
    };
    float squares[kHeadsPerThread] = {};
#pragma unroll 1
    for (int column = threadIdx.x % kWarpSize * kHeadPacket; column < size;
         column += kWarpSize * kHeadPacket) {
      WithConstantDType(x.dtype, [&](DType dtype) {
        Unrolled<kHeadsPerThread>([&](int h) {
          const auto values = Packet<kHeadPacket>::Load({x.data, dtype}, start(h) + column);
          for (const float value : values.at) squares[h] += value * value;
        });
      });
    }
    Unrolled<kHeadsPerThread>([&](int h) { squares[h] = WarpSum(squares[h]); });
    return Packet<kHeadsPerThread>::Each([&](int h) {
      return IsTrustworthy(squares[h], norm_.epsilon)
                 ? rsqrtf(squares[h] * inverse_size_ + norm_.epsilon)
                 : WideNormFactor(start(h));
    });
  }

  // In float64, for the rare head whose squares a float cannot hold.
  __device__ __noinline__ float WideNormFactor(int64_t start) const {
    double squares = 0;
    for (int64_t column = 0; column < op_.head_size; ++column) {
      const double value = LoadFloat(norm_.x.data, norm_.x.dtype, start + column);
      squares += value * value;
    }
    return static_cast<float>(NormFactor(norm_, squares));
  }

  Rope op_;
  Normalize norm_;  // Its x is what is read, and it has a weight only if there is a norm.
  float inverse_size_;
  RopeAngles angles_;
  Divisor pairs_;
  Divisor head_groups_;
  int64_t blocks_;
};

}  // namespace ballast::kernels::cuda
