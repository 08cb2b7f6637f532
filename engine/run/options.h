// How each device schedules and runs requests, and what it counts.
#pragma once

#include <cstdint>
#include <functional>

#include "engine/run/request.h"

namespace ballast {

struct RunOptions {
  int max_queue = 4096;  // Requests that wait for a device.
  // The most tokens in a batch. A longer request is cut into slices, if its program allows.
  // If 0, it depends on the program.
  int max_batch_tokens = 0;
  // A request that cannot be cut is refused if it is estimated to take longer.
  Seconds max_batch_time{60};
  // Work that is estimated to take longer lets others run, and can be cancelled, this often.
  Seconds turn_time{0.2};
  // A device that leaves a call unanswered for this long has failed.
  Seconds device_timeout{60};
  bool batching = true;  // Run waiting requests together, if they share a backbone.
  bool graphs = true;    // Record programs that repeat, and replay them.
  bool fusion = true;    // Compute neighbouring ops in one kernel, where the device can.
  int max_plans = 256;   // Plans, with their graphs, that a device keeps.
  // Host memory for stored programs, for a device's graphs of them, and for its plans: a quarter, a
  // quarter and a half.
  int64_t program_cache_bytes = int64_t{2} << 30;
  // Optional. Called after each batch, while the device waits: be quick.
  std::function<void(const BatchReport&)> on_batch;
};

struct RunStats {
  int64_t queue_depth = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_from_device = 0;
  int64_t graph_replays = 0;
  int64_t early_batches = 0;  // Enqueued while the one before them ran.
};

}  // namespace ballast
