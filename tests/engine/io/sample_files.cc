#include "tests/engine/io/sample_files.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>
#include <stdexcept>

namespace ballast::samples {
namespace {

namespace fs = std::filesystem;

void Pad(std::string& bytes, size_t alignment) {
  bytes.resize((bytes.size() + alignment - 1) / alignment * alignment);
}

}  // namespace

std::string RandomBytes(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(count / 8 + 1);
  for (uint64_t& word : words) word = random();
  return {reinterpret_cast<const char*>(words.data()), static_cast<size_t>(count)};
}

std::string Gguf::Number(uint64_t value, int bytes) const {
  std::string encoded;
  for (int i = 0; i < bytes; ++i) encoded += static_cast<char>(value >> 8 * i);
  if (big_endian_) std::ranges::reverse(encoded);
  return encoded;
}

Gguf& Gguf::Key(std::string_view key, uint32_t type, const std::string& encoded) {
  keys_ += String(key) + Number(type, 4) + encoded;
  ++key_count_;
  return *this;
}

Gguf& Gguf::Split(int number, int count, int tensors) {
  return Key("split.no", kU16, Number(number, 2))
      .Key("split.count", kU16, Number(count, 2))
      .Key("split.tensors.count", kI32, Number(tensors, 4));
}

Gguf& Gguf::Align(uint32_t alignment, bool declare) {
  alignment_ = alignment;
  return declare ? Key("general.alignment", kU32, Number(alignment, 4)) : *this;
}

Gguf& Gguf::Tensor(std::string_view name, uint32_t type, const std::vector<uint64_t>& shape,
                   const std::string& data) {
  Pad(data_, alignment_);
  TensorAt(name, type, shape, data_.size());
  data_ += data;
  return *this;
}

Gguf& Gguf::TensorAt(std::string_view name, uint32_t type, const std::vector<uint64_t>& shape,
                     uint64_t offset) {
  tensors_ += String(name) + Number(shape.size(), 4);
  for (size_t axis = shape.size(); axis > 0; --axis) tensors_ += Count(shape[axis - 1]);
  tensors_ += Number(type, 4) + Number(offset, 8);
  ++tensor_count_;
  return *this;
}

std::string Gguf::Bytes() const {
  std::string bytes = "GGUF";
  bytes += Number(version_, 4) + Count(tensor_count_) + Count(key_count_) + keys_ + tensors_;
  if (!data_.empty()) Pad(bytes, alignment_);
  return bytes + data_;
}

std::string Safetensors::FromJson(const std::string& json, const std::string& data) {
  return Gguf().String(json) + data;
}

Safetensors& Safetensors::Tensor(const std::string& name, const std::string& dtype,
                                 const std::string& shape, const std::string& data) {
  const std::string start = std::to_string(data_.size());
  data_ += data;
  return Member(name, R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":[)" +
                          start + "," + std::to_string(data_.size()) + "]}");
}

Safetensors& Safetensors::Metadata(const std::string& json) { return Member("__metadata__", json); }

Safetensors& Safetensors::Member(const std::string& name, const std::string& json) {
  json_ += (json_.empty() ? "\"" : ",\"") + name + "\":" + json;
  return *this;
}

Folder::Folder() {
  std::string name = fs::temp_directory_path() / "ballast-XXXXXX";
  if (!mkdtemp(name.data())) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string Folder::Write(const std::string& name, const std::string& bytes) const {
  const fs::path path = path_ / name;
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::string Folder::Link(const std::string& name, const std::string& target) const {
  const fs::path path = path_ / name;
  fs::create_directories(path.parent_path());
  fs::create_symlink(target, path_ / "new link");
  fs::rename(path_ / "new link", path);
  return path;
}

std::string Folder::Read(const std::string& name) const {
  std::string bytes(fs::file_size(path_ / name), '\0');
  std::ifstream(path_ / name, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

std::vector<std::string> Folder::List(const std::string& name) const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(path_ / name)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace ballast::samples
