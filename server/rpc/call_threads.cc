#include "server/rpc/call_threads.h"

#include <system_error>
#include <thread>
#include <utility>

namespace ballast::server {

CallThreads::~CallThreads() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  has_work_.notify_all();
  ended_.wait(lock, [this] { return threads_ == 0; });
}

bool CallThreads::Start(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  if (idle_ > 0) {
    --idle_;
    has_work_.notify_one();
  } else {
    if (threads_ >= most_) return false;
    try {
      std::thread(&CallThreads::Serve, this).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++threads_;
  }
  work_.push_back(std::move(work));
  return true;
}

void CallThreads::Serve() {
  constexpr int kMostIdle = 8;
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return !work_.empty() || stopping_; });
    if (work_.empty()) break;
    std::function<void()> work = std::move(work_.front());
    work_.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    if (idle_ >= kMostIdle) break;
    ++idle_;
  }
  --threads_;
  ended_.notify_one();
}

}  // namespace ballast::server
