// Where one thread sleeps until another rings. A ring is kept until it waits. Thread-safe.
#pragma once

#include <condition_variable>
#include <mutex>

#include "engine/base/caller.h"

namespace ballast {

class Bell {
 public:
  void Ring() {
    {
      const std::scoped_lock lock(mutex_);
      rung_ = true;
    }
    wake_.notify_one();
  }

  void WaitUntil(Clock::time_point time) {
    std::unique_lock lock(mutex_);
    wake_.wait_until(lock, time, [this] { return rung_; });
    rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool rung_ = false;
};

}  // namespace ballast
