// The cache's bookkeeping. Leasing and making room are in cache_room.cc, and private weights in
// cache_private.cc.
#include "engine/weights/cache.h"

namespace ballast {
namespace {

// Dropping them all takes a few milliseconds at most.
constexpr int64_t kMostRecentKeys = 1024;
constexpr int64_t kMostRecentLeases = int64_t{1} << 18;

const char* WhyNotEvictable(const WeightTable::Entry& entry) {
  if (entry.spec.pinned) return "it is pinned";
  if (!entry.spec.origin) return "it has no other copy, being an upload with no --store_dir";
  return entry.leased() ? "it is in use" : nullptr;
}

}  // namespace

Caller SharedOnly(Caller caller) {
  caller.token = kNoToken;
  return caller;
}

absl::Status WeightNotFound(std::string_view name, std::string_view device) {
  return Error(Reason::kWeightNotFound, name,
               Cat("there is no weight ", Quote(name), device.empty() ? "" : " on ", device));
}

void StagedWeight::Unstage::operator()(ResidentWeight* weight) const {
  *staged_bytes -= weight->buffer.bytes();
  delete weight;
}

WeightCache::WeightCache(Backend& backend, DeviceMemory& memory, HostPool& host_pool,
                         const WeightsOptions& options)
    : backend_(backend),
      memory_(memory),
      transfer_(backend, host_pool),
      room_timeout_(options.room_timeout),
      private_(options.private_limits, backend.info().budget_bytes),
      recent_(kMostRecentKeys, kMostRecentLeases) {
  memory_.set_reclaimer([this](int64_t bytes) { return Reclaim(bytes); });
}

WeightCache::~WeightCache() { memory_.set_reclaimer(nullptr); }

uint64_t WeightCache::NextSerial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

WeightTable::Entry* WeightCache::EntryFor(std::string_view name, TokenId token) const {
  const WeightTable* own = private_.Find(token);
  WeightTable::Entry* entry = own ? own->Find(name) : nullptr;
  return entry ? entry : table_.Find(name);
}

absl::StatusOr<TensorType> WeightCache::TypeOf(std::string_view name, TokenId token) const {
  const std::scoped_lock lock(mutex_);
  const WeightTable::Entry* entry = EntryFor(name, token);
  if (!entry) return WeightNotFound(name, device());
  return entry->spec.type;
}

CacheStats WeightCache::stats() const {
  CacheStats stats = transfer_.stats();
  const std::scoped_lock lock(mutex_);
  stats.weights = std::ssize(table_.entries());
  stats.hits = hits_;
  stats.misses = misses_;
  stats.evictions = evictions_;
  return stats;
}

std::optional<WeightCache::Found> WeightCache::Find(std::string_view name, TokenId token) const {
  const std::scoped_lock lock(mutex_);
  const WeightTable::Entry* entry = EntryFor(name, token);
  return entry ? std::optional(Describe(*entry)) : std::nullopt;
}

WeightCache::Found WeightCache::Describe(const WeightTable::Entry& entry) const {
  const WeightSpec& spec = entry.spec;
  return {.info = {.name = spec.name,
                   .device = device(),
                   .type = spec.type,
                   .resident_bytes = entry.resident ? entry.resident->buffer.bytes() : 0,
                   .resident = entry.resident != nullptr,
                   .pinned = spec.pinned,
                   .restorable = spec.origin.has_value(),
                   .generation = entry.generation,
                   .path = spec.path,
                   .sha256 = spec.sha256,
                   .version = spec.Version(),
                   .is_private = entry.resident && entry.resident->owner != kNoToken},
          .spec = spec,
          .loss = entry.loss};
}

std::optional<std::string> WeightCache::NameWithChecksum(const std::string& sha256,
                                                         TokenId token) const {
  const std::scoped_lock lock(mutex_);
  const WeightTable* own = private_.Find(token);
  const WeightTable::Entry* entry = own ? own->FindByChecksum(sha256) : nullptr;
  if (!entry) entry = table_.FindByChecksum(sha256);
  return entry ? std::optional(entry->spec.name) : std::nullopt;
}

std::vector<std::string> WeightCache::Names(std::string_view prefix, std::string_view first,
                                            size_t limit, bool with_lost, TokenId owner) const {
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  const WeightTable* table = owner == kNoToken ? &table_ : private_.Find(owner);
  if (!table) return names;
  const auto& entries = table->entries();
  for (auto entry = entries.lower_bound(std::max(prefix, first));
       entry != entries.end() && entry->first.starts_with(prefix) && names.size() < limit;
       ++entry) {
    if (with_lost || entry->second.loss.ok()) names.push_back(entry->first);
  }
  return names;
}

std::vector<std::string> WeightCache::NamesEndingWith(std::string_view suffix) const {
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, entry] : table_.entries()) {
    if (name.ends_with(suffix)) names.push_back(name);
  }
  return names;
}

