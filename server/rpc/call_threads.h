// A thread for each call in progress. A few are kept between calls, since making one takes as long
// as a short call does. Thread-safe.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace ballast::server {

class CallThreads {
 public:
  explicit CallThreads(int most) : most_(most) {}
  ~CallThreads();  // Waits for their work.
  CallThreads(const CallThreads&) = delete;
  CallThreads& operator=(const CallThreads&) = delete;

  // False if no thread is to be had.
  bool Start(std::function<void()> work);

 private:
  void Serve();

  const int most_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable ended_;
  std::deque<std::function<void()>> work_;  // Each has a thread on its way.
  int threads_ = 0;
  int idle_ = 0;  // Not counting those.
  bool stopping_ = false;
};

}  // namespace ballast::server
