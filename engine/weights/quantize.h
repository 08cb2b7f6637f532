// Rounds floats to Q8_0 or Q4_0, to the same bits as the `gguf` Python package. Each block of 32
// values becomes an F16 scale and 32 small integers. Or rounds them to F16 or BF16, whose blocks
// are single values.
#pragma once

#include <cstddef>
#include <span>

#include "engine/base/tensor.h"

namespace ballast {

constexpr bool CanQuantizeTo(DType dtype) {
  return dtype == DType::kQ8_0 || dtype == DType::kQ4_0 || dtype == DType::kF16 ||
         dtype == DType::kBF16;
}

// For Q8_0 and Q4_0, a matrix of floats whose rows are whole blocks. For 16 bits, any other floats
// but a scalar, which may be a mask's huge number.
bool IsQuantizable(const TensorType& type, DType to);

// `values` and `blocks` hold the same number of values. False if a block cannot hold its values.
[[nodiscard]] bool Quantize(DType from, std::span<const std::byte> values, DType to,
                            std::span<std::byte> blocks);

}  // namespace ballast
