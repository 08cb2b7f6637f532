// One device's weights, by name. Thread-safe, and its lock is never held during I/O.
//
// When the device needs room, the least recently used weights that are not pinned or leased and
// that have another copy are evicted. Leasing one brings it back.
//
// Calls that need room take turns, first come first served. That is what makes concurrent misses
// load once, and keeps two sets of weights from evicting each other half-restored. If leases hold
// the room, the call whose turn it is waits for them to end, and meanwhile new leases of evictable
// weights wait for it, so that it cannot starve. Leases of resident weights wait for nothing else.
//
// A token may also have private weights, which are always resident. To a call with that token, a
// name means its private weight if there is one. To any other call they do not exist.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/backends/backend.h"
#include "engine/backends/device_memory.h"
#include "engine/backends/host_pool.h"
#include "engine/base/brief_mutex.h"
#include "engine/base/caller.h"
#include "engine/base/lru_cache.h"
#include "engine/weights/info.h"
#include "engine/weights/lease.h"
#include "engine/weights/options.h"
#include "engine/weights/private_tables.h"
#include "engine/weights/table.h"
#include "engine/weights/transfer.h"

namespace ballast {

// Room for a weight that is still being written. Move-only; dropped, it refunds itself.
class StagedWeight {
 public:
  StagedWeight() = default;  // No room: the weight starts out evicted.

  const kernels::Matrix& matrix() const { return weight_->matrix; }

 private:
  friend class WeightCache;
  struct Unstage {
    std::atomic<int64_t>* staged_bytes;
    void operator()(ResidentWeight* weight) const;
  };

  std::unique_ptr<ResidentWeight, Unstage> weight_;
  std::shared_ptr<void> reservation_;  // In its owner's space, if it is private.
};

struct StagedChange {
  WeightChange change;
  StagedWeight staged;  // For a put.

  // If set, the change is only good while the name has this generation. Zero: while it has none.
  std::optional<uint64_t> if_generation;

  // A put of the bytes that the weight has already: it keeps its generation and its memory.
  bool same_bytes = false;
};

class WeightCache {
 public:
  // Installs itself as `memory`'s reclaimer. The cache must outlive its leases.
  WeightCache(Backend& backend, DeviceMemory& memory, HostPool& host_pool,
              const WeightsOptions& options);
  ~WeightCache();

  // Leases all of `names`, in order, or none; a name may repeat. Evicted weights are restored on
  // this thread, which may mean waiting for other leases to end. So hold no lease when calling, and
  // nothing that a lease's holder waits for.
  //
  // Reason::kOverBudget, with nothing evicted, if they cannot fit together; Reason::kOverloaded if
  // they could once other work is done.
  absl::StatusOr<std::vector<WeightLease>> Lease(std::span<const std::string> names,
                                                 const Caller& caller);

  // The same, but calls with one `key` and token share their leases, which costs next to nothing
  // however many names there are. A key always stands for the same names.
  using SharedLeases = std::shared_ptr<const std::vector<WeightLease>>;
  absl::StatusOr<SharedLeases> LeaseShared(std::string_view key, std::span<const std::string> names,
                                           const Caller& caller);

  // Never restores. Reason::kWeightNotFound.
  absl::StatusOr<TensorType> TypeOf(std::string_view name, TokenId token = kNoToken) const;
  bool IsAnyPrivate(std::span<const std::string> names, TokenId token) const;

  CacheStats stats() const;

  // Tells how much room the evictable weights that are being computed with need. No private weight
  // may take it. Set it before any upload; it is called without the lock.
  void set_bytes_in_use(std::function<int64_t(uint64_t client)> bytes) {
    bytes_in_use_ = std::move(bytes);
  }

  // The rest is for Weights, which checks arguments and keeps the store in step.

  struct Found {
    WeightInfo info;
    WeightSpec spec;
    absl::Status loss;  // If not OK, it could not be restored, and is hidden until it can.
  };

  const std::string& device() const { return backend_.info().name; }
  WeightTransfer& transfer() { return transfer_; }

  std::optional<Found> Find(std::string_view name, TokenId token = kNoToken) const;
  std::optional<std::string> NameWithChecksum(const std::string& sha256, TokenId token) const;

  // In order, from `first` on: the shared ones, or else only those of `owner`.
  std::vector<std::string> Names(std::string_view prefix, std::string_view first, size_t limit,
                                 bool with_lost, TokenId owner = kNoToken) const;
  std::vector<std::string> NamesEndingWith(std::string_view suffix) const;

