// Counts the calls in progress, and ends those that keep the server waiting. Thread-safe.
//
// A handler blocked on its client cannot look at a clock. So it says when it starts and stops
// waiting, and Sweep() cancels the call if that has gone on too long.
//
// A call that finds no place, in all or in its client's share, takes that of an idle stream.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "engine/base/share.h"
#include "engine/base/tally.h"
#include "server/config/limits.h"
#include "server/net/connections.h"

namespace ballast::server {

enum class Wait : uint8_t {
  kForRequest,     // Between a stream's requests: ending it UNAVAILABLE loses nothing.
  kWithinRequest,  // For the rest of a request, or for the client to take a reply.
};

// Probes need no token and must work when the server is full, so they are counted apart.
enum class Pool : uint8_t { kWork, kProbes };

class Watchdog {
 public:
  // Its functions are called from other threads too.
  struct Subject {
    Pool pool = Pool::kWork;
    uint64_t client = 0;
    std::shared_ptr<Activity> connection;
    std::function<absl::Status()> authenticate;
    std::function<void(const absl::Status&)> cancel;  // It also wakes the handler.
  };

  // One call's place among those in progress.
  class Watch {
   public:
    Watch(Watchdog& watchdog, Subject subject);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // Why it got no place; later, why the watchdog ended the call, if it did.
    absl::Status status() const;
    bool is_retiring() const;  // It ends once it is between requests.

    // Around each read and write. False if the call has ended: what was read must then not be run.
    bool BeginWait(Wait wait);
    bool EndWait(int64_t bytes_moved);

   private:
    friend class Watchdog;

    // These need `mutex_`.
    absl::Status Overdue(
        Clock::time_point now) const;  // Why the call should end now, if it should.
    bool is_idle() const { return status_.ok() && wait_ == Wait::kForRequest; }
    void End(const absl::Status& status);

    Watchdog& watchdog_;
    const Subject subject_;
    const Clock::time_point opened_ = Clock::now();
    std::optional<std::list<Watch*>::iterator> place_;  // Under the watchdog's lock.

    mutable std::mutex mutex_;
    absl::Status status_;
    std::string_view retired_because_;
    std::optional<Wait> wait_;
    Clock::time_point wait_began_;
    // Since the last real progress, so that a trickle of bytes counts as a stall.
    Seconds waited_{0};
    int64_t moved_ = 0;
  };

  Watchdog(const Limits& limits, Share share) : limits_(limits), share_(share) {}

  // Call it several times a second.
  void Sweep();

  // Ends every stream of work that is open now, once it is between requests. `reason` is a literal.
  void RetireStreams(std::string_view reason);

  // Ends each call that is in the middle of a request, and whose token is no longer good for it.
  void EndRevoked();

  int64_t calls(Pool pool) const;

 private:
  enum class Way : uint8_t { kMade, kTooSoon, kNoneIdle };

  struct Places {
    std::list<Watch*> watches;
    Tally by_client;
  };

  Places& places(Pool pool) { return places_[static_cast<size_t>(pool)]; }

  absl::Status Enter(Watch& watch);

  // These need the lock.
  void Leave(Watch& watch);
  absl::Status CheckPlace(Pool pool, uint64_t client);
  // Ends the longest idle of the streams in `client`'s way.
  Way MakeWay(Pool pool, uint64_t client);
  int LimitOf(Pool pool) const;

  const Limits& limits_;
  const Share share_;
  mutable std::mutex mutex_;  // Taken before any watch's.
  std::array<Places, 2> places_;
  int waiting_for_places_ = 0;
};

}  // namespace ballast::server
