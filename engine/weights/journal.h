// The store's record of changes: a text file that is appended to, one checksummed line a change.
// docs/store.md gives the format. Not thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "engine/io/file.h"
#include "engine/weights/journal_replay.h"
#include "engine/weights/spec.h"

namespace ballast {

class Journal {
 public:
  explicit Journal(std::string folder) : folder_(std::move(folder)) {}

  std::string path() const { return folder_ + "/journal"; }
  int64_t lines() const { return lines_; }

  // Call it first. It needs no free space.
  absl::StatusOr<JournalContents> Open();

  // If not, Rewrite() must come before Append().
  bool appendable() const { return appendable_; }

  // All of `changes` are on disk when these return OK. After an error or a crash, all or none are.
  absl::Status Append(std::span<const WeightChange* const> changes);
  absl::Status Rewrite(std::span<const WeightChange* const> changes);

  // After Append(), with those of its changes that replaced or deleted a weight. They are noted in
  // a second file, if the disk allows, so that losing the journal's end does not undo them.
  void NoteSuperseded(std::span<const WeightChange* const> changes) const;

 private:
  std::string superseded_path() const { return folder_ + "/superseded"; }

  // Its line numbers would mean nothing in a new journal.
  absl::Status ForgetSuperseded() const;

  // Left there, the lines after `size_` would be committed by the next transaction.
  void DropUnfinished();

  // So that weights can still be deleted when the disk is full.
  void ReserveSpace() const;

  std::string folder_;
  File file_;
  int64_t size_ = 0;
  int64_t lines_ = 0;
  bool appendable_ = false;
};

// Makes the creation or renaming of files in `folder` durable.
absl::Status SyncFolder(const std::string& folder);

}  // namespace ballast
