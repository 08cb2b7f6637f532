// The passes before and after a product that does not read x or write y itself.
#pragma once

#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

enum class ActivationForm {
  // F16 with a factor for each token, as wgmma reads it from shared memory: by block of tokens,
  // then by chunk, then by token, in the order of a tile's columns and with the 128-byte swizzle.
  kSwizzled,
  // The rest are rows of RowPitch(k) values.
  kHalf,      // With a factor for each token.
  kBFloat16,  // As two terms, since one has too few digits: m rows, and then their m remainders.
  kFloat,
};

BALLAST_HOST_DEVICE int64_t RowPitch(int64_t k) { return RoundUp(k, 8); }

inline constexpr int kPrepareNormColumns = 8192;  // The longest row that it normalizes.

struct PrepareOperands {
  In x;
  int m;
  int64_t k;
  ActivationForm form;
  int block_tokens;  // If swizzled.
  void* out;
  float* factors;  // Optional. What each token was divided by.
  RmsNorm norm;    // Optional, if swizzled.
  // Optional, if swizzled. The m tokens are then slots, and go to these places.
  const Place* places;
  int sharing;  // How many slots have one row of x, or 0 if x is in sorted rows.
  // If swizzled, and with neither norm nor places, a row's tiles may be divided into parts as a
  // product splits them. Each part then has m factors of its own.
  int parts = 1;
};

cudaError_t Prepare(const PrepareOperands& op, Context& context);

// For the streaming kernel. `norm` is optional, and for rows of up to kPrepareNormColumns.
struct ColumnOperands {
  In x;
  int m;
  int k;
  RmsNorm norm;
  PreparedColumns* out;
};

cudaError_t PrepareColumns(const ColumnOperands& op, Context& context);

// An F32 value is a high and a low BF16 term, to 16 bits. Three products of those give that of two
// values, and they are one product of rows that are three times as long:
//
//   activations   low   high  high
//   weights       high  low   high
//
// for each kSplitColumns in turn. Tensor cores truncate as they add, so longer sums would drift.
inline constexpr int kSplitTerms = 3;
inline constexpr int kSplitColumns = 1024;

struct SplitOperands {
  const float* values;
  int64_t rows;
  int64_t columns;  // A multiple of 8.
  bool are_weights;
  void* out;
};

cudaError_t Split(const SplitOperands& op, Context& context);

// Adds sums[parts, m, pitch] in the order of the parts, applies the factors, and stores. One part
// may be the epilogue's own F32 output, and then what would not change is left alone.
struct FinishOperands {
  const float* sums;
  int64_t pitch;
  int parts;
  int m;
  const float* token_factors;  // Optional.
  const float* row_factors;    // Optional.
  Epilogue epilogue;
};

cudaError_t Finish(const FinishOperands& op, Context& context);

}  // namespace ballast::kernels::cuda
