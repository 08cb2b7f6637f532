#include "bench/peer/model_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <span>
#include <stdexcept>

namespace ballast::bench::peer {
namespace {

class MappedFile {
 public:
  explicit MappedFile(const std::string& path) : size_(std::filesystem::file_size(path)) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    data_ = mmap(nullptr, size_, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (file >= 0) close(file);
    if (data_ == MAP_FAILED) throw std::runtime_error("cannot map " + path);
  }
  ~MappedFile() { munmap(data_, size_); }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const uint8_t> bytes() const { return {static_cast<const uint8_t*>(data_), size_}; }

 private:
  size_t size_;
  void* data_ = nullptr;
};

}  // namespace

ModelFile::ModelFile(const Backend& backend, const std::string& path) : path_(path) {
  ggml_context* tensors = nullptr;
  header_.reset(gguf_init_from_file(path.c_str(), {.no_alloc = true, .ctx = &tensors}));
  if (!header_) throw std::runtime_error("ggml cannot read " + path);
  tensors_.reset(tensors);
  if (gguf_get_n_tensors(header_.get()) == 0) throw std::runtime_error(path + " has no tensors");
  memory_ = backend.Allocate(tensors);
  ggml_backend_buffer_set_usage(memory_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

  const MappedFile file(path);
  for (int64_t i = 0; i < gguf_get_n_tensors(header_.get()); ++i) {
    ggml_tensor* tensor = Weight(gguf_get_tensor_name(header_.get(), i));
    const size_t start =
        gguf_get_data_offset(header_.get()) + gguf_get_tensor_offset(header_.get(), i);
    if (start + ggml_nbytes(tensor) > file.bytes().size()) {
      throw std::runtime_error(path + " ends within " + ggml_get_name(tensor));
    }
    ggml_backend_tensor_set(tensor, file.bytes().data() + start, 0, ggml_nbytes(tensor));
  }
  // ggml-rpc does not acknowledge writes, but answers a read after them.
  uint8_t byte = 0;
  ggml_backend_tensor_get(ggml_get_first_tensor(tensors), &byte, 0, 1);
}

ggml_tensor* ModelFile::Weight(const std::string& name) const {
  if (ggml_tensor* tensor = ggml_get_tensor(tensors_.get(), name.c_str())) return tensor;
  throw std::runtime_error(path_ + " has no tensor " + name);
}

int64_t ModelFile::Count(const std::string& key) const {
  return gguf_get_val_u32(header_.get(), Find(key, GGUF_TYPE_UINT32));
}

std::string ModelFile::Text(const std::string& key) const {
  return gguf_get_val_str(header_.get(), Find(key, GGUF_TYPE_STRING));
}

float ModelFile::Number(const std::string& key) const {
  return gguf_get_val_f32(header_.get(), Find(key, GGUF_TYPE_FLOAT32));
}

int64_t ModelFile::Find(const std::string& key, gguf_type type) const {
  const int64_t index = gguf_find_key(header_.get(), key.c_str());
  if (index >= 0 && gguf_get_kv_type(header_.get(), index) == type) return index;
  throw std::runtime_error(path_ + " has no " + gguf_type_name(type) + " " + key);
}

}  // namespace ballast::bench::peer
