// What the header of one GGUF or safetensors file says. A file is untrusted: whatever it holds,
// reading it gives an error, or tensors that have distinct names and lie apart within the file.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/base/tensor.h"
#include "engine/io/conversion.h"
#include "engine/io/file.h"

namespace ballast {

struct FileTensor {
  std::string name;  // Any bytes.
  TensorType type;
  int64_t offset = 0;    // From the start of the file.
  std::string unusable;  // If not empty, why this server cannot read the tensor.
  std::shared_ptr<const Conversion> conversion;  // If it is made of others, whose codes are here.
};

enum class FileFormat : uint8_t { kGguf, kSafetensors, kSafetensorsIndex };

struct TensorFile {
  static constexpr int64_t kMaxTensors = 500'000;
  static constexpr uint32_t kDefaultAlignment = 32;

  std::vector<FileTensor> tensors;
  std::string metadata = "{}";  // A JSON object.

  // GGUF only.
  bool big_endian = false;
  uint32_t alignment = kDefaultAlignment;
  int64_t split_number = 0;    // From 0.
  int64_t split_count = 0;     // 0 or 1 for a whole model.
  int64_t split_tensors = -1;  // In all shards, if it is stated.
};

// By content, whatever the name. For any other file, the error says what it looks like.
absl::StatusOr<FileFormat> IdentifyFile(const File& file);

// `file` must be in `format`, which is not an index.
absl::StatusOr<TensorFile> ReadTensorFile(const File& file, FileFormat format);

}  // namespace ballast
