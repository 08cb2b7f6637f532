// Texts in workspaces, each beside a float64 model that has never heard of pages.
#pragma once

#include <array>
#include <optional>

#include "engine/weights/weights.h"
#include "tests/engine/run/engine_test.h"

namespace ballast {

class PagesTest : public EngineTest {
 protected:
  static constexpr int64_t kSize = 8;
  static constexpr int kLayers = 2;
  static constexpr int64_t kPage = kLayers * 2 * kSize * 64 * 4;  // In bytes.

  using Row = std::array<double, kSize>;

  struct Text {
    std::string id;
    Caller caller;
    std::array<std::vector<Row>, kLayers> keys;  // They are its values too.

    int64_t length() const { return std::ssize(keys[0]); }
  };

  // What follows the layers, and what they see.
  struct Variant {
    int64_t pooling = ops::kLast;  // 0 for none.
    bool causal = true;
    bool steered = false;  // It adds the input "v", a row for each sequence, to the embeddings.
  };

  // A new engine, whose device has room for so many pages.
  void StartWith(int64_t pages);
  void PutMix(int layer);
  static std::shared_ptr<const Program> Decoder(Variant variant);

  Text NewText(const Caller& caller = {});
  Text Fork(const Text& text);
  void Truncate(Text& text, int64_t length);
  void Close(const Text& text) { EXPECT_OK(engine_->DeleteWorkspace(text.id)); }

  Request StepOf(const Text& text, const Ints& ids, const std::shared_ptr<const Program>& program);
  // Runs a step of `ids`, and compares its last row with the model's.
  ::testing::AssertionResult Check(Text& text, const Ints& ids, const Request& step,
                                   const Floats& steering = {});
  ::testing::AssertionResult Append(Text& text, const Ints& ids) {
    return Check(text, ids, StepOf(text, ids, decoder_));
  }

  static Ints Tokens(int64_t count, uint32_t seed);
  int64_t HeldPages() { return Stats().memory.workspace_bytes / kPage; }
  int64_t ReusedTokens() { return Stats().pages.prefix_hit_tokens; }

  const std::shared_ptr<const Program> decoder_ = Decoder({.pooling = ops::kLast});

 private:
  Row Advance(Text& text, int32_t id, const Floats& steering) const;

  Floats embedding_;
  std::array<Floats, kLayers> mixes_;
};

}  // namespace ballast
