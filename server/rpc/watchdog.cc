#include "server/rpc/watchdog.h"

#include "engine/base/status.h"

namespace ballast::server {
namespace {

// A client must move this much in each --stall_timeout that the server spends waiting for it.
constexpr int64_t kProgressBytes = int64_t{64} << 10;

absl::Status Reopen(std::string_view reason) {
  return absl::UnavailableError(Cat(reason, "; requests that were not answered were not run"));
}

}  // namespace

Watchdog::Watch::Watch(Watchdog& watchdog, Pool pool, Cancel cancel)
    : watchdog_(watchdog), pool_(pool), cancel_(std::move(cancel)) {
  const bool work = pool == Pool::kWork;
  const int limit = work ? watchdog.limits_.max_streams : watchdog.limits_.max_probe_streams;
  const std::scoped_lock lock(watchdog.mutex_);
  std::list<Watch*>& watches = watchdog.watches(pool);
  if (std::ssize(watches) < limit) {
    place_ = watches.insert(watches.end(), this);
  } else {
    status_ = Error(Reason::kOverloaded, "",
                    Cat(limit, " calls are in progress, which is ",
                        work ? "--max_streams" : "--max_probe_streams"));
  }
}

Watchdog::Watch::~Watch() {
  const std::scoped_lock lock(watchdog_.mutex_);
  if (place_) watchdog_.watches(pool_).erase(*place_);
}

absl::Status Watchdog::Watch::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

bool Watchdog::Watch::BeginWait(Wait wait) {
  const std::scoped_lock lock(mutex_);
  wait_ = wait;
  wait_began_ = Clock::now();
  // A busy stream is between requests too briefly for Sweep() to find it there.
  if (status_.ok() && wait == Wait::kForRequest) status_ = Overdue(wait_began_);
  return status_.ok();
}

bool Watchdog::Watch::EndWait(int64_t bytes_moved) {
  const std::scoped_lock lock(mutex_);
  waited_ += Clock::now() - wait_began_;
  moved_ += bytes_moved;
  if (wait_ == Wait::kForRequest || moved_ >= kProgressBytes) {
    waited_ = {};
    moved_ = 0;
  }
  wait_.reset();
  return status_.ok();
}

absl::Status Watchdog::Watch::Overdue(Clock::time_point now) const {
  const Limits& limits = watchdog_.limits_;
  const bool between_requests = wait_ == Wait::kForRequest;
  // A health watch is one endless request, which is harmless to cut.
  if ((between_requests || pool_ == Pool::kProbes) && now - opened_ > limits.max_stream_age) {
    return Reopen("the stream is older than --max_stream_age");
  }
  if (between_requests) {
    if (!retired_because_.empty()) return Reopen(retired_because_);
    if (now - wait_began_ > limits.stream_idle_timeout) {
      return Reopen("the stream was idle for --stream_idle_timeout");
    }
  } else if (wait_ && waited_ + (now - wait_began_) > limits.stall_timeout) {
    return absl::DeadlineExceededError(Cat("the client stalled in the middle of a request for ",
                                           limits.stall_timeout.count(), " s (--stall_timeout)"));
  }
  return absl::OkStatus();
}

void Watchdog::Sweep() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (const std::list<Watch*>& pool : watches_) {
    for (Watch* watch : pool) {
      const std::scoped_lock watch_lock(watch->mutex_);
      if (!watch->status_.ok()) continue;
      watch->status_ = watch->Overdue(now);
      if (!watch->status_.ok()) watch->cancel_(watch->status_);
    }
  }
}

void Watchdog::RetireStreams(std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  for (Watch* watch : watches(Pool::kWork)) {
    const std::scoped_lock watch_lock(watch->mutex_);
    watch->retired_because_ = reason;
  }
}

int64_t Watchdog::calls(Pool pool) const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(watches_[static_cast<size_t>(pool)]);
}

}  // namespace ballast::server
