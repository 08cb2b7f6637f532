// Whether whoever asked for some work still wants it. Long work checks between its steps, and a
// wait wakes every kPollInterval to check.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace ballast {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Caller {
  static constexpr std::chrono::milliseconds kPollInterval{50};

  Clock::time_point deadline = Clock::time_point::max();
  std::function<bool()> cancelled;  // Optional. Called only on the thread that made the call.
  uint64_t client = 0;  // Optional. Callers with the same number share their turns at a device.

  absl::Status Check() const {
    if (Clock::now() >= deadline) return absl::DeadlineExceededError("the deadline has passed");
    if (cancelled && cancelled()) return absl::CancelledError("the call was cancelled");
    return absl::OkStatus();
  }
};

}  // namespace ballast
