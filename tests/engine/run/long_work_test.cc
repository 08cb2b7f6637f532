// Work that cannot be cut by tokens, and is long, runs in turns.
#include <thread>

#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

class LongWorkTest : public EngineTest {
 protected:
  // Makes a turn as long as this many multiply-adds.
  void StartWithTurnsOf(double work) {
    const DeviceInfo device = Stats().info;
    options_.run.turn_time =
        Seconds(work * device.plain_slowdown / device.multiply_adds_per_second);
    Start();
  }

  Request Long(Statement statement, const Shape& shape) {
    const auto program = MakeProgram({{"x", {DType::kF32, shape}}}, {std::move(statement)});
    return With(program, Tensor(shape, Random(TensorType::Make(DType::kF32, shape)->elements())));
  }

  Request LongAttention() { return Long(ops::Attention("x", "x", "x"), {2, 2, 256, 16}); }
};
BALLAST_ON_EVERY_DEVICE(LongWorkTest);

TEST_P(LongWorkTest, GivesWhatItGivesInOneGo) {
  const auto run_all = [&] {
    Put("w", {64, 64}, Random(int64_t{64} * 64));
    Put("filters", {8, 4, 3, 3}, Random(int64_t{8} * 4 * 3 * 3));
    const Statement matmul = {"matmul", {{"a", V("x")}, {"b", V("x")}}};
    const Statement convolution =
        ops::With(ops::On("convolution", "x"), "weight", WeightName{"filters"});
    std::vector<std::pair<Floats, int>> results;
    for (const auto& [statement, shape] : std::vector<std::pair<Statement, Shape>>{
             {ops::Attention("x", "x", "x", {{"causal", 1}}), {2, 2, 100, 16}},
             {ops::Attention("x", "x", "x"), {300, 1, 5, 8}},
             {ops::Linear("x"), {300, 64}},
             {matmul, {3, 70, 70}},
             {convolution, {3, 4, 40, 33}}}) {
      controls_.launches = 0;
      Floats values = Values(engine_->Run(Long(statement, shape)));
      results.emplace_back(std::move(values), controls_.launches);
    }
    return results;
  };
  const auto whole = run_all();
  StartWithTurnsOf(2e5);
  const auto divided = run_all();
  for (size_t i = 0; i < whole.size(); ++i) {
    EXPECT_TRUE(Close(divided[i].first, whole[i].first)) << i;
    EXPECT_GT(divided[i].second, whole[i].second) << i;
  }
}

TEST_P(LongWorkTest, LetsOthersRunBetweenItsTurns) {
  StartWithTurnsOf(1e6);
  std::vector<Request> requests;
  requests.push_back(LongAttention());
  requests.push_back(With(
      MakeProgram({{"x", {DType::kF32, {kTokensAxis}}}}, {ops::Map(ops::Function::kNeg, {V("x")})}),
      Tensor({3}, {1, 2, 3})));
  const auto replies = RunTogether(requests);
  EXPECT_OK(replies[0]);
  EXPECT_EQ(Values(replies[1]), Floats({-1, -2, -3}));
  EXPECT_THAT(batches_, ::testing::ElementsAre(BatchSize{1, 3}, BatchSize{1, 0}));
}

TEST_P(LongWorkTest, StopsWhenItsClientHasGoneAndGivesBackItsMemory) {
  StartWithTurnsOf(1e6);
  Request request = LongAttention();
  request.caller.cancelled = [&] { return controls_.launches > 0; };

  // It is held in its first turn for longer than a caller goes unasked.
  std::unique_lock hold(controls_.gate);
  auto reply = std::async(std::launch::async, [&] { return engine_->Run(request); });
  while (controls_.at_gate == 0) std::this_thread::yield();
  std::this_thread::sleep_for(Caller::kPollInterval);
  hold.unlock();
  EXPECT_TRUE(FailsWith(reply.get(), absl::StatusCode::kCancelled));
  EXPECT_EQ(controls_.launches, 1);
  EXPECT_LT(Stats().memory.scratch_bytes, Stats().info.scratch_allowance() / 2);
}

}  // namespace
}  // namespace ballast
