#include "engine/weights/device_load.h"

#include <algorithm>

#include "engine/base/log.h"

namespace ballast {

void DeviceLoad::Add(WeightSpec spec, const std::optional<WeightCache::Found>& held,
                     NameAction action) {
  using Kind = WeightChange::Kind;
  const bool stays = action != NameAction::kPut;
  const bool pinned = held && held->info.pinned;
  const bool in_place = stays && held->info.resident && (pinned || !held->info.restorable);
  const int64_t charge = in_place ? 0 : cache_->ChargeOf(spec.type);
  if (!in_place) evictable_.push_back(spec.type);

  // A weight that must be resident, or could never be, is taken regardless, so that Stage()
  // refuses.
  const bool required = spec.pinned || (!stays && (pinned || charge > all_room_));
  if (!required && charge > std::max<int64_t>(room_, 0)) {
    ++deferred_;
    if (!spec.crc) to_checksum_.push_back(changes_.size());
  } else if (stays) {
    room_ -= charge;
    to_lease_.push_back(spec.name);
  } else {
    room_ -= charge;
    to_write_.push_back(changes_.size());
  }

  const uint64_t generation = held ? held->info.generation : 0;
  if (action == NameAction::kRefresh) {
    refreshes_.push_back({{Kind::kPut, cache_->device(), spec}, {}, generation, true});
    refreshes_.back().change.spec.pinned = false;
  }
  const bool is_put = !stays || action == NameAction::kAdopt;
  const Kind kind = is_put ? Kind::kPut : spec.pinned ? Kind::kPin : Kind::kKeep;
  changes_.push_back({{kind, cache_->device(), std::move(spec)}, {}, generation, stays});
}

absl::Status DeviceLoad::Stage(const Caller& caller) {
  std::vector<TensorType> types;
  for (const size_t i : to_write_) types.push_back(changes_[i].change.spec.type);
  BALLAST_ASSIGN_OR_RETURN(std::vector<StagedWeight> staged, cache_->Stage(types, caller));
  for (size_t i = 0; i < staged.size(); ++i) changes_[to_write_[i]].staged = std::move(staged[i]);
  return absl::OkStatus();
}

absl::Status DeviceLoad::Read(const Caller& caller, const std::function<void(int64_t)>& progress) {
  std::vector<FillJob> jobs;
  for (const size_t i : to_write_) {
    jobs.push_back({&changes_[i].change.spec, changes_[i].staged.matrix()});
  }
  for (const size_t i : to_checksum_) jobs.push_back({&changes_[i].change.spec});
  return cache_->transfer().Fill(jobs, caller, progress);
}

absl::StatusOr<std::vector<WeightLease>> DeviceLoad::Lease(const Caller& caller) {
  return cache_->Lease(to_lease_, caller);
}

std::vector<StagedChange> DeviceLoad::TakeChanges() {
  if (deferred_ > 0) {
    Log(Level::kWarning, Quote(changes_.front().change.spec.path), " does not fit ",
        cache_->device(), " all at once: ", deferred_, " of its ", changes_.size(),
        " weights start out evicted");
  }
  return std::move(changes_);
}

}  // namespace ballast
