// Finds and reads the headers of all the files that make up a model: one file, a split GGUF set, or
// the shards that a safetensors index lists. Every file is opened through Roots.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/io/documents.h"
#include "engine/io/roots.h"
#include "engine/io/tensor_file.h"

namespace ballast {

struct ModelFile {
  std::string path;
  FileStamp stamp;  // From before the header was read.
  TensorFile contents;
};

struct Model {
  std::string source;                    // The path of its first file, without links.
  std::vector<ModelFile> files;          // No tensor's name is in two of them.
  std::vector<ModelDocument> documents;  // "metadata", then those that lie beside safetensors.
};

// `path` is any shard of a GGUF set, a safetensors file or index, or a folder with one model. The
// headers and the documents are of one moment, or it fails with Reason::kSourceChanged.
absl::StatusOr<Model> ReadModel(const Roots& roots, std::string_view path);

}  // namespace ballast
