// When slow work may have the device. Taking turns is not enough: a turn of a program with a slow
// op can be as long as fifty steps of everyone else's. So after such a turn, the others have as
// much time again, for as long as they keep coming. Not thread-safe.
#pragma once

#include <algorithm>

#include "engine/base/caller.h"

namespace ballast {

class Pacing {
 public:
  // The longest that the device idles for a client to come back with its next step.
  static constexpr Clock::duration kLongestLull = std::chrono::milliseconds(8);

  void BatchEnded(bool slow, Clock::duration elapsed, Clock::time_point now) {
    if (slow) {
      owed_until_ = now + elapsed;
      lull_ = std::min(elapsed / 8, kLongestLull);
    } else {
      expected_until_ = now + lull_;
    }
  }

  Clock::time_point SlowMayStart(bool others_wait) const {
    return others_wait ? owed_until_ : std::min(owed_until_, expected_until_);
  }

 private:
  Clock::time_point owed_until_;
  Clock::time_point expected_until_;
  Clock::duration lull_{};
};

}  // namespace ballast
