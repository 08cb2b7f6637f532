// A ggml device, and tensors and graphs on it. Failures throw std::runtime_error.
#pragma once

#include <ggml-cpp.h>

#include <cstddef>
#include <string>

namespace ballast::bench::peer {

// By its name in ggml's registry. A CUDA device must have CUDA graphs on, as it has in llama.cpp.
ggml_backend_dev_t FindDevice(const std::string& name);

// For a CPU device: one a core, as Ballast has.
int HostThreads();

class Backend {
 public:
  // Says on standard error what it runs on.
  explicit Backend(ggml_backend_dev_t device);

  ggml_backend_t get() const { return backend_.get(); }
  bool on_gpu() const { return host_ != nullptr; }

  // Gives zeroed memory to those of `tensors` that have none.
  ggml_backend_buffer_ptr Allocate(ggml_context* tensors) const;

  ggml_backend_sched_ptr NewScheduler(size_t nodes) const;

 private:
  ggml_backend_ptr backend_;
  ggml_backend_ptr host_;  // A scheduler insists on a CPU backend, though nothing may run there.
};

// Room for the descriptions of `count` tensors, without their data.
ggml_context_ptr NewTensors(size_t count);

// Ops that are built once and run many times. They go through ggml's scheduler, as llama.cpp's do:
// only then does ggml know a graph again without comparing it, and ggml-rpc without resending it.
class Graph {
 public:
  // `capacity` bounds the ops and their operands together. `backend` must outlive the graph.
  Graph(const Backend& backend, size_t capacity);

  // Where to make the ops.
  ggml_context* ops() const { return ops_.get(); }

  // Appends `op`, after those of its operands that are not there yet.
  void Add(ggml_tensor* op) { ggml_build_forward_expand(graph_, op); }

  // Gives memory to the results. Throws if any op would not run on the backend.
  void Plan();

  void Start();
  void Wait();

  // These copy all of `tensor`, in order with the runs. Only Read() waits, and what Write() is
  // given must last until a wait.
  void Write(ggml_tensor* tensor, const void* data);
  void Read(const ggml_tensor* tensor, void* data);

 private:
  ggml_backend_t backend_;
  ggml_context_ptr ops_;
  ggml_cgraph* graph_;
  ggml_backend_sched_ptr scheduler_;
};

}  // namespace ballast::bench::peer
