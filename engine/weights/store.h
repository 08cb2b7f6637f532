// What outlives the server: each upload as an ordinary model file, and a journal of which weights
// there are. docs/store.md gives the layout, and why a crash at any point loses nothing that was
// acknowledged. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/weights/journal.h"
#include "engine/weights/spec.h"

namespace ballast {

class Store;

// An upload's file while it is written. It holds its share of the store's limit, and is removed if
// it is dropped before Store::Commit() takes it. For one thread at a time.
class StoreDraft {
 public:
  StoreDraft(const StoreDraft&) = delete;
  StoreDraft& operator=(const StoreDraft&) = delete;
  ~StoreDraft();

  absl::Status Append(std::span<const std::byte> data);

  // Makes the file durable, and says where the weight will be once it is committed.
  absl::StatusOr<Origin> Finish(const std::string& sha256);

 private:
  friend class Store;
  StoreDraft(std::shared_ptr<Store> store, TensorType type, Origin origin)
      : store_(std::move(store)), type_(std::move(type)), origin_(std::move(origin)) {}

  std::shared_ptr<Store> store_;
  TensorType type_;
  Origin origin_;
  File file_;
  int64_t written_ = 0;
};

class Store : public FileSource, public std::enable_shared_from_this<Store> {
 public:
  // Creates `folder` if need be, and locks it. Damage is logged and set aside, and is no error.
  static absl::StatusOr<std::shared_ptr<Store>> Create(const std::string& folder,
                                                       int64_t limit_bytes);

  // A put for each weight, on whatever device. Their origins have no source.
  std::vector<WeightChange> Contents() const;

  // Whether the damage that this start found may have taken a weight of that name without trace.
  bool MayHaveLost(const std::string& name) const { return lost_any_ || dropped_.contains(name); }

  absl::StatusOr<std::unique_ptr<StoreDraft>> Draft(const TensorType& type);

  // Makes all of `changes` durable, or none. `draft`, if not null, is the finished file of the
  // uploads among them.
  absl::Status Commit(std::span<const WeightChange* const> changes, const StoreDraft* draft);

  // Removes the files that commits have left unused. Call it when no cache names them any more.
  void Sweep();

  absl::StatusOr<File> Open(const std::string& file) override;
  absl::Status Lost(const WeightSpec& weight, const FileStamp& found,
                    std::string_view why) override;

 private:
  friend class StoreDraft;

  struct StoredFile {
    int64_t bytes = 0;
    int64_t users = 0;
  };

  Store(const std::string& folder, int64_t limit_bytes, File lock);

  std::string PathOf(std::string_view file) const { return Cat(folder_, "/weights/", file); }

  // These run before the store is shared, or under its lock.
  absl::Status Recover();
  void DropUnsound();
  bool IsSound(const WeightSpec& upload);
  bool Supersedes(const WeightChange& change) const;
  void Apply(const WeightChange& change);
  void CountUse(const WeightSpec& spec, int users);
  absl::Status Compact();
  void TryToCompact();
  void SetAside(const std::string& path, bool keep_original = false) const;

  const std::string folder_;
  const int64_t limit_bytes_;
  const File lock_;

  // Only Recover() sets these.
  bool lost_any_ = false;
  std::set<std::string> dropped_;

  mutable std::mutex mutex_;
  Journal journal_;
  std::map<std::pair<std::string, std::string>, WeightChange> weights_;  // By device and name.
  std::map<std::string, StoredFile> files_;
  std::set<std::string> maybe_unused_;
  int64_t used_bytes_ = 0;  // By files and drafts.
  int64_t drafts_ = 0;      // Ever made.
};

}  // namespace ballast
