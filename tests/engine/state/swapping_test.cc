#include <random>
#include <thread>

#include "tests/engine/state/pages_test.h"

namespace ballast {
namespace {

class SwappingTest : public PagesTest {
 protected:
  void AwaitWaiting(int64_t steps) {
    while (Stats().pages.waiting_steps != steps) std::this_thread::sleep_for(Seconds(2e-4));
  }

  // Forks, truncates, appends and closes at random, with few prompts, so that prefixes recur.
  void Wander(uint32_t seed, const Caller& caller) {
    std::mt19937 random(seed);
    std::vector<Text> texts = {NewText(caller)};
    for (int move = 0; move < 60; ++move) {
      const size_t index = random() % texts.size();
      Text& text = texts[index];
      const auto choice = random() % 10;
      if (choice < 2 && texts.size() < 5) {
        texts.push_back(Fork(text));
      } else if (choice == 2 && texts.size() > 1) {
        Close(text);
        texts.erase(texts.begin() + index);
      } else if (choice < 5 || text.length() > 200) {
        Truncate(text, random() % 3 == 0 ? 0 : random() % (text.length() + 1));
      } else {
        const int64_t count = random() % 2 == 0 ? 1 : 1 + random() % 140;
        const Ints prompt = Tokens(text.length() + count, random() % 4 / 3);
        ASSERT_TRUE(Append(text, {prompt.end() - count, prompt.end()}));
      }
      ASSERT_LE(Stats().pages.swapped_bytes, Stats().pages.max_swap_bytes);
    }
    for (const Text& text : texts) Close(text);
  }
};
BALLAST_ON_EVERY_DEVICE(SwappingTest);

TEST_P(SwappingTest, TheLongestIdleMovesToTheHostAndComesBackRight) {
  StartWith(8);
  std::vector<Text> texts;
  for (uint32_t seed = 0; seed < 3; ++seed) {
    ASSERT_TRUE(Append(texts.emplace_back(NewText()), Tokens(250, seed)));
    std::this_thread::sleep_for(Seconds(0.01));
  }
  EXPECT_EQ(engine_->GetWorkspace(texts[0].id, {})->swapped_bytes, 4 * kPage);
  EXPECT_EQ(engine_->GetWorkspace(texts[1].id, {})->resident_bytes, 4 * kPage);
  texts.push_back(Fork(texts[0]));
  for (Text& text : texts) EXPECT_TRUE(Append(text, {1}));
  for (const Text& text : texts) Close(text);
  EXPECT_EQ(Stats().pages.swapped_bytes, 0);
  EXPECT_EQ(HeldPages(), 0);
}

TEST_P(SwappingTest, TextsChangePlacesThroughAFullHostAndOneMoreIsRefused) {
  options_.pages.max_swap_bytes = 5 * kPage;
  StartWith(4);
  std::array texts = {NewText(), NewText()};
  ASSERT_TRUE(Append(texts[0], Tokens(250, 1)));
  ASSERT_TRUE(Append(texts[1], Tokens(250, 2)));
  EXPECT_TRUE(FailsWith(engine_->Run(StepOf(NewText(), {1}, decoder_)), Reason::kOverBudget,
                        "--max_swap_bytes"));
  for (int step = 0; step < 4; ++step) EXPECT_TRUE(Append(texts[step % 2], {1}));
}

TEST_P(SwappingTest, WhatCanNeverFitMovesNothing) {
  StartWith(4);
  Text text = NewText();
  ASSERT_TRUE(Append(text, Tokens(256, 1)));
  EXPECT_TRUE(FailsWith(engine_->Run(StepOf(NewText(), Tokens(257, 2), decoder_)),
                        Reason::kOverBudget, "would not be enough"));
  EXPECT_EQ(Stats().pages.bytes_from_device, 0);
  Truncate(text, 250);
  EXPECT_TRUE(Append(text, {1}));  // There is no room to copy its last page, and no need.
}

TEST_P(SwappingTest, AStepWaitsForARunningOneUnlessItsCallerWillNot) {
  StartWith(4);
  const Request running = StepOf(NewText(), Tokens(250, 1), decoder_);
  std::unique_lock hold(controls_.gate);
  auto occupant = Occupy();
  auto reply = Enqueue(running);

  Text text = NewText();
  Request step = StepOf(text, {1, 2}, decoder_);
  step.may_wait = false;
  EXPECT_TRUE(FailsWith(engine_->Run(step), Reason::kOverloaded));
  step.may_wait = true;
  step.caller.deadline = Clock::now() + std::chrono::milliseconds(5);
  EXPECT_TRUE(FailsWith(engine_->Run(step), absl::StatusCode::kDeadlineExceeded));
  step.caller = {.cancelled = [] { return true; }};
  EXPECT_TRUE(FailsWith(engine_->Run(step), absl::StatusCode::kCancelled));

  auto patient = std::async(std::launch::async, [&] { return Append(text, {1, 2}); });
  AwaitWaiting(1);
  hold.unlock();
  EXPECT_OK(occupant.get());
  EXPECT_TRUE(patient.get());
  EXPECT_OK(reply.get());
}

TEST_P(SwappingTest, AClientOverItsShareMovesItsOwnPages) {
  options_.client_share = {.fraction = 0.5, .lenient = false};
  StartWith(16);
  for (uint32_t seed = 0; seed < 4; ++seed) {
    Text text = NewText({.client = 1});
    ASSERT_TRUE(Append(text, Tokens(256, seed)));
  }
  EXPECT_EQ(HeldPages(), 8);
  EXPECT_EQ(Stats().pages.swapped_bytes, 8 * kPage);
}

TEST_P(SwappingTest, IdleTextsMakeWayForWeightsButCanStillComeBack) {
  StartWith(8);
  std::vector<Text> texts;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    ASSERT_TRUE(Append(texts.emplace_back(NewText()), Tokens(100, seed)));
  }
  std::this_thread::sleep_for(Seconds(0.01));
  Put("large", {kPage}, Floats(kPage));  // Four pages.
  const TensorType more = TensorType::Make(DType::kF32, {kPage / 4}).value();
  EXPECT_TRUE(FailsWith(engine_->weights().Upload({"more", more}, {}), Reason::kOverBudget));
  for (Text& text : texts) EXPECT_TRUE(Append(text, {1}));
}

TEST_P(SwappingTest, RandomForksTruncatesAndAppendsUnderPressureEqualPlainRecomputation) {
  StartWith(12);
  std::vector<std::future<void>> clients;
  for (uint32_t seed = 0; seed < 6; ++seed) {
    clients.push_back(std::async(std::launch::async, [this, seed] {
      Wander(seed, {.client = 1 + seed / 2, .token = seed % 2});
    }));
  }
  for (std::future<void>& client : clients) client.get();
  const DeviceStats stats = Stats();
  EXPECT_GT(stats.pages.prefix_hits, 0);
  EXPECT_GT(stats.pages.bytes_to_device, 0);
  EXPECT_EQ(stats.memory.workspace_bytes + stats.pages.swapped_bytes, 0);
}

}  // namespace
}  // namespace ballast
