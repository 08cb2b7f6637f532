// Turns the rows of a quantized safetensors checkpoint into blocks (see scaled.h). Every value
// stays what the file says, to the bit.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/dtype.h"

namespace ballast::kernels::formats {

enum class CodeType { kFp8, kInt4, kInt8 };

// The smallest format for rows that divide into runs of `group` values with one scale, which is of
// a type that IsFloat(). There is none unless `group` is a multiple of 32.
std::optional<DType> CheckpointFormat(CodeType codes, int64_t group, DType scale_dtype);

// Writes one row. A code is a byte: the bits of an E4M3, or an unsigned integer, as the zeros are.
// Each `group` codes have a scale and, unless they are floats, a zero. The last group may be short.
void EncodeRow(DType dtype, std::span<const uint8_t> codes, std::span<const float> scales,
               std::span<const uint8_t> zeros, int64_t group, void* blocks);

}  // namespace ballast::kernels::formats
