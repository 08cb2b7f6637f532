#include "kernels/cuda/linear/stored.h"

#include "kernels/cuda/packing.h"
#include "kernels/formats/formats.h"

namespace ballast::kernels::cuda {
namespace {

int64_t RowTileBytes(const Matrix& matrix) {
  return matrix.columns / kSlabColumns * KernelsOf(matrix.dtype).tiles.slab_bytes;
}

}  // namespace

const FormatKernels& KernelsOf(DType dtype) {
  return *formats::WithFormat(dtype, []<class F>(F) { return &KernelsOf<F>(); });
}

// A row tile is packed from one piece, and a few rows would be mostly padding.
bool IsTiled(const Matrix& matrix) {
  return IsQuantized(matrix.dtype) && KernelsOf(matrix.dtype).tiles.slab_bytes > 0 &&
         matrix.rows >= kTileRows && matrix.columns > 0 &&
         ByteSize(matrix.dtype, matrix.columns) <= kMaxGranuleBytes / kTileRows;
}

int64_t TiledBytes(const Matrix& matrix) {
  return CeilDiv(matrix.rows, kTileRows) * (RowTileBytes(matrix) + kTileRows);
}

TileRange TilesOf(const Matrix& matrix, int64_t first_row, int64_t rows) {
  return TilesAt(matrix.data, matrix.rows, static_cast<int>(matrix.columns / kSlabColumns),
                 KernelsOf(matrix.dtype).tiles.slab_bytes, first_row, rows);
}

}  // namespace ballast::kernels::cuda
