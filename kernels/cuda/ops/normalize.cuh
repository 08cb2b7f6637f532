// The parts of Normalize that a product can also run, as its own ending.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/cuda/ops/sixteen_bits.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {

// For the rare row whose squares a float cannot sum. The caller is one of `threads` that share it,
// and sum() adds up a double of each.
template <class Sum>
BALLAST_DEVICE void NormalizeInDoubles(const Normalize& op, int64_t start, int thread, int threads,
                                       Sum sum) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int64_t column = thread; column < op.columns; column += threads) {
      visit(double{LoadFloat(op.x.data, op.x.dtype, start + column)}, column);
    }
  };
  double mean = 0;
  if (op.norm == Norm::kLayer) {
    for_each([&](double x, int64_t /*column*/) { mean += x; });
    mean = sum(mean) / static_cast<double>(op.columns);
  }
  double squares = 0;
  for_each([&](double x, int64_t /*column*/) { squares += (x - mean) * (x - mean); });
  const double factor = NormFactor(op, sum(squares));
  for_each([&](double x, int64_t column) {
    StoreFloat(op.out.data, op.out.dtype, start + column,
               static_cast<float>((x - mean) * factor) * LoadOr(op.weight, column, 1) +
                   LoadOr(op.bias, column, 0));
  });
}

inline constexpr int kRowLanes = 8;
inline constexpr int kLanePackets = 16;  // The most that a lane holds of its row.

// An encoder's usual norm: a layer norm of rows that a few lanes can hold, all in one 16-bit type.
inline bool SuitsWarpNorm(const Normalize& op) {
  const DType type = op.x.dtype;
  return op.norm == Norm::kLayer && type != DType::kF32 && op.out.dtype == type &&
         op.weight.data != nullptr && op.weight.dtype == type &&
         (op.bias.data == nullptr || op.bias.dtype == type) && op.columns % 8 == 0 &&
         op.columns <= kLanePackets * kRowLanes * 8;
}

// One warp computes four rows of such a norm, or as many as there are from `first` on.
template <class T>
BALLAST_DEVICE void NormalizeFourRows(const Normalize& op, int64_t first) {
  constexpr int kTogether = 2;  // Packets that share a branch, so that their steps overlap.
  const int lane = threadIdx.x % kWarpSize;
  const int packets = static_cast<int>(op.columns / 8);
  const int64_t row = first + lane / kRowLanes;
  const int left = row < op.rows ? packets - lane % kRowLanes : 0;
  const auto own = [&](const void* rows, int64_t index) {
    return static_cast<const uint4*>(rows) + index * packets + lane % kRowLanes;
  };
  const auto fetch = [&](const uint4* from, int p) {
    return p * kRowLanes < left ? from[p * kRowLanes] : uint4{};
  };
  const auto for_each_packet = [&](auto visit) {
    Unrolled<kLanePackets / kTogether>([&](int i) {
      if (i * kTogether * kRowLanes >= packets) return;
      Unrolled<kTogether>([&](int j) { visit(i * kTogether + j); });
    });
  };
  uint4 held[kLanePackets];
  Unrolled<kLanePackets>([&](int p) { held[p] = fetch(own(op.x.data, row), p); });

  float2 sums[2] = {};  // Of values and of their squares.
  for_each_packet([&](int p) {
    const Values<8> x = Widened<T>(held[p]);
    Unrolled<8>([&](int i) {
      sums[i % 2].x += x.at[i];
      sums[i % 2].y += x.at[i] * x.at[i];
    });
  });
  const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
  const float2 total = internal::ReduceLanes(add(sums[0], sums[1]), kAllLanes, kRowLanes, add);
  const float share = __frcp_rn(static_cast<float>(8 * packets));
  const float mean = total.x * share;
  const float squares = total.y - mean * total.x;
  // Results of 16 bits can spare the digits that cancel beside a mean of eight deviations.
  const bool is_easy = mean * total.x <= 64 * squares && IsTrustworthy(squares, op.epsilon);
  const float factor = rsqrtf(squares * share + op.epsilon);
  auto* out = const_cast<uint4*>(own(op.out.data, row));
  ptx::PinGlobalPointer(out);
  for_each_packet([&](int p) {
    const Values<8> x = Widened<T>(held[p]);
    const Values<8> weight = Widened<T>(fetch(own(op.weight.data, 0), p));
    const Values<8> bias =
        Widened<T>(op.bias.data != nullptr ? fetch(own(op.bias.data, 0), p) : uint4{});
    held[p] = Rounded<T>(
        [&](int i) { return fmaf(x.at[i], factor, -mean * factor) * weight.at[i] + bias.at[i]; });
  });
  Unrolled<kLanePackets>([&](int p) {
    if (is_easy && p * kRowLanes < left) out[p * kRowLanes] = held[p];
  });

  uint32_t hard = __ballot_sync(kAllLanes, !is_easy && row < op.rows && lane % kRowLanes == 0);
#pragma unroll 1
  for (; hard != 0; hard &= hard - 1) {
    NormalizeInDoubles(op, (first + __ffs(hard) / kRowLanes) * op.columns, lane, kWarpSize,
                       [](double value) {
                         return internal::ReduceLanes(value, kAllLanes, kWarpSize, std::plus());
                       });
  }
}

}  // namespace ballast::kernels::cuda
