// Rounds floats to Q8_0 or Q4_0, to the same bits as the `gguf` Python package. Each block of 32
// values becomes an F16 scale and 32 small integers.
#pragma once

#include <cstddef>
#include <span>

#include "engine/base/tensor.h"

namespace ballast {

constexpr bool CanQuantizeTo(DType dtype) { return dtype == DType::kQ8_0 || dtype == DType::kQ4_0; }

// Whether it is a matrix of floats whose rows are whole blocks.
bool IsQuantizable(const TensorType& type);

// `values` and `blocks` hold the same number of values. False if a value or a scale is not finite.
[[nodiscard]] bool Quantize(DType from, std::span<const std::byte> values, DType to,
                            std::span<std::byte> blocks);

}  // namespace ballast
