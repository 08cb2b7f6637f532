// Dot products of one token with rows of a weight, which is decoded in registers.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/ops.h"

namespace ballast::kernels::cpu {

// A token as floats. A group's offset multiplies every value of the group, so their sum stands in.
struct DotInput {
  struct GroupSums {
    float halves[2];
    float whole;
  };

  DotInput(const In& x, int64_t start, int64_t count);

  std::vector<float> values;
  std::vector<GroupSums> sums;
};

// sums[i] += x . weight[first_row + i], for each i < rows.
void AddDots(const Matrix& weight, int64_t first_row, int64_t rows, const DotInput& x, float* sums);

}  // namespace ballast::kernels::cpu
