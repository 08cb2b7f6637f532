#include "engine/weights/catalog.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "engine/base/log.h"
#include "engine/base/text.h"

namespace ballast {
namespace {

using Kind = WeightChange::Kind;

constexpr size_t kMaxNameBytes = 1024;

// It opens by name each time, so a file is confined anew, and a Kubernetes volume may be updated.
class ReferencedFiles : public FileSource {
 public:
  explicit ReferencedFiles(Roots roots) : roots_(std::move(roots)) {}

  absl::StatusOr<File> Open(const std::string& file) override { return roots_.Open(file); }

  absl::Status Lost(const WeightSpec& weight, const FileStamp& /*found*/,
                    std::string_view why) override {
    const std::string message =
        Cat("the file of weight ", Quote(weight.name), " has changed: ", Quote(weight.origin->file),
            " ", why, "; put it back, or load it again");
    return Error(Reason::kSourceChanged, weight.name, message);
  }

 private:
  Roots roots_;
};

void ReportIfChanged(FileSource& source, const Origin& origin) {
  const absl::StatusOr<File> file = source.Open(origin.file);
  const absl::StatusOr<FileStamp> stamp = file.ok() ? file->Stamp() : file.status();
  if (!stamp.ok()) {
    Log(Level::kWarning, "stored weights are kept, but cannot be used until their file is back: ",
        stamp.status().message());
  } else if (*stamp != origin.stamp) {
    Log(Level::kWarning, Quote(origin.file),
        " has been touched since it was loaded; its weights serve only if their bytes are the "
        "same");
  }
}

// One that fails stays pinned, and becomes resident on its first use that finds room.
void RestorePins(WeightCache& cache, std::span<const std::string> names) {
  if (cache.Lease(names, {}).ok()) return;
  int64_t failed = 0;
  absl::Status first_failure;
  for (const std::string& name : names) {
    const absl::Status status = cache.Lease({&name, 1}, {}).status();
    first_failure.Update(InContext(Quote(name), status));
    failed += status.ok() ? 0 : 1;
  }
  if (failed == 0) return;
  Log(Level::kWarning, failed, " pinned weights are kept but are not resident on ", cache.device(),
      ", such as ", first_failure.message());
}

}  // namespace

absl::Status CheckWeightName(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    return InvalidArgument("a weight's name has 1 to ", kMaxNameBytes, " bytes, and ", Quote(name),
                           " has ", name.size());
  }
  return IsUtf8(name) ? absl::OkStatus()
                      : InvalidArgument("the name ", Quote(name), " is not UTF-8");
}

Catalog::Catalog(std::vector<WeightCache*> caches, Roots roots, int max_weights)
    : caches_(std::move(caches)),
      roots_(std::move(roots)),
      referenced_files_(std::make_shared<ReferencedFiles>(roots_)),
      max_weights_(max_weights) {}

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Create(std::vector<WeightCache*> caches,
                                                         const WeightsOptions& options) {
  if (caches.empty()) return InvalidArgument("there is no device to keep weights on");
  BALLAST_ASSIGN_OR_RETURN(Roots roots, Roots::Create(options.roots));
  std::unique_ptr<Catalog> catalog(
      new Catalog(std::move(caches), std::move(roots), options.max_weights));
  if (!options.store_dir.empty()) {
    BALLAST_ASSIGN_OR_RETURN(catalog->store_,
                             Store::Create(options.store_dir, options.store_limit_bytes));
    catalog->Recover();
  }
  return catalog;
}

void Catalog::Recover() {
  std::vector<StagedChange> puts;
  std::map<std::string, int64_t> absent_devices;
  std::map<std::string, std::vector<std::string>> pins;
  std::set<std::string> files;
  for (WeightChange& put : store_->Contents()) {
    if (!FindCache(put.device)) {
      ++absent_devices[put.device];
      dormant_.emplace(put.device, put.spec.name);
      continue;
    }
    Origin& origin = *put.spec.origin;
    origin.source = put.spec.is_upload() ? store_ : referenced_files_;
    if (!put.spec.is_upload() && files.insert(origin.file).second) {
      ReportIfChanged(*origin.source, origin);
    }
    if (put.spec.doubted) {
      Log(Level::kError, "weight ", Quote(put.spec.name), " on ", put.device,
          " is not served until it is put again: damage to the journal may hide a change to it. ",
          "Its file was ", Quote(origin.file));
    } else if (put.spec.pinned) {
      pins[put.device].push_back(put.spec.name);
    }
    puts.push_back({std::move(put)});
  }
  for (WeightCache* cache : caches_) {
    cache->Apply(puts);
    RestorePins(*cache, pins[cache->device()]);
  }
  for (const auto& [device, count] : absent_devices) {
    Log(Level::kWarning, count, " stored weights are kept but not served: they belong to ",
        Quote(device), ", which this server does not have");
  }
  if (!puts.empty()) Log(Level::kInfo, "the store has ", puts.size(), " weights");
}

WeightCache* Catalog::FindCache(std::string_view device) const {
  const auto found = std::ranges::find(caches_, device, &WeightCache::device);
  return found == caches_.end() ? nullptr : *found;
}

absl::StatusOr<std::vector<WeightCache*>> Catalog::Caches(std::string_view device) const {
  if (device.empty()) return caches_;
  if (WeightCache* cache = FindCache(device)) return std::vector{cache};
  const auto append_name = [](std::string* text, WeightCache* cache) { *text += cache->device(); };
  return InvalidArgument("there is no device ", Quote(device), ": this server has ",
                         absl::StrJoin(caches_, ", ", append_name));
}

