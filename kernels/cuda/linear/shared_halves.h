// How much shared memory a block of a streaming kernel takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

// A block takes about half of a multiprocessor's shared memory, so that the next launch's can start
// beside it. But the hardware would as readily put two blocks of one launch there and leave another
// multiprocessor idle, and every later launch would inherit those places. So launches take turns
// with a greater half, of which no two fit, and a lesser half. These sizes leave out the static
// memory of the format's codebook.
struct SharedHalves {
  SharedHalves(const TileKernels& kernels, const Context& context)
      : codebook(kernels.codebook_bytes) {
    constexpr int kReservedBytes = 1 << 10;  // By the system, for each block.
    constexpr int kOver = 256;
    constexpr int kUnder = kOver + kReservedBytes + 256;  // Room for a block that prepares x.
    constexpr int kEnough = 96 << 10;                     // For deep rings, on a card with little.
    const int most = context.max_shared_bytes();
    const int half = (most + kReservedBytes) / 2 - kReservedBytes;
    lesser = std::min(std::max(half - kUnder, kEnough), most) - codebook;
    greater = std::min(lesser + kUnder + kOver, most - codebook);
  }

  int Next(int64_t blocks, const Context& context) const {
    const bool one_each = blocks <= context.multiprocessors();
    return one_each && context.latest_shared_bytes() != greater + codebook ? greater : lesser;
  }

  int codebook;
  int lesser;
  int greater;
};

// Launches a kernel that has a half, and notes all that it takes for the next.
template <class Operands>
cudaError_t LaunchInHalf(const TileKernels& kernels, void (*kernel)(Operands), const Grid& grid,
                         Context& context, const Operands& operands) {
  BALLAST_CUDA_TRY(LaunchKernel(kernel, grid, context, operands));
  context.set_latest_shared_bytes(grid.shared_bytes + kernels.codebook_bytes);
  return cudaSuccess;
}

}  // namespace ballast::kernels::cuda
