// Where weights may come from and are stored, and what each device's cache counts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/share.h"

namespace ballast {

// For the private weights of tokens that may only compute, on each device.
struct PrivateLimits {
  int64_t max_bytes = int64_t{16} << 30;  // Of each token.
  int max_weights = 65536;                // Likewise.
  Share share = {.fraction = 0.25};       // Of the budget, for all tokens together.
};

struct WeightsOptions {
  std::vector<std::string> roots;  // Folders that file references may name.
  std::string store_dir;           // Empty: nothing outlives the server.
  int64_t store_limit_bytes = int64_t{1} << 40;
  int max_weights = 1'000'000;  // For each device.
  PrivateLimits private_limits;
  // How long a weight waits for room that leases hold.
  Seconds room_timeout{5};
};

struct CacheStats {
  int64_t weights = 0;
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t evictions = 0;
  int64_t loads = 0;  // Weights written to the device, and the time that took.
  double load_seconds = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_from_device = 0;
};

}  // namespace ballast
