// How the kernels of a routed Linear find their work.
//
// A *slot* is one choice of one token: token * choices + choice. A *group* is some slots that chose
// one matrix, and that a block multiplies together. A slot's result does not depend on the others
// in a sorted group, or on its place there.
#pragma once

#include <cstdint>

#include "kernels/common.h"
#include "kernels/functions.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

struct Routes {
  In indices;
  int slots;
  int matrices;
  IndexFault* fault;
  int32_t tag;

  BALLAST_HOST_DEVICE int MatrixOf(int slot, bool checks = false) const {
    const int64_t index = indices.dtype == DType::kI32
                              ? static_cast<const int32_t*>(indices.data)[slot]
                              : static_cast<const int64_t*>(indices.data)[slot];
    if (index >= 0 && index < matrices) return static_cast<int>(index);
    if (checks) *fault = {1, tag, index};
    return 0;
  }
};

// Rows [first, end) of the slots, once those are sorted by matrix.
struct alignas(16) Group {
  int matrix;
  int first;
  int end;
};

struct Groups {
  Group* at = nullptr;
  int* count = nullptr;
  int* slots = nullptr;  // For each sorted row.

  BALLAST_HOST_DEVICE bool present() const { return at != nullptr; }
};

// Where sorting puts a slot.
struct alignas(8) Place {
  int row;
  int padded_row;  // If every group took its full size.
};

struct SortedSlots {
  int group_size;
  int most_groups;  // However the slots choose.
  Groups groups;
  Place* places;  // For each slot.
};

// y[token] = the sum, in the order of its choices, of each slot's row times its scale.
struct Mixture {
  const float* rows = nullptr;
  const Place* places = nullptr;  // If the rows are sorted.
  In scales;                      // Optional.
  int choices = 1;
  int64_t n = 0;
  const float* residual = nullptr;  // Optional, like y. It is added to the sum.
  Out y;
};

}  // namespace ballast::kernels::cuda
