#include <cstring>

#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

class RepeatTest : public EngineTest {
 protected:
  // It goes from a token "x" to the next, its first output. Its second is the logits.
  void SetUp() override {
    EngineTest::SetUp();
    if (IsSkipped()) return;
    std::vector<Statement> statements = PutDecoder()->statements();
    Put("head", {kVocabulary, kWidth}, Random(kVocabulary * kWidth));
    statements.back() = ops::Linear("7", "head");
    statements.push_back(ops::On("argmax", "8"));
    greedy_ = MakeProgram({{"x", {DType::kI32, {kTokensAxis}}}}, std::move(statements), {"8"});
  }

  struct Text {
    std::string workspace;
    Ints tokens;  // The last is not in the workspace yet.
    Floats logits;
  };

  Text Begin(int length) {
    Text text = {.workspace = NewWorkspace()};
    for (int i = 0; i < length; ++i) text.tokens.push_back((length + i * i) % kVocabulary);
    text.tokens.push_back(Values<int32_t>(engine_->Run(NextStep(text, length))).at(0));
    return text;
  }

  // For the text's last `count` tokens.
  Request NextStep(const Text& text, int count = 1) {
    return Step(greedy_, text.workspace, std::ssize(text.tokens) - count,
                {text.tokens.end() - count, text.tokens.end()});
  }

  static void Note(const Reply& reply, Text& text) {
    std::memcpy(&text.tokens.emplace_back(), reply.outputs[0].tensor.data.data(), sizeof(int32_t));
    const auto* logits = reinterpret_cast<const float*>(reply.outputs[1].tensor.data.data());
    text.logits.insert(text.logits.end(), logits, logits + kVocabulary);
  }

  // It stops the text after `count` steps, without having said so beforehand.
  static Repeat Until(Text& text, size_t count) {
    return {.most_steps = 200,
            .until = Clock::time_point::max(),
            .feed = {{0, 0}},
            .take = [&text, end = text.tokens.size() + count](const Reply& reply) {
              Note(reply, text);
              return text.tokens.size() < end;
            }};
  }

  void StepByStep(Text& text, size_t count) {
    for (size_t i = 0; i < count; ++i) Note(engine_->Run(NextStep(text)).value(), text);
  }

  std::shared_ptr<const Program> greedy_;
};
BALLAST_ON_EVERY_DEVICE(RepeatTest);

TEST_P(RepeatTest, TextsThatStopApartAreThoseOfSingleStepsAndCanGoOn) {
  const std::vector<int> lengths = {3, 60, 63, 20};
  const std::vector<size_t> counts = {150, 1, 70, 43};
  std::vector<Text> texts;
  for (const int length : lengths) texts.push_back(Begin(length));
  std::vector<Request> requests;
  std::vector<Repeat> repeats;
  for (size_t i = 0; i < texts.size(); ++i) {
    requests.push_back(NextStep(texts[i]));
    repeats.push_back(Until(texts[i], counts[i]));
  }
  for (const auto& result : engine_->RunTogether(requests, repeats)) EXPECT_OK(result);

  for (size_t i = 0; i < texts.size(); ++i) {
    Text want = Begin(lengths[i]);
    StepByStep(want, counts[i] + 2);
    StepByStep(texts[i], 2);
    EXPECT_EQ(texts[i].tokens, want.tokens);
    EXPECT_TRUE(Close(texts[i].logits, want.logits));
    EXPECT_EQ(engine_->GetWorkspace(texts[i].workspace, {})->resident_bytes,
              engine_->GetWorkspace(want.workspace, {})->resident_bytes);
  }
}

TEST_P(RepeatTest, DeviceHasTheNextStepBeforeTheLastIsTaken) {
  Text text = Begin(3);
  StepByStep(text, 3);
  const int64_t before = Stats().run.graph_replays;
  int64_t taken = 0;
  int64_t most_ahead = 0;
  const Repeat repeat = {.most_steps = 20,
                         .until = Clock::time_point::max(),
                         .feed = {{0, 0}},
                         .take = [&](const Reply& /*reply*/) {
                           const int64_t launched = Stats().run.graph_replays - before;
                           most_ahead = std::max(most_ahead, launched - ++taken);
                           return true;
                         }};
  const Request request = NextStep(text);
  EXPECT_OK(engine_->RunTogether({&request, 1}, {&repeat, 1}).front());
  EXPECT_EQ(taken, 20);
  EXPECT_EQ(most_ahead, 1);
}

}  // namespace
}  // namespace ballast
