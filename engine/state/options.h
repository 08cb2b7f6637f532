// How a device shares and swaps KV pages, and what it counts of them.
#pragma once

#include <cstdint>
#include <optional>

namespace ballast {

struct PageOptions {
  bool prefix_sharing = true;
  // Host memory for each device's pages. By default four times its budget, but for all devices
  // together no more than a quarter of what the process may use.
  std::optional<int64_t> max_swap_bytes;
};

struct PageStats {
  int64_t appended_tokens = 0;
  int64_t prefix_hits = 0;  // Steps that found some of their tokens computed.
  int64_t prefix_hit_tokens = 0;
  int64_t waiting_steps = 0;
  int64_t swapped_bytes = 0;
  int64_t max_swap_bytes = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_from_device = 0;
};

}  // namespace ballast
