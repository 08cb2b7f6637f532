// Counts the calls in progress, and ends those that keep the server waiting. Thread-safe.
//
// A handler blocked on its client cannot look at a clock. So it says when it starts and stops
// waiting, and Sweep() cancels the call if that has gone on too long.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "server/config/limits.h"

namespace ballast::server {

enum class Wait : uint8_t {
  kForRequest,     // Between a stream's requests: ending it UNAVAILABLE loses nothing.
  kWithinRequest,  // For the rest of a request, or for the client to take a reply.
};

// Probes need no token and must work when the server is full, so they are counted apart.
enum class Pool : uint8_t { kWork, kProbes };

class Watchdog {
 public:
  // Ends a call from another thread, with that status, and wakes its handler.
  using Cancel = std::function<void(const absl::Status&)>;

  // One call's place among those in progress.
  class Watch {
   public:
    Watch(Watchdog& watchdog, Pool pool, Cancel cancel);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // RESOURCE_EXHAUSTED if there was no place; later, why the watchdog ended the call, if it did.
    absl::Status status() const;

    // Around each read and write. False if the call has ended: what was read must then not be run.
    bool BeginWait(Wait wait);
    bool EndWait(int64_t bytes_moved);

   private:
    friend class Watchdog;

    // Why the call should end now, if it should. Needs `mutex_`.
    absl::Status Overdue(Clock::time_point now) const;

    Watchdog& watchdog_;
    const Pool pool_;
    const Cancel cancel_;
    const Clock::time_point opened_ = Clock::now();
    std::optional<std::list<Watch*>::iterator> place_;

    mutable std::mutex mutex_;
    absl::Status status_;
    std::string_view retired_because_;
    std::optional<Wait> wait_;
    Clock::time_point wait_began_;
    // Since the last real progress, so that a trickle of bytes counts as a stall.
    Seconds waited_{0};
    int64_t moved_ = 0;
  };

  explicit Watchdog(const Limits& limits) : limits_(limits) {}

  // Call it several times a second.
  void Sweep();

  // Ends every stream of work that is open now, once it is between requests. `reason` is a literal.
  void RetireStreams(std::string_view reason);

  int64_t calls(Pool pool) const;

 private:
  std::list<Watch*>& watches(Pool pool) { return watches_[static_cast<size_t>(pool)]; }

  const Limits& limits_;
  mutable std::mutex mutex_;  // Taken before any watch's.
  std::array<std::list<Watch*>, 2> watches_;
};

}  // namespace ballast::server
