// What the calls of Weights share: the devices, the roots and the store, and the one way to change
// which weights there are. Thread-safe.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/io/roots.h"
#include "engine/weights/cache.h"
#include "engine/weights/deletions.h"
#include "engine/weights/store.h"

namespace ballast {

absl::Status CheckWeightName(std::string_view name);

class Catalog {
 public:
  static absl::StatusOr<std::unique_ptr<Catalog>> Create(std::vector<WeightCache*> caches,
                                                         const WeightsOptions& options);

  const std::vector<WeightCache*>& caches() const { return caches_; }
  const Roots& roots() const { return roots_; }
  const std::shared_ptr<FileSource>& referenced_files() const { return referenced_files_; }
  Store* store() const { return store_.get(); }  // Null if there is none.

  // The one named, or all for an empty name. Here and below, in the order that the server has them.
  absl::StatusOr<std::vector<WeightCache*>> Caches(std::string_view device) const;

  // Where new weights go: to `devices`, or else to those that have one of `names`, or else to the
  // first.
  absl::StatusOr<std::vector<WeightCache*>> Targets(std::span<const std::string> devices,
                                                    std::span<const std::string> names,
                                                    TokenId token = kNoToken) const;

  // A token's own names and the shared ones are kept apart, so that it never hides a weight from
  // itself by accident. Only another token's shared weight can come to have a private one's name.
  absl::Status CheckNameIsFree(std::string_view name, bool is_private, const Access& access) const;

  // RESOURCE_EXHAUSTED if `names` would take `cache` past its number of weights.
  absl::Status CheckCount(const WeightCache& cache, std::span<const std::string> names) const;

  // Makes `changes` durable and then visible, or fails and does neither. A weight that is replaced
  // keeps its pin. Returns each weight that they name as they left it. ABORTED if one of them
  // counted on a generation that has changed.
  absl::StatusOr<std::vector<WeightInfo>> Commit(std::vector<StagedChange> changes,
                                                 const StoreDraft* draft = nullptr);

  // The same for puts of private weights. It does not wait for the store.
  std::vector<WeightInfo> CommitPrivate(TokenId owner, std::vector<StagedChange> puts);

  // What the store keeps for devices that this server does not have. It can only be deleted.
  using DevicesAndNames = std::set<std::pair<std::string, std::string>>;
  DevicesAndNames StoredOnAbsentDevices() const;

  Deletions& deletions() { return deletions_; }

  // Held while a file is loaded, so that clients who all ask for it at once share one copy.
  using FileClaim = std::shared_ptr<void>;
  absl::StatusOr<FileClaim> ClaimFile(const std::string& path, const Caller& caller);

 private:
  Catalog(std::vector<WeightCache*> caches, Roots roots, int max_weights);

  WeightCache* FindCache(std::string_view device) const;
  void Recover();

  const std::vector<WeightCache*> caches_;
  const Roots roots_;
  const std::shared_ptr<FileSource> referenced_files_;
  const int max_weights_;
  std::shared_ptr<Store> store_;
  Deletions deletions_;

  mutable std::mutex commit_mutex_;  // So that the store and the caches see one order of changes.
  DevicesAndNames dormant_;

  std::mutex private_mutex_;  // So that the caches see one order of private puts.

  std::mutex claims_mutex_;
  std::condition_variable claim_ended_;
  std::set<std::string> claims_;
};

}  // namespace ballast
