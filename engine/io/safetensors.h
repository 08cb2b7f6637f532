// safetensors, and the JSON index of a sharded model.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "engine/io/cursor.h"
#include "engine/io/tensor_file.h"

namespace ballast {

// Use it through ReadTensorFile(). The tensors come in the order of their data.
absl::StatusOr<TensorFile> ReadSafetensors(Cursor& cursor);

// The name of each tensor's file, by the tensor's. The names are untrusted paths.
using SafetensorsIndex = std::map<std::string, std::string>;
absl::StatusOr<SafetensorsIndex> ReadSafetensorsIndex(const File& file);

// All that comes before the data in a file with one tensor, which is not quantized, and one
// metadata string.
std::string SafetensorsHeader(const NamedTensorType& tensor, std::string_view key,
                              std::string_view value);

}  // namespace ballast
