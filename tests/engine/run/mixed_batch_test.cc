#include <algorithm>
#include <cmath>
#include <random>

#include "engine/weights/weights.h"
#include "kernels/formats/fp8_g128.h"
#include "tests/engine/run/variants.h"

namespace ballast {
namespace {

class MixedBatchTest : public VariantTest {
 protected:
  // Each text is decoded twice: in company, and alone.
  struct Text {
    std::shared_ptr<const Program> program;
    std::string in_company;
    std::string alone;
    int64_t length = 0;
  };

  Text NewText(const Variant& variant) {
    return {ProgramOf(variant), NewWorkspace(), NewWorkspace()};
  }

  // One step of each, which must be one batch. Returns how many kernels that launched.
  int StepTogether(std::span<Text* const> texts, int most_tokens = 1) {
    std::vector<Ints> ids;
    std::vector<Request> requests;
    for (const Text* text : texts) {
      Ints& own = ids.emplace_back(1 + random_() % most_tokens);
      for (int32_t& id : own) id = static_cast<int32_t>(random_() % kVocabulary);
      requests.push_back(StepOf(text->program, text->in_company, text->length, own));
    }
    const int before = controls_.launches;
    const std::vector<absl::StatusOr<Reply>> replies = RunTogether(requests);
    const int launches = controls_.launches - before;
    EXPECT_EQ(batches_.size(), 1);

    for (size_t i = 0; i < texts.size(); ++i) {
      Text& text = *texts[i];
      EXPECT_TRUE(SameOutputs(replies[i],
                              engine_->Run(StepOf(text.program, text.alone, text.length, ids[i]))))
          << "text " << i;
      if (text.program->FirstToCache()) text.length += std::ssize(ids[i]);
    }
    return launches;
  }

  int StepAll(std::vector<Text>& texts) {
    std::vector<Text*> all;
    all.reserve(texts.size());
    for (Text& text : texts) all.push_back(&text);
    return StepTogether(all);
  }

  int LaunchesFor(const std::vector<Variant>& variants) {
    std::vector<Text> texts;
    texts.reserve(variants.size());
    for (const Variant& variant : variants) texts.push_back(NewText(variant));
    return StepAll(texts);
  }

  Variant RandomVariant() {
    const auto below = [&](int count) { return static_cast<int>(random_() % count); };
    Variant variant = {.ending = static_cast<Variant::Ending>(below(Variant::kEndings)),
                       .layers = below(4) == 0 ? 1 + below(Variant::kLayers) : Variant::kLayers,
                       .cached = below(6) > 0};
    for (int count = below(5); count > 0; --count) {
      variant.hooks.push_back({below(Variant::kSites),
                               static_cast<Variant::Change>(below(Variant::kChanges)),
                               below(Variant::kChoices)});
    }
    return variant;
  }

