#include "engine/weights/weights.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/escaping.h"
#include "engine/weights/catalog.h"
#include "engine/weights/load.h"
#include "engine/weights/reader.h"
#include "engine/weights/upload.h"

namespace ballast {
namespace {

using Kind = WeightChange::Kind;

constexpr int kMaxPageSize = 1000;
constexpr size_t kMaxPageTextBytes = size_t{1} << 20;

// A weight's place in a listing: its name, then its device.
using ListKey = std::pair<std::string, std::string>;

std::string TokenFor(const ListKey& key) {
  return absl::WebSafeBase64Escape(Cat(key.second, "/", key.first));
}

absl::StatusOr<ListKey> ParseToken(std::string_view token) {
  if (token.empty()) return ListKey();
  std::string text;
  const bool decoded = absl::WebSafeBase64Unescape(std::string(token), &text);
  const size_t slash = text.find('/');
  if (!decoded || slash == std::string::npos) {
    return InvalidArgument(Quote(token), " is not a page token of this server");
  }
  return ListKey(text.substr(slash + 1), text.substr(0, slash));
}

// The weights that a selector takes on one device.
struct Selection {
  std::string device;
  WeightCache* cache;  // Null for a device that only the store still knows.
  std::vector<std::string> names;
};

void AddStoredOnAbsentDevices(const Catalog& catalog, const WeightSelector& selector,
                              std::vector<Selection>& selections) {
  const std::set<std::string> names(selector.names.begin(), selector.names.end());
  for (const auto& [device, name] : catalog.StoredOnAbsentDevices()) {
    if (!selector.device.empty() && selector.device != device) continue;
    if (names.contains(name) || (selector.prefix && name.starts_with(*selector.prefix))) {
      selections.push_back({device, nullptr, {name}});
    }
  }
}

// Moves what `selector` takes of the private weights of `owner` into the result.
std::vector<Selection> SelectPrivate(const Catalog& catalog, TokenId owner,
                                     WeightSelector& selector) {
  std::vector<Selection> selections;
  std::set<std::string> found;
  for (WeightCache* cache : catalog.Caches(selector.device).value_or(std::vector<WeightCache*>())) {
    std::set<std::string> names;
    if (selector.prefix && owner != kNoToken) {
      const auto listed = cache->Names(*selector.prefix, "", SIZE_MAX, /*with_lost=*/true, owner);
      names.insert(listed.begin(), listed.end());
    }
    for (const std::string& name : selector.names) {
      const std::optional<WeightCache::Found> held = cache->Find(name, owner);
      if (held && held->info.is_private) names.insert(name);
    }
    if (names.empty()) continue;
    selections.push_back({cache->device(), cache, {names.begin(), names.end()}});
    found.merge(names);
  }
  std::erase_if(selector.names, [&](const std::string& name) { return found.contains(name); });
  return selections;
}

// Deleting also reaches what a listing leaves out: lost weights, and those of absent devices.
absl::StatusOr<std::vector<Selection>> Select(const Catalog& catalog,
                                              const WeightSelector& selector,
                                              bool to_delete = false) {
  if (selector.names.empty() && !selector.prefix) {
    return InvalidArgument("the selector has no names and no prefix; an empty prefix takes all");
  }
  std::vector<Selection> selections;
  if (to_delete) AddStoredOnAbsentDevices(catalog, selector, selections);
  const absl::StatusOr<std::vector<WeightCache*>> caches = catalog.Caches(selector.device);
  if (!caches.ok() && selections.empty()) return caches.status();

  for (WeightCache* cache : caches.value_or(std::vector<WeightCache*>())) {
    std::vector<std::string> names;
    if (selector.prefix) names = cache->Names(*selector.prefix, "", SIZE_MAX, to_delete);
    for (const std::string& name : selector.names) {
      if (cache->Find(name)) names.push_back(name);
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    selections.push_back({cache->device(), cache, std::move(names)});
  }

  std::set<std::string_view> missing(selector.names.begin(), selector.names.end());
  for (const Selection& selection : selections) {
    for (const std::string& name : selection.names) missing.erase(name);
  }
  if (!missing.empty()) return WeightNotFound(*missing.begin(), selector.device);
  return selections;
}

int64_t Count(std::span<const Selection> selections) {
  int64_t count = 0;
  for (const Selection& selection : selections) count += std::ssize(selection.names);
  return count;
}

absl::StatusOr<int64_t> Change(Catalog& catalog, std::span<const Selection> selections, Kind kind) {
  std::vector<StagedChange> changes;
  for (const Selection& selection : selections) {
    for (const std::string& name : selection.names) {
      changes.push_back({{kind, selection.device, {name}}});
    }
  }
  BALLAST_RETURN_IF_ERROR(catalog.Commit(std::move(changes)).status());
  return Count(selections);
}

// Always in the order of the devices, so that two calls never wait for each other.
absl::StatusOr<std::vector<std::vector<WeightLease>>> LeaseAll(
    std::span<const Selection> selections, const Caller& caller) {
  std::vector<std::vector<WeightLease>> leases;
  for (const Selection& selection : selections) {
    BALLAST_ASSIGN_OR_RETURN(leases.emplace_back(),
                             selection.cache->Lease(selection.names, SharedOnly(caller)));
  }
  return leases;
}

struct Holder {
  WeightCache* cache;
  WeightCache::Found found;
};

absl::StatusOr<Holder> FirstHolder(const Catalog& catalog, std::string_view name,
                                   std::string_view device, TokenId token) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<WeightCache*> caches, catalog.Caches(device));
  for (WeightCache* cache : caches) {
    if (auto found = cache->Find(name, token)) return Holder{cache, *std::move(found)};
  }
  return WeightNotFound(name, device);
}

// Only the names that no device has any more.
void RememberDeleted(Catalog& catalog, std::span<const Selection> selections) {
  for (const Selection& selection : selections) {
    for (const std::string& name : selection.names) {
      catalog.deletions().Remember(name);  // First, so that a put at this moment is not missed.
      if (FirstHolder(catalog, name, "", kNoToken).ok()) catalog.deletions().Forget(name);
    }
  }
}

}  // namespace

