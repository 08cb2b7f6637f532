#include "engine/weights/load.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "engine/base/log.h"
#include "engine/io/model.h"
#include "engine/io/text.h"

namespace ballast {
namespace {

using Kind = WeightChange::Kind;

// Each is tried on each tensor. Plain names are looked up instead, and have no limit.
constexpr size_t kMaxPatterns = 1000;

// The tensors that a request asks for.
class TensorFilter {
 public:
  static absl::StatusOr<TensorFilter> Create(std::span<const std::string> items) {
    TensorFilter filter;
    for (const std::string& item : items) {
      const bool added = filter.matched_.emplace(item, false).second;
      if (added && item.find_first_of("*?") != std::string::npos) filter.patterns_.push_back(item);
    }
    if (filter.patterns_.size() <= kMaxPatterns) return filter;
    return InvalidArgument("a load has ", filter.patterns_.size(), " patterns, and the most is ",
                           kMaxPatterns);
  }

  bool Names(const std::string& tensor) const { return matched_.contains(tensor); }

  bool Takes(const std::string& tensor) {
    bool taken = matched_.empty();
    if (Names(tensor)) taken = matched_[tensor] = true;
    for (const std::string& pattern : patterns_) {
      if (MatchesPattern(tensor, pattern)) taken = matched_[pattern] = true;
    }
    return taken;
  }

  absl::Status CheckAllMatched(std::string_view path) const {
    for (const auto& [item, matched] : matched_) {
      if (!matched) return absl::NotFoundError(Cat(Quote(path), " has no tensor ", Quote(item)));
    }
    return absl::OkStatus();
  }

 private:
  std::map<std::string, bool> matched_;
  std::vector<std::string> patterns_;
};

absl::StatusOr<std::vector<WeightSpec>> Select(const Catalog& catalog, const Model& model,
                                               const LoadRequest& request, const Caller& caller,
                                               std::vector<LoadResult::Skipped>& skipped) {
  BALLAST_ASSIGN_OR_RETURN(TensorFilter filter, TensorFilter::Create(request.tensors));
  std::vector<WeightSpec> specs;
  for (const ModelFile& file : model.files) {
    for (const FileTensor& tensor : file.contents.tensors) {
      BALLAST_RETURN_IF_ERROR(caller.Check());
      if (const absl::Status named = CheckWeightName(tensor.name); !named.ok()) {
        return InContext(Quote(file.path), named);
      }
      if (!filter.Takes(tensor.name)) continue;
      if (!tensor.unusable.empty()) {
        if (filter.Names(tensor.name)) {
          return InvalidArgument(Quote(file.path), ": tensor ", Quote(tensor.name),
                                 " cannot be loaded: ", tensor.unusable);
        }
        skipped.push_back({tensor.name, tensor.unusable});
        continue;
      }
      specs.push_back({.name = request.prefix + tensor.name,
                       .type = tensor.type,
                       .pinned = request.pin,
                       .path = request.path,
                       .origin = Origin{.source = catalog.referenced_files(),
                                        .file = file.path,
                                        .stamp = file.stamp,
                                        .offset = tensor.offset,
                                        .big_endian = file.contents.big_endian}});
      BALLAST_RETURN_IF_ERROR(CheckWeightName(specs.back().name));
    }
  }
  BALLAST_RETURN_IF_ERROR(filter.CheckAllMatched(request.path));
  return specs;
}

std::string Normal(const std::string& path) {
  return std::filesystem::path(path).lexically_normal();
}

bool IsUnchanged(const WeightCache::Found& old, const WeightSpec& spec) {
  return old.loss.ok() && old.origin && old.origin->stamp == spec.origin->stamp &&
         old.origin->offset == spec.origin->offset && old.info.type == spec.type &&
         Normal(old.origin->file) == Normal(spec.origin->file);
}

// One device's part of a load.
struct DeviceLoad {
  WeightCache* cache;
  std::vector<StagedChange> changes;  // One for each tensor.
  std::vector<size_t> to_read;        // Of `changes`: new weights that are to be resident.
  std::vector<std::string> to_lease;  // Unchanged weights that are to be resident.
  int64_t deferred = 0;               // How many there is no room for now.

  // A weight that must be resident, or could never be, is read regardless, so that Stage() refuses.
  void Plan(std::span<const WeightSpec> specs) {
    const int64_t all_room = cache->Room();
    int64_t room = all_room;
    for (const WeightSpec& spec : specs) {
      const std::optional<WeightCache::Found> old = cache->Find(spec.name);
      const bool unchanged = old && IsUnchanged(*old, spec);
      const bool pinned = old && old->info.pinned;
      const bool in_place = unchanged && pinned && old->info.resident;
      const int64_t charge = in_place ? 0 : cache->ChargeOf(spec.type);
      const bool required = spec.pinned || (!unchanged && (pinned || charge > all_room));
      if (!required && charge > std::max<int64_t>(room, 0)) {
        ++deferred;
      } else if (unchanged) {
        room -= charge;
        to_lease.push_back(spec.name);
      } else {
        room -= charge;
        to_read.push_back(changes.size());
      }
      const Kind kind_if_unchanged = spec.pinned ? Kind::kPin : Kind::kKeep;
      changes.push_back({{unchanged ? kind_if_unchanged : Kind::kPut, cache->device(), spec}});
    }
  }

