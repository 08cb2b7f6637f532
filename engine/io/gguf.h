// GGUF: versions 1 to 3, in either byte order. It takes what real writers produce and the
// specification or other readers forbid: long names, more than four dimensions, nested arrays, and
// repeated keys, of which the first counts.
#pragma once

#include <string>
#include <string_view>

#include "engine/io/cursor.h"
#include "engine/io/tensor_file.h"

namespace ballast {

// Use it through ReadTensorFile().
absl::StatusOr<TensorFile> ReadGguf(Cursor& cursor);

// All that comes before the data in a file with one tensor and one metadata string. GGUF must have
// the tensor's dtype.
std::string GgufHeader(const NamedTensorType& tensor, std::string_view key, std::string_view value);

}  // namespace ballast
