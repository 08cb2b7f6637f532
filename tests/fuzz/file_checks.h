// What must hold for any bytes that are given to a file reader.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/io/tensor_file.h"

namespace ballast {

// Aborts unless reading `data` as `format` gives an error that is fit to show, or tensors whose
// bytes can all be read and metadata that is JSON.
void CheckFileReader(FileFormat format, const uint8_t* data, size_t size);

}  // namespace ballast
