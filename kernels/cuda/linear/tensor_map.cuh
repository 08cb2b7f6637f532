// Copies of 16-bit rows as they lie in memory, into the form that wgmma reads. A *box* is one chunk
// of some rows, with the 128-byte swizzle, and starts on a multiple of 1024 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

// For values[rows, k], where k is a multiple of 8. The program does not link with the driver, so
// the runtime finds its function.
inline cudaError_t MapRows(const void* values, int64_t rows, int64_t k, int box_rows,
                           CUtensorMap& map,
                           CUtensorMapL2promotion fetched = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  void* encode = nullptr;
  BALLAST_CUDA_TRY(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000,
                                                    cudaEnableDefault));
  if (encode == nullptr) return cudaErrorNotSupported;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(k), static_cast<cuuint64_t>(rows)};
  const cuuint64_t pitch = sizes[0] * sizeof(Half);
  const cuuint32_t box[] = {kChunkColumns, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(values), sizes, &pitch, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetched,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

BALLAST_DEVICE uint32_t AddressOf(const uint64_t& barrier) { return ptx::SharedAddress(&barrier); }

// One thread copies the box that starts there, with zeros past the edges. With `once`, L2 drops it
// first, as after ptx::CopyBulkOnce().
BALLAST_DEVICE void CopyBox(void* target, const CUtensorMap& map, int row, int column,
                            uint32_t barrier, bool once = false) {
  uint64_t policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(ptx::SharedAddress(target)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// Likewise into both blocks of a cluster, at the same addresses.
BALLAST_DEVICE void CopyBoxToBoth(void* target, const CUtensorMap& map, int row, int column,
                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(ptx::SharedAddress(target)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// Its first 16 columns, as an operand of wgmma. The next are 2 further on.
BALLAST_DEVICE uint64_t DescribeBox(const void* box) {
  return ptx::MatrixDescriptor(ptx::SharedAddress(box), 16, 8 * kChunkRowBytes,
                               ptx::Swizzle::k128Bytes);
}

}  // namespace ballast::kernels::cuda
