// A batch may be launched while the one before it runs. That changes nothing that either gets.
#include <thread>

#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using Code = absl::StatusCode;

class OverlapTest : public EngineTest {
 protected:
  void SetUp() override {
    EngineTest::SetUp();
    if (IsSkipped()) return;
    Put("first", {kVocabulary, kWidth}, Random(kVocabulary * kWidth));
    Put("second", {kVocabulary, kWidth}, Random(kVocabulary * kWidth));
    for (const std::string table : {"first", "second"}) {
      // It has a constant, and kernels enough for a graph.
      const auto& program = programs_.emplace_back(
          MakeProgram({{"x", {DType::kI32, {kTokensAxis}}}},
                      {ops::Gather(table, "x"), ops::Linear("0", table), ops::On("softmax", "1"),
                       ops::On("reshape", "2", {{"shape", ops::List{-1, 1, kVocabulary}}}),
                       ops::On("rope", "3"), ops::On("softmax", "4")}));
      std::vector<Floats>& answers = answers_.emplace_back();
      for (int id = 0; id < kVocabulary; ++id) {
        answers.push_back(Values(engine_->Run(With(program, Ids({id})))));
      }
    }
    controls_.lingers = true;
  }

  // The second request arrives while the first one's batch runs. Now and then a batch is timed, and
  // takes the plain way, so this tries until the first one's does not.
  std::pair<absl::StatusOr<Reply>, absl::StatusOr<Reply>> RunBehind(const Request& first,
                                                                    const Request& second) {
    while (true) {
      std::unique_lock hold(controls_.due_gate);
      const int before = controls_.at_due_gate;
      auto leader = std::async(std::launch::async, [&] { return engine_->Run(first); });
      while (controls_.at_due_gate == before &&
             leader.wait_for(std::chrono::microseconds(200)) == std::future_status::timeout) {
      }
      if (controls_.at_due_gate == before) continue;
      auto follower = Enqueue(second);
      hold.unlock();
      return {leader.get(), follower.get()};
    }
  }

  std::vector<std::shared_ptr<const Program>> programs_;
  std::vector<std::vector<Floats>> answers_;  // By program, and then by id.
};
BALLAST_ON_EVERY_DEVICE(OverlapTest);

TEST_P(OverlapTest, AWaitingRequestIsLaunchedBeforeTheBatchEnds) {
  for (const int other : {0, 1}) {
    const int64_t before = Stats().run.early_batches;
    const auto [first, second] =
        RunBehind(With(programs_[0], Ids({3})), With(programs_[other], Ids({7})));
    EXPECT_EQ(Stats().run.early_batches, before + 1);
    EXPECT_EQ(Values(first), answers_[0][3]);
    EXPECT_EQ(Values(second), answers_[other][7]);
  }
}

TEST_P(OverlapTest, ABadIndexInEitherBatchFailsOnlyItsOwnRequest) {
  const Request good = With(programs_[0], Ids({3}));
  const Request bad = With(programs_[1], Ids({kVocabulary}));
  const auto [before, bad_second] = RunBehind(good, bad);
  const auto [bad_first, after] = RunBehind(bad, good);
  EXPECT_EQ(Values(before), answers_[0][3]);
  EXPECT_EQ(Values(after), answers_[0][3]);
  EXPECT_TRUE(FailsWith(bad_second, Code::kInvalidArgument, "rows of weight 'second'"));
  EXPECT_TRUE(FailsWith(bad_first, Code::kInvalidArgument, "rows of weight 'second'"));
}

TEST_P(OverlapTest, ABatchWithNoGraphWaitsItsTurn) {
  const auto [first, second] =
      RunBehind(With(programs_[0], Ids({3})), With(programs_[1], Ids({7, 8, 9})));
  EXPECT_EQ(Stats().run.early_batches, 0);
  EXPECT_EQ(Values(first), answers_[0][3]);
  Floats row = Values(second);
  row.resize(kVocabulary);
  EXPECT_TRUE(Close(row, answers_[1][7]));
}

TEST_P(OverlapTest, ClientsOfEveryKindEachGetTheirOwnAnswers) {
  constexpr int kSteps = 100;
  const auto decoder = PutDecoder();
  const auto decode = [&](int first) {
    const std::string workspace = NewWorkspace();
    Floats last;
    for (int step = 0; step < kSteps; ++step) {
      last = Values(engine_->Run(Step(decoder, workspace, step, {(first + step) % 50})));
    }
    return last;
  };
  const std::vector<Floats> alone = {decode(0), decode(1)};
  std::vector<std::jthread> clients;
  for (int client = 0; client < 2; ++client) {
    clients.emplace_back([&, client] { EXPECT_TRUE(Close(decode(client), alone[client])); });
    clients.emplace_back([&, client] {
      for (int id = 0; id < kSteps; ++id) {
        const auto reply = engine_->Run(With(programs_[client], Ids({id % 60})));
        if (id % 60 >= kVocabulary) {
          EXPECT_TRUE(FailsWith(reply, Code::kInvalidArgument, "is outside"));
        } else {
          EXPECT_EQ(Values(reply), answers_[client][id % 60]);
        }
      }
    });
  }
}

}  // namespace
}  // namespace ballast
