// The layer norm with which large_kernel.cuh may end, of rows that its block has just stored.
//
// There are few warps to hide latency, so everything passes through shared memory. A warp takes
// four rows at a time, while the next four arrive. Each lane reads only what it has copied itself.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/cuda/ops/normalize.cuh"
#include "kernels/cuda/ops/sixteen_bits.cuh"
#include "kernels/cuda/ops/team.cuh"

namespace ballast::kernels::cuda::large {

inline constexpr int kNormWarps = 8;
inline constexpr int kRowLanes = 8;
inline constexpr int kNormRows = kWarpSize / kRowLanes;
inline constexpr int kMostNormPackets = 128;  // Of a row, with 8 values each.

// An encoder's usual norm: of narrow rows, all in one 16-bit type.
inline bool SuitsLastNorm(const Normalize& op) {
  const DType type = op.x.dtype;
  const auto has_type = [&](const In& array) {
    return array.data == nullptr || array.dtype == type;
  };
  return op.out.dtype == type && has_type(op.weight) && has_type(op.bias) &&
         op.columns <= 8 * kMostNormPackets;
}

struct NormShared {
  uint4 weight[kMostNormPackets];
  uint4 bias[kMostNormPackets];
  uint4 rows[kNormWarps][2][kMostNormPackets / kRowLanes][kWarpSize];
};

// For the block's first kNormWarps.
template <class T>
class LastNorm {
 public:
  // The caller lets all those warps meet before they go on.
  BALLAST_DEVICE LastNorm(const Normalize& op, NormShared& shared)
      : op_(op),
        shared_(shared),
        lane_(threadIdx.x % kWarpSize),
        packets_(static_cast<int>(op.columns / 8)) {
    const bool is_bias = threadIdx.x >= kMostNormPackets;
    const int packet = threadIdx.x % kMostNormPackets;
    const auto* given = static_cast<const uint4*>(is_bias ? op.bias.data : op.weight.data);
    const uint4 absent = Rounded<T>([&](int /*i*/) { return is_bias ? 0.0F : 1.0F; });
    (is_bias ? shared.bias : shared.weight)[packet] =
        given != nullptr && packet < packets_ ? given[packet] : absent;
  }

  // A warp computes `count` rows, a multiple of kNormRows, or as many as there are.
  BALLAST_DEVICE void Run(int first, int count) const {
    Fetch(first, true);
#pragma unroll 1
    for (int row = first; row < first + count; row += kNormRows) {
      Fetch(row + kNormRows, row + kNormRows < first + count);
      ptx::AwaitCopies<1>();
      Compute(row);
    }
  }

 private:
  BALLAST_DEVICE uint4* Held(int first) const {
    return &shared_.rows[threadIdx.x / kWarpSize][first / kNormRows % 2][0][lane_];
  }

  BALLAST_DEVICE int64_t OwnRow(int first) const { return first + lane_ / kRowLanes; }

  // Calls visit(its place in Held(), its place in the row) for each of the lane's packets.
  template <class Visit>
  BALLAST_DEVICE void ForEachPacket(bool wanted, Visit visit) const {
    const int own = lane_ % kRowLanes;
    const int count = wanted ? CeilDiv(packets_ - own, kRowLanes) : 0;
#pragma unroll 3
    for (int i = 0; i < count; ++i) visit(i * kWarpSize, own + i * kRowLanes);
  }

  BALLAST_DEVICE void Fetch(int first, bool wanted) const {
    const uint4* row = static_cast<const uint4*>(op_.x.data) + OwnRow(first) * packets_;
    const uint4* held = Held(first);
    ForEachPacket(wanted && OwnRow(first) < op_.rows, [&](int place, int packet) {
      ptx::CopyAsync(ptx::SharedAddress(held + place), row + packet);
    });
    ptx::CommitCopies();
  }

  BALLAST_DEVICE void Compute(int first) const {
    const bool exists = OwnRow(first) < op_.rows;
    const uint4* held = Held(first);
    float2 sums[2] = {};  // Of values and of their squares.
    ForEachPacket(exists, [&](int place, int /*packet*/) {
      const Values<8> x = Widened<T>(held[place]);
      Unrolled<8>([&](int i) {
        sums[i % 2].x += x.at[i];
        sums[i % 2].y += x.at[i] * x.at[i];
      });
    });
    const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    const float2 total = internal::ReduceLanes(add(sums[0], sums[1]), kAllLanes, kRowLanes, add);
    const float share = __frcp_rn(static_cast<float>(8 * packets_));
    const float mean = total.x * share;
    const float squares = total.y - mean * total.x;
    // Results of 16 bits can spare the digits that cancel beside a mean of eight deviations.
    const bool is_easy = mean * total.x <= 64 * squares && IsTrustworthy(squares, op_.epsilon);
    const float factor = rsqrtf(squares * share + op_.epsilon);
    uint4* out = static_cast<uint4*>(op_.out.data) + OwnRow(first) * packets_;
    ptx::PinGlobalPointer(out);
    ForEachPacket(exists && is_easy, [&](int place, int packet) {
      const Values<8> x = Widened<T>(held[place]);
      const Values<8> weight = Widened<T>(shared_.weight[packet]);
      const Values<8> bias = Widened<T>(shared_.bias[packet]);
      out[packet] = Rounded<T>(
          [&](int i) { return fmaf(x.at[i], factor, -mean * factor) * weight.at[i] + bias.at[i]; });
    });

    uint32_t hard = __ballot_sync(kAllLanes, exists && !is_easy && lane_ % kRowLanes == 0);
#pragma unroll 1
    for (; hard != 0; hard &= hard - 1) {
      NormalizeInDoubles(op_, (first + __ffs(hard) / kRowLanes) * op_.columns, lane_, kWarpSize,
                         [](double value) {
                           return internal::ReduceLanes(value, kAllLanes, kWarpSize, std::plus());
                         });
    }
  }

  const Normalize& op_;
  NormShared& shared_;
  int lane_;
  int packets_;  // Of a row.
};

}  // namespace ballast::kernels::cuda::large
