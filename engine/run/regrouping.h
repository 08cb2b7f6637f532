// Whether a batch should wait a moment for the clients that the last batch answered.
//
// Clients that decode come straight back. If the device started on whoever was first, they would
// split into two groups that take turns for ever, and each turn would read all the weights. So
// where several were decoding, the next batch of that program waits for them, for half the time
// that the last one took, or while they are still streaming in, up to the whole. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>

#include "engine/base/caller.h"

namespace ballast {

class Regrouping {
 public:
  static constexpr Clock::duration kLongestWait = std::chrono::milliseconds(8);
  // After a wait for which nobody came back, so many batches do not wait.
  static constexpr int kPause = 32;

  struct Ended {
    uint64_t program = 0;
    int64_t answered = 0;  // Requests that appended to a KV cache.
    bool others_wait = false;
    Clock::duration elapsed{};
  };

  void BatchEnded(const Ended& batch, Clock::time_point now) {
    pause_ = waited_ && missing_ == answered_ ? kPause : std::max(pause_ - 1, 0);
    waited_ = false;
    program_ = batch.program;
    const bool had_company = batch.answered > 1 || batch.others_wait;
    answered_ = missing_ = had_company && pause_ == 0 ? batch.answered : 0;
    const Clock::duration longest = std::min(batch.elapsed, kLongestWait);
    until_ = now + longest / 2;
    latest_ = now + longest;
    lull_ = longest / 8;
  }

  void Arrived(uint64_t program, Clock::time_point now) {
    if (program != program_ || missing_ == 0 || now >= until_) return;
    --missing_;
    until_ = std::clamp(now + lull_, until_, latest_);
  }

  // For the program that is first in line. If so, ask again at until() at the latest.
  bool ShouldWait(uint64_t program, Clock::time_point now) {
    const bool wait = program == program_ && missing_ > 0 && now < until_;
    waited_ = waited_ || wait;
    return wait;
  }

  Clock::time_point until() const { return until_; }

 private:
  uint64_t program_ = 0;
  int64_t answered_ = 0;
  int64_t missing_ = 0;
  Clock::time_point until_;
  Clock::time_point latest_;
  Clock::duration lull_{};  // A longer one between arrivals ends the stream.
  bool waited_ = false;
  int pause_ = 0;
};

}  // namespace ballast
