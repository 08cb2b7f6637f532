// Batching, slicing, graphs and faults: none may change what a request gets.
#include <cmath>
#include <cstring>
#include <numeric>

#include "engine/weights/weights.h"
#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using Code = absl::StatusCode;

class SchedulingTest : public EngineTest {
 protected:
  // y = x * [[1, 1], [0, 2]]^T
  std::shared_ptr<const Program> PutLinear() {
    Put("w", {2, 2}, {1, 1, 0, 2});
    return OneOp(ops::Linear("x"), {kTokensAxis, 2});
  }

  static std::shared_ptr<const Program> OneOp(Statement op, Shape shape) {
    return MakeProgram({{"x", {DType::kF32, std::move(shape)}}}, {std::move(op)});
  }

  static Ints Prompt(int length, int first) {
    Ints ids(length);
    for (int i = 0; i < length; ++i) ids[i] = (first + 7 * i) % kVocabulary;
    return ids;
  }
};
BALLAST_ON_EVERY_DEVICE(SchedulingTest);

TEST_P(SchedulingTest, TheSelfTestPasses) { EXPECT_OK(engine_->SelfTest()); }

TEST_P(SchedulingTest, WaitingRequestsShareOneBatchAndKeepTheirNansToThemselves) {
  const auto linear = PutLinear();
  std::vector<Request> requests;
  requests.push_back(With(linear, Tensor({1, 2}, {1, 2})));
  requests.push_back(With(linear, Tensor({1, 2}, {NAN, 1})));
  requests.push_back(With(linear, Tensor({0, 2}, {})));
  requests.push_back(With(linear, Tensor({2, 2}, {3, 4, 5, 6})));
  const auto replies = RunTogether(requests);

  EXPECT_THAT(batches_, ElementsAre(BatchSize{4, 4}));
  EXPECT_THAT(Values(replies[0]), ElementsAre(3, 4));
  EXPECT_TRUE(std::isnan(Values(replies[1]).at(0)));
  EXPECT_THAT(Values(replies[2]), ElementsAre());
  EXPECT_THAT(Values(replies[3]), ElementsAre(7, 8, 11, 12));
  EXPECT_GT(replies[0]->timing.queue_seconds, 0);
}

TEST_P(SchedulingTest, ALongRequestIsSlicedAndOthersRunBetweenItsSlices) {
  options_.run.max_batch_tokens = 4;
  Start();
  const auto linear = PutLinear();
  Floats x(20);
  std::iota(x.begin(), x.end(), 0.0F);
  Floats want;
  for (size_t i = 0; i < x.size(); i += 2) want.insert(want.end(), {x[i] + x[i + 1], 2 * x[i + 1]});

  std::vector<Request> requests;
  requests.push_back(With(linear, Tensor({10, 2}, x)));
  requests.push_back(With(linear, Tensor({1, 2}, {1, 2})));
  const auto replies = RunTogether(requests);

  EXPECT_THAT(batches_,
              ElementsAre(BatchSize{1, 4}, BatchSize{1, 1}, BatchSize{1, 4}, BatchSize{1, 2}));
  EXPECT_EQ(Values(replies[0]), want);
  EXPECT_THAT(Values(replies[1]), ElementsAre(3, 4));
}

TEST_P(SchedulingTest, EachSliceRunsAsSoonAsItsInputHasArrived) {
  options_.run.max_batch_tokens = 2;
  Start();
  const Floats x = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  Request request = With(PutLinear(), Tensor({5, 2}, Floats(10, NAN)));
  std::vector<std::pair<size_t, int64_t>> asked;  // After how many batches, for how many bytes.
  request.await_input = [&](int64_t bytes) {
    asked.emplace_back(batches_.size(), bytes);
    std::memcpy(std::get<HostTensor>(request.inputs[0].source).data.data(), x.data(), bytes);
    return absl::OkStatus();
  };
  EXPECT_THAT(Values(engine_->Run(request)), ElementsAre(3, 4, 7, 8, 11, 12, 15, 16, 19, 20));
  EXPECT_THAT(asked, ElementsAre(Pair(0, 16), Pair(1, 32), Pair(2, 40)));
}

