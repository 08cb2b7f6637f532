// What the server allows its clients. Each field is the flag of the same name.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "engine/base/caller.h"
#include "engine/run/early_run.h"

namespace ballast::server {

struct Limits {
  int max_connections = 8192;
  int max_streams = 4096;
  int max_probe_streams = 1024;
  int64_t max_message_bytes = int64_t{256} << 20;
  int64_t max_header_bytes = int64_t{32} << 20;
  int64_t max_request_bytes = int64_t{4} << 30;
  int64_t max_shared_bytes = int64_t{2} << 30;
  int max_program_ops = 65536;
  int max_models = 1024;
  EarlyRun::Options early_run;
  Seconds stall_timeout{30};
  Seconds stream_idle_timeout{300};
  Seconds max_stream_age{3600};
  Seconds connection_idle_timeout{3600};
  Seconds keepalive_interval{60};
  Seconds min_ping_interval{5};
  Seconds drain_timeout{20};
};

// The time `delay` after `start`. A delay too long for the clock is as good as never.
inline Clock::time_point After(Clock::time_point start, Seconds delay) {
  constexpr Seconds kNever = std::chrono::years(10);
  return start + std::chrono::duration_cast<Clock::duration>(std::min(delay, kNever));
}

}  // namespace ballast::server