absl::StatusOr<std::vector<WeightCache*>> Catalog::Targets(std::span<const std::string> devices,
                                                           std::span<const std::string> names,
                                                           TokenId token) const {
  for (const std::string& device : devices) {
    if (device.empty()) return InvalidArgument("a device's name is empty");
    BALLAST_RETURN_IF_ERROR(Caches(device).status());
  }
  std::vector<WeightCache*> targets;
  for (WeightCache* cache : caches_) {
    const auto has = [&](const std::string& name) { return cache->Find(name, token).has_value(); };
    if (devices.empty() ? std::ranges::any_of(names, has)
                        : std::ranges::count(devices, cache->device()) > 0) {
      targets.push_back(cache);
    }
  }
  if (targets.empty()) targets.push_back(caches_.front());
  return targets;
}

absl::Status Catalog::CheckNameIsFree(std::string_view name, bool is_private,
                                      const Access& access) const {
  if (is_private && access.token == kNoToken)
    return InvalidArgument("a private weight needs a token");
  bool is_own = false;
  bool is_shared = false;
  for (const WeightCache* cache : caches_) {
    const std::optional<WeightCache::Found> held = cache->Find(name, access.token);
    if (held) (held->info.is_private ? is_own : is_shared) = true;
  }
  if (is_private ? is_own || !is_shared : !is_own) return absl::OkStatus();
  if (!access.may_manage) {
    return absl::PermissionDeniedError(
        Cat("weight ", Quote(name),
            " is shared, and replacing it needs a token with the `manage` role"));
  }
  return Error(Reason::kNameTaken, name,
               Cat("weight ", Quote(name), is_own ? " is private" : " is shared",
                   " and its replacement is not: delete it first, or use another name"));
}

absl::Status Catalog::CheckCount(const WeightCache& cache,
                                 std::span<const std::string> names) const {
  const int64_t present = cache.stats().weights;
  if (present + std::ssize(names) <= max_weights_) return absl::OkStatus();
  const int64_t added =
      std::ranges::count_if(names, [&](const std::string& name) { return !cache.Find(name); });
  if (added == 0 || present + added <= max_weights_) return absl::OkStatus();
  return absl::ResourceExhaustedError(Cat(cache.device(), " has ", present,
                                          " weights and cannot take ", added, " more: the most is ",
                                          max_weights_));
}

absl::StatusOr<std::vector<WeightInfo>> Catalog::Commit(std::vector<StagedChange> changes,
                                                        const StoreDraft* draft) {
  const std::scoped_lock lock(commit_mutex_);
  std::vector<const WeightChange*> effective;
  std::map<const WeightCache*, std::vector<std::string>> put_names;
  for (auto& [change, staged, if_generation, same_bytes] : changes) {
    const WeightCache* cache = FindCache(change.device);
    const std::optional<WeightCache::Found> old =
        cache ? cache->Find(change.spec.name) : std::nullopt;
    if (if_generation && *if_generation != (old ? old->info.generation : 0)) {
      return absl::AbortedError(Cat("another call changed weight ", Quote(change.spec.name)));
    }
    const bool pinned = old && old->info.pinned;
    if (change.kind == Kind::kPut) {
      change.spec.pinned |= pinned;
      put_names[cache].push_back(change.spec.name);
    }
    if (change.kind == (pinned ? Kind::kPin : Kind::kUnpin)) change.kind = Kind::kKeep;
    if (change.kind != Kind::kKeep) effective.push_back(&change);
  }
  for (const auto& [cache, names] : put_names) BALLAST_RETURN_IF_ERROR(CheckCount(*cache, names));

  absl::Status status;
  if (store_ && !effective.empty()) status = store_->Commit(effective, draft);
  if (status.ok()) {
    for (WeightCache* cache : caches_) cache->Apply(changes);
  }
  if (store_) store_->Sweep();
  BALLAST_RETURN_IF_ERROR(status);

  std::vector<WeightInfo> weights;
  for (const StagedChange& made : changes) {
    const WeightChange& change = made.change;
    const WeightCache* cache = FindCache(change.device);
    if (!cache) {
      dormant_.erase({change.device, change.spec.name});
    } else if (auto found = cache->Find(change.spec.name)) {
      if (change.kind == Kind::kPut) deletions_.Forget(change.spec.name);
      weights.push_back(std::move(found->info));
    }
  }
  return weights;
}

std::vector<WeightInfo> Catalog::CommitPrivate(TokenId owner, std::vector<StagedChange> puts) {
  std::vector<WeightInfo> weights;
  weights.reserve(puts.size());
  const std::scoped_lock lock(private_mutex_);
  for (StagedChange& put : puts) {
    weights.push_back(FindCache(put.change.device)->PutPrivate(owner, put.change.spec, put.staged));
  }
  return weights;
}

Catalog::DevicesAndNames Catalog::StoredOnAbsentDevices() const {
  const std::scoped_lock lock(commit_mutex_);
  return dormant_;
}

absl::StatusOr<Catalog::FileClaim> Catalog::ClaimFile(const std::string& path,
                                                      const Caller& caller) {
  while (true) {
    BALLAST_RETURN_IF_ERROR(caller.Check());
    std::unique_lock lock(claims_mutex_);
    if (claim_ended_.wait_for(lock, Caller::kPollInterval,
                              [&] { return claims_.insert(path).second; })) {
      break;
    }
  }
  return FileClaim(nullptr, [this, path](void* /*nothing*/) {
    const std::scoped_lock lock(claims_mutex_);
    claims_.erase(path);
    claim_ended_.notify_all();
  });
}

}  // namespace ballast
