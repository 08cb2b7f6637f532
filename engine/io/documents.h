// The configuration and tokenizer files of a Hugging Face folder. Only files of known names are
// read, since any client that may compute can ask for them.
#pragma once

#include <string>
#include <vector>

#include "engine/io/roots.h"

namespace ballast {

struct ModelDocument {
  std::string name;  // Relative to the folder.
  std::string data;  // Without a UTF-8 byte-order mark.
};

// `folder` is absolute, and ends with a slash.
absl::StatusOr<std::vector<ModelDocument>> ReadDocuments(const Roots& roots,
                                                         const std::string& folder);

}  // namespace ballast
