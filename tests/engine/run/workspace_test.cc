#include <cmath>
#include <set>
#include <thread>

#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using ::testing::ElementsAre;
using Code = absl::StatusCode;

class WorkspaceTest : public EngineTest {
 protected:
  // Keys and values of 64 tokens, in F32.
  static constexpr int64_t kPageBytes = 2 * kWidth * 64 * 4;

  int64_t Length(const std::string& id) { return engine_->GetWorkspace(id, {})->length; }

  Floats InOneStep(const std::shared_ptr<const Program>& decoder, const Ints& ids) {
    const std::string workspace = NewWorkspace();
    const Floats logits = Values(engine_->Run(Step(decoder, workspace, 0, ids)));
    EXPECT_OK(engine_->DeleteWorkspace(workspace));
    return logits;
  }
};
BALLAST_ON_EVERY_DEVICE(WorkspaceTest);

TEST_P(WorkspaceTest, TokenByTokenMatchesAllAtOnceAndMemoryGrowsByPages) {
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
  Ints ids;
  Floats logits;
  for (int position = 0; position < 130; ++position) {
    ids.push_back(position * position % 47);
    logits = Values(engine_->Run(Step(decoder, workspace, position, {ids.back()})));
    ASSERT_EQ(Stats().memory.workspace_bytes, (position / 64 + 1) * kPageBytes);
  }
  EXPECT_TRUE(Close(logits, InOneStep(decoder, ids)));
  EXPECT_OK(engine_->DeleteWorkspace(workspace));
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
}

TEST_P(WorkspaceTest, ARetryCannotAppendTwice) {
  const std::string workspace = NewWorkspace();
  const Request step = Step(PutDecoder(), workspace, 0, {1, 2, 3});
  ASSERT_OK(engine_->Run(step));
  EXPECT_TRUE(FailsWith(engine_->Run(step), Reason::kWrongPosition, "holds 3 tokens"));
  EXPECT_EQ(Length(workspace), 3);
}

TEST_P(WorkspaceTest, AFailedStepLeavesItAsItWas) {
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  Request first = Step(decoder, workspace, 0, {1, 2, 3});
  first.keep = {{"8", "kept"}};
  ASSERT_OK(engine_->Run(first));
  const int64_t bytes = Stats().memory.workspace_bytes;

  Request doomed = Step(decoder, workspace, 3, Ints(100, 9));
  doomed.keep = {{"8", "kept"}};
  controls_.failing_finishes = 2;  // Padded, and then again without padding.
  EXPECT_TRUE(FailsWith(engine_->Run(doomed), Code::kInternal));

  EXPECT_EQ(Length(workspace), 3);
  EXPECT_EQ(Stats().memory.workspace_bytes, bytes);
  Request download = {.program = MakeProgram({{"x", {DType::kF32, {1, kVocabulary}}}}, {}, {"x"}),
                      .workspace = workspace};
  download.inputs.push_back({"x", KeptName{"kept"}});
  EXPECT_TRUE(Close(Values(engine_->Run(download)), InOneStep(decoder, {1, 2, 3})));
  EXPECT_TRUE(Close(Values(engine_->Run(Step(decoder, workspace, 3, {4}))),
                    InOneStep(decoder, {1, 2, 3, 4})));
}

TEST_P(WorkspaceTest, TruncatingForgetsTokensAndFreesPages) {
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  ASSERT_OK(engine_->Run(Step(decoder, workspace, 0, Ints(200, 5))));
  EXPECT_TRUE(FailsWith(engine_->TruncateWorkspace(workspace, 201, {}, {}), Code::kOutOfRange));
  ASSERT_OK(engine_->TruncateWorkspace(workspace, 2, {}, {}));
  EXPECT_EQ(Stats().memory.workspace_bytes, kPageBytes);
  EXPECT_TRUE(
      Close(Values(engine_->Run(Step(decoder, workspace, 2, {7}))), InOneStep(decoder, {5, 5, 7})));
}

TEST_P(WorkspaceTest, ACacheFilledUnderAReplacedWeightIsRefused) {
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  ASSERT_OK(engine_->Run(Step(decoder, workspace, 0, {1})));
  Put("mix", {kWidth, kWidth}, Random(kWidth * kWidth));
  EXPECT_TRUE(
      FailsWith(engine_->Run(Step(decoder, workspace, 1, {2})), Reason::kWeightReplaced, "'mix'"));
  ASSERT_OK(engine_->TruncateWorkspace(workspace, 0, {}, {}));
  EXPECT_TRUE(
      Close(Values(engine_->Run(Step(decoder, workspace, 0, {2}))), InOneStep(decoder, {2})));
}

TEST_P(WorkspaceTest, AnotherClientsNansInAReusedPageAreNeverSeen) {
  const auto decoder = PutDecoder();
  const Floats mix = Random(kWidth * kWidth);
  Put("mix", {kWidth, kWidth}, mix);
  const Floats clean = InOneStep(decoder, {1, 2});
  Put("mix", {kWidth, kWidth}, Floats(kWidth * kWidth, NAN));
  EXPECT_TRUE(std::isnan(InOneStep(decoder, Ints(64, 1)).at(0)));
  Put("mix", {kWidth, kWidth}, mix);
  EXPECT_EQ(InOneStep(decoder, {1, 2}), clean);
}

TEST_P(WorkspaceTest, AStepOverTheBudgetFailsAlone) {
  Start(2 << 20);
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  EXPECT_TRUE(
      FailsWith(engine_->Run(Step(decoder, workspace, 0, Ints(8192, 1))), Reason::kOverBudget));
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
  EXPECT_OK(engine_->Run(Step(decoder, workspace, 0, {1})));
}

