#include "engine/weights/ownership.h"

#include <sys/stat.h>

#include <algorithm>

namespace ballast {
namespace {

bool IsQuantizedAlike(const WeightSpec& held, const WeightSpec& wanted) {
  const bool quantized = wanted.origin->quantized_from.has_value();
  return held.origin->quantized_from.has_value() == quantized &&
         (!quantized || held.type.dtype() == wanted.type.dtype());
}

// Of two weights from one model: whether nothing can have changed.
bool IsSameTensor(const WeightSpec& held, const WeightSpec& wanted) {
  const Origin& a = *held.origin;
  const Origin& b = *wanted.origin;
  return held.type == wanted.type && a.stamp == b.stamp && a.offset == b.offset &&
         (a.conversion && b.conversion ? *a.conversion == *b.conversion
                                       : a.conversion == b.conversion);
}

absl::Status NameTaken(const WeightSpec& held, const WeightSpec& wanted) {
  const std::string holder =
      held.is_upload() ? "an upload" : Cat(held.type.ToString(), " from ", Quote(held.path));
  return Error(Reason::kNameTaken, held.name,
               Cat("loading ", Quote(wanted.path), " would replace weight ", Quote(held.name),
                   ", which is ", holder, ": load it under another prefix, or ask to replace ",
                   "(replace=True, --replace)"));
}

}  // namespace

Ownership::Ownership(const Catalog& catalog, const Model& model, const LoadRequest& request)
    : catalog_(catalog), request_(request), named_(Resolved(request.path)) {
  for (const ModelFile& file : model.files) {
    if (const std::optional<FileId> id = IdOf(file.path)) files_.insert(*id);
  }
}

bool Ownership::Owns(const WeightSpec& held, const WeightSpec& wanted) {
  return !held.is_upload() && IsQuantizedAlike(held, wanted) && IsFromThisModel(held);
}

void Ownership::Inherit(const WeightSpec& held, WeightSpec& wanted) {
  if (!Owns(held, wanted)) return;
  wanted.preloaded = held.preloaded;
  const std::optional<FileId> id = IdOf(held.origin->file);
  if (!id || id != IdOf(wanted.origin->file)) return;
  wanted.path = held.path;
  wanted.origin->file = held.origin->file;
}

absl::Status Ownership::Checksum(std::span<WeightSpec> specs, const Caller& caller) {
  std::vector<FillJob> jobs;
  for (WeightSpec& spec : specs) {
    bool compared = false;
    for (const WeightCache* cache : catalog_.caches()) {
      const std::optional<WeightCache::Found> held = cache->Find(spec.name);
      if (!held || !held->spec.crc || held->spec.type != spec.type) continue;
      const bool owned = Owns(held->spec, spec);
      if (owned && IsSameTensor(held->spec, spec)) spec.crc = held->spec.crc;
      compared |= owned || !request_.validate_only;
    }
    if (compared && !spec.crc) jobs.push_back({&spec});
  }
  return catalog_.caches().front()->transfer().Fill(jobs, caller);
}

absl::StatusOr<NameAction> Ownership::Decide(const WeightCache::Found& held,
                                             const WeightSpec& wanted) {
  const WeightSpec& old = held.spec;
  if (wanted.crc && !old.doubted && held.info.version == wanted.Version()) {
    if (old.is_upload()) {
      if (held.loss.ok() && !request_.replace) return NameAction::kKeep;
    } else if (Owns(old, wanted)) {
      return held.loss.ok() && IsSameTensor(old, wanted) ? NameAction::kKeep : NameAction::kRefresh;
    } else if (!held.loss.ok() || HasLeftItsFile(old)) {
      return NameAction::kRefresh;
    } else {
      return MayReplace(old, wanted) ? NameAction::kAdopt : NameAction::kKeep;
    }
  }
  if (MayReplace(old, wanted)) return NameAction::kPut;
  if (request_.preload) return NameAction::kYield;
  return NameTaken(old, wanted);
}

std::vector<std::string> Ownership::LoadedPrefixes(std::span<WeightCache* const> caches,
                                                   std::span<const WeightSpec> specs) {
  if (specs.empty()) return {};
  const auto tensor = [&](const WeightSpec& spec) {
    return spec.name.substr(request_.prefix.size());
  };
  const std::string first = tensor(specs.front());
  std::set<std::string> prefixes;
  for (const WeightCache* cache : caches) {
    for (std::string& prefix : cache->NamesEndingWith(first)) {
      prefix.resize(prefix.size() - first.size());
      const auto is_loaded = [&](const WeightSpec& spec) {
        const std::optional<WeightCache::Found> held = cache->Find(prefix + tensor(spec));
        return held && held->spec.type == spec.type && Owns(held->spec, spec);
      };
      if (std::ranges::all_of(specs, is_loaded)) prefixes.insert(prefix);
    }
  }
  return {prefixes.begin(), prefixes.end()};
}

std::optional<std::string> Ownership::Resolved(const std::string& path) const {
  const absl::StatusOr<Roots::Located> located = catalog_.roots().Locate(path);
  return located.ok() ? std::optional(located->resolved) : std::nullopt;
}

std::optional<Ownership::FileId> Ownership::IdOf(const std::string& path) {
  const auto [id, added] = ids_.try_emplace(path);
  if (added) {
    const std::optional<std::string> resolved = Resolved(path);
    struct stat status{};
    if (resolved && stat(resolved->c_str(), &status) == 0) {
      id->second.emplace(status.st_dev, status.st_ino);
    }
  }
  return id->second;
}

// Its paths are resolved as they are now, so a link that has moved counts as a changed file.
bool Ownership::IsFromThisModel(const WeightSpec& held) {
  const auto [known, added] = from_this_model_.try_emplace({held.path, held.origin->file});
  if (added) {
    const std::optional<FileId> file = IdOf(held.origin->file);
    known->second = (named_ && Resolved(held.path) == named_) || (file && files_.contains(*file));
  }
  return known->second;
}

bool Ownership::MayReplace(const WeightSpec& held, const WeightSpec& wanted) {
  if (request_.replace) return true;
  if (held.is_upload()) return false;
  // A client's load is a choice. A preload could bring back the very weight that was replaced.
  if (held.doubted) return !request_.preload;
  return Owns(held, wanted) || (request_.preload && held.preloaded);
}

bool Ownership::HasLeftItsFile(const WeightSpec& held) {
  const auto [stamp, added] = stamps_.try_emplace(held.origin->file);
  if (added) {
    const absl::StatusOr<File> file = held.origin->source->Open(held.origin->file);
    if (file.ok()) stamp->second = file->Stamp().value_or(FileStamp());
  }
  return stamp->second != held.origin->stamp;
}

}  // namespace ballast
