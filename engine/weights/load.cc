#include "engine/weights/load.h"

#include <algorithm>

#include "engine/base/log.h"
#include "engine/io/checkpoint.h"
#include "engine/weights/checksum.h"
#include "engine/weights/device_load.h"
#include "engine/weights/ownership.h"
#include "engine/weights/private_load.h"
#include "engine/weights/selection.h"

namespace ballast {
namespace {

absl::StatusOr<std::string> SettingsVersion(const Model& model) {
  Sha256 digest;
  const auto add = [&](std::string_view text) {
    digest.Add(BytesOf(Cat(text.size(), " ")));
    digest.Add(BytesOf(text));
  };
  for (const ModelFile& file : model.files) {
    for (const FileTensor& tensor : file.contents.tensors) {
      add(tensor.name);
      add(tensor.type.ToString());
    }
  }
  for (const ModelDocument& document : model.documents) {
    add(document.name);
    add(document.data);
  }
  return digest.Finish();
}

// Hands the documents over, or checks that they are those that the caller has.
absl::Status TakeSettings(Model& model, const LoadRequest& request, LoadResult& result) {
  if (request.validate_only || !request.settings_version.empty()) {
    BALLAST_ASSIGN_OR_RETURN(result.settings_version, SettingsVersion(model));
  }
  if (request.settings_version.empty()) {
    for (auto& [name, data] : model.documents) result.documents.push_back({name, std::move(data)});
  } else if (request.settings_version != result.settings_version) {
    return Error(Reason::kSourceChanged, request.path,
                 Cat(Quote(request.path), " has changed since it was opened: open it again"));
  }
  return absl::OkStatus();
}

// One call's tensors, on their way to its devices.
class ModelLoad {
 public:
  ModelLoad(Catalog& catalog, const Model& model, const LoadRequest& request,
            std::vector<WeightSpec> specs, std::vector<WeightCache*> targets, const Caller& caller)
      : catalog_(catalog),
        request_(request),
        caller_(SharedOnly(caller)),
        ownership_(catalog, model, request),
        specs_(std::move(specs)),
        targets_(std::move(targets)) {
    for (const WeightSpec& spec : specs_) bytes_ += spec.type.bytes();
  }

  int64_t total_bytes() const { return bytes_ * std::ssize(targets_); }

  absl::Status Validate(LoadResult& result) {
    BALLAST_RETURN_IF_ERROR(ownership_.Checksum(specs_, caller_));
    for (const WeightCache* cache : targets_) {
      for (const WeightSpec& spec : specs_) {
        const std::optional<WeightCache::Found> held = cache->Find(spec.name);
        const bool current = held && !held->spec.doubted && held->info.version == spec.Version();
        result.weights.push_back({.name = spec.name,
                                  .device = cache->device(),
                                  .type = spec.type,
                                  .restorable = true,
                                  .path = spec.path,
                                  .version = current ? held->info.version : ""});
      }
    }
    result.prefixes =
        ownership_.LoadedPrefixes(request_.devices.empty() ? catalog_.caches() : targets_, specs_);
    return absl::OkStatus();
  }

  // `progress` is told how many bytes are done, on all devices together. ABORTED if another call
  // changed one of the names meanwhile.
  absl::StatusOr<std::vector<WeightInfo>> Run(const std::function<void(int64_t)>& progress) {
    if (request_.preload) BALLAST_RETURN_IF_ERROR(DoubtLostNames());
    BALLAST_ASSIGN_OR_RETURN(std::vector<DeviceLoad> loads, Plan());
    for (DeviceLoad& load : loads) {
      BALLAST_RETURN_IF_ERROR(catalog_.Commit(load.TakeRefreshes()).status());
      BALLAST_RETURN_IF_ERROR(load.Stage(caller_));
    }
    int64_t done = 0;
    for (DeviceLoad& load : loads) {
      BALLAST_RETURN_IF_ERROR(load.Read(caller_, [&](int64_t read) { progress(done + read); }));
      done += bytes_;
    }
    std::vector<std::vector<WeightLease>> leases;
    std::vector<StagedChange> changes;
    for (DeviceLoad& load : loads) {
      BALLAST_ASSIGN_OR_RETURN(leases.emplace_back(), load.Lease(caller_));
      std::ranges::move(load.TakeChanges(), std::back_inserter(changes));
    }
    BALLAST_RETURN_IF_ERROR(caller_.Check());
    return catalog_.Commit(std::move(changes));
  }

 private:
  // A weight that the store has lost may be one that had replaced the file's.
  absl::Status DoubtLostNames() {
    if (catalog_.store() == nullptr) return absl::OkStatus();
    std::vector<StagedChange> doubts;
    for (const WeightCache* cache : targets_) {
      for (const WeightSpec& spec : specs_) {
        if (!catalog_.store()->MayHaveLost(spec.name) || cache->Find(spec.name)) continue;
        doubts.push_back({{WeightChange::Kind::kPut, cache->device(), spec}});
        doubts.back().change.spec.doubted = true;
        Log(Level::kError, "weight ", Quote(spec.name), " on ", cache->device(),
            " is not served until it is put again: the store may have lost one of that name");
      }
    }
    return catalog_.Commit(std::move(doubts)).status();
  }

