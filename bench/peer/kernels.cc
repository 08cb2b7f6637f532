// The Peer of ballast_bench: a chain of ggml's products, mixtures or attention, over cold operands.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "bench/peer.h"
#include "bench/peer/attention.h"
#include "bench/peer/backend.h"
#include "bench/peer/mixture.h"

namespace ballast::bench {
namespace peer {
namespace {

// ggml records a CUDA graph on a graph's second run.
constexpr int kWarmUps = 3;
constexpr int kSamples = 7;
// ggml has no timed events, so the host's clock is used. A sample replays the graph for this long,
// to keep the first launch and the last wait out of the peer's time.
constexpr double kSampleMicroseconds = 4000;

// ggml's type for `dtype`, if it can compute with such weights. It uses Q8_1 and Q8_K for
// activations only, and has no decoder for them, though its backends claim to support them.
std::optional<ggml_type> TypeOf(DType dtype) {
  const int id = Info(dtype).gguf_id;
  if (id == kNotInGguf || id >= GGML_TYPE_COUNT) return std::nullopt;
  const auto type = static_cast<ggml_type>(id);
  if (IsQuantized(dtype) && ggml_get_type_traits(type)->to_float == nullptr) return std::nullopt;
  return type;
}

void Fill(ggml_tensor* tensor, const void* data) {
  ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
}

// Fills the start of each sequence of a padded [batch, keys, heads, size].
void FillSequences(ggml_tensor* tensor, const void* data, int64_t keys) {
  const size_t bytes = keys * tensor->nb[2];
  for (int64_t i = 0; i < tensor->ne[3]; ++i) {
    ggml_backend_tensor_set(tensor, static_cast<const uint8_t*>(data) + i * bytes,
                            i * tensor->nb[3], bytes);
  }
}

void CopyFirstToRest(const std::vector<ggml_tensor*>& copies) {
  for (size_t i = 1; i < copies.size(); ++i) ggml_backend_tensor_copy(copies[0], copies[i]);
}

double MicrosecondsOfRun(Graph& graph, int replays) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < replays; ++i) graph.Start();
  graph.Wait();
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count() / replays;
}

double MedianMicroseconds(Graph& graph) {
  MicrosecondsOfRun(graph, kWarmUps);
  const int replays =
      static_cast<int>(std::ceil(kSampleMicroseconds / MicrosecondsOfRun(graph, 1)));
  std::vector<double> times(kSamples);
  for (double& time : times) time = MicrosecondsOfRun(graph, replays);
  std::ranges::sort(times);
  return times[kSamples / 2];
}

class Ggml final : public Peer {
 public:
  explicit Ggml(const std::string& name) : backend_(FindDevice(name)) {}

  bool on_gpu() const { return backend_.on_gpu(); }

  std::optional<Timing> Time(const Linear& op, const Check& check) override {
    const std::optional<ggml_type> type = TypeOf(op.format);
    if (!type) return std::nullopt;
    const ggml_context_ptr tensors = NewTensors(op.copies + 1);
    ggml_tensor* x = ggml_new_tensor_2d(tensors.get(), GGML_TYPE_F32, op.k, op.m);
    std::vector<ggml_tensor*> weights(op.copies);
    for (auto& weight : weights) weight = ggml_new_tensor_2d(tensors.get(), *type, op.k, op.n);
    const ggml_backend_buffer_ptr memory = backend_.Allocate(tensors.get());
    Fill(x, op.x);
    Fill(weights[0], op.weight);
    CopyFirstToRest(weights);

    Graph graph(backend_, 2 * op.copies + 1);
    std::vector<ggml_tensor*> chain;
    for (ggml_tensor* weight : weights) chain.push_back(ggml_mul_mat(graph.ops(), weight, x));
    return CheckAndTime(graph, chain, check);
  }

