#include "bench/peer/llama.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "bench/peer/attention.h"
#include "bench/peer/mixture.h"

namespace ballast::bench::peer {
namespace {

constexpr size_t kMostTensorsInLayer = 64 + kMostTensorsInMixture;

std::string InLayer(int64_t layer, const char* name) {
  return "blk." + std::to_string(layer) + "." + name;
}

}  // namespace

Llama::Llama(const Backend& backend, const ModelFile& file, int64_t most_keys)
    : backend(backend),
      file(file),
      architecture(file.Text("general.architecture")),
      layers(file.Count(architecture + ".block_count")),
      heads(file.Count(architecture + ".attention.head_count")),
      kv_heads(file.Count(architecture + ".attention.head_count_kv")),
      head_size(file.Weight("blk.0.attn_q.weight")->ne[1] / heads),
      epsilon(file.Number(architecture + ".attention.layer_norm_rms_epsilon")),
      rope_base(file.Number(architecture + ".rope.freq_base")),
      experts_used(architecture == "llama"
                       ? 0
                       : static_cast<int>(file.Count(architecture + ".expert_used_count"))),
      tensors_(NewTensors(2 * layers)) {
  for (int64_t layer = 0; layer < layers; ++layer) {
    keys.push_back(ggml_new_tensor_2d(tensors_.get(), GGML_TYPE_F16, kv_heads * head_size,
                                      PaddedKeys(most_keys)));
    values.push_back(ggml_dup_tensor(tensors_.get(), keys.back()));
  }
  memory_ = backend.Allocate(tensors_.get());
}

Pass::Pass(const Llama& model, int64_t tokens, int64_t most_keys, Scores scores)
    : model_(model),
      inputs_(NewTensors(4)),
      mask_(ggml_new_tensor_2d(inputs_.get(), GGML_TYPE_F16, PaddedKeys(most_keys), tokens)),
      tokens_(ggml_new_tensor_1d(inputs_.get(), GGML_TYPE_I32, tokens)),
      positions_(ggml_new_tensor_1d(inputs_.get(), GGML_TYPE_I32, tokens)),
      cache_rows_(ggml_new_tensor_1d(inputs_.get(), GGML_TYPE_I64, tokens)),
      memory_(model.backend.Allocate(inputs_.get())),
      graph_(model.backend, kMostTensorsInLayer * (model.layers + 1)) {
  ggml_context* ops = graph_.ops();
  ggml_tensor* x = ggml_get_rows(ops, Weight("token_embd"), tokens_);
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    x = ggml_add(ops, Attention(x, layer), x);
    if (layer == model.layers - 1 && scores == Scores::kLastToken) {
      x = ggml_view_1d(ops, x, x->ne[0], (tokens - 1) * x->nb[1]);
    }
    x = ggml_add(ops, FeedForward(x, layer), x);
  }
  logits_ = Project(Normalize(x, "output_norm"), "output");
  chosen_ = ggml_argmax(ops, logits_);
  ggml_set_output(logits_);
  ggml_set_output(chosen_);
  graph_.Add(chosen_);
  graph_.Plan();
}

int32_t Pass::Run(std::span<const int32_t> tokens, int64_t position) {
  if (std::ssize(tokens) != tokens_->ne[0] || position + std::ssize(tokens) > mask_->ne[0]) {
    throw std::runtime_error("the tokens do not fit the pass");
  }
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(position));
  const std::vector<int64_t> rows(positions.begin(), positions.end());
  const std::vector<ggml_fp16_t> mask = CausalMask(mask_, position);
  graph_.Write(tokens_, tokens.data());
  graph_.Write(positions_, positions.data());
  graph_.Write(cache_rows_, rows.data());
  graph_.Write(mask_, mask.data());
  graph_.Start();
  std::vector<int32_t> chosen(chosen_->ne[0]);
  graph_.Read(chosen_, chosen.data());
  return chosen.back();
}

