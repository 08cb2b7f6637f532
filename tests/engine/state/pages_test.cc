#include "tests/engine/state/pages_test.h"

#include <cmath>
#include <numeric>
#include <random>

namespace ballast {

void PagesTest::StartWith(int64_t pages) {
  constexpr int64_t kBudget = 2 << 20;
  Start(kBudget);
  embedding_ = Random(kVocabulary * kSize);
  for (float& value : embedding_) value *= 10;
  Put("embedding", {kVocabulary, kSize}, embedding_);
  for (int layer = 0; layer < kLayers; ++layer) PutMix(layer);
  const DeviceStats stats = Stats();
  const int64_t rest =
      kBudget - stats.info.scratch_allowance() - stats.memory.weight_bytes - pages * kPage;
  Put("filler", {rest / 4}, Floats(rest / 4));
}

void PagesTest::PutMix(int layer) {
  mixes_[layer] = Random(kSize * kSize);
  Put(Cat("mix", layer), {kSize, kSize}, mixes_[layer]);
}

std::shared_ptr<const Program> PagesTest::Decoder(Variant variant) {
  std::vector<NamedValueType> inputs = {{"x", {DType::kI32, {kTokensAxis}}}};
  std::vector<Statement> statements;
  const auto add = [&](Statement statement) {
    statements.push_back(std::move(statement));
    return Cat(statements.size() - 1);
  };
  std::string h = add(ops::Gather("embedding", "x"));
  if (variant.steered) {
    inputs.push_back({"v", {DType::kF32, {kSequencesAxis, kSize}}});
    h = add(ops::Map(ops::Function::kAdd, {V(h), V("v")}));
  }
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string mixed = add(ops::Linear(h, Cat("mix", layer)));
    const std::string u = add(ops::On("reshape", mixed, {{"shape", ops::List{-1, 1, kSize}}}));
    Statement attention = ops::CachedAttention(u, u, u, DType::kF32);
    attention.attributes.Set("cache.name", Cat(layer));
    attention.attributes.Set("causal", int64_t{variant.causal});
    const std::string heads = add(std::move(attention));
    const std::string attended = add(ops::On("reshape", heads, {{"shape", ops::List{-1, kSize}}}));
    h = add(ops::Map(ops::Function::kAdd, {V(h), V(attended)}));
  }
  if (variant.pooling != 0) add(ops::On("pool", h, {{"kind", variant.pooling}}));
  return MakeProgram(std::move(inputs), std::move(statements));
}

PagesTest::Text PagesTest::NewText(const Caller& caller) {
  return {engine_->CreateWorkspace("", nullptr, {}, caller).value().id, caller};
}

PagesTest::Text PagesTest::Fork(const Text& text) {
  Text fork = text;
  fork.id = engine_->ForkWorkspace(text.id, text.caller).value().id;
  return fork;
}

void PagesTest::Truncate(Text& text, int64_t length) {
  EXPECT_OK(engine_->TruncateWorkspace(text.id, length, {}, text.caller));
  for (std::vector<Row>& keys : text.keys) keys.resize(length);
}

Request PagesTest::StepOf(const Text& text, const Ints& ids,
                          const std::shared_ptr<const Program>& program) {
  Request step = Step(program, text.id, text.length(), ids);
  step.caller = text.caller;
  return step;
}

::testing::AssertionResult PagesTest::Check(Text& text, const Ints& ids, const Request& step,
                                            const Floats& steering) {
  const absl::StatusOr<Reply> reply = engine_->Run(step);
  if (!reply.ok()) return ::testing::AssertionFailure() << reply.status();
  Row last{};
  for (const int32_t id : ids) last = Advance(text, id, steering);
  const Floats rows = Values(reply);
  return ballast::Close({rows.end() - kSize, rows.end()}, {last.begin(), last.end()});
}

PagesTest::Row PagesTest::Advance(Text& text, int32_t id, const Floats& steering) const {
  Row h;
  for (int i = 0; i < kSize; ++i) {
    h[i] = double{embedding_[id * kSize + i]} + (steering.empty() ? 0 : steering[i]);
  }
  for (int layer = 0; layer < kLayers; ++layer) {
    Row u;
    for (int i = 0; i < kSize; ++i) {
      u[i] = std::inner_product(h.begin(), h.end(), mixes_[layer].begin() + i * kSize, 0.0);
    }
    text.keys[layer].push_back(u);
    Row sum{};
    double total = 0;
    for (const Row& key : text.keys[layer]) {
      const double score = std::inner_product(u.begin(), u.end(), key.begin(), 0.0);
      const double weight = std::exp(score / std::sqrt(kSize));
      total += weight;
      for (int i = 0; i < kSize; ++i) sum[i] += weight * key[i];
    }
    for (int i = 0; i < kSize; ++i) h[i] += sum[i] / total;
  }
  return h;
}

Ints PagesTest::Tokens(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  Ints ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % kVocabulary);
  return ids;
}

}  // namespace ballast