void WeightCache::Apply(std::span<StagedChange> changes) {
  using Kind = WeightChange::Kind;
  std::vector<WeightTable::Resident> retired;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  DropRecentLeases();
  for (auto& [change, staged, if_generation, same_bytes] : changes) {
    if (change.device != device() || change.kind == Kind::kKeep) continue;
    WeightTable::Entry* entry = table_.Find(change.spec.name);
    if (change.kind == Kind::kPin || change.kind == Kind::kUnpin) {
      if (entry) table_.SetPinned(*entry, change.kind == Kind::kPin);
      continue;
    }
    if (entry && same_bytes) {
      const uint64_t generation = entry->generation;
      WeightTable::Resident resident = table_.Erase(*entry);
      table_.SetResident(table_.Insert(change.spec, generation), std::move(resident));
      continue;
    }
    if (entry) retired.push_back(table_.Erase(*entry));
    if (change.kind == Kind::kPut)
      Publish(table_, table_.Insert(change.spec, NextSerial()), staged);
  }
}

void WeightCache::Publish(WeightTable& table, WeightTable::Entry& entry, StagedWeight& staged) {
  if (!staged.weight_) return;
  staged_bytes_ -= staged.weight_->buffer.bytes();
  staged.weight_->generation = entry.generation;
  staged.weight_->residency = NextSerial();
  staged.weight_->version = entry.spec.Version();
  table.SetResident(entry, WeightTable::Resident(staged.weight_.release()));
  entry.loss = absl::OkStatus();
}

absl::Status WeightCache::Evict(std::span<const std::string> names, bool check_only) {
  std::vector<WeightTable::Resident> evicted;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  DropRecentLeases();
  for (const std::string& name : names) {
    const WeightTable::Entry* entry = table_.Find(name);
    if (const char* why = entry ? WhyNotEvictable(*entry) : nullptr) {
      return absl::FailedPreconditionError(
          Cat("weight ", Quote(name), " cannot be evicted from ", device(), ": ", why));
    }
  }
  if (check_only) return absl::OkStatus();
  for (const std::string& name : names) {
    WeightTable::Entry* entry = table_.Find(name);
    if (entry && entry->resident) evicted.push_back(table_.SetResident(*entry, nullptr));
  }
  evictions_ += std::ssize(evicted);
  return absl::OkStatus();
}

bool WeightCache::Reclaim(int64_t bytes) {
  const Lock reclaiming(reclaim_mutex_, std::try_to_lock);
  if (!reclaiming) {
    // What the other call frees may be enough for both, so have the allocation tried again.
    const std::scoped_lock wait(reclaim_mutex_);
    return true;
  }
  std::vector<WeightTable::Resident> evicted;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  DropRecentLeases();
  std::vector<WeightTable::Entry*> victims;
  for (WeightTable::Entry* entry : table_.by_use()) {
    if (bytes <= 0) break;
    if (entry->leased()) continue;
    victims.push_back(entry);
    bytes -= entry->resident->buffer.bytes();
  }
  if (bytes > 0) return false;
  evicted.reserve(victims.size());
  for (WeightTable::Entry* entry : victims) evicted.push_back(table_.SetResident(*entry, nullptr));
  evictions_ += std::ssize(evicted);
  return true;
}

}  // namespace ballast