TEST_P(SchedulingTest, PoolingIsPerSequenceHoweverTheTokensAreCut) {
  for (const int limit : {1, 2, 3, 512}) {
    options_.run.max_batch_tokens = limit;
    Start();
    const std::vector<std::pair<ops::Kind, Floats>> cases = {{ops::kFirst, {0, 1, 0, 4, 5, 0}},
                                                             {ops::kLast, {0, 3, 0, 4, 6, 0}},
                                                             {ops::kMean, {0, 2, 0, 4, 5.5, 0}}};
    for (const auto& [kind, want] : cases) {
      const auto pool = OneOp(ops::On("pool", "x", {{"kind", kind}}), {kTokensAxis});
      std::vector<Request> requests;
      requests.push_back(With(pool, Tensor({6}, {1, 2, 3, 4, 5, 6})));
      requests.back().sequence_lengths = {0, 3, 0, 1, 2, 0};
      requests.push_back(With(pool, Tensor({1}, {9})));
      const auto replies = RunTogether(requests);
      EXPECT_TRUE(Close(Values(replies[0]), want)) << "at most " << limit << " tokens";
      EXPECT_THAT(Values(replies[1]), ElementsAre(9));
    }
  }
}

TEST_P(SchedulingTest, PositionsRunOnAcrossSlices) {
  options_.run.max_batch_tokens = 2;
  Start();
  Request request = With(OneOp({"positions"}, {kTokensAxis}), Tensor({5}, Floats(5)));
  request.sequence_lengths = {3, 2};
  request.position = 10;
  EXPECT_THAT(Values<int32_t>(engine_->Run(request)), ElementsAre(10, 11, 12, 10, 11));
}

TEST_P(SchedulingTest, BatchStatisticsStayWithTheirRequest) {
  options_.run.max_batch_tokens = 1;
  Start();
  const auto norm = OneOp(ops::On("normalize", "x", {{"kind", ops::kBatch}}), {kTokensAxis, 1});
  std::vector<Request> requests;
  requests.push_back(With(norm, Tensor({2, 1}, {1, 3})));
  requests.push_back(With(norm, Tensor({2, 1}, {500, 100})));
  const auto replies = RunTogether(requests);
  EXPECT_TRUE(Close(Values(replies[0]), {-1, 1}));
  EXPECT_TRUE(Close(Values(replies[1]), {1, -1}));
}

