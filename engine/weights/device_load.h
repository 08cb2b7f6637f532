// One device's part of a load. Add() each tensor, then take the other steps in order.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/weights/cache.h"
#include "engine/weights/ownership.h"

namespace ballast {

class DeviceLoad {
 public:
  explicit DeviceLoad(WeightCache& cache)
      : cache_(&cache), all_room_(cache.Room()), room_(all_room_) {}

  // `held` is what the device has under that name.
  void Add(WeightSpec spec, const std::optional<WeightCache::Found>& held, NameAction action);

  // Reason::kOverBudget unless all can be resident at once.
  absl::Status CheckFits() const { return cache_->CheckFits(evictable_); }

  // These change no weight's bytes. Commit them before anything is evicted, so that it can return.
  std::vector<StagedChange> TakeRefreshes() { return std::move(refreshes_); }

  absl::Status Stage(const Caller& caller);

  // Reads those that there is no room for too, since each needs its CRC.
  absl::Status Read(const Caller& caller, const std::function<void(int64_t)>& progress);

  // Of the weights that stay. Hold them until the changes are committed, with any pins.
  absl::StatusOr<std::vector<WeightLease>> Lease(const Caller& caller);

  std::vector<StagedChange> TakeChanges();

 private:
  WeightCache* cache_;
  int64_t all_room_;
  int64_t room_;                       // What is left of it.
  std::vector<TensorType> evictable_;  // Of the weights that take some of it.
  std::vector<StagedChange> refreshes_;
  std::vector<StagedChange> changes_;
  std::vector<size_t> to_write_;       // Of `changes_`: new weights that are to be resident.
  std::vector<size_t> to_checksum_;    // And those that are not.
  std::vector<std::string> to_lease_;  // Weights that stay, and are to be resident.
  int64_t deferred_ = 0;               // How many there is no room for now.
};

}  // namespace ballast
