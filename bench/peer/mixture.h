// A mixture's block, with its ops in the orders that ggml's CUDA backend fuses: the softmax with
// the top k and its sum, gate and up with SwiGLU, and the additions of the experts' rows.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <vector>

#include "bench/peer/backend.h"

namespace ballast::bench::peer {

inline constexpr size_t kMostTensorsInMixture = 32;  // And two for each expert that is used.

struct Mixture {
  ggml_tensor* router;
  ggml_tensor* gate;
  ggml_tensor* up;
  ggml_tensor* down;
  int used;

  // x and the result are [tokens, width]. The result's own op is left for the caller to add.
  ggml_tensor* Apply(Graph& graph, ggml_tensor* x) const {
    ggml_context* ops = graph.ops();
    const int64_t width = x->ne[0];
    const int64_t tokens = x->ne[1];
    ggml_tensor* odds = ggml_soft_max(ops, ggml_mul_mat(ops, router, x));
    ggml_tensor* chosen = ggml_argsort_top_k(ops, odds, used);
    ggml_tensor* shares =
        ggml_get_rows(ops, ggml_reshape_3d(ops, odds, 1, odds->ne[0], tokens), chosen);
    shares = ggml_reshape_2d(ops, shares, used, tokens);
    ggml_tensor* sum = ggml_clamp(ops, ggml_sum_rows(ops, shares), 1e-20F, 2);
    shares = ggml_reshape_3d(ops, ggml_div(ops, shares, sum), 1, used, tokens);
    graph.Add(shares);

    x = ggml_reshape_3d(ops, x, width, 1, tokens);
    ggml_tensor* gates = ggml_mul_mat_id(ops, gate, x, chosen);
    ggml_tensor* hidden = ggml_swiglu_split(ops, gates, ggml_mul_mat_id(ops, up, x, chosen));
    ggml_tensor* rows = ggml_mul(ops, ggml_mul_mat_id(ops, down, hidden, chosen), shares);
    std::vector<ggml_tensor*> terms;
    for (int i = 0; i < used; ++i) {
      terms.push_back(ggml_view_2d(ops, rows, width, tokens, rows->nb[2], i * rows->nb[1]));
      graph.Add(terms.back());
    }
    ggml_tensor* y = used == 1 ? ggml_cont(ops, terms[0]) : terms[0];
    for (int i = 1; i < used; ++i) y = ggml_add(ops, y, terms[i]);
    return y;
  }
};

}  // namespace ballast::bench::peer
