// One device's weights, by name. Thread-safe, and its lock is never held during I/O.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/backend.h"
#include "engine/caller.h"
#include "engine/device_memory.h"
#include "engine/host_pool.h"
#include "engine/weights/lease.h"
#include "engine/weights/options.h"

namespace ballast {

class WeightCache {
 public:
  // Installs itself as `memory`'s reclaimer. The cache must outlive its leases.
  WeightCache(Backend& backend, DeviceMemory& memory, HostPool& host_pool,
              const WeightsOptions& options);
  ~WeightCache();

  // Leases all of `names`, in order, or none; a name may repeat. Evicted weights are restored on
  // this thread, which may mean waiting for other leases to end. So hold no lease when calling, and
  // nothing that a lease's holder waits for.
  absl::StatusOr<std::vector<WeightLease>> Lease(std::span<const std::string> names,
                                                 const Caller& caller);

  // Never restores. Reason::kWeightNotFound.
  absl::StatusOr<TensorType> TypeOf(std::string_view name) const;

  CacheStats stats() const;
};

}  // namespace ballast
