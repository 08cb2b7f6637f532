// Writes GGUF and safetensors files, sound or not, sharing no code with the readers. The tests and
// the fuzzers' seeds use it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ballast::samples {

std::string RandomBytes(int64_t count, uint64_t seed);

class Gguf {
 public:
  // GGUF's numbers for the types of values, and for those of tensors.
  static constexpr uint32_t kU16 = 2, kU32 = 4, kI32 = 5, kFloat = 6, kBool = 7, kString = 8,
                            kArray = 9, kU64 = 10;
  static constexpr uint32_t kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ8_1 = 9, kI8 = 24;

  explicit Gguf(int version = 3, bool big_endian = false)
      : version_(version), big_endian_(big_endian) {}

  // Encodings in this file's version and byte order.
  std::string Number(uint64_t value, int bytes) const;
  std::string Count(uint64_t value) const { return Number(value, version_ == 1 ? 4 : 8); }
  std::string String(std::string_view text) const { return Count(text.size()) + std::string(text); }
  std::string ArrayOf(uint32_t type, uint64_t count) const {
    return Number(type, 4) + Count(count);
  }

  Gguf& Key(std::string_view key, uint32_t type, const std::string& encoded);
  Gguf& Split(int number, int count, int tensors);

  // Before any tensor. `declare` adds its key.
  Gguf& Align(uint32_t alignment, bool declare = true);

  // `shape` is in NumPy's order. `data` goes in as it is.
  Gguf& Tensor(std::string_view name, uint32_t type, const std::vector<uint64_t>& shape,
               const std::string& data);
  Gguf& TensorAt(std::string_view name, uint32_t type, const std::vector<uint64_t>& shape,
                 uint64_t offset);

  std::string Bytes() const;

 private:
  int version_;
  bool big_endian_;
  uint32_t alignment_ = 32;
  int key_count_ = 0;
  int tensor_count_ = 0;
  std::string keys_;
  std::string tensors_;
  std::string data_;
};

class Safetensors {
 public:
  static std::string FromJson(const std::string& json, const std::string& data = "");

  // `shape` is JSON.
  Safetensors& Tensor(const std::string& name, const std::string& dtype, const std::string& shape,
                      const std::string& data);
  Safetensors& Metadata(const std::string& json);

  std::string Bytes() const { return FromJson("{" + json_ + "}", data_); }

 private:
  Safetensors& Member(const std::string& name, const std::string& json);

  std::string json_;
  std::string data_;
};

// A new, empty folder, removed with its contents.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  std::string operator/(const std::string& name) const { return path_ / name; }

  // These make the folders on the way, and return the full path.
  std::string Write(const std::string& name, const std::string& bytes) const;
  std::string Link(const std::string& name, const std::string& target) const;

  std::string Read(const std::string& name) const;
  std::vector<std::string> List(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

}  // namespace ballast::samples
