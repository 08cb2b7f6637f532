// Top k of a short row that one warp holds in registers, such as a router's. It picks the best that
// is left, k times.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/fused_ops.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

inline constexpr int kFewPerLane = 4;
inline constexpr int kMostPerLane = 16;

inline bool IsShort(const TopK& op) {
  return op.columns <= kMostPerLane * kWarpSize && op.k <= kWarpSize;
}

// One lane's part of the row. Some of its columns may lie past the row's end.
template <int kCount>
struct LaneValues {
  float values[kCount];
  int columns[kCount];

  // Lane i gets the Rank() of the i-th.
  __device__ __forceinline__ uint64_t Pick(const TopK& op) const {
    uint64_t ranks[kCount];
    Unrolled<kCount>(
        [&](int i) { ranks[i] = columns[i] < op.columns ? Rank(values[i], columns[i]) : 0; });
    uint64_t own = 0;
    for (int place = 0; place < op.k; ++place) {
      uint64_t best = 0;
      Unrolled<kCount>([&](int i) { best = max(best, ranks[i]); });
      const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32));
      const uint32_t low = best >> 32 == high ? static_cast<uint32_t>(best) : 0;
      best = uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, low);
      Unrolled<kCount>([&](int i) { ranks[i] = ranks[i] == best ? 0 : ranks[i]; });
      if (threadIdx.x % kWarpSize == place) own = best;
    }
    return own;
  }

  __device__ __forceinline__ void Apply(const Softmax& softmax) {
    const SoftmaxTerms terms(softmax.scale);
    float peak = -kInfinity;
    Unrolled<kCount>([&](int i) {
      if (columns[i] < softmax.columns) peak = fmaxf(peak, terms.Logit(values[i]));
    });
    peak = WarpMax(peak);
    float sum = 0;
    Unrolled<kCount>([&](int i) {
      values[i] = columns[i] < softmax.columns ? terms.Term(values[i], peak) : 0;
      sum += values[i];
    });
    const float factor = SoftmaxTerms::Factor(WarpSum(sum));
    Unrolled<kCount>([&](int i) { values[i] *= factor; });
  }

  // Writes a row of the op's results.
  __device__ __forceinline__ void Choose(const TopKAndSoftmax& op, int64_t row) {
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    const int64_t at = row * op.top.k + lane;
    if (op.softmax_first) Apply(op.softmax);
    const uint64_t rank = Pick(op.top);
    if (lane < op.top.k) op.top.indices[at] = static_cast<int32_t>(~rank);

    const auto ordered = static_cast<uint32_t>(rank >> 32);
    LaneValues<1> picked = {{__uint_as_float(ordered >> 31 != 0 ? ordered ^ 1U << 31 : ~ordered)},
                            {lane}};
    if (!op.softmax_first) picked.Apply(op.softmax);
    const Out& shares = op.softmax_first ? op.top.values : op.softmax.out;
    if (lane < op.top.k && shares.data != nullptr) {
      StoreFloat(shares.data, shares.dtype, at, picked.values[0]);
    }
  }
};

}  // namespace ballast::kernels::cuda
