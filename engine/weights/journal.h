// The store's record of changes: a text file that is appended to, one checksummed line a change.
// docs/store.md gives the format. Not thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/io/file.h"
#include "engine/weights/spec.h"

namespace ballast {

class Journal {
 public:
  struct Contents {
    std::vector<WeightChange> changes;  // Their origins have no source.
    int64_t damaged_lines = 0;
    bool whole = false;  // It exists, is undamaged, and ends with a commit.
  };

  explicit Journal(std::string folder) : folder_(std::move(folder)) {}

  std::string path() const { return folder_ + "/journal"; }
  int64_t lines() const { return lines_; }

  // Call it first. Unless the contents are whole, Rewrite() must come next.
  absl::StatusOr<Contents> Open();

  // All of `changes` are on disk when these return OK. After an error or a crash, all or none are.
  absl::Status Append(std::span<const WeightChange* const> changes);
  absl::Status Rewrite(std::span<const WeightChange* const> changes);

 private:
  // So that weights can still be deleted when the disk is full.
  void ReserveSpace() const;

  std::string folder_;
  File file_;
  int64_t size_ = 0;
  int64_t lines_ = 0;
  absl::Status broken_;
};

// Makes the creation or renaming of files in `folder` durable.
absl::Status SyncFolder(const std::string& folder);

}  // namespace ballast
