#include "bench/peer/backend.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <thread>

namespace ballast::bench::peer {
namespace {

// ggml's CUDA backend writes a debug line for each replay of a graph, which would be timed.
void LogProblems(ggml_log_level level, const char* text, void* /*unused*/) {
  if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

bool HasFeature(ggml_backend_reg_t family, std::string_view name) {
  const auto features = reinterpret_cast<ggml_backend_get_features_t>(
      ggml_backend_reg_get_proc_address(family, "ggml_backend_get_features"));
  if (features == nullptr) return false;
  for (const ggml_backend_feature* feature = features(family); feature->name; ++feature) {
    if (feature->name == name) return true;
  }
  return false;
}

void RequireCudaGraphs(ggml_backend_reg_t family) {
  if (std::string_view(ggml_backend_reg_name(family)) != "CUDA") return;
  if (!HasFeature(family, "USE_GRAPHS")) {
    throw std::runtime_error("this ggml was built without -DGGML_CUDA_GRAPHS=ON");
  }
  if (std::getenv("GGML_CUDA_DISABLE_GRAPHS") != nullptr) {
    throw std::runtime_error("GGML_CUDA_DISABLE_GRAPHS is set, which would slow ggml down");
  }
}

ggml_backend_ptr Open(ggml_backend_dev_t device) {
  ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
  if (!backend) {
    throw std::runtime_error(std::string("ggml cannot open ") + ggml_backend_dev_name(device));
  }
  const auto set_threads =
      reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads"));
  if (set_threads != nullptr) set_threads(backend.get(), HostThreads());
  return backend;
}

ggml_context_ptr NewContext(size_t bytes) {
  return ggml_context_ptr(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

}  // namespace

ggml_backend_dev_t FindDevice(const std::string& name) {
  ggml_log_set(LogProblems, nullptr);
  if (ggml_backend_reg_count() == 0) ggml_backend_load_all();  // Its backends are plug-ins.
  if (ggml_backend_dev_t device = ggml_backend_dev_by_name(name.c_str())) {
    RequireCudaGraphs(ggml_backend_dev_backend_reg(device));
    return device;
  }
  std::string message = "ggml has no device '" + name + "'; it has:";
  for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
    message.append(" ").append(ggml_backend_dev_name(ggml_backend_dev_get(i)));
  }
  throw std::runtime_error(message);
}

int HostThreads() { return std::max(1, static_cast<int>(std::thread::hardware_concurrency())); }

Backend::Backend(ggml_backend_dev_t device) : backend_(Open(device)) {
  if (ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
    host_ = Open(FindDevice("CPU"));
  }
  std::fprintf(stderr, "The peer is ggml %s (commit %s), on %s: %s\n", ggml_version(),
               ggml_commit(), ggml_backend_dev_name(device), ggml_backend_dev_description(device));
}

ggml_backend_buffer_ptr Backend::Allocate(ggml_context* tensors) const {
  ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(tensors, get()));
  if (!buffer) throw std::runtime_error("ggml is out of memory");
  ggml_backend_buffer_clear(buffer.get(), 0);
  return buffer;
}

ggml_backend_sched_ptr Backend::NewScheduler(size_t nodes) const {
  ggml_backend_t backends[] = {backend_.get(), host_.get()};
  return ggml_backend_sched_ptr(ggml_backend_sched_new(backends, nullptr, host_ ? 2 : 1, nodes,
                                                       /*parallel=*/false, /*op_offload=*/false));
}

ggml_context_ptr NewTensors(size_t count) { return NewContext(count * ggml_tensor_overhead()); }

Graph::Graph(const Backend& backend, size_t capacity)
    : backend_(backend.get()),
      ops_(NewContext(capacity * ggml_tensor_overhead() +
                      ggml_graph_overhead_custom(capacity, /*grads=*/false))),
      graph_(ggml_new_graph_custom(ops(), capacity, /*grads=*/false)),
      scheduler_(backend.NewScheduler(capacity)) {}

void Graph::Plan() {
  for (int i = 0; i < ggml_graph_n_nodes(graph_); ++i) {
    ggml_tensor* op = ggml_graph_node(graph_, i);
    if (!ggml_backend_supports_op(backend_, op)) {
      throw std::runtime_error(std::string("ggml cannot run ") + ggml_op_desc(op) + " on " +
                               ggml_backend_name(backend_));
    }
    ggml_backend_sched_set_tensor_backend(scheduler_.get(), op, backend_);
  }
  if (!ggml_backend_sched_alloc_graph(scheduler_.get(), graph_)) {
    throw std::runtime_error("ggml is out of memory");
  }
}

void Graph::Start() {
  const ggml_status status = ggml_backend_sched_graph_compute_async(scheduler_.get(), graph_);
  if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
}

void Graph::Wait() { ggml_backend_synchronize(backend_); }

void Graph::Write(ggml_tensor* tensor, const void* data) {
  ggml_backend_tensor_set_async(backend_, tensor, data, 0, ggml_nbytes(tensor));
}

void Graph::Read(const ggml_tensor* tensor, void* data) {
  ggml_backend_tensor_get_async(backend_, tensor, data, 0, ggml_nbytes(tensor));
  Wait();
}

}  // namespace ballast::bench::peer
