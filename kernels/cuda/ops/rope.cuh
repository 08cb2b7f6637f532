// RoPE, apart from where its results go. A thread has one pair of columns of a few heads, which
// share an angle. Past rotary_size, pairs are only copied.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

class Rotator {
 public:
  static constexpr int kThreads = 128;

  explicit Rotator(const Rope& op)
      : op_(op),
        angles_(op),
        pairs_(std::max<int64_t>(Pairs(op), 1)),
        head_groups_(std::max<int64_t>(HeadGroups(op), 1)),
        blocks_(CeilDiv(op.tokens * HeadGroups(op) * Pairs(op), kThreads)) {}

  BALLAST_HOST_DEVICE int64_t blocks() const { return blocks_; }

  // Calls open(token) before it awaits the predecessor, which gives a store(head, column, value).
  template <class Open>
  __device__ __forceinline__ void Run(int64_t block, Open open) const {
    const auto [group, pair] = pairs_.Divide(block * kThreads + threadIdx.x);
    const auto [token, head_group] = head_groups_.Divide(group);
    const int64_t first_head = head_group * kHeadsPerThread;
    const bool rotated = 2 * pair < op_.rotary_size;
    const Pair columns =
        rotated ? RotatedPair(op_, pair) : Pair{2 * pair, min(2 * pair + 1, op_.head_size - 1)};
    double frequency = rotated ? angles_.Frequency(pair) : 0;
    const auto store = open(min(token, op_.tokens - 1));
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
      firsts[h].Fetch(op_.x, start + columns.first);
      seconds[h].Fetch(op_.x, start + columns.second);
    });
    const int64_t position = LoadInteger(op_.positions, token);
    if (rotated) frequency = RopeAngles::ApplyTables(op_, pair, frequency);
    const Rotation rotation(static_cast<double>(position) * frequency, op_.amplitude);

    for_each_head([&](int h, int64_t head) {
      const float a = firsts[h].Widen(op_.x.dtype).at[0];
      const float b = seconds[h].Widen(op_.x.dtype).at[0];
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
  static constexpr int kHeadsPerThread = 4;

  static int64_t Pairs(const Rope& op) { return CeilDiv(op.head_size, 2); }
  static int64_t HeadGroups(const Rope& op) { return CeilDiv(op.heads, kHeadsPerThread); }

  Rope op_;
  RopeAngles angles_;
  Divisor pairs_;
  Divisor head_groups_;
  int64_t blocks_;
};

}  // namespace ballast::kernels::cuda
