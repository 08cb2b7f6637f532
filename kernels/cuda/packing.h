// Moves a weight between the file's layout and the GPU's. The repack is lossless.
//
// A matrix travels in pieces of its file bytes. Each starts at a multiple of the layout's granule,
// and ends at one or at the matrix's end. Pieces are independent: any order, any stream.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/ops.h"

namespace ballast::kernels::cuda {

inline constexpr int64_t kMaxGranuleBytes = int64_t{8} << 20;

struct StoredLayout {
  bool repacked = false;  // If not, the file's bytes are stored as they are: just copy them.
  int64_t bytes = 0;      // To allocate. The memory need not be cleared.
  int64_t granule = 0;    // In file bytes: whole blocks, and at most kMaxGranuleBytes.
};

// For any IsWeightFormat().
StoredLayout LayoutOf(DType dtype, int64_t rows, int64_t columns);

// File bytes [offset, offset + bytes) of a repacked matrix, to and from `piece` in device memory.
cudaError_t Pack(const Matrix& matrix, int64_t offset, int64_t bytes, const void* piece,
                 cudaStream_t stream);
cudaError_t Unpack(const Matrix& matrix, int64_t offset, int64_t bytes, void* piece,
                   cudaStream_t stream);

}  // namespace ballast::kernels::cuda