  // What such a weight takes of the budget, and how much there would be if all that can be evicted
  // were.
  int64_t ChargeOf(const TensorType& type) const;
  int64_t Room() const;
  int64_t FixedBytes() const;  // Of the weights that cannot be evicted.

  // Reason::kOverBudget if `types` could not be resident together, whatever was evicted.
  absl::Status CheckFits(std::span<const TensorType> types) const;

  // Room for all of `types` or none. It waits and fails as Lease() does.
  absl::StatusOr<std::vector<StagedWeight>> Stage(std::span<const TensorType> types,
                                                  const Caller& caller);

  // Makes the changes that are for this device, as one step.
  void Apply(std::span<StagedChange> changes);

  // All of `names` or none. With `check_only`, none.
  absl::Status Evict(std::span<const std::string> names, bool check_only);

  // Room for a private weight, without waiting. With `bounded`, within the PrivateLimits.
  absl::StatusOr<StagedWeight> StagePrivate(TokenId owner, std::string_view name,
                                            const TensorType& type, bool bounded,
                                            const Caller& caller);
  WeightInfo PutPrivate(TokenId owner, const WeightSpec& spec, StagedWeight& staged);
  void DeletePrivate(TokenId owner, std::span<const std::string> names);
  std::vector<TokenId> Owners() const;

 private:
  class Turn;
  using Lock = std::unique_lock<std::mutex>;

  struct RecentLeases {
    TokenId token;
    SharedLeases leases;
    std::vector<WeightTable::Entry*> evictable;  // Those of them that are.
  };

  static uint64_t NextSerial();

  // These need the lock.
  WeightTable::Entry* EntryFor(std::string_view name, TokenId token) const;
  Found Describe(const WeightTable::Entry& entry) const;
  bool LeaseResident(std::span<const std::string> names, TokenId token,
                     std::vector<WeightLease>& leases);
  void DropRecentLeases();
  void Publish(WeightTable& table, WeightTable::Entry& entry, StagedWeight& staged);
  std::vector<WeightTable::Resident> ErasePrivate(TokenId owner,
                                                  std::span<const std::string> names);
  int64_t FixedLocked() const { return table_.fixed_bytes() + private_.bytes(); }
  absl::Status CheckRoom(std::span<const TensorType> types, int64_t own_bytes) const;
  int64_t RoomLocked() const;
  bool LeasesHoldRoom(int64_t own_bytes) const;

  // Needs the lock, and may release it for a while.
  absl::StatusOr<std::vector<WeightLease>> LeaseLocked(Lock& lock,
                                                       std::span<const std::string> names,
                                                       const Caller& caller);

  // These need the lock and the turn, and release the lock for a while. `own_bytes` is the room
  // that the caller's own leases hold.
  absl::Status Restore(Lock& lock, std::span<const std::string> names, const Caller& caller,
                       int64_t& misses);
  absl::StatusOr<std::vector<StagedWeight>> MakeRoom(Lock& lock, std::span<const TensorType> types,
                                                     int64_t own_bytes, const Caller& caller);

  // Allocates for the types that `staged` has none for yet.
  absl::Status Allocate(std::span<const TensorType> types, std::vector<StagedWeight>& staged);
  bool Reclaim(int64_t bytes);

  Backend& backend_;
  DeviceMemory& memory_;
  WeightTransfer transfer_;
  const Seconds room_timeout_;
  std::function<int64_t(uint64_t client)> bytes_in_use_;
  std::atomic<int64_t> staged_bytes_ = 0;
  std::mutex reclaim_mutex_;  // Held until what was evicted is free. Taken before `mutex_`.

  mutable BriefMutex mutex_;
  WeightTable table_;
  PrivateTables private_;
  // What LeaseShared() has made, by token and key. Their weights' places in the order of use are
  // brought up to date only as they are dropped: before Lease(), and before anything asks what is
  // leased or changes `table_`.
  LruCache<std::pair<TokenId, std::string>, RecentLeases> recent_;
  std::list<const Turn*> turns_;
  std::condition_variable turn_ended_;
  bool draining_ = false;  // The first of `turns_` waits for leases to end.
  int64_t hits_ = 0;
  int64_t misses_ = 0;
  int64_t evictions_ = 0;
};

// `caller`, for work to which its private weights do not exist.
Caller SharedOnly(Caller caller);

absl::Status WeightNotFound(std::string_view name, std::string_view device);

}  // namespace ballast
