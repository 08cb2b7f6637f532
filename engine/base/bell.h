// Where one thread sleeps until another rings. A ring is kept until it waits. Thread-safe.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/base/caller.h"

namespace ballast {

class Bell {
 public:
  void Ring() {
    Notify([this] { rung_ = true; });
  }

  // Says that it will ring by `time`. Waking takes long, so the thread waits for that awake.
  void Announce(Clock::time_point time) {
    Notify([&] { due_ = time; });
  }

  // It may return early after an announcement that came to nothing.
  void WaitUntil(Clock::time_point time) {
    std::unique_lock lock(mutex_);
    wake_.wait_until(lock, time, [this] { return rung_ || due_ != Clock::time_point(); });
    const Clock::time_point due = std::min(std::exchange(due_, {}), time);
    lock.unlock();
    while (!rung_ && Clock::now() < due) std::this_thread::yield();
    rung_.exchange(false);  // Unlike a store, it sees what a late ringer had written.
  }

 private:
  template <class Change>
  void Notify(Change change) {
    {
      const std::scoped_lock lock(mutex_);
      change();
    }
    wake_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> rung_ = false;
  Clock::time_point due_;
};

}  // namespace ballast
