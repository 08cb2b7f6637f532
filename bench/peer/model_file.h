// A GGUF file's settings, and its tensors on a ggml device.
#pragma once

#include <cstdint>
#include <string>

#include "bench/peer/backend.h"

namespace ballast::bench::peer {

class ModelFile {
 public:
  // Returns when the device holds every tensor.
  ModelFile(const Backend& backend, const std::string& path);

  // These throw std::runtime_error if the file lacks it.
  ggml_tensor* Weight(const std::string& name) const;
  int64_t Count(const std::string& key) const;
  std::string Text(const std::string& key) const;
  float Number(const std::string& key) const;

 private:
  int64_t Find(const std::string& key, gguf_type type) const;

  std::string path_;
  gguf_context_ptr header_;
  ggml_context_ptr tensors_;
  ggml_backend_buffer_ptr memory_;
};

}  // namespace ballast::bench::peer
