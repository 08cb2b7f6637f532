#include "server/rpc/watchdog.h"

#include <thread>

#include "engine/base/status.h"

namespace ballast::server {
namespace {

// A client must move this much in each --stall_timeout that the server spends waiting for it.
constexpr int64_t kProgressBytes = int64_t{64} << 10;
// A stream that has waited less is in use, and its client may not have read its last reply.
constexpr Seconds kLeastIdle{0.1};
// Each has a thread, of the few that gRPC has to spare.
constexpr int kMostWaitingForPlaces = 64;

absl::Status Reopen(std::string_view reason) {
  return absl::UnavailableError(Cat(reason, "; requests that were not answered were not run"));
}

}  // namespace

Watchdog::Watch::Watch(Watchdog& watchdog, Subject subject)
    : watchdog_(watchdog), subject_(std::move(subject)) {
  subject_.connection->Begin();
  if (absl::Status entered = watchdog.Enter(*this); !entered.ok()) status_ = std::move(entered);
}

Watchdog::Watch::~Watch() {
  subject_.connection->End();
  const std::scoped_lock lock(watchdog_.mutex_);
  if (place_) watchdog_.Leave(*this);
}

absl::Status Watchdog::Watch::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

bool Watchdog::Watch::is_retiring() const {
  const std::scoped_lock lock(mutex_);
  return !retired_because_.empty() || Clock::now() - opened_ > watchdog_.limits_.max_stream_age;
}

bool Watchdog::Watch::BeginWait(Wait wait) {
  const std::scoped_lock lock(mutex_);
  wait_ = wait;
  wait_began_ = Clock::now();
  if (status_.ok() && wait == Wait::kForRequest) {
    // A busy stream is between requests too briefly for Sweep() to find it there.
    status_ = Overdue(wait_began_);
    if (status_.ok()) subject_.connection->End();
  }
  return status_.ok();
}

bool Watchdog::Watch::EndWait(int64_t bytes_moved) {
  const std::scoped_lock lock(mutex_);
  if (wait_ == Wait::kForRequest) subject_.connection->Begin();
  waited_ += Clock::now() - wait_began_;
  moved_ += bytes_moved;
  if (wait_ == Wait::kForRequest || moved_ >= kProgressBytes) {
    waited_ = {};
    moved_ = 0;
  }
  wait_.reset();
  return status_.ok();
}

void Watchdog::Watch::End(const absl::Status& status) {
  if (status.ok() || !status_.ok()) return;
  status_ = status;
  subject_.cancel(status);
}

absl::Status Watchdog::Watch::Overdue(Clock::time_point now) const {
  const Limits& limits = watchdog_.limits_;
  const bool between_requests = wait_ == Wait::kForRequest;
  // A health watch is one endless request, which is harmless to cut.
  if ((between_requests || subject_.pool == Pool::kProbes) &&
      now - opened_ > limits.max_stream_age) {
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

absl::Status Watchdog::Enter(Watch& watch) {
  const Subject& subject = watch.subject_;
  std::unique_lock lock(mutex_);
  for (bool waited = false; !CheckPlace(subject.pool, subject.client).ok();) {
    const Way way = MakeWay(subject.pool, subject.client);
    if (way == Way::kMade) continue;
    if (way == Way::kNoneIdle || waited || waiting_for_places_ >= kMostWaitingForPlaces) {
      return CheckPlace(subject.pool, subject.client);
    }
    waited = true;
    ++waiting_for_places_;
    lock.unlock();
    std::this_thread::sleep_for(kLeastIdle);
    lock.lock();
    --waiting_for_places_;
  }
  // Under the lock, so that a change of tokens either finds this call or is seen by it.
  BALLAST_RETURN_IF_ERROR(subject.authenticate());
  Places& taken = places(subject.pool);
  taken.by_client.Add(subject.client, 1);
  watch.place_ = taken.watches.insert(taken.watches.end(), &watch);
  return absl::OkStatus();
}

void Watchdog::Leave(Watch& watch) {
  Places& taken = places(watch.subject_.pool);
  taken.by_client.Add(watch.subject_.client, -1);
  taken.watches.erase(*watch.place_);
  watch.place_.reset();
}

absl::Status Watchdog::CheckPlace(Pool pool, uint64_t client) {
  const int64_t all = std::ssize(places(pool).watches);
  const int64_t own = places(pool).by_client.Of(client);
  if (own < share_.Of(LimitOf(pool), all - own)) return absl::OkStatus();
  const char* flag = pool == Pool::kWork ? "--max_streams" : "--max_probe_streams";
  return Error(Reason::kOverloaded, "",
               all >= LimitOf(pool)
                   ? Cat(all, " calls are in progress, which is ", flag)
                   : Cat("this client has ", own,
                         " calls in progress, which is its --client_share of ", flag));
}

Watchdog::Way Watchdog::MakeWay(Pool pool, uint64_t client) {
  const bool only_its_own = places(pool).by_client.Of(client) >= share_.Of(LimitOf(pool), 0);
  Watch* chosen = nullptr;
  Clock::time_point idle_since = Clock::time_point::max();
  for (Watch* watch : places(pool).watches) {
    if (only_its_own && watch->subject_.client != client) continue;
    const std::scoped_lock watch_lock(watch->mutex_);
    if (!watch->is_idle() || watch->wait_began_ >= idle_since) continue;
    chosen = watch;
    idle_since = watch->wait_began_;
  }
  if (chosen == nullptr) return Way::kNoneIdle;
  if (Clock::now() - idle_since < kLeastIdle) return Way::kTooSoon;

  const std::scoped_lock watch_lock(chosen->mutex_);
  if (chosen->is_idle() && chosen->wait_began_ == idle_since) {
    chosen->End(Reopen("the stream was idle, and its place among --max_streams was needed"));
    Leave(*chosen);
  }
  return Way::kMade;
}

int Watchdog::LimitOf(Pool pool) const {
  return pool == Pool::kWork ? limits_.max_streams : limits_.max_probe_streams;
}

void Watchdog::Sweep() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (const Places& pool : places_) {
    for (Watch* watch : pool.watches) {
      const std::scoped_lock watch_lock(watch->mutex_);
      watch->End(watch->Overdue(now));
    }
  }
}

void Watchdog::RetireStreams(std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  for (Watch* watch : places(Pool::kWork).watches) {
    const std::scoped_lock watch_lock(watch->mutex_);
    watch->retired_because_ = reason;
  }
}

void Watchdog::EndRevoked() {
  const std::scoped_lock lock(mutex_);
  for (Watch* watch : places(Pool::kWork).watches) {
    const std::scoped_lock watch_lock(watch->mutex_);
    watch->End(watch->is_idle() ? watch->Overdue(Clock::now()) : watch->subject_.authenticate());
  }
}

int64_t Watchdog::calls(Pool pool) const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(places_[static_cast<size_t>(pool)].watches);
}

}  // namespace ballast::server
