// Turns the tensors of a big-endian GGUF file little-endian.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/dtype.h"

namespace ballast {

bool CanSwapBytes(DType dtype);

// Reverses each multi-byte field of `blocks`, which are whole.
void SwapBytes(DType dtype, std::span<std::byte> blocks);

}  // namespace ballast
