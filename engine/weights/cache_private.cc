// How the cache takes in private weights, and gives them up. Nothing here takes a turn, or drops
// leases that do not hold the weights concerned.
#include <algorithm>
#include <unordered_set>

#include "engine/weights/cache.h"

namespace ballast {

absl::StatusOr<StagedWeight> WeightCache::StagePrivate(TokenId owner, std::string_view name,
                                                       const TensorType& type, bool bounded,
                                                       const Caller& caller) {
  const int64_t charge = ChargeOf(type);
  const int64_t in_use = bytes_in_use_ ? bytes_in_use_(caller.client) : 0;
  Lock lock(mutex_);
  BALLAST_RETURN_IF_ERROR(private_.Reserve(owner, name, charge, bounded));
  const int64_t spare = RoomLocked() - staged_bytes_ - in_use;
  staged_bytes_ += charge;  // So that uploads which begin together do not count on the same room.
  lock.unlock();
  std::shared_ptr<void> reservation(nullptr, [this, owner, charge](void* /*nothing*/) {
    const std::scoped_lock releasing(mutex_);
    private_.Release(owner, charge);
  });

  std::vector<StagedWeight> staged;
  const absl::Status status =
      charge <= spare
          ? Allocate({&type, 1}, staged)
          : Error(Reason::kOverBudget, device(),
                  Cat(device(), " has no room for a private weight of ", ByteCount(charge),
                      ": the weights and workspaces that are in use leave ",
                      ByteCount(std::max<int64_t>(spare, 0))));
  staged_bytes_ -= charge;
  BALLAST_RETURN_IF_ERROR(status);
  staged.front().reservation_ = std::move(reservation);
  return std::move(staged.front());
}

WeightInfo WeightCache::PutPrivate(TokenId owner, const WeightSpec& spec, StagedWeight& staged) {
  std::vector<WeightTable::Resident> retired;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  if (table_.Find(spec.name)) DropRecentLeases();  // Some may hold the weight that this one hides.
  retired = ErasePrivate(owner, {&spec.name, 1});
  WeightTable& table = private_.Of(owner);
  WeightTable::Entry& entry = table.Insert(spec, NextSerial());
  staged.weight_->owner = owner;
  Publish(table, entry, staged);
  return Describe(entry).info;
}

void WeightCache::DeletePrivate(TokenId owner, std::span<const std::string> names) {
  std::vector<WeightTable::Resident> retired;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  retired = ErasePrivate(owner, names);
  private_.Tidy();
}

bool WeightCache::IsAnyPrivate(std::span<const std::string> names, TokenId token) const {
  const std::scoped_lock lock(mutex_);
  const WeightTable* own = private_.Find(token);
  return own &&
         std::ranges::any_of(names, [&](const auto& name) { return own->Find(name) != nullptr; });
}

std::vector<TokenId> WeightCache::Owners() const {
  const std::scoped_lock lock(mutex_);
  return private_.owners();
}

std::vector<WeightTable::Resident> WeightCache::ErasePrivate(TokenId owner,
                                                             std::span<const std::string> names) {
  WeightTable& table = private_.Of(owner);
  std::vector<WeightTable::Resident> retired;
  std::unordered_set<uint64_t> leased;
  for (const std::string& name : names) {
    WeightTable::Entry* entry = table.Find(name);
    if (!entry) continue;
    if (entry->leased()) leased.insert(entry->generation);
    retired.push_back(table.Erase(*entry));
  }
  if (leased.empty()) return retired;
  recent_.EraseIf([&](const RecentLeases& recent) {
    return recent.token == owner && std::ranges::any_of(*recent.leases, [&](const auto& lease) {
             return lease.owner() == owner && leased.contains(lease.generation());
           });
  });
  return retired;
}

}  // namespace ballast
