// Copies of one matrix, stored as the weight cache stores it.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/timing.h"

namespace ballast::bench {

class ResidentCopies {
 public:
  // `file` has the bytes of a matrix of the dtype and shape of `matrix`.
  ResidentCopies(const Device& device, kernels::Matrix matrix, const uint8_t* file, int64_t count);

  const std::vector<kernels::Matrix>& matrices() const { return matrices_; }

 private:
  Buffer buffer_;
  std::vector<kernels::Matrix> matrices_;
};

}  // namespace ballast::bench
