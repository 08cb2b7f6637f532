// Whether a batch should wait a moment for the clients that the last batch answered.
//
// Clients that decode come straight back. If the device started on whoever was first, they would
// split into two groups that take turns for ever, and each turn would read all the weights. So
// where several were decoding, the next batch of that program waits for them, for half the time
// that the last one took, or while they are still streaming in, up to the whole.
//
// Two groups keep the device busy, though. They are better if waiting takes longer than reading the
// weights again. That is at least the time of the program's quickest batch, but a large batch reads
// more than that one, above all in a mixture. So it counts as half of the last batch, if that is
// longer. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "engine/base/caller.h"

namespace ballast {

class Regrouping {
 public:
  static constexpr Clock::duration kLongestWait = std::chrono::milliseconds(8);
  // So many batches do not wait, after a wait for which nobody came back, or after kDearWaits in a
  // row that took too long.
  static constexpr int kPause = 32;
  static constexpr int kDearWaits = 3;

  struct Ended {
    uint64_t program = 0;
    int64_t answered = 0;  // Requests that appended to a KV cache.
    bool others_wait = false;
    Clock::duration elapsed{};
    bool is_whole = true;  // `elapsed` is all that a good step took.
  };

  void BatchEnded(const Ended& batch, Clock::time_point now) {
    pause_ = PauseAfterBatch();
    dear_waits_ = pause_ == 0 ? DearWaits() : 0;
    waited_.reset();
    if (batch.program != program_) quickest_ = Clock::duration::max();
    if (batch.is_whole) quickest_ = std::min(quickest_, batch.elapsed);
    second_reading_ = std::max(quickest_, batch.elapsed / 2);
    program_ = batch.program;
    ended_ = now;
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
    if (wait || waited_) waited_ = now - ended_;
    return wait;
  }

  Clock::time_point until() const { return until_; }

  // While a batch runs: false if the one after it is sure not to wait.
  bool MayWaitNext() const { return PauseAfterBatch() == 0; }

 private:
  int DearWaits() const { return waited_ && *waited_ > second_reading_ ? dear_waits_ + 1 : 0; }

  int PauseAfterBatch() const {
    const bool in_vain = waited_ && missing_ == answered_;
    return in_vain || DearWaits() >= kDearWaits ? kPause : std::max(pause_ - 1, 0);
  }

  uint64_t program_ = 0;
  int64_t answered_ = 0;
  int64_t missing_ = 0;
  Clock::duration quickest_ = Clock::duration::max();
  Clock::duration second_reading_{};
  Clock::time_point ended_;
  Clock::time_point until_;
  Clock::time_point latest_;
  Clock::duration lull_{};                 // A longer one between arrivals ends the stream.
  std::optional<Clock::duration> waited_;  // Since the last batch ended, if it has waited.
  int dear_waits_ = 0;
  int pause_ = 0;
};

}  // namespace ballast
