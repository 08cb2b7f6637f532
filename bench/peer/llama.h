// The models of bench/serving's random_llama.py and random_mixture.py as ggml graphs, with an F16
// cache and flash attention.
//
// The ops are in the orders that ggml's CUDA backend fuses: a norm with its weight, RoPE with the
// write to the cache, gate and up with SwiGLU, and a product with its residual.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "bench/peer/backend.h"
#include "bench/peer/model_file.h"

namespace ballast::bench::peer {

// The settings, and one sequence's keys and values. `backend` and `file` must outlive it.
struct Llama {
  Llama(const Backend& backend, const ModelFile& file, int64_t most_keys);

  const Backend& backend;
  const ModelFile& file;
  std::string architecture;
  int64_t layers;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  float epsilon;
  float rope_base;
  int experts_used;                // Zero for a Llama. Otherwise it is a Qwen3 mixture.
  std::vector<ggml_tensor*> keys;  // A layer's is [keys, kv_heads * head_size].
  std::vector<ggml_tensor*> values;

 private:
  ggml_context_ptr tensors_;
  ggml_backend_buffer_ptr memory_;
};

// One pass through the model for a fixed number of tokens, which ends in an argmax on the device.
class Pass {
 public:
  enum class Scores { kLastToken, kEveryToken };

  // No run may leave more than `most_keys` in the cache.
  Pass(const Llama& model, int64_t tokens, int64_t most_keys, Scores scores);

  // Feeds `tokens` after the cache's first `position`, and returns the likeliest to follow them.
  int32_t Run(std::span<const int32_t> tokens, int64_t position);

  // For the last token of the last run.
  std::vector<float> Logits() const;

 private:
  ggml_tensor* Weight(const std::string& name) const;
  ggml_tensor* Project(ggml_tensor* x, const std::string& name) const;
  ggml_tensor* Normalize(ggml_tensor* x, const std::string& name) const;
  ggml_tensor* Rotate(ggml_tensor* x, const std::string& norm) const;
  ggml_tensor* Append(ggml_tensor* cache, ggml_tensor* x);
  ggml_tensor* Attention(ggml_tensor* x, int64_t layer);
  ggml_tensor* FeedForward(ggml_tensor* x, int64_t layer);

  const Llama& model_;
  ggml_context_ptr inputs_;
  ggml_tensor* mask_;
  ggml_tensor* tokens_;
  ggml_tensor* positions_;
  ggml_tensor* cache_rows_;
  ggml_backend_buffer_ptr memory_;
  Graph graph_;
  ggml_tensor* logits_ = nullptr;
  ggml_tensor* chosen_ = nullptr;
};

}  // namespace ballast::bench::peer