std::vector<float> Pass::Logits() const {
  std::vector<float> logits(logits_->ne[0]);
  ggml_backend_tensor_get(logits_, logits.data(), (logits_->ne[1] - 1) * logits_->nb[1],
                          logits_->nb[1]);
  return logits;
}

ggml_tensor* Pass::Weight(const std::string& name) const {
  return model_.file.Weight(name + ".weight");
}

ggml_tensor* Pass::Project(ggml_tensor* x, const std::string& name) const {
  return ggml_mul_mat(graph_.ops(), Weight(name), x);
}

ggml_tensor* Pass::Normalize(ggml_tensor* x, const std::string& name) const {
  return ggml_mul(graph_.ops(), ggml_rms_norm(graph_.ops(), x, model_.epsilon), Weight(name));
}

// Splits a projection into heads, and turns each head's pairs.
ggml_tensor* Pass::Rotate(ggml_tensor* x, const std::string& norm) const {
  const int64_t size = model_.head_size;
  ggml_tensor* heads = ggml_reshape_3d(graph_.ops(), x, size, x->ne[0] / size, x->ne[1]);
  const bool qwen = model_.experts_used > 0;
  if (qwen) heads = Normalize(heads, norm);
  return ggml_rope_ext(graph_.ops(), heads, positions_, nullptr, static_cast<int>(size),
                       qwen ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL, /*n_ctx_orig=*/0,
                       model_.rope_base, /*freq_scale=*/1,
                       /*ext_factor=*/0, /*attn_factor=*/1, /*beta_fast=*/32, /*beta_slow=*/1);
}

// Writes the tokens' rows, and returns as much of the cache as the mask covers, in heads.
ggml_tensor* Pass::Append(ggml_tensor* cache, ggml_tensor* x) {
  ggml_context* ops = graph_.ops();
  const int64_t width = cache->ne[0];
  ggml_tensor* rows = ggml_view_2d(ops, x, width, tokens_->ne[0], ggml_row_size(x->type, width), 0);
  graph_.Add(ggml_set_rows(ops, cache, rows, cache_rows_));
  return ggml_view_3d(ops, cache, model_.head_size, model_.kv_heads, mask_->ne[0],
                      ggml_row_size(cache->type, model_.head_size), cache->nb[1], 0);
}

ggml_tensor* Pass::Attention(ggml_tensor* x, int64_t layer) {
  x = Normalize(x, InLayer(layer, "attn_norm"));
  ggml_tensor* q = Rotate(Project(x, InLayer(layer, "attn_q")), InLayer(layer, "attn_q_norm"));
  graph_.Add(q);
  ggml_tensor* k = Append(model_.keys[layer], Rotate(Project(x, InLayer(layer, "attn_k")),
                                                     InLayer(layer, "attn_k_norm")));
  ggml_tensor* v = Append(model_.values[layer], Project(x, InLayer(layer, "attn_v")));
  const float scale = 1 / std::sqrt(static_cast<float>(model_.head_size));
  ggml_tensor* mixed = ggml_reshape_2d(graph_.ops(), Attend(graph_.ops(), q, k, v, mask_, scale),
                                       model_.heads * model_.head_size, tokens_->ne[0]);
  return Project(mixed, InLayer(layer, "attn_output"));
}

ggml_tensor* Pass::FeedForward(ggml_tensor* x, int64_t layer) {
  x = Normalize(x, InLayer(layer, "ffn_norm"));
  if (model_.experts_used > 0) {
    const Mixture mixture = {Weight(InLayer(layer, "ffn_gate_inp")),
                             Weight(InLayer(layer, "ffn_gate_exps")),
                             Weight(InLayer(layer, "ffn_up_exps")),
                             Weight(InLayer(layer, "ffn_down_exps")), model_.experts_used};
    return mixture.Apply(graph_, x);
  }
  ggml_tensor* gate = Project(x, InLayer(layer, "ffn_gate"));
  ggml_tensor* up = Project(x, InLayer(layer, "ffn_up"));
  return Project(ggml_swiglu_split(graph_.ops(), gate, up), InLayer(layer, "ffn_down"));
}

}  // namespace ballast::bench::peer
