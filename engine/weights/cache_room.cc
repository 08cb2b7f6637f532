// How the cache leases, restores and makes room.
#include <algorithm>
#include <thread>
#include <tuple>
#include <unordered_set>
#include <utility>

#include "engine/base/log.h"
#include "engine/weights/cache.h"

namespace ballast {
namespace {

// Ending a lease signals nothing, so that it stays one atomic operation. Whoever waits looks again.
constexpr std::chrono::microseconds kDrainInterval{500};

// Runs `work` with `lock` released.
template <class Work>
auto Unlocked(std::unique_lock<std::mutex>& lock, Work work) {
  lock.unlock();
  auto result = work();
  lock.lock();
  return result;
}

}  // namespace

// A place in the queue for room. Made, used and destroyed under the cache's lock.
class WeightCache::Turn {
 public:
  explicit Turn(WeightCache& cache)
      : cache_(cache), place_(cache.turns_.insert(cache.turns_.end(), this)) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    cache_.turns_.erase(place_);
    cache_.turn_ended_.notify_all();
  }

  bool has_come() const { return cache_.turns_.front() == this; }

  // Until some turn ends, or it is time to look at the caller again.
  absl::Status Wait(Lock& lock, const Caller& caller) {
    cache_.turn_ended_.wait_for(lock, Caller::kPollInterval);
    return Unlocked(lock, [&] { return caller.Check(); });
  }

 private:
  WeightCache& cache_;
  const std::list<const Turn*>::iterator place_;
};

absl::StatusOr<std::vector<WeightLease>> WeightCache::Lease(std::span<const std::string> names,
                                                            const Caller& caller) {
  Lock lock(mutex_);
  DropRecentLeases();
  return LeaseLocked(lock, names, caller);
}

absl::StatusOr<WeightCache::SharedLeases> WeightCache::LeaseShared(
    std::string_view key, std::span<const std::string> names, const Caller& caller) {
  const std::pair<TokenId, std::string> token_and_key(caller.token, key);
  Lock lock(mutex_);
  if (const RecentLeases* known = draining_ ? nullptr : recent_.Find(token_and_key)) {
    hits_ += std::ssize(names);
    return known->leases;
  }
  BALLAST_ASSIGN_OR_RETURN(std::vector<WeightLease> leases, LeaseLocked(lock, names, caller));
  RecentLeases recent = {caller.token,
                         std::make_shared<const std::vector<WeightLease>>(std::move(leases))};
  for (const std::string& name : names) {
    WeightTable::Entry* entry = EntryFor(name, caller.token);
    if (entry->evictable()) recent.evictable.push_back(entry);
  }
  return recent_.Insert(token_and_key, std::move(recent), std::ssize(names)).leases;
}

void WeightCache::DropRecentLeases() {
  std::vector<WeightTable::Entry*> newest_first;
  recent_.EraseIf([&](const RecentLeases& recent) {
    newest_first.insert(newest_first.end(), recent.evictable.rbegin(), recent.evictable.rend());
    return true;
  });
  for (size_t i = newest_first.size(); i > 0; --i) table_.Touch(*newest_first[i - 1]);
}

absl::StatusOr<std::vector<WeightLease>> WeightCache::LeaseLocked(
    Lock& lock, std::span<const std::string> names, const Caller& caller) {
  std::vector<WeightLease> leases;
  leases.reserve(names.size());
  int64_t misses = 0;
  std::optional<Turn> turn;
  while (!LeaseResident(names, caller.token, leases)) {
    for (const std::string& name : names) {
      if (!EntryFor(name, caller.token)) return WeightNotFound(name, device());
    }
    if (!turn) turn.emplace(*this);
    BALLAST_RETURN_IF_ERROR(turn->has_come() ? Restore(lock, names, caller, misses)
                                             : turn->Wait(lock, caller));
  }
  hits_ += std::max<int64_t>(std::ssize(names) - misses, 0);
  return leases;
}

bool WeightCache::LeaseResident(std::span<const std::string> names, TokenId token,
                                std::vector<WeightLease>& leases) {
  for (const std::string& name : names) {
    WeightTable::Entry* entry = EntryFor(name, token);
    if (!entry || !entry->resident || (draining_ && entry->evictable())) {
      leases.clear();
      return false;
    }
    table_.Touch(*entry);
    leases.emplace_back(entry->resident);
  }
  return true;
}

// It returns under the lock with all of `names` resident, unless one was replaced meanwhile.
absl::Status WeightCache::Restore(Lock& lock, std::span<const std::string> names,
                                  const Caller& caller, int64_t& misses) {
  std::vector<WeightTable::Resident> held;
  int64_t held_bytes = 0;
  std::vector<WeightSpec> specs;
  std::vector<TensorType> types;
  std::vector<std::pair<uint64_t, Origin>> sources;  // Generations and origins, before the read.
  std::unordered_set<const WeightTable::Entry*> seen;
  for (const std::string& name : names) {
    const WeightTable::Entry* entry = EntryFor(name, caller.token);
    if (entry->spec.doubted) return entry->loss;
    if (!seen.insert(entry).second) continue;
    if (entry->resident) {
      held.push_back(entry->resident);
      if (entry->evictable()) held_bytes += entry->resident->buffer.bytes();
    } else {
      specs.push_back(entry->spec);
      types.push_back(entry->spec.type);
      sources.emplace_back(entry->generation, *entry->spec.origin);
    }
  }
  misses += std::ssize(specs);
  misses_ += std::ssize(specs);

  BALLAST_ASSIGN_OR_RETURN(std::vector<StagedWeight> staged,
                           MakeRoom(lock, types, held_bytes, caller));
  std::vector<FillJob> jobs;
  jobs.reserve(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    jobs.push_back({&specs[i], staged[i].matrix()});
  }
  absl::Status filled = Unlocked(lock, [&] { return transfer_.Fill(jobs, caller); });

  for (size_t i = 0; i < specs.size(); ++i) {
    WeightTable::Entry* entry = table_.Find(specs[i].name);
    const bool current = entry && std::tie(entry->generation, entry->spec.origin) ==
                                      std::tie(sources[i].first, sources[i].second);
    if (jobs[i].lost && !current) return absl::OkStatus();  // Its file went with it.
    if (jobs[i].lost && std::exchange(entry->loss, filled).ok()) {
      lock.unlock();
      Log(Level::kError, filled.message());  // Once, however often it is asked for.
      lock.lock();
      break;
    }
    if (filled.ok() && current) {
      entry->spec.origin = specs[i].origin;
      entry->spec.crc = specs[i].crc;
      Publish(table_, *entry, staged[i]);
    }
  }
  return filled;
}

