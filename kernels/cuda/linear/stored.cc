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
  auto* tiles = static_cast<uint8_t*>(matrix.data);
  uint8_t* exponents = tiles + CeilDiv(matrix.rows, kTileRows) * RowTileBytes(matrix);
  const int64_t first = first_row / kTileRows;
  return {.tiles = tiles + first * RowTileBytes(matrix),
          .exponents = exponents + first * kTileRows,
          .row_tiles = static_cast<int>(CeilDiv(first_row + rows, kTileRows) - first),
          .row_slabs = static_cast<int>(matrix.columns / kSlabColumns),
          .skipped = static_cast<int>(first_row % kTileRows)};
}

}  // namespace ballast::kernels::cuda
