// What the tests of ops with strided operands share.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {

using Shape = std::vector<int64_t>;

inline int64_t CountOf(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

inline Extents ExtentsOf(const Shape& shape) {
  Extents extents{};
  std::ranges::copy(shape, extents.begin());
  return extents;
}

// Where the elements of a shape lie in an array of `size` values.
struct Placement {
  Shape shape;
  Extents strides{};
  int64_t start = 0;
  int64_t size = 0;

  int64_t At(int64_t index) const {
    int64_t offset = start;
    for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
      offset += index % shape[axis] * strides[axis];
    }
    return offset;
  }

  // The elements of `array`, in row-major order.
  Doubles Elements(const Doubles& array) const {
    Doubles elements(CountOf(shape));
    for (int64_t i = 0; i < std::ssize(elements); ++i) elements[i] = array[At(i)];
    return elements;
  }

  Strided View(const In& array) const {
    return {{static_cast<const uint8_t*>(array.data) + ByteSize(array.dtype, start), array.dtype},
            strides};
  }
};

class ViewTest : public OpTest {
 protected:
  // Dense half of the time, and otherwise perhaps transposed, sliced, misaligned and broadcast.
  Placement Place(const Shape& shape, bool may_broadcast = true) {
    const bool dense = Maybe();
    std::vector<size_t> axes(shape.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    if (!dense && Maybe()) std::ranges::shuffle(axes, random_);
    Placement placement = {.shape = shape, .start = dense ? 0 : OneOf({0, 0, 1, 16})};
    int64_t stride = dense ? 1 : OneOf({1, 1, 1, 2});
    for (const size_t axis : axes) {
      if (!dense && may_broadcast && OneOf({true, false, false, false})) continue;
      placement.strides[axis] = stride;
      stride *= shape[axis] + (dense ? 0 : OneOf({0, 0, 1, 8}));
    }
    placement.size = placement.start + stride;
    return placement;
  }

  // Values that `dtype` holds. Integers are small, and many are zero.
  Doubles RandomValues(int64_t count, DType dtype) {
    return dtype == DType::kBool ? Rounded(Random(count, DType::kI32, 1.5), dtype)
                                 : Random(count, dtype, 3);
  }

  DType AnyValueType() {
    return OneOf({AnyFloat(), AnyFloat(), DType::kI32, DType::kI64, DType::kBool});
  }
};

}  // namespace ballast::kernels