Weights::Weights(std::unique_ptr<Catalog> catalog) : catalog_(std::move(catalog)) {}
Weights::~Weights() = default;

absl::StatusOr<std::unique_ptr<Weights>> Weights::Create(std::vector<WeightCache*> caches,
                                                         const WeightsOptions& options) {
  BALLAST_ASSIGN_OR_RETURN(auto catalog, Catalog::Create(std::move(caches), options));
  return std::unique_ptr<Weights>(new Weights(std::move(catalog)));
}

absl::StatusOr<std::unique_ptr<WeightUpload>> Weights::Upload(UploadHeader header,
                                                              const Caller& caller) {
  return BeginUpload(*catalog_, std::move(header), caller);
}

absl::StatusOr<LoadResult> Weights::Load(const LoadRequest& request, const Caller& caller,
                                         const LoadProgress& progress) {
  return LoadModel(*catalog_, request, caller, progress);
}

absl::StatusOr<WeightPage> Weights::List(std::string_view prefix, std::string_view device,
                                         int page_size, std::string_view page_token,
                                         bool with_deleted, TokenId token) const {
  if (page_size < 0) return InvalidArgument("page_size is ", page_size, ", which is negative");
  const size_t limit = page_size == 0 ? kMaxPageSize : std::min(page_size, kMaxPageSize);
  BALLAST_ASSIGN_OR_RETURN(const ListKey first, ParseToken(page_token));
  BALLAST_ASSIGN_OR_RETURN(const std::vector<WeightCache*> caches, catalog_->Caches(device));

  // From each device: one that may precede the token, a page, and the next page's first.
  std::map<ListKey, const WeightCache*> keys;
  for (const WeightCache* cache : caches) {
    for (const TokenId owner : std::set{kNoToken, token}) {
      for (std::string& name :
           cache->Names(prefix, first.first, limit + 2, /*with_lost=*/false, owner)) {
        keys.emplace(ListKey(std::move(name), cache->device()), cache);
      }
    }
  }
  if (with_deleted) {
    for (std::string& name : catalog_->deletions().Names(prefix, first.first, limit + 2)) {
      keys.emplace(ListKey(std::move(name), ""), nullptr);
    }
  }
  WeightPage page;
  size_t text_bytes = 0;
  auto key = keys.lower_bound(first);
  for (size_t i = 0; i < limit && text_bytes < kMaxPageTextBytes && key != keys.end(); ++i, ++key) {
    const std::string& name = key->first.first;
    if (!key->second) {
      text_bytes += name.size();
      page.deleted.push_back(name);
    } else if (auto found = key->second->Find(name, token)) {
      text_bytes += found->info.name.size() + found->info.path.size();
      page.weights.push_back(std::move(found->info));
    }
  }
  if (key != keys.end()) page.next_page_token = TokenFor(key->first);
  return page;
}

