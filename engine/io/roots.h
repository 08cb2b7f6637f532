// Confines the paths that clients and index files choose to a set of folders.
//
// A path may pass through links and "..", as those of a Hugging Face cache and a Kubernetes volume
// do. What counts is where it ends up. That resolved path is then opened one step at a time without
// following any link, so swapping a link in after the check gains nothing.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/io/file.h"

namespace ballast {

class Roots {
 public:
  // Each of `folders` must exist. With none, every path is refused.
  static absl::StatusOr<Roots> Create(const std::vector<std::string>& folders);

  struct Located {
    std::string path;  // Absolute, with its links unresolved: a model's other files lie beside it.
    std::string resolved;  // Without them.
    bool is_folder = false;
  };

  // Finds `path`, which is absolute or relative to the first root that has it. Outside the roots it
  // is PERMISSION_DENIED, whether it exists or not.
  absl::StatusOr<Located> Locate(std::string_view path) const;

  // These take absolute paths. Only regular files open.
  absl::StatusOr<File> Open(const std::string& path) const;
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) const;  // Sorted.

 private:
  // `path` without links, if that is under a root.
  absl::StatusOr<std::string> Resolve(const std::string& path) const;

  std::vector<std::string> folders_;  // Absolute. Their own links may move, so they stay too.
};

}  // namespace ballast
