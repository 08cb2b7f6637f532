// Whether whoever asked for some work still wants it. Long work checks between its steps, and a
// wait wakes every kPollInterval to check.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"

namespace ballast {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Whether a client is still there. The server keeps it true for as long as anything holds it.
struct Presence {
  static constexpr Clock::time_point kConnected = Clock::time_point::max();

  std::string address;  // For operators.
  std::atomic<Clock::time_point> gone_since = kConnected;
};

// Stands for one access token while it is valid, and never for another. It says nothing of the
// token's text. The clients of a server without tokens all have the same one.
using TokenId = uint64_t;
inline constexpr TokenId kNoToken = 0;  // The server's own work, and what belongs to everyone.

struct Caller {
  static constexpr std::chrono::milliseconds kPollInterval{50};

  Clock::time_point deadline = Clock::time_point::max();
  std::function<bool()> cancelled;  // Optional. Called only on the thread that made the call.
  // Optional. Callers with the same number have their turns at a device, and a Share, in common.
  uint64_t client = 0;
  uint64_t call = 0;                         // Tells apart the calls of a client.
  std::shared_ptr<const Presence> presence;  // Optional.
  TokenId token = kNoToken;                  // Unlike `client`, no client can choose it.

  absl::Status Check() const {
    if (Clock::now() >= deadline) return absl::DeadlineExceededError("the deadline has passed");
    if (cancelled && cancelled()) return absl::CancelledError("the call was cancelled");
    return absl::OkStatus();
  }
};

}  // namespace ballast
