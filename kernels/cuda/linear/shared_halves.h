// How much shared memory a block of a streaming kernel takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/context.h"

namespace ballast::kernels::cuda {

// A block takes about half of a multiprocessor's shared memory, so that the next launch's can start
// beside it. But the hardware would as readily put two blocks of one launch there and leave another
// multiprocessor idle, and every later launch would inherit those places. So launches take turns
// with a greater half, of which no two fit, and a lesser half.
struct SharedHalves {
  explicit SharedHalves(const Context& context) {
    constexpr int kReservedBytes = 1 << 10;  // By the system, for each block.
    constexpr int kDifference = 1 << 10;
    constexpr int kEnough = 96 << 10;  // For deep rings, on a card with little.
    const int most = context.max_shared_bytes();
    const int half = (most + kReservedBytes) / 2 - kReservedBytes;
    lesser = std::min(std::max(half - kDifference, kEnough), most);
    greater = std::min(lesser + 2 * kDifference, most);
  }

  int Next(int64_t blocks, const Context& context) const {
    const bool one_each = blocks <= context.multiprocessors();
    return one_each && context.latest_shared_bytes() != greater ? greater : lesser;
  }

  int lesser;
  int greater;
};

}  // namespace ballast::kernels::cuda