  std::mt19937 random_{1};
};

BALLAST_ON_EVERY_DEVICE(MixedBatchTest);

TEST_P(MixedBatchTest, RandomProgramsInOneBatchEqualEachAlone) {
  for (int trial = 0; trial < 12 && !HasFailure(); ++trial) {
    SCOPED_TRACE(Cat("trial ", trial));
    options_.run.fusion = trial % 6 != 5;
    Start();
    PutModel(trial % 2 == 0 ? 64 : 20);  // Only the first has rows at which any kernel can start.
    std::vector<Text> texts;
    while (texts.size() < 10) {
      const Variant variant = RandomVariant();
      for (size_t copies = 1 + random_() % 2; copies > 0; --copies) {
        texts.push_back(NewText(variant));
      }
    }
    for (int step = 0; step < 5; ++step) {
      std::vector<Text*> present = {&texts[step]};
      for (Text& text : texts) {
        if (&text != present.front() && random_() % 4 > 0) present.push_back(&text);
      }
      StepTogether(present, /*most_tokens=*/5);
    }
  }
}

TEST_P(MixedBatchTest, OnlyAMixThatLastsIsRecorded) {
  PutModel(64);
  std::vector<Text> texts = {NewText({}), NewText({{{2, Variant::kScale}}})};
  for (int step = 0; step < 8; ++step) EXPECT_GT(StepAll(texts), 0);
  int replays = 0;
  for (int step = 0; step < 32; ++step) replays += StepAll(texts) == 0 ? 1 : 0;
  EXPECT_GT(replays, 8);
}

TEST_P(MixedBatchTest, AnEndingCostsOnlyItsOwnKernels) {
  PutModel(64);
  const int plain = LaunchesFor({{}});
  // The argmax, and copies of the logits for it and for the other program's reply.
  EXPECT_LE(LaunchesFor({{}, {.ending = Variant::kGreedy}}), plain + 3);
}

TEST_P(MixedBatchTest, AHookOnTheResidualIsOneKernelAndBreaksNoFusion) {
  PutModel(64);
  const int plain = LaunchesFor({{}});
  std::vector<Variant> variants = {{}};
  for (int layer = 1; layer <= Variant::kLayers; ++layer) {
    for (int choice = 0; choice < Variant::kChoices; ++choice) {
      variants.push_back({{{layer * Variant::kSitesInALayer - 1, Variant::kAddWeight, choice}}});
    }
  }
  EXPECT_EQ(LaunchesFor(variants), plain + Variant::kLayers * Variant::kChoices);
}

TEST_P(MixedBatchTest, RequestsWithInputsOfTheirOwnShareTheBackbone) {
  PutModel(64);
  const Variant steered = {{{3, Variant::kAddFixedInput}}};
  const int alone = LaunchesFor({steered});
  EXPECT_EQ(LaunchesFor({steered, steered, steered}), alone + 2);
}

TEST_P(MixedBatchTest, OtherAdaptersFewerAndNoneCostNoMoreLaunches) {
  PutModel(64);
  const auto adapted = [](int choice, int spacing) {
    Variant variant;
    for (int site = 1; site < Variant::kSites; site += spacing) {
      if (site % Variant::kSitesInALayer == 1 || site % Variant::kSitesInALayer == 2) {
        variant.hooks.push_back({site, Variant::kLowRank, choice});
      }
    }
    return variant;
  };
  const int alone = LaunchesFor({adapted(0, 1)});
  EXPECT_EQ(LaunchesFor({adapted(0, 1), adapted(1, 1), adapted(2, 1)}), alone);
  EXPECT_EQ(LaunchesFor({adapted(1, 4), {}, adapted(2, 1), adapted(0, 1)}), alone);
}

TEST_P(MixedBatchTest, ANanAndABadIndexStayWithTheirRequests) {
  PutModel(64);
  const std::vector<Variant> variants = {{},
                                         {{{0, Variant::kNan}}},
                                         {{{3, Variant::kScale}}},
                                         {{{3, Variant::kBadIndex}}},
                                         {.ending = Variant::kAllLogits}};
  std::vector<Request> requests;
  requests.reserve(variants.size());
  for (const Variant& variant : variants) {
    requests.push_back(StepOf(ProgramOf(variant), NewWorkspace(), 0, {1, 2, 3}));
  }
  const std::vector<absl::StatusOr<Reply>> replies = RunTogether(requests);
  EXPECT_TRUE(std::isnan(Values(replies[1]).front()));
  EXPECT_THAT(std::string(replies[3].status().message()),
              ::testing::HasSubstr("is outside the 50 rows of weight"));
  for (const int i : {0, 2, 4}) {
    EXPECT_TRUE(SameOutputs(
        replies[i], engine_->Run(StepOf(requests[i].program, NewWorkspace(), 0, {1, 2, 3}))));
  }
}

TEST_P(MixedBatchTest, AReplacedWeightIsNotTakenForTheOldOne) {
  PutModel(64);
  for (int round = 0; round < 3; ++round) {
    LaunchesFor({{}, {{{3, Variant::kAddWeight}}}, {{{5, Variant::kLowRank}}}});
    Put("vector0", {64}, Random(64));
    Put("a0", {4, 64}, Random(int64_t{4} * 64));
  }
}

TEST_P(MixedBatchTest, RoundingActivationsIsNotCatching) {
  using Format = kernels::formats::FP8_G128;
  constexpr int64_t kWidth = 128;
  constexpr int64_t kTokens = 150;  // For which a GPU rounds too.
  std::vector<Format::Block> rows(kWidth);
  for (Format::Block& row : rows) {
    for (uint8_t& code : row.codes) code = random_() & 0xbf;
    row.scale = kernels::formats::LooseFloat(1);
  }
  ASSERT_OK_AND_ASSIGN(const TensorType type, TensorType::Make(Format::kDType, {kWidth, kWidth}));
  ASSERT_OK_AND_ASSIGN(const auto upload, engine_->weights().Upload({"w", type}, {}));
  ASSERT_OK(upload->Append(std::as_bytes(std::span(rows))));
  ASSERT_OK(upload->Commit({}));

  const Floats x = Random(kTokens * kWidth);
  const auto request = [&](int64_t rounds) {
    const Statement linear = ops::Linear("x", "w", {{"fp8_activations", rounds}});
    return With(MakeProgram({{"x", {DType::kF32, {kTokensAxis, kWidth}}}}, {linear}),
                Tensor({kTokens, kWidth}, x));
  };
  std::vector<Request> requests;
  for (const int64_t rounds : {0, 1}) requests.push_back(request(rounds));
  const auto replies = RunTogether(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_TRUE(SameOutputs(replies[i], engine_->Run(requests[i]))) << i;
  }
}

TEST_P(MixedBatchTest, ASlowHookHoldsUpNobodyElsesBatch) {
  const DeviceInfo device = Stats().info;
  options_.run.turn_time = Seconds(4e6 * device.split_slowdown / device.multiply_adds_per_second);
  Start();
  PutModel(64);
  std::vector<Request> requests;
  for (const Variant& variant : {Variant{}, {{{3, Variant::kSlow}}}, {{{3, Variant::kScale}}}}) {
    requests.push_back(StepOf(ProgramOf(variant), NewWorkspace(), 0, {1}));
  }
  for (const auto& reply : RunTogether(requests)) EXPECT_OK(reply);
  EXPECT_THAT(batches_, ::testing::UnorderedElementsAre(BatchSize{2, 2}, BatchSize{1, 1}));
}

TEST_P(MixedBatchTest, OtherModelsRunApart) {
  PutModel(64);
  Put("w", {64, 64}, Random(int64_t{64} * 64));
  std::vector<Request> requests;
  requests.push_back(StepOf(ProgramOf({}), NewWorkspace(), 0, {1}));
  requests.push_back(
      With(MakeProgram({{"x", {DType::kF32, {kTokensAxis, 64}}}}, {ops::Linear("x")}),
           Tensor({1, 64}, Random(64))));
  for (const auto& reply : RunTogether(requests)) EXPECT_OK(reply);
  EXPECT_EQ(batches_.size(), 2);
}

}  // namespace
}  // namespace ballast
