// Whose turn it is at a device, and when it starts.
#include <gmock/gmock.h>

#include <string>

#include "engine/run/fair_queue.h"
#include "engine/run/pacing.h"
#include "engine/run/regrouping.h"

namespace ballast {
namespace {

using namespace std::chrono_literals;

using Verdict = FairQueue<char>::Verdict;

std::string Serve(FairQueue<char>& queue, size_t count) {
  std::string served;
  while (served.size() < count) {
    queue.TakeTurn([&](char name) {
      served += name;
      return Verdict::kTakeAndStop;
    });
  }
  return served;
}

TEST(FairQueue, AClientWithManyPlacesGetsNoMoreTurnsThanOneWithFew) {
  FairQueue<char> queue;
  for (int i = 0; i < 5; ++i) queue.Push('a', 1);
  for (int i = 0; i < 2; ++i) queue.Push('b', 2);
  queue.Push('c', 3);
  EXPECT_EQ(Serve(queue, 8), "abcabaaa");
  EXPECT_TRUE(queue.empty());
}

TEST(FairQueue, NewcomersStarveNobody) {
  FairQueue<char> queue;
  for (int i = 0; i < 3; ++i) queue.Push('a', 1);
  std::string served;
  for (int client = 2; client < 8; ++client) {
    queue.Push('n', client);
    served += Serve(queue, 1);
  }
  EXPECT_EQ(std::ranges::count(served, 'a'), 3);
}

TEST(FairQueue, PlacesThatLeaveOutOfTurnCostTheirClientNothing) {
  FairQueue<char> queue;
  queue.Push('a', 1);
  for (int i = 0; i < 30; ++i) queue.Push('m', 2);
  queue.Push('r', 2);
  queue.Push('b', 2);
  for (int i = 0; i < 3; ++i) queue.Push('c', 3);
  queue.Remove('r');
  queue.TakeTurn(
      [](char name) { return name == 'a' || name == 'm' ? Verdict::kTake : Verdict::kLeave; });
  queue.Push('n', 2);
  EXPECT_EQ(queue.size(), 5);
  EXPECT_EQ(Serve(queue, 5), "bcncc");
}

TEST(FairQueue, PlacesWithoutAClientKeepTheirOrder) {
  FairQueue<char> queue;
  for (const char name : {'a', 'b', 'c'}) queue.Push(name, 0);
  EXPECT_EQ(Serve(queue, 1), "a");
  queue.Push('d', 0);
  EXPECT_EQ(Serve(queue, 3), "bcd");
}

constexpr uint64_t kProgram = 7;
constexpr Clock::time_point kStart;

TEST(Regrouping, ALoneClientNeverWaitsAndNobodyWaitsForIt) {
  Regrouping regrouping;
  regrouping.BatchEnded({kProgram, 1, false, 4ms}, kStart);
  EXPECT_FALSE(regrouping.ShouldWait(kProgram, kStart));
}

TEST(Regrouping, ABatchStartsAsSoonAsAllAreBack) {
  Regrouping regrouping;
  regrouping.BatchEnded({kProgram, 2, false, 4ms}, kStart);
  regrouping.Arrived(kProgram, kStart);
  regrouping.Arrived(kProgram + 1, kStart);
  EXPECT_TRUE(regrouping.ShouldWait(kProgram, kStart));
  EXPECT_FALSE(regrouping.ShouldWait(kProgram + 1, kStart));
  regrouping.Arrived(kProgram, kStart);
  EXPECT_FALSE(regrouping.ShouldWait(kProgram, kStart));
}

TEST(Regrouping, AWaitIsHalfABatchAndBounded) {
  Regrouping regrouping;
  regrouping.BatchEnded({kProgram, 1, true, 1h}, kStart);
  EXPECT_EQ(regrouping.until(), kStart + Regrouping::kLongestWait / 2);
  regrouping.BatchEnded({kProgram, 1, true, 4ms}, kStart);
  EXPECT_TRUE(regrouping.ShouldWait(kProgram, kStart + 1999us));
  EXPECT_FALSE(regrouping.ShouldWait(kProgram, kStart + 2ms));
}

TEST(Regrouping, AWaitGoesOnWhileClientsStreamInButNeverPastAWholeBatch) {
  Regrouping regrouping;
  regrouping.BatchEnded({kProgram, 64, false, 4ms}, kStart);
  regrouping.Arrived(kProgram, kStart + 1ms);
  EXPECT_EQ(regrouping.until(), kStart + 2ms);
  regrouping.Arrived(kProgram, kStart + 1900us);
  EXPECT_EQ(regrouping.until(), kStart + 2400us);
  for (auto time = 2300us; time < 6ms; time += 400us) regrouping.Arrived(kProgram, kStart + time);
  EXPECT_EQ(regrouping.until(), kStart + 4ms);
}

TEST(Regrouping, ClientsThatComeBackLateAreSeldomWaitedFor) {
  Regrouping regrouping;
  int waits = 0;
  for (int batch = 0; batch < 3 * (Regrouping::kPause + 1); ++batch) {
    const Clock::time_point now = kStart + batch * 5ms;
    regrouping.BatchEnded({kProgram, 1, true, 4ms}, now);
    waits += regrouping.ShouldWait(kProgram, now) ? 1 : 0;
    regrouping.Arrived(kProgram, now + 3ms);
  }
  EXPECT_EQ(waits, 3);
}

// How many of kPause batches wait for clients, of which the last is away for so long.
int Waits(Clock::duration quickest_batch, Clock::duration batch_time, Clock::duration away) {
  constexpr int kClients = 64;
  Regrouping regrouping;
  regrouping.BatchEnded({kProgram, 1, false, quickest_batch}, kStart);
  regrouping.BatchEnded({kProgram, 1, false, 5us, /*is_whole=*/false}, kStart);
  int waits = 0;
  for (int batch = 1; batch <= Regrouping::kPause; ++batch) {
    const Clock::time_point now = kStart + batch * 20ms;
    const bool may_wait = regrouping.MayWaitNext();
    regrouping.BatchEnded({kProgram, kClients, false, batch_time}, now);
    for (int back = 1; back <= kClients; ++back) {
      const Clock::time_point then = now + away * back / kClients;
      regrouping.Arrived(kProgram, then);
      EXPECT_EQ(regrouping.ShouldWait(kProgram, then), may_wait && back < kClients);
    }
    waits += may_wait ? 1 : 0;
  }
  return waits;
}

TEST(Regrouping, NobodyIsWaitedForLongerThanAnotherBatchWouldTake) {
  EXPECT_EQ(Waits(/*quickest_batch=*/4ms, /*batch_time=*/6ms, /*away=*/3900us), Regrouping::kPause);
  EXPECT_EQ(Waits(4ms, 6ms, /*away=*/4100us), Regrouping::kDearWaits);
}

// In a mixture, one token reads a few experts and half of a large batch reads nearly all.
TEST(Regrouping, AQuickBatchOfOneDoesNotSplitALargeOne) {
  EXPECT_EQ(Waits(/*quickest_batch=*/1500us, /*batch_time=*/9ms, /*away=*/2ms), Regrouping::kPause);
  EXPECT_EQ(Waits(1500us, 9ms, /*away=*/5ms), Regrouping::kDearWaits);
}

TEST(Pacing, SlowWorkAloneNeverWaits) {
  Pacing pacing;
  pacing.BatchEnded(/*slow=*/true, 200ms, kStart + 200ms);
  EXPECT_LE(pacing.SlowMayStart(/*others_wait=*/false), kStart + 200ms);
}

TEST(Pacing, OthersHaveAsLongAsTheSlowTurnWhileTheyKeepComing) {
  Pacing pacing;
  pacing.BatchEnded(/*slow=*/true, 200ms, kStart + 200ms);
  EXPECT_EQ(pacing.SlowMayStart(/*others_wait=*/true), kStart + 400ms);
  pacing.BatchEnded(/*slow=*/false, 2ms, kStart + 202ms);
  EXPECT_EQ(pacing.SlowMayStart(/*others_wait=*/false), kStart + 202ms + Pacing::kLongestLull);
  pacing.BatchEnded(/*slow=*/false, 2ms, kStart + 399ms);
  EXPECT_EQ(pacing.SlowMayStart(/*others_wait=*/false), kStart + 400ms);
}

}  // namespace
}  // namespace ballast
