// Causal attention in the form that ggml's fastest kernels take: F32 queries, keys that are padded
// to a multiple of 256, and an explicit mask.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels/common.h"

namespace ballast::bench::peer {

constexpr int64_t PaddedKeys(int64_t keys) { return RoundUp(keys, int64_t{256}); }

// The values for `mask`, if each sequence's first query is at `position`.
inline std::vector<ggml_fp16_t> CausalMask(const ggml_tensor* mask, int64_t position) {
  std::vector<ggml_fp16_t> values(ggml_nelements(mask), ggml_fp32_to_fp16(-INFINITY));
  for (int64_t row = 0; row < ggml_nrows(mask); ++row) {
    std::fill_n(&values[row * mask->ne[0]], position + row % mask->ne[1] + 1, ggml_fp32_to_fp16(0));
  }
  return values;
}

// In NumPy's order, q, k, v and the result are [batch, tokens, heads, size], and the mask is
// [batch, 1, queries, keys].
inline ggml_tensor* Attend(ggml_context* ops, ggml_tensor* q, ggml_tensor* k, ggml_tensor* v,
                           ggml_tensor* mask, float scale) {
  const auto by_head = [&](ggml_tensor* x) { return ggml_permute(ops, x, 0, 2, 1, 3); };
  ggml_tensor* result = ggml_flash_attn_ext(ops, by_head(q), by_head(k), by_head(v), mask, scale,
                                            /*max_bias=*/0, /*logit_softcap=*/0);
  ggml_flash_attn_ext_set_prec(result, GGML_PREC_F32);
  return result;
}

}  // namespace ballast::bench::peer