  std::optional<Timing> Time(const Experts& op, const Check& check) override {
    const std::optional<ggml_type> type = TypeOf(op.format);
    if (!type) return std::nullopt;
    const ggml_context_ptr tensors = NewTensors(4 * op.copies + 1);
    ggml_tensor* x = ggml_new_tensor_2d(tensors.get(), GGML_TYPE_F32, op.width, op.m);
    const auto stack = [&](int64_t n, int64_t k) {
      return ggml_new_tensor_3d(tensors.get(), *type, k, n, op.experts);
    };
    std::vector<Mixture> copies(op.copies);
    for (Mixture& copy : copies) {
      copy = {ggml_new_tensor_2d(tensors.get(), GGML_TYPE_F32, op.width, op.experts),
              stack(op.hidden, op.width), stack(op.hidden, op.width), stack(op.width, op.hidden),
              op.used};
    }
    const ggml_backend_buffer_ptr memory = backend_.Allocate(tensors.get());
    Fill(x, op.x);
    for (const auto& [weight, data] : {std::pair(&Mixture::router, op.router),
                                       {&Mixture::gate, op.gate},
                                       {&Mixture::up, op.up},
                                       {&Mixture::down, op.down}}) {
      Fill(copies[0].*weight, data);
      for (const Mixture& copy : copies) ggml_backend_tensor_copy(copies[0].*weight, copy.*weight);
    }

    Graph graph(backend_, (kMostTensorsInMixture + 2 * size_t(op.used)) * op.copies);
    std::vector<ggml_tensor*> chain;
    for (const Mixture& copy : copies) {
      chain.push_back(copy.Apply(graph, x));
      graph.Add(chain.back());
    }
    return CheckAndTime(graph, chain, check);
  }

  std::optional<Timing> Time(const Attention& op, const Check& check) override {
    const std::optional<ggml_type> type = TypeOf(op.dtype);
    if (!type) return std::nullopt;
    const int64_t padded = PaddedKeys(op.keys);
    const ggml_context_ptr tensors = NewTensors(2 * op.copies + 2);
    ggml_tensor* mask =
        ggml_new_tensor_4d(tensors.get(), GGML_TYPE_F16, padded, op.queries, 1, op.batch);
    ggml_tensor* q =
        ggml_new_tensor_4d(tensors.get(), GGML_TYPE_F32, op.size, op.heads, op.queries, op.batch);
    std::vector<ggml_tensor*> keys;
    std::vector<ggml_tensor*> values;
    for (int64_t i = 0; i < op.copies; ++i) {
      keys.push_back(
          ggml_new_tensor_4d(tensors.get(), *type, op.size, op.kv_heads, padded, op.batch));
      values.push_back(ggml_dup_tensor(tensors.get(), keys.back()));
    }
    const ggml_backend_buffer_ptr memory = backend_.Allocate(tensors.get());
    Fill(mask, CausalMask(mask, op.keys - op.queries).data());
    Fill(q, op.q);
    FillSequences(keys[0], op.k, op.keys);
    FillSequences(values[0], op.v, op.keys);
    CopyFirstToRest(keys);
    CopyFirstToRest(values);

    Graph graph(backend_, 6 * op.copies + 2);
    std::vector<ggml_tensor*> chain;
    for (int64_t i = 0; i < op.copies; ++i) {
      chain.push_back(Attend(graph.ops(), q, keys[i], values[i], mask, op.scale));
    }
    return CheckAndTime(graph, chain, check);
  }

 private:
  // The ops of `chain` all write to the same memory, as Ballast's do.
  std::optional<Timing> CheckAndTime(Graph& graph, const std::vector<ggml_tensor*>& chain,
                                     const Check& check) const {
    const ggml_tensor* last = chain.back();
    if (!ggml_backend_supports_op(backend_.get(), last)) return std::nullopt;
    ggml_backend_buffer_type_t kind = ggml_backend_get_default_buffer_type(backend_.get());
    const ggml_backend_buffer_ptr output(
        ggml_backend_buft_alloc_buffer(kind, ggml_backend_buft_get_alloc_size(kind, last)));
    if (!output) throw std::runtime_error("ggml is out of memory");
    ggml_backend_buffer_clear(output.get(), 0xff);  // NaNs.
    for (ggml_tensor* op : chain) {
      ggml_backend_tensor_alloc(output.get(), op, ggml_backend_buffer_get_base(output.get()));
      graph.Add(op);
    }
    graph.Plan();

    std::vector<float> result(ggml_nelements(last));
    graph.Start();
    graph.Read(last, result.data());
    const double nmse = check(result.data());
    return Timing{MedianMicroseconds(graph) / static_cast<double>(chain.size()), nmse};
  }

  Backend backend_;
};

}  // namespace
}  // namespace peer

std::unique_ptr<Peer> OpenGgml(const std::string& name, bool on_gpu) {
  auto ggml = std::make_unique<peer::Ggml>(name);
  if (ggml->on_gpu() != on_gpu) {
    throw std::runtime_error(std::string("Ballast is on ") + (on_gpu ? "a GPU" : "the CPU") +
                             ", and ggml's " + name + " is not");
  }
  return ggml;
}

}  // namespace ballast::bench
