// A rough measure of a kernel's work, good to a factor of ten: enough to refuse what would hold a
// device for minutes.
#pragma once

#include <algorithm>
#include <variant>

#include "kernels/fused_ops.h"

namespace ballast {

// Only Linear and Attention can do far more work than they have memory, so the others count as
// none.
inline double MultiplyAdds(const kernels::Op& op) {
  const auto product = [](auto... factors) { return (static_cast<double>(factors) * ...); };
  const auto of_linear = [&](const kernels::Linear& linear) {
    return product(linear.m, linear.n, linear.weight.columns);
  };
  if (const auto* linear = std::get_if<kernels::Linear>(&op)) return of_linear(*linear);
  if (const auto* fused = std::get_if<kernels::FusedLinears>(&op)) {
    double total = 0;
    for (const kernels::Linear& linear : fused->linears) total += of_linear(linear);
    return total;
  }
  const auto* attention = std::get_if<kernels::Attention>(&op);
  if (attention == nullptr) return 0;

  constexpr int kLeastForAScore = 128;  // Small heads still pay for the softmax.
  const bool dense = attention->layout == kernels::Attention::Layout::kDense;
  const int64_t keys =
      attention->window > 0 ? std::min(attention->keys, 2 * attention->window) : attention->keys;
  return product(dense ? attention->sequences * attention->queries : attention->tokens, keys,
                 attention->heads,
                 std::max(attention->head_size + attention->value_size, kLeastForAScore));
}

}  // namespace ballast
