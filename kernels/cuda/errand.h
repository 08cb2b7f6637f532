// Kernels that move a small batch from and to pinned host memory. In one graph with the batch's own
// kernels, they take half the time of the copy engines, and need no events to time what lies
// between.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/context.h"

namespace ballast::kernels::cuda {

// One multiprocessor moves more than this too slowly.
inline constexpr int64_t kMostErrandBytes = int64_t{128} << 10;

// In pinned host memory. The times are the device's, in nanoseconds, and never 0.
struct ErrandTimes {
  uint64_t start = 0;  // When the inputs had arrived.
  uint64_t end = 0;    // When the outputs were ready. It is written once they have arrived.
};

// The addresses and `bytes` are multiples of 16.
cudaError_t CarryIn(std::byte* target, const std::byte* source, int64_t bytes, ErrandTimes* times,
                    Context& context);
cudaError_t CarryOut(std::byte* target, const std::byte* source, int64_t bytes, ErrandTimes* times,
                     Context& context);

}  // namespace ballast::kernels::cuda
