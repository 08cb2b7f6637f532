#include "tests/engine/state/pages_test.h"

namespace ballast {
namespace {

class SharingTest : public PagesTest {
 protected:
  void SetUp() override {
    PagesTest::SetUp();
    if (!IsSkipped()) StartWith(64);
  }

  // How many of `ids` a new text finds computed.
  int64_t Reused(const Ints& ids, const std::shared_ptr<const Program>& program,
                 const Caller& caller = {}) {
    const int64_t before = ReusedTokens();
    Text text = NewText(caller);
    EXPECT_TRUE(Check(text, ids, StepOf(text, ids, program)));
    Close(text);
    return ReusedTokens() - before;
  }

  void Keep(const Text& text, const std::string& name, HostTensor tensor) {
    const ValueType type = {tensor.type.dtype(), tensor.type.shape()};
    Request keep = With(MakeProgram({{"x", type}}, {}, {"x"}), std::move(tensor));
    keep.workspace = text.id;
    keep.keep = {{"x", name}};
    ASSERT_OK(engine_->Run(keep));
  }

  const Ints prompt_ = Tokens(150, 1);
};
BALLAST_ON_EVERY_DEVICE(SharingTest);

TEST_P(SharingTest, AForkCostsNothingUntilItWritesAndThenOnePage) {
  Text parent = NewText();
  ASSERT_TRUE(Append(parent, prompt_));
  Text first = Fork(parent);
  Text second = Fork(first);
  EXPECT_EQ(HeldPages(), 3);
  EXPECT_TRUE(Append(first, {1}));
  EXPECT_TRUE(Append(parent, {2}));
  EXPECT_TRUE(Append(second, {3}));  // By now it has the old page to itself.
  EXPECT_EQ(HeldPages(), 5);
  Close(parent);
  EXPECT_TRUE(Append(first, {4}));
  EXPECT_EQ(HeldPages(), 4);
}

TEST_P(SharingTest, WritingAfterATruncateSparesTheForksAndThePrefix) {
  Text text = NewText();
  ASSERT_TRUE(Append(text, prompt_));
  Text fork = Fork(text);
  Truncate(text, 100);
  EXPECT_TRUE(Append(text, Tokens(40, 2)));
  EXPECT_TRUE(Append(fork, {1}));
  Close(text);
  Truncate(fork, 30);
  EXPECT_TRUE(Append(fork, Tokens(10, 3)));
  EXPECT_EQ(Reused(prompt_, decoder_), 128);
}

TEST_P(SharingTest, AFailedStepOfAForkLeavesBothAsTheyWereAndListsNothing) {
  Text parent = NewText();
  ASSERT_TRUE(Append(parent, {prompt_.begin(), prompt_.begin() + 10}));
  Text fork = Fork(parent);
  controls_.failing_finishes = 2;  // Padded, and then again without padding.
  EXPECT_FALSE(Append(fork, {prompt_.begin() + 10, prompt_.end()}));
  controls_.failing_finishes = 0;
  EXPECT_EQ(HeldPages(), 1);
  EXPECT_TRUE(Append(fork, {1}));
  EXPECT_TRUE(Append(parent, {2}));
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
}

TEST_P(SharingTest, APrefixOutlivesItsTextAndOnlyTheRestIsComputed) {
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
  EXPECT_EQ(HeldPages(), 0);
  EXPECT_EQ(Stats().memory.prefix_bytes, 2 * kPage);
  batches_.clear();
  EXPECT_EQ(Reused(prompt_, Decoder({})), 128);
  EXPECT_THAT(batches_, ::testing::ElementsAre(BatchSize{1, 22}));
  EXPECT_EQ(Reused({prompt_.begin(), prompt_.begin() + 128}, decoder_), 64);

  Ints other = prompt_;
  other[100] ^= 1;
  EXPECT_EQ(Reused(other, decoder_), 64);
  other = prompt_;
  other[0] ^= 1;
  EXPECT_EQ(Reused(other, decoder_), 0);
}

TEST_P(SharingTest, HowATextWasDividedIntoStepsDoesNotMatter) {
  Text decoded = NewText();
  for (const int32_t id : prompt_) {
    Keep(decoded, "next", Ids({id}));
    Request step = StepOf(decoded, {id}, decoder_);
    step.inputs[0].source = KeptName{"next"};
    ASSERT_TRUE(Check(decoded, {id}, step));
  }
  Text text = NewText();
  EXPECT_TRUE(Append(text, {prompt_.begin(), prompt_.begin() + 20}));
  EXPECT_TRUE(Append(text, {prompt_.begin() + 20, prompt_.end()}));
  EXPECT_EQ(ReusedTokens(), 108);
  EXPECT_EQ(HeldPages(), 4);
}

TEST_P(SharingTest, NothingIsSharedAcrossTokensOrWeights) {
  EXPECT_EQ(Reused(prompt_, decoder_, {.token = 1}), 0);
  EXPECT_EQ(Reused(prompt_, decoder_, {.token = 2}), 0);
  EXPECT_EQ(Reused(prompt_, decoder_, {.client = 7, .token = 1}), 128);
  StartWith(64);
  EXPECT_OK(engine_->weights().Delete({.names = {"filler"}}));
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
  PutMix(1);
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
}

TEST_P(SharingTest, AnInputThatFeedsTheCachesCountsByItsValuesWhetherSentOrKept) {
  const auto steered = Decoder({.steered = true});
  const auto reused = [&](const Floats& vector, bool kept) {
    const int64_t before = ReusedTokens();
    Text text = NewText();
    Request step = StepOf(text, prompt_, steered);
    step.inputs.push_back({"v", Tensor({1, kSize}, vector)});
    if (kept) {
      Keep(text, "v", Tensor({1, kSize}, vector));
      step.inputs[1].source = KeptName{"v"};
      text = Fork(text);
      step.workspace = text.id;
    }
    EXPECT_TRUE(Check(text, prompt_, step, vector));
    return ReusedTokens() - before;
  };
  const Floats vector = Random(kSize);
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
  EXPECT_EQ(reused(vector, false), 0);
  EXPECT_EQ(reused(Random(kSize), false), 0);
  EXPECT_EQ(reused(Random(kSize), true), 0);
  EXPECT_EQ(reused(vector, true), 128);
}

TEST_P(SharingTest, AProgramThatNeedsEveryRowComputesThemAndStillLeavesItsPages) {
  const auto every_row = Decoder({.pooling = 0});
  EXPECT_EQ(Reused(prompt_, every_row), 0);
  EXPECT_EQ(Reused(prompt_, every_row), 0);
  for (const int64_t pooling : {ops::kMean, ops::kFirst}) {
    EXPECT_OK(engine_->Run(StepOf(NewText(), prompt_, Decoder({.pooling = pooling}))));
  }
  EXPECT_EQ(ReusedTokens(), 0);
  EXPECT_EQ(Reused(prompt_, decoder_), 128);
}

TEST_P(SharingTest, NothingIsSharedWithoutCausalAttentionOrAfterIt) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    const std::string id = NewWorkspace();
    ASSERT_OK(engine_->Run(Step(Decoder({.causal = false}), id, 0, Tokens(70, 2))));
    ASSERT_OK(engine_->Run(Step(decoder_, id, 70, prompt_)));
  }
  EXPECT_EQ(ReusedTokens(), 0);
  EXPECT_EQ(HeldPages(), 8);
}