  absl::Status Stage(const Caller& caller) {
    std::vector<TensorType> types;
    types.reserve(to_read.size());
    for (const size_t i : to_read) types.push_back(changes[i].change.spec.type);
    BALLAST_ASSIGN_OR_RETURN(std::vector<StagedWeight> staged, cache->Stage(types, caller));
    for (size_t i = 0; i < staged.size(); ++i) changes[to_read[i]].staged = std::move(staged[i]);
    return absl::OkStatus();
  }

  absl::Status Read(const Caller& caller, const std::function<void(int64_t)>& progress) {
    std::vector<FillJob> jobs;
    jobs.reserve(to_read.size());
    for (const size_t i : to_read)
      jobs.push_back({&changes[i].change.spec, changes[i].staged.matrix()});
    return cache->transfer().Fill(jobs, caller, progress);
  }
};

// `progress` is told how many bytes are done, on all devices together.
absl::StatusOr<std::vector<WeightInfo>> LoadOnto(Catalog& catalog,
                                                 std::span<WeightCache* const> targets,
                                                 std::span<const WeightSpec> specs, int64_t bytes,
                                                 const Caller& caller,
                                                 const std::function<void(int64_t)>& progress) {
  std::vector<DeviceLoad> loads;
  for (WeightCache* cache : targets) {
    loads.push_back({cache});
    loads.back().Plan(specs);
    BALLAST_RETURN_IF_ERROR(loads.back().Stage(caller));
  }
  int64_t done = 0;
  for (DeviceLoad& load : loads) {
    BALLAST_RETURN_IF_ERROR(load.Read(caller, [&](int64_t read) { progress(done + read); }));
    done += bytes;
  }

  std::vector<std::vector<WeightLease>> leases;  // Until any pins hold them instead.
  std::vector<StagedChange> changes;
  for (DeviceLoad& load : loads) {
    BALLAST_ASSIGN_OR_RETURN(leases.emplace_back(), load.cache->Lease(load.to_lease, caller));
    std::ranges::move(load.changes, std::back_inserter(changes));
    if (load.deferred == 0) continue;
    Log(Level::kWarning, Quote(specs.front().path), " does not fit ", load.cache->device(),
        " all at once: ", load.deferred, " of its ", specs.size(), " weights start out evicted");
  }
  BALLAST_RETURN_IF_ERROR(caller.Check());
  return catalog.Commit(std::move(changes));
}

}  // namespace

absl::StatusOr<LoadResult> LoadModel(Catalog& catalog, const LoadRequest& request,
                                     const Caller& caller, const LoadProgress& progress) {
  BALLAST_ASSIGN_OR_RETURN(Model model, ReadModel(catalog.roots(), request.path));
  LoadResult result;
  BALLAST_ASSIGN_OR_RETURN(const std::vector<WeightSpec> specs,
                           Select(catalog, model, request, caller, result.skipped));
  for (ModelDocument& document : model.documents) {
    result.documents.push_back({std::move(document.name), std::move(document.json)});
  }
  std::vector<std::string> names;
  int64_t bytes = 0;
  for (const WeightSpec& spec : specs) {
    names.push_back(spec.name);
    bytes += spec.type.bytes();
  }
  BALLAST_ASSIGN_OR_RETURN(const std::vector<WeightCache*> targets,
                           catalog.Targets(request.devices, names));
  result.total_bytes = bytes * std::ssize(targets);

  if (request.validate_only) {
    for (const WeightCache* cache : targets) {
      for (const WeightSpec& spec : specs) {
        result.weights.push_back({.name = spec.name,
                                  .device = cache->device(),
                                  .type = spec.type,
                                  .restorable = true,
                                  .path = spec.path});
      }
    }
    return result;
  }

  for (const WeightCache* cache : targets)
    BALLAST_RETURN_IF_ERROR(catalog.CheckCount(*cache, names));
  const auto report = [&](int64_t done) {
    if (progress) progress(done, result.total_bytes);
  };
  report(0);
  if (!specs.empty()) {
    BALLAST_ASSIGN_OR_RETURN(const Catalog::FileClaim claim,
                             catalog.ClaimFile(Normal(model.files.front().path), caller));
    BALLAST_ASSIGN_OR_RETURN(result.weights,
                             LoadOnto(catalog, targets, specs, bytes, caller, report));
  }
  report(result.total_bytes);
  return result;
}

}  // namespace ballast