TEST_P(SchedulingTest, BatchedSlicedAndReplayedStepsMatchThePlainPath) {
  constexpr int kClients = 5;
  constexpr int kSteps = 6;
  const auto decode = [&] {
    const auto decoder = PutDecoder();
    std::vector<std::string> workspaces;
    std::vector<int> lengths(kClients);
    for (int i = 0; i < kClients; ++i) workspaces.push_back(NewWorkspace());
    std::vector<Floats> logits;
    for (int step = 0; step < kSteps; ++step) {
      std::vector<Request> requests;
      for (int i = 0; i < kClients; ++i) {
        const Ints ids = Prompt(step == 0 ? 1 + 31 * i : 1, i + step);
        requests.push_back(Step(decoder, workspaces[i], lengths[i], ids));
        lengths[i] += static_cast<int>(ids.size());
      }
      for (const auto& reply : RunTogether(requests)) logits.push_back(Values(reply));
    }
    return logits;
  };

  options_.run.max_batch_tokens = 40;
  Start();
  const std::vector<Floats> fast = decode();
  EXPECT_THAT(batches_, ElementsAre(BatchSize{kClients, kClients}));
  EXPECT_GT(Stats().run.graph_replays, 0);

  options_.run = {
      .batching = false, .graphs = false, .fusion = false, .on_batch = options_.run.on_batch};
  Start();
  const std::vector<Floats> plain = decode();
  EXPECT_EQ(batches_.size(), kClients);
  EXPECT_EQ(Stats().run.graph_replays, 0);
  for (size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(Close(fast[i], plain[i])) << i;
}

TEST_P(SchedulingTest, AReplayedGraphGivesTheSameBitsAndFollowsAReplacedWeight) {
  const auto decoder = PutDecoder();
  const auto run = [&] {
    return Values(engine_->Run(Step(decoder, NewWorkspace(), 0, {1, 2, 3})));
  };
  const Floats first = run();
  for (int i = 0; i < 4; ++i) EXPECT_EQ(run(), first);
  EXPECT_GT(Stats().run.graph_replays, 0);

  Put("embedding", {kVocabulary, kWidth}, Floats(kVocabulary * kWidth));
  EXPECT_EQ(run(), Floats(kVocabulary));
  Put("mix", {kWidth, 3}, Floats(kWidth * 3));
  EXPECT_TRUE(FailsWith(engine_->Run(Step(decoder, NewWorkspace(), 0, {1})), Code::kInvalidArgument,
                        "op 1 (linear)"));
}

TEST_P(SchedulingTest, ABadIndexFailsOnlyItsOwnRequest) {
  const auto decoder = PutDecoder();
  const Floats alone = Values(engine_->Run(Step(decoder, NewWorkspace(), 0, {4})));
  std::vector<Request> requests;
  for (const int id : {4, 50, -1, 4}) requests.push_back(Step(decoder, NewWorkspace(), 0, {id}));
  const auto replies = RunTogether(requests);

  EXPECT_TRUE(Close(Values(replies[0]), alone));
  EXPECT_TRUE(FailsWith(replies[1], Code::kInvalidArgument,
                        "op 0 (gather): index 50 is outside the 50 rows of weight 'embedding'"));
  EXPECT_TRUE(FailsWith(replies[2], Code::kInvalidArgument, "index -1"));
  EXPECT_TRUE(Close(Values(replies[3]), alone));
}

TEST_P(SchedulingTest, DeadlinesAndCancellationStopQueuedWork) {
  const auto linear = PutLinear();
  std::atomic<bool> cancelled = false;
  Request unwanted = With(linear, Tensor({1, 2}, {1, 2}));
  unwanted.caller.cancelled = [&] { return cancelled.load(); };
  Request late = With(linear, Tensor({1, 2}, {1, 2}));
  late.caller.deadline = Clock::now() + std::chrono::milliseconds(20);

  std::unique_lock hold(controls_.gate);
  auto occupant = Occupy();
  auto unwanted_reply = Enqueue(unwanted);
  cancelled = true;
  EXPECT_TRUE(FailsWith(unwanted_reply.get(), Code::kCancelled));
  EXPECT_TRUE(FailsWith(engine_->Run(late), Code::kDeadlineExceeded));
  hold.unlock();
  EXPECT_OK(occupant.get());
  EXPECT_EQ(batches_.size(), 1);
}

TEST_P(SchedulingTest, AFullQueueRefusesAtOnce) {
  options_.run.max_queue = 2;
  Start();
  const auto linear = PutLinear();
  std::vector<Request> requests;
  for (int i = 0; i < 3; ++i) requests.push_back(With(linear, Tensor({1, 2}, {1, 2})));
  const auto replies = RunTogether(requests);
  EXPECT_THAT(Values(replies[1]), ElementsAre(3, 4));
  EXPECT_TRUE(FailsWith(replies[2], Reason::kOverloaded, "--max_queue is 2"));
}

TEST_P(SchedulingTest, OutOfDeviceMemoryFailsOneRequest) {
  const Request request = With(PutLinear(), Tensor({1, 2}, {1, 2}));
  controls_.out_of_memory = true;
  EXPECT_TRUE(FailsWith(engine_->Run(request), Reason::kOverBudget));
  EXPECT_EQ(Stats().memory.scratch_bytes, 0);
  controls_.out_of_memory = false;
  EXPECT_THAT(Values(engine_->Run(request)), ElementsAre(3, 4));
  EXPECT_OK(engine_->Health());
}

TEST_P(SchedulingTest, OutOfHostMemoryFailsOneRequest) {
  const Request request = With(PutLinear(), Tensor({1, 2}, {1, 2}));
  controls_.host_out_of_memory = true;
  EXPECT_TRUE(FailsWith(engine_->Run(request), Code::kResourceExhausted));
  controls_.host_out_of_memory = false;
  EXPECT_THAT(Values(engine_->Run(request)), ElementsAre(3, 4));
}

TEST_P(SchedulingTest, ASmallRequestForHoursOfWorkIsRefused) {
  const Shape shape = {1, 1, 6'000'000, 1};
  const auto attend = OneOp(ops::Attention("x", "x", "x"), shape);
  EXPECT_TRUE(FailsWith(engine_->Run(With(attend, Tensor(shape, Floats(shape[2])))),
                        Code::kResourceExhausted, "--max_batch_time is 60 s"));
}

TEST_P(SchedulingTest, IdleHostBuffersGiveWayToTheSizeInUse) {
  HostPool& pool = engine_->host_pool();
  std::vector<HostBuffer> large(4);
  for (HostBuffer& buffer : large) buffer = pool.Acquire(64 << 20).value();
  large.clear();
  EXPECT_OK(pool.Acquire(1 << 20));
  const int cold = controls_.allocations;
  EXPECT_OK(pool.Acquire(1 << 20));
  EXPECT_EQ(controls_.allocations, cold);
}

TEST_P(SchedulingTest, AStickyErrorFailsWhatIsInFlightAndIsReported) {
  const Request request = With(PutLinear(), Tensor({1, 2}, {1, 2}));
  std::unique_lock hold(controls_.gate);
  auto running = Occupy();
  auto queued = Enqueue(request);
  controls_.dead = true;
  hold.unlock();
  EXPECT_TRUE(FailsWith(running.get(), Reason::kDeviceFailed));
  EXPECT_TRUE(FailsWith(queued.get(), Reason::kDeviceFailed));
  EXPECT_TRUE(FailsWith(engine_->Health(), Reason::kDeviceFailed));
}

TEST_P(SchedulingTest, ADeviceThatNeverAnswersHasFailed) {
  options_.run.device_timeout = Seconds(0.01);
  Start();
  std::unique_lock hold(controls_.gate);
  auto stuck = Occupy();
  absl::Status health;
  while (health.ok()) health = engine_->Health();
  EXPECT_TRUE(FailsWith(health, Reason::kDeviceFailed, "--device_timeout"));
  hold.unlock();
  stuck.wait();
  EXPECT_TRUE(FailsWith(engine_->Health(), Reason::kDeviceFailed));
}

TEST_P(SchedulingTest, AWarmRequestAllocatesNoDeviceOrPinnedMemory) {
  Put("w", {512, 512}, Random(int64_t{512} * 512));
  const auto linear = OneOp(ops::Linear("x"), {kTokensAxis, 512});
  const auto run = [&] {
    for (const int64_t m : {1, 200}) {
      EXPECT_OK(engine_->Run(With(linear, Tensor({m, 512}, Floats(m * 512, 1)))));
    }
  };
  run();
  const int cold = controls_.allocations;
  run();
  EXPECT_EQ(controls_.allocations, cold);
}

TEST_P(SchedulingTest, WeightsThatFillTheBudgetCanStillBeMultiplied) {
  constexpr int64_t kSide = 960;  // 3.5 MiB of the 3.75 that weights may have.
  constexpr int64_t kTokens = 300;
  Start(4 << 20);
  Put("w", {kSide, kSide}, Floats(kSide * kSide, 1));
  const Request request = With(OneOp(ops::Linear("x"), {kTokensAxis, kSide}),
                               Tensor({kTokens, kSide}, Floats(kTokens * kSide, 2)));
  EXPECT_EQ(Values(engine_->Run(request)), Floats(kTokens * kSide, 2 * kSide));
  EXPECT_LE(Stats().memory.scratch_bytes, Stats().info.scratch_allowance());
}

TEST_P(SchedulingTest, ScratchBeyondTheAllowanceIsGivenBack) {
  constexpr int64_t kCount = 300'000;
  Start(4 << 20);
  const auto negate = OneOp(ops::Map(ops::Function::kNeg, {V("x")}), {kCount});
  EXPECT_EQ(Values(engine_->Run(With(negate, Tensor({kCount}, Floats(kCount, 1))))),
            Floats(kCount, -1));
  EXPECT_EQ(Stats().memory.scratch_bytes, 0);
}

TEST_P(SchedulingTest, AProfileHasEachOpThatRunsAKernel) {
  Request request = Step(PutDecoder(), NewWorkspace(), 0, {1, 2});
  request.profile = true;
  ASSERT_OK_AND_ASSIGN(const Reply reply, engine_->Run(request));
  std::vector<std::string_view> names;
  double seconds = 0;
  for (const OpTiming& timing : reply.profile) {
    names.push_back(timing.op);
    seconds += timing.seconds;
  }
  EXPECT_THAT(
      names, ElementsAre("gather", "linear", "rope", "attention", "elementwise", "pool", "linear"));
  EXPECT_GT(seconds, 0);
  EXPECT_NEAR(seconds, reply.timing.compute_seconds, 1e-9);
}

TEST_P(SchedulingTest, ManyClientsAtOnceEachGetTheirOwnAnswers) {
  options_.run.max_batch_tokens = 8;
  Start();
  const auto linear = PutLinear();
  std::vector<std::future<void>> clients;
  for (int client = 0; client < 16; ++client) {
    clients.push_back(std::async(std::launch::async, [&, client] {
      for (int64_t round = 0; round < 50; ++round) {
        const int64_t m = (client + round) % 12;
        const auto value = static_cast<float>(client * 100 + round);
        EXPECT_EQ(Values(engine_->Run(With(linear, Tensor({m, 2}, Floats(m * 2, value))))),
                  Floats(m * 2, 2 * value));
      }
    }));
  }
}

TEST_P(SchedulingTest, StoredProgramsAreBoundedInBytes) {
  std::vector<Statement> chain = {ops::On("softmax", "x")};
  while (chain.size() < 100) chain.push_back(ops::On("softmax", Cat(chain.size() - 1)));
  const auto make = [&] { return MakeProgram({{"x", {DType::kF32, {2}}}}, chain); };
  options_.run.program_cache_bytes = 4 * (2 * make()->bytes());
  Start();
  const std::vector programs = {make(), make(), make()};
  for (const auto& program : programs) ASSERT_OK(engine_->StoreProgram(program, ""));
  EXPECT_TRUE(FailsWith(engine_->FindProgram(programs[0]->id()), Reason::kProgramNotFound));
  EXPECT_OK(engine_->FindProgram(programs[1]->id()));
}

TEST_P(SchedulingTest, StoredProgramsAreBoundedInNumber) {
  options_.max_programs = 2;
  Start();
  std::vector<std::shared_ptr<const Program>> programs;
  for (int i = 0; i < 3; ++i) {
    programs.push_back(OneOp(ops::On("softmax", "x"), {2}));
    ASSERT_OK(engine_->StoreProgram(programs.back(), ""));
    EXPECT_OK(engine_->FindProgram(programs.front()->id()));
  }
  EXPECT_TRUE(FailsWith(engine_->FindProgram(programs[1]->id()), Reason::kProgramNotFound));
}

}  // namespace
}  // namespace ballast