TEST_P(SharingTest, SharingCanBeTurnedOff) {
  options_.pages.prefix_sharing = false;
  StartWith(64);
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
  EXPECT_EQ(Reused(prompt_, decoder_), 0);
  EXPECT_EQ(Stats().memory.prefix_bytes, 0);
}

TEST_P(SharingTest, UnheldPagesGoFirstAndFromTheirEnd) {
  StartWith(6);
  EXPECT_EQ(Reused(Tokens(256, 1), decoder_), 0);
  Text other = NewText();
  EXPECT_TRUE(Append(other, Tokens(200, 2)));
  EXPECT_EQ(Stats().pages.swapped_bytes, 0);
  Close(other);
  EXPECT_EQ(Reused(Tokens(256, 1), decoder_), 128);
  Put("large", {6 * kPage / 4}, Floats(6 * kPage / 4));
  EXPECT_EQ(Stats().memory.prefix_bytes, 0);
}

TEST_P(SharingTest, ASharedPageCountsOnceAndPassesToWhoeverStillHoldsIt) {
  options_.client_share = {.fraction = 0.5, .lenient = false};
  options_.pages.max_swap_bytes = 0;
  StartWith(16);
  Text first = NewText({.client = 1});
  ASSERT_TRUE(Append(first, Tokens(8 * 64, 1)));
  Text second = NewText({.client = 2});
  EXPECT_TRUE(Append(second, Tokens(6 * 64 + 1, 1)));
  EXPECT_EQ(HeldPages(), 9);
  Truncate(first, 0);
  EXPECT_TRUE(Append(first, Tokens(4 * 64, 2)));  // Half of what the other's seven leave.
  EXPECT_TRUE(FailsWith(engine_->Run(StepOf(first, {1}, decoder_)), Reason::kOverBudget));
}

}  // namespace
}  // namespace ballast