absl::StatusOr<std::vector<StagedWeight>> WeightCache::Stage(std::span<const TensorType> types,
                                                             const Caller& caller) {
  if (types.empty()) return std::vector<StagedWeight>();
  Lock lock(mutex_);
  Turn turn(*this);
  while (!turn.has_come()) BALLAST_RETURN_IF_ERROR(turn.Wait(lock, caller));
  return MakeRoom(lock, types, 0, caller);
}

absl::StatusOr<std::vector<StagedWeight>> WeightCache::MakeRoom(Lock& lock,
                                                                std::span<const TensorType> types,
                                                                int64_t own_bytes,
                                                                const Caller& caller) {
  BALLAST_RETURN_IF_ERROR(CheckRoom(types, own_bytes));
  const auto timeout = Clock::now() + room_timeout_;
  std::vector<StagedWeight> staged;
  absl::Status status = Unlocked(lock, [&] { return Allocate(types, staged); });

  // It ends with an attempt that no lease stood in the way of.
  for (bool leased = true; leased && ReasonOf(status) == Reason::kOverBudget;) {
    draining_ = true;
    DropRecentLeases();
    leased = LeasesHoldRoom(own_bytes);
    status = Unlocked(lock, [&]() -> absl::Status {
      BALLAST_RETURN_IF_ERROR(caller.Check());
      if (leased) std::this_thread::sleep_for(kDrainInterval);
      return Allocate(types, staged);
    });
    if (leased && ReasonOf(status) == Reason::kOverBudget && Clock::now() >= timeout) {
      status = Error(Reason::kOverloaded, device(),
                     Cat(status.message(), " while it is in use; waited ", room_timeout_.count(),
                         " s (--room_timeout) for that to end"));
    }
  }
  if (std::exchange(draining_, false)) turn_ended_.notify_all();
  if (!status.ok()) return status;
  return staged;
}

absl::Status WeightCache::CheckFits(std::span<const TensorType> types) const {
  const std::scoped_lock lock(mutex_);
  const absl::Status status = CheckRoom(types, 0);
  return ReasonOf(status) == Reason::kOverBudget ? status : absl::OkStatus();
}

absl::Status WeightCache::CheckRoom(std::span<const TensorType> types, int64_t own_bytes) const {
  int64_t needed = own_bytes;
  for (const TensorType& type : types) needed += ChargeOf(type);
  const int64_t room = RoomLocked();
  const int64_t staged = staged_bytes_;
  if (needed <= room - staged) return absl::OkStatus();

  const DeviceInfo& info = backend_.info();
  return Error(
      needed > room ? Reason::kOverBudget : Reason::kOverloaded, info.name,
      Cat(info.name, " has no room for ", ByteCount(needed), " of weights: of its budget of ",
          ByteCount(info.budget_bytes), ", weights that cannot be evicted take ",
          ByteCount(FixedLocked()), ", uploads and loads in flight ", ByteCount(staged),
          ", workspaces ", ByteCount(memory_.usage().workspace_bytes), " and scratch ",
          ByteCount(info.scratch_allowance())));
}

absl::Status WeightCache::Allocate(std::span<const TensorType> types,
                                   std::vector<StagedWeight>& staged) {
  for (const TensorType& type : types.subspan(staged.size())) {
    BALLAST_ASSIGN_OR_RETURN(DeviceBuffer buffer,
                             memory_.Allocate(MemoryKind::kWeights, backend_.LayoutOf(type).bytes));
    const kernels::Matrix matrix{buffer.data(), type.dtype(), type.rows(), type.columns()};
    staged_bytes_ += buffer.bytes();
    staged.emplace_back().weight_ = {new ResidentWeight{type, std::move(buffer), matrix},
                                     StagedWeight::Unstage{&staged_bytes_}};
  }
  return absl::OkStatus();
}

// The leases may be of weights in the table, or of ones that have since been replaced or deleted.
bool WeightCache::LeasesHoldRoom(int64_t own_bytes) const {
  int64_t leased = memory_.usage().weight_bytes - FixedLocked() - staged_bytes_;
  for (const WeightTable::Entry* entry : table_.by_use()) {
    if (!entry->leased()) leased -= entry->resident->buffer.bytes();
  }
  return leased > own_bytes;
}

int64_t WeightCache::ChargeOf(const TensorType& type) const {
  return DeviceMemory::Charge(backend_.LayoutOf(type).bytes);
}

int64_t WeightCache::Room() const {
  const std::scoped_lock lock(mutex_);
  return RoomLocked();
}

int64_t WeightCache::FixedBytes() const {
  const std::scoped_lock lock(mutex_);
  return FixedLocked();
}

int64_t WeightCache::RoomLocked() const { return memory_.room() - FixedLocked(); }

}  // namespace ballast