  // A name is another's even if that is on a device that the load is not for.
  absl::StatusOr<std::vector<DeviceLoad>> Plan() {
    BALLAST_RETURN_IF_ERROR(ownership_.Checksum(specs_, caller_));
    std::vector<DeviceLoad> loads;
    for (WeightCache* cache : catalog_.caches()) {
      BALLAST_ASSIGN_OR_RETURN(DeviceLoad load, PlanOn(*cache));
      if (std::ranges::count(targets_, cache) == 0) continue;
      if (const absl::Status fits = load.CheckFits(); request_.must_fit && !fits.ok()) {
        return InContext(Cat(Quote(request_.path), " does not fit"), fits);
      }
      loads.push_back(std::move(load));
    }
    return loads;
  }

  absl::StatusOr<DeviceLoad> PlanOn(WeightCache& cache) {
    DeviceLoad load(cache);
    std::vector<std::string> yielded;
    for (WeightSpec spec : specs_) {
      const std::optional<WeightCache::Found> held = cache.Find(spec.name);
      NameAction action = NameAction::kPut;
      if (held) {
        BALLAST_ASSIGN_OR_RETURN(action, ownership_.Decide(*held, spec));
        ownership_.Inherit(held->spec, spec);
      }
      if (action == NameAction::kYield) {
        yielded.push_back(std::move(spec.name));
      } else {
        load.Add(std::move(spec), held, action);
      }
    }
    if (!yielded.empty()) {
      Log(Level::kWarning, yielded.size(), " tensors of ", Quote(request_.path),
          " are not preloaded, since the store has other weights of their names on ",
          cache.device(), ", such as ", Quote(yielded.front()));
    }
    return load;
  }

  Catalog& catalog_;
  const LoadRequest& request_;
  const Caller caller_;
  Ownership ownership_;
  std::vector<WeightSpec> specs_;
  const std::vector<WeightCache*> targets_;
  int64_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<LoadResult> LoadModel(Catalog& catalog, const LoadRequest& request,
                                     const Caller& caller, const LoadProgress& progress) {
  absl::StatusOr<Model> read = ReadModel(catalog.roots(), request.path);
  if (!request.may_manage && !request.validate_only && !(read.ok() && IsAdapter(*read))) {
    return absl::PermissionDeniedError(
        "loading anything but a LoRA adapter needs a token with the `manage` role");
  }
  BALLAST_ASSIGN_OR_RETURN(Model model, std::move(read));
  if (!request.raw)
    BALLAST_RETURN_IF_ERROR(
        InContext(Quote(request.path), ConvertCheckpoint(catalog.roots(), model)));
  LoadResult result{.source = model.source};
  BALLAST_RETURN_IF_ERROR(TakeSettings(model, request, result));
  BALLAST_ASSIGN_OR_RETURN(std::vector<WeightSpec> specs,
                           SelectTensors(catalog, model, request, caller, result.skipped));
  std::vector<std::string> names;
  for (const WeightSpec& spec : specs) names.push_back(spec.name);
  BALLAST_ASSIGN_OR_RETURN(
      const std::vector<WeightCache*> targets,
      catalog.Targets(request.devices, names, request.is_private ? caller.token : kNoToken));
  if (request.is_private && !request.validate_only) {
    BALLAST_ASSIGN_OR_RETURN(result.weights, LoadPrivate(catalog, request, specs, targets, caller));
    for (const WeightInfo& weight : result.weights) result.total_bytes += weight.type.bytes();
    return result;
  }
  ModelLoad load(catalog, model, request, std::move(specs), targets, caller);
  result.total_bytes = load.total_bytes();
  if (request.validate_only) {
    BALLAST_RETURN_IF_ERROR(load.Validate(result));
    return result;
  }

  for (const std::string& name : names) {
    BALLAST_RETURN_IF_ERROR(catalog.CheckNameIsFree(name, /*is_private=*/false, {caller.token}));
  }
  for (const WeightCache* cache : targets) {
    BALLAST_RETURN_IF_ERROR(catalog.CheckCount(*cache, names));
  }
  const auto report = [&](int64_t done) {
    if (progress) progress(done, result.total_bytes);
  };
  report(0);
  BALLAST_ASSIGN_OR_RETURN(const Catalog::FileClaim claim, catalog.ClaimFile(model.source, caller));
  absl::StatusOr<std::vector<WeightInfo>> weights = load.Run(report);
  while (absl::IsAborted(weights.status())) weights = load.Run(report);
  BALLAST_ASSIGN_OR_RETURN(result.weights, std::move(weights));
  report(result.total_bytes);
  return result;
}

}  // namespace ballast
