#include "kernels/cuda/linear/blas_product.h"

#include <cublasLt.h>

#include <bit>
#include <utility>

#define BALLAST_BLAS_TRY(call) BALLAST_CUDA_TRY(AsCudaError(call))

namespace ballast::kernels::cuda {
namespace {

cudaError_t AsCudaError(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return cudaSuccess;
    case CUBLAS_STATUS_ALLOC_FAILED:
      return cudaErrorMemoryAllocation;
    case CUBLAS_STATUS_INVALID_VALUE:
      return cudaErrorInvalidValue;
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return cudaErrorNotSupported;
    default:
      return cudaErrorUnknown;
  }
}

cudaDataType BlasType(DType dtype) {
  if (dtype == DType::kF16) return CUDA_R_16F;
  return dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F;
}

// The largest power of two, up to kAlignment, that divides the address of every row.
uint32_t RowAlignment(const void* data, DType dtype, int64_t pitch) {
  const auto bits = reinterpret_cast<uintptr_t>(data) | ByteSize(dtype, pitch) | kAlignment;
  return 1U << std::countr_zero(bits);
}

template <class T>
cublasStatus_t Describe(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                        T value) {
  return cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value),
                                        sizeof(value));
}

template <class T>
cublasStatus_t Prefer(cublasLtMatmulPreference_t preference,
                      cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value));
}

}  // namespace

// cuBLAS is column-major, so to it this is y[n, m] = weight[k, n]^T * x[k, m].
cudaError_t Multiply(const BlasProduct& product, const Context& context, Scratch workspace) {
  const auto& [weight, weight_pitch, x, x_pitch, y, y_pitch, m, n, k, bias, addend] = product;
  cublasLtMatmulDescOpaque_t operation{};
  BALLAST_BLAS_TRY(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  BALLAST_BLAS_TRY(Describe(&operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  if (bias.data != nullptr) {
    BALLAST_BLAS_TRY(Describe(&operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    BALLAST_BLAS_TRY(Describe(&operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data));
  }
  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t d{};
  BALLAST_BLAS_TRY(cublasLtMatrixLayoutInit(&a, BlasType(weight.dtype), k, n, weight_pitch));
  BALLAST_BLAS_TRY(cublasLtMatrixLayoutInit(&b, BlasType(x.dtype), k, m, x_pitch));
  BALLAST_BLAS_TRY(cublasLtMatrixLayoutInit(&d, BlasType(y.dtype), n, m, y_pitch));

  cublasLtMatmulPreferenceOpaque_t preference{};
  BALLAST_BLAS_TRY(cublasLtMatmulPreferenceInit(&preference));
  BALLAST_BLAS_TRY(Prefer(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace.bytes));
  BALLAST_BLAS_TRY(Prefer(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                          uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  const void* added = addend.data != nullptr ? addend.data : y.data;
  for (const auto& [attribute, bytes] :
       {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                  RowAlignment(weight.data, weight.dtype, weight_pitch)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, RowAlignment(x.data, x.dtype, x_pitch)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, RowAlignment(added, y.dtype, y_pitch)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, RowAlignment(y.data, y.dtype, y_pitch)}}) {
    BALLAST_BLAS_TRY(Prefer(&preference, attribute, bytes));
  }

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  BALLAST_BLAS_TRY(cublasLtMatmulAlgoGetHeuristic(context.blas(), &operation, &a, &b, &d, &d,
                                                  &preference, 1, &best, &found));
  if (found == 0) return cudaErrorNotSupported;
  const float one = 1;
  const float of_addend = addend.data != nullptr ? 1 : 0;
  return AsCudaError(cublasLtMatmul(context.blas(), &operation, &one, weight.data, &a, x.data, &b,
                                    &of_addend, added, &d, y.data, &d, &best.algo, workspace.data,
                                    workspace.bytes, context.stream()));
}

}  // namespace ballast::kernels::cuda
