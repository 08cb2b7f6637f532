// How a resident matrix is stored on the GPU, and which kernels read it.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/operands.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

// For any dtype that IsQuantized().
const FormatKernels& KernelsOf(DType dtype);

// Whether it is in tiles. If not, it is in the file's layout.
bool IsTiled(const Matrix& matrix);

// Of a tiled matrix: its size, and the row tiles that cover rows [first_row, first_row + rows).
int64_t TiledBytes(const Matrix& matrix);
TileRange TilesOf(const Matrix& matrix, int64_t first_row, int64_t rows);

}  // namespace ballast::kernels::cuda
