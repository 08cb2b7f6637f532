// The executables that one device has made lately. Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/lru_cache.h"
#include "engine/run/executable.h"

namespace ballast {

class Executables {
 public:
  Executables(const DeviceInfo& device, const RunOptions& options, int64_t most_entries)
      : device_(device),
        options_(options),
        routines_(options.fusion),
        known_(most_entries, options.program_cache_bytes / 4) {}

  // `leases` are those of program->weights().
  absl::StatusOr<std::shared_ptr<const Executable>> For(
      const std::shared_ptr<const Program>& program, std::span<const WeightLease> leases,
      const Arguments& arguments);

 private:
  // The program's id; then the owner of its private weights, its sizes, and for a graph whose axes
  // are fixed, its tokens and sequences.
  using Key = std::pair<std::string, std::vector<int64_t>>;

  const DeviceInfo& device_;
  const RunOptions options_;
  Routines routines_;
  std::mutex mutex_;
  LruCache<Key, std::shared_ptr<const Executable>> known_;
};

}  // namespace ballast
