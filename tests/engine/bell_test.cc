#include "engine/base/bell.h"

#include <gtest/gtest.h>

#include <future>

namespace ballast {
namespace {

// A wait for this that should have ended fails the test by its time limit.
Clock::time_point Never() { return Clock::now() + std::chrono::hours(1); }

TEST(Bell, AnAnnouncedRingEndsTheWaitAndShowsWhatCameBeforeIt) {
  for (int round = 0; round < 100; ++round) {
    Bell bell;
    int answer = 0;
    auto heard = std::async(std::launch::async, [&] {
      bell.WaitUntil(Never());
      return answer;
    });
    bell.Announce(Never());
    answer = round;
    bell.Ring();
    EXPECT_EQ(heard.get(), round);
  }
}

TEST(Bell, AnAnnouncementThatComesToNothingIsForgotten) {
  constexpr std::chrono::milliseconds kMoment{2};
  Bell bell;
  const Clock::time_point due = Clock::now() + kMoment;
  bell.Announce(due);
  bell.WaitUntil(Never());
  EXPECT_GE(Clock::now(), due);

  const Clock::time_point later = Clock::now() + kMoment;
  bell.WaitUntil(later);
  EXPECT_GE(Clock::now(), later);
}

}  // namespace
}  // namespace ballast
