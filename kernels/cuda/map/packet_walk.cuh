// Finds a packet of neighbouring elements when rows are not whole packets, so that one may hold the
// end of a row and the start of the next.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/cuda/map/walk.cuh"

namespace ballast::kernels::cuda {

struct PacketPlace {
  int32_t left;  // Of the first row.
  int32_t head;
  int32_t tail;

  // Element i is i strides of the last axis from here.
  BALLAST_DEVICE int32_t Base(int i) const { return i < left ? head : tail; }
};

// For arrays whose offsets fit 32 bits.
class PacketWalk {
 public:
  // Whether no aligned packet of `width` elements reaches a third row.
  static bool Suits(int64_t columns, int width) {
    return columns + std::gcd(columns, width) >= width;
  }

  PacketWalk(int rank, const Extents& shape)
      : rows_(rank - 1, shape),
        divisor_(shape[rank - 1]),
        columns_(static_cast<int32_t>(shape[rank - 1])),
        last_row_(static_cast<int32_t>(ElementCount(rank - 1, shape) - 1)) {}

  // The packet from element `index` on. Past the last row, it reads that row again.
  template <int kWidth>
  BALLAST_DEVICE PacketPlace Find(int32_t index, const Extents& strides, int32_t stride) const {
    const auto [row, column] = divisor_.Divide(index);
    const int32_t left = columns_ - column;
    const int32_t head = rows_.Offset(row, strides) + column * stride;
    if (left >= kWidth) return {left, head, head};
    return {left, head, rows_.Offset(min(row + 1, last_row_), strides) - left * stride};
  }

  // The offset of a packet that lies within one row of adjacent values.
  BALLAST_DEVICE int32_t FindWhole(int32_t index, const Extents& strides) const {
    const auto [row, column] = divisor_.Divide(index);
    return rows_.Offset(row, strides) + column;
  }

 private:
  Walk<int32_t> rows_;
  NarrowDivisor divisor_;
  int32_t columns_;
  int32_t last_row_;
};

}  // namespace ballast::kernels::cuda
