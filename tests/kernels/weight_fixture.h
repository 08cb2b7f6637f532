// The fixture of tests that need resident weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/kernels/kernel_test.h"

namespace ballast::kernels {

// Every dtype that IsWeightFormat().
std::vector<DType> WeightFormats();

// A matrix on the device, its bytes as a file has them, and the values that those stand for.
struct Weights {
  Matrix matrix;
  std::vector<uint8_t> file;
  std::vector<float> values;

  std::string Name() const;  // Such as "q4_k [40, 512]".
};

class WeightTest : public KernelTest {
 protected:
  // Stores `file` as the weight cache would. A repacked matrix goes in two pieces, the last first.
  Weights Store(DType dtype, int64_t rows, int64_t columns, std::vector<uint8_t> file);

  // `columns` is rounded up to whole blocks. The largest values are about `peak`.
  Weights RandomWeights(DType dtype, int64_t rows, int64_t columns, float peak = 1);

  // For a test that takes gigabytes.
  bool IsGpuWithFreeBytes(int64_t bytes) const;
};

}  // namespace ballast::kernels
