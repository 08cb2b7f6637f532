// The executables that one device has made lately. Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/brief_mutex.h"
#include "engine/base/lru_cache.h"
#include "engine/run/executable.h"
#include "engine/weights/cache.h"

namespace ballast {

class Executables {
 public:
  Executables(const DeviceInfo& device, const RunOptions& options, int64_t most_entries)
      : device_(device),
        options_(options),
        routines_(options.fusion),
        known_(most_entries, options.program_cache_bytes / 4) {}

  // `leases` are those of the program's weights.
  absl::StatusOr<std::shared_ptr<const Executable>> For(const Request& request,
                                                        const WeightCache::SharedLeases& leases,
                                                        const Arguments& arguments);

 private:
  struct Key {
    std::string program;
    TokenId owner = kNoToken;  // Of its private weights.
    std::vector<int64_t> sizes;
    std::optional<BatchShape> shape;  // Only for a graph whose axes are fixed.

    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    std::shared_ptr<const Executable> executable;
    // The last that it matched. Looking at each of hundreds would take longer than the rest of a
    // step's bookkeeping.
    WeightCache::SharedLeases::weak_type leases;
  };

  const DeviceInfo& device_;
  const RunOptions options_;
  Routines routines_;
  BriefMutex mutex_;
  LruCache<Key, Entry> known_;
};

}  // namespace ballast