TEST_P(WorkspaceTest, KeptTensorsFeedLaterCallsEvenInSlices) {
  options_.run.max_batch_tokens = 2;
  Start();
  const auto twice = MakeProgram({{"x", {DType::kF32, {kTokensAxis}}}},
                                 {ops::Map(ops::Function::kMul, {V("x"), 2.0})}, {"x"});
  Request first = With(twice, Tensor({5}, {1, 2, 3, 4, 5}));
  first.workspace = NewWorkspace();
  first.keep = {{"0", "t"}};
  const auto reply = engine_->Run(first);
  EXPECT_THAT(Values(reply, 1), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_TRUE(reply->outputs[0].kept);

  Request again = {.program = twice, .keep = {{"0", "t"}}, .workspace = first.workspace};
  again.inputs.push_back({"x", KeptName{"t"}});
  EXPECT_THAT(Values(engine_->Run(again), 1), ElementsAre(2, 4, 6, 8, 10));
  EXPECT_THAT(Values(engine_->Run(again), 1), ElementsAre(4, 8, 12, 16, 20));

  const std::vector<std::string> names = {"t"};
  ASSERT_OK(engine_->TruncateWorkspace(first.workspace, {}, names, {}));
  EXPECT_TRUE(FailsWith(engine_->Run(again), Reason::kTensorNotFound));
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
}

TEST_P(WorkspaceTest, AnIdleOneExpiresAndIsThenLost) {
  const auto decoder = PutDecoder();
  const std::string lasting = NewWorkspace();
  ASSERT_OK_AND_ASSIGN(const WorkspaceInfo brief,
                       engine_->CreateWorkspace("", nullptr, Seconds(1e-3)));
  ASSERT_OK(engine_->Run(Step(decoder, brief.id, 0, {1})));
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  engine_->DeleteIdleWorkspaces();
  EXPECT_TRUE(FailsWith(engine_->Run(Step(decoder, brief.id, 1, {1})), Reason::kWorkspaceLost));
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
  EXPECT_OK(engine_->GetWorkspace(lasting, {}));
}

TEST_P(WorkspaceTest, DeletingOneInUseWaitsForNothingAndBreaksNothing) {
  const auto decoder = PutDecoder();
  const Floats want = InOneStep(decoder, {3});
  const Request step = Step(decoder, NewWorkspace(), 0, {3});
  std::unique_lock hold(controls_.gate);
  auto occupant = Occupy();
  auto reply = Enqueue(step);
  EXPECT_OK(engine_->DeleteWorkspace(step.workspace));
  hold.unlock();
  EXPECT_OK(occupant.get());
  EXPECT_TRUE(Close(Values(reply.get()), want));
  EXPECT_EQ(Stats().memory.workspace_bytes, 0);
}

TEST_P(WorkspaceTest, IdsHave128BitsAndTheirNumberIsBounded) {
  options_.max_workspaces = 3;
  Start();
  const std::set ids = {NewWorkspace(), NewWorkspace(), NewWorkspace()};
  EXPECT_EQ(ids.size(), 3);
  EXPECT_THAT(*ids.begin(), ::testing::MatchesRegex("[0-9a-f]{32}"));
  EXPECT_TRUE(FailsWith(engine_->CreateWorkspace("", nullptr, {}), Code::kResourceExhausted));
}

TEST_P(WorkspaceTest, KeptTensorsAreBoundedButCanAlwaysBeReplaced) {
  options_.max_kept_tensors = 2;
  Start();
  const auto decoder = PutDecoder();
  const std::string workspace = NewWorkspace();
  const auto keep = [&](const std::string& name) {
    Request request = Step(decoder, workspace, Length(workspace), {1});
    request.keep[decoder->outputs().front()] = name;
    return engine_->Run(request);
  };
  EXPECT_OK(keep("a"));
  EXPECT_OK(keep("b"));
  EXPECT_TRUE(FailsWith(keep("c"), Code::kResourceExhausted, "--max_kept_tensors is 2"));
  EXPECT_OK(keep("a"));
  EXPECT_EQ(Length(workspace), 3);
}

TEST_P(WorkspaceTest, ARequestMustAgreeWithItsProgram) {
  const auto decoder = PutDecoder();
  const auto refused = [&](const std::function<void(Request&)>& spoil, const std::string& text) {
    Request request = Step(decoder, NewWorkspace(), 0, {1, 2});
    spoil(request);
    return FailsWith(engine_->Run(request), Code::kInvalidArgument, text);
  };
  EXPECT_TRUE(refused([](Request& r) { r.workspace = ""; }, "names no workspace"));
  EXPECT_TRUE(refused([](Request& r) { r.position.reset(); }, "must state its position"));
  EXPECT_TRUE(refused([](Request& r) { r.position = INT64_MAX; }, "do not lie within"));
  EXPECT_TRUE(refused([](Request& r) { r.sequence_lengths = {1, 1}; }, "be one sequence"));
  EXPECT_TRUE(refused([](Request& r) { r.sequence_lengths = {3}; }, "add up to 3"));
  EXPECT_TRUE(refused([](Request& r) { r.sequence_lengths = {3, -1}; }, "length is -1"));
  EXPECT_TRUE(refused([](Request& r) { r.inputs.clear(); }, "input 'x' is missing"));
  EXPECT_TRUE(refused([](Request& r) { r.keep = {{"h", "h"}}; }, "no such output"));
  EXPECT_TRUE(refused([](Request& r) { r.device = "cpu:7"; }, "its workspace is on"));
  EXPECT_TRUE(refused([&](Request& r) { r.inputs[0].source = Tensor({1}, Floats{1}); },
                      "is f32[1], and the program needs i32[tokens]"));
}

}  // namespace
}  // namespace ballast