absl::StatusOr<WeightInfo> Weights::Get(std::string_view name, std::string_view device,
                                        TokenId token) const {
  BALLAST_ASSIGN_OR_RETURN(Holder holder, FirstHolder(*catalog_, name, device, token));
  BALLAST_RETURN_IF_ERROR(holder.found.loss);
  return std::move(holder.found.info);
}

absl::StatusOr<std::unique_ptr<WeightReader>> Weights::Read(std::string_view name,
                                                            std::string_view device, bool decode,
                                                            TokenId token) {
  BALLAST_ASSIGN_OR_RETURN(Holder holder, FirstHolder(*catalog_, name, device, token));
  return OpenReader(*holder.cache, std::move(holder.found.info), decode);
}

absl::StatusOr<int64_t> Weights::Delete(const WeightSelector& selector, bool remember,
                                        const Access& access) {
  WeightSelector rest = selector;
  const std::vector<Selection> own = SelectPrivate(*catalog_, access.token, rest);
  if (!own.empty() && !access.may_manage) rest.prefix.reset();
  std::vector<Selection> shared;
  if (own.empty() || !rest.names.empty() || rest.prefix) {
    BALLAST_ASSIGN_OR_RETURN(shared, Select(*catalog_, rest, /*to_delete=*/true));
  }
  if (Count(shared) > 0) {
    if (!access.may_manage) {
      return absl::PermissionDeniedError(
          "deleting a shared weight needs a token with the `manage` role");
    }
    BALLAST_RETURN_IF_ERROR(Change(*catalog_, shared, Kind::kDelete).status());
    if (remember) RememberDeleted(*catalog_, shared);
  }
  for (const Selection& selection : own)
    selection.cache->DeletePrivate(access.token, selection.names);
  return Count(own) + Count(shared);
}

void Weights::DeleteOrphans(const std::function<bool(TokenId)>& is_withdrawn) {
  for (WeightCache* cache : catalog_->caches()) {
    for (const TokenId owner : cache->Owners()) {
      if (!is_withdrawn(owner)) continue;
      cache->DeletePrivate(owner, cache->Names("", "", SIZE_MAX, /*with_lost=*/true, owner));
    }
  }
}

absl::StatusOr<int64_t> Weights::Pin(const WeightSelector& selector, const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const auto selections, Select(*catalog_, selector));
  BALLAST_ASSIGN_OR_RETURN(const auto leases, LeaseAll(selections, caller));
  return Change(*catalog_, selections, Kind::kPin);
}

absl::StatusOr<int64_t> Weights::Unpin(const WeightSelector& selector) {
  BALLAST_ASSIGN_OR_RETURN(const auto selections, Select(*catalog_, selector));
  return Change(*catalog_, selections, Kind::kUnpin);
}

absl::StatusOr<int64_t> Weights::Prefetch(const WeightSelector& selector, const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const auto selections, Select(*catalog_, selector));
  BALLAST_RETURN_IF_ERROR(LeaseAll(selections, caller).status());
  return Count(selections);
}

absl::StatusOr<int64_t> Weights::Evict(const WeightSelector& selector) {
  BALLAST_ASSIGN_OR_RETURN(const auto selections, Select(*catalog_, selector));
  for (const bool check_only : {true, false}) {
    for (const Selection& selection : selections) {
      BALLAST_RETURN_IF_ERROR(selection.cache->Evict(selection.names, check_only));
    }
  }
  return Count(selections);
}

}  // namespace ballast
