#include "kernels/cuda/packing.h"

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

// Not LaunchKernel(): a repack is on a stream of the caller's, and overlaps nothing.
template <class Operands>
cudaError_t Enqueue(void (*kernel)(Operands), int64_t blocks, int threads, cudaStream_t stream,
                    const Operands& operands) {
  const cudaLaunchConfig_t config = {Blocks(blocks), Blocks(threads), 0, stream};
  return cudaLaunchKernelEx(&config, kernel, operands);
}

cudaError_t Repack(const Matrix& matrix, int64_t offset, int64_t bytes, void* piece, bool unpack,
                   cudaStream_t stream) {
  if (!IsTiled(matrix)) return cudaErrorInvalidValue;
  const int64_t row_bytes = ByteSize(matrix.dtype, matrix.columns);
  const int64_t first_row = offset / row_bytes;
  const int64_t rows = bytes / row_bytes;
  const bool ends_well =
      first_row + rows == matrix.rows || (first_row + rows < matrix.rows && rows % kTileRows == 0);
  if (offset % (kTileRows * row_bytes) != 0 || bytes % row_bytes != 0 || !ends_well) {
    return cudaErrorInvalidValue;
  }
  if (rows == 0) return cudaSuccess;

  const TileKernels& kernels = KernelsOf(matrix.dtype).tiles;
  const TileRange tiles = TilesOf(matrix, first_row, rows);
  BALLAST_CUDA_TRY(Enqueue(kernels.repack, int64_t{tiles.row_tiles} * tiles.KTiles(),
                           kRepackThreads, stream,
                           RepackOperands{tiles, static_cast<uint8_t*>(piece), rows, unpack}));
  if (unpack) return cudaSuccess;
  return Enqueue(kernels.find_exponents, tiles.row_tiles, kWarpSize, stream, tiles);
}

}  // namespace

StoredLayout LayoutOf(DType dtype, int64_t rows, int64_t columns) {
  const Matrix matrix = {nullptr, dtype, rows, columns};
  if (!IsTiled(matrix)) return {false, rows * ByteSize(dtype, columns), Info(dtype).block_bytes};
  return {true, TiledBytes(matrix), kTileRows * ByteSize(dtype, columns)};
}

cudaError_t Pack(const Matrix& matrix, int64_t offset, int64_t bytes, const void* piece,
                 cudaStream_t stream) {
  return Repack(matrix, offset, bytes, const_cast<void*>(piece), false, stream);
}

cudaError_t Unpack(const Matrix& matrix, int64_t offset, int64_t bytes, void* piece,
                   cudaStream_t stream) {
  return Repack(matrix, offset, bytes, piece, true, stream);
}

}  // namespace ballast::kernels::cuda
