// What Reduce, CumulativeSum and Pool compute, on host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/map_math.h"

namespace ballast::kernels {

// A reduction's arithmetic in T, which is a floating-point type or int64_t.
template <class T>
struct Reducer {
  Reduction reduction;

  BALLAST_HOST_DEVICE T Identity() const {
    using Limits = std::numeric_limits<T>;
    if (reduction == Reduction::kMax)
      return Limits::has_infinity ? -Limits::infinity() : Limits::min();
    if (reduction == Reduction::kMin)
      return Limits::has_infinity ? Limits::infinity() : Limits::max();
    return 0;
  }

  BALLAST_HOST_DEVICE T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      if (reduction == Reduction::kMax) return a > b ? a : b;
      if (reduction == Reduction::kMin) return a < b ? a : b;
      return WrappingAdd(a, b);
    } else {
      if (reduction == Reduction::kMax) return a > b || std::isnan(a) ? a : b;
      if (reduction == Reduction::kMin) return a < b || std::isnan(a) ? a : b;
      return a + b;
    }
  }

  BALLAST_HOST_DEVICE T Finish(T total, int64_t length) const {
    return reduction == Reduction::kMean ? total / static_cast<T>(length) : total;
  }
};

// Every pooling reduces rows [begin, end) of its sequence.
struct PooledRows {
  int64_t begin;
  int64_t end;
  Reducer<double> reducer{Reduction::kSum};

  BALLAST_HOST_DEVICE PooledRows(const Pool& op, int64_t sequence)
      : begin(op.starts[sequence]), end(op.starts[sequence + 1]) {
    if (begin == end) return;  // The sum of nothing is the zero that is wanted.
    if (op.is_picked) {
      begin = sequence;
      end = sequence + 1;
    }
    if (op.pooling == Pooling::kFirst) end = begin + 1;
    if (op.pooling == Pooling::kLast) begin = end - 1;
    if (op.pooling == Pooling::kMean) reducer = {Reduction::kMean};
    // A lone row is its own maximum, which keeps the sign of a zero.
    if (op.pooling == Pooling::kMax || end - begin == 1) reducer = {Reduction::kMax};
  }

  BALLAST_HOST_DEVICE float Finish(double total) const {
    return static_cast<float>(reducer.Finish(total, end - begin));
  }
};

}  // namespace ballast::kernels
