// The parts of an op take its blocks in turn, since neighbours are alike in cost.
#pragma once

#include <cstdint>

#include "kernels/common.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

inline int64_t BlocksOfPart(int64_t blocks, Part part) {
  return CeilDiv(blocks - part.index, part.count);
}

// This block's place among those of all the parts.
__device__ __forceinline__ unsigned BlockOfWhole(Part part) {
  return blockIdx.x * part.count + part.index;
}

}  // namespace ballast::kernels::cuda
