// Finds an element of a shape in arrays of any strides.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {

// For a shape that is not empty.
template <class Index>
class Walk {
 public:
  Walk() = default;
  Walk(int rank, const Extents& shape) : rank_(rank) {
    for (int axis = 0; axis < rank; ++axis) extents_[axis] = BasicDivisor<Index>(shape[axis]);
  }

  // Calls visit(axis, coordinate) for each axis of element `index`, the last first.
  template <class Visit>
  BALLAST_DEVICE void ForEachAxis(Index index, Visit visit) const {
#pragma unroll 1
    for (int axis = rank_ - 1; axis > 0; --axis) {
      const auto [rest, coordinate] = extents_[axis].Divide(index);
      visit(axis, coordinate);
      index = rest;
    }
    visit(0, index);
  }

  BALLAST_DEVICE Index Offset(Index index, const Extents& strides) const {
    Index offset = 0;
    ForEachAxis(index,
                [&](int axis, Index at) { offset += at * static_cast<Index>(strides[axis]); });
    return offset;
  }

  // The coordinate along the last axis.
  BALLAST_DEVICE Index Column(Index index) const {
    return extents_[rank_ - 1].Divide(index).remainder;
  }

 private:
  int rank_ = 0;
  BasicDivisor<Index> extents_[kMaxRank];
};

// Whether a Walk<int32_t> reaches all of an array, with room to spare for threads past its end.
inline bool HasNarrowOffsets(int rank, const Extents& shape, const Extents& strides) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max() / 4;
  const int64_t count = ElementCount(rank, shape);
  return count < kLimit && OffsetOf(count - 1, rank, shape, strides) < kLimit;
}

// Whether an array's last axis is adjacent values, and each row starts at a multiple of `count`.
inline bool HasAlignedRows(const In& array, int rank, const Extents& strides, int64_t count) {
  bool aligned = reinterpret_cast<uintptr_t>(array.data) % ByteSize(array.dtype, count) == 0;
  for (int axis = 0; axis < rank - 1; ++axis) aligned = aligned && strides[axis] % count == 0;
  return aligned && strides[rank - 1] == 1;
}

}  // namespace ballast::kernels::cuda
