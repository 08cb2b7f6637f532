#include <optional>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {
namespace {

class RotateAndAppendTest : public OpTest {
 protected:
  // Puts a norm of each head before `rope`, or does not. Some inputs' squares overflow a float.
  std::optional<Normalize> MaybeNormalize(Rope& rope) {
    if (Maybe()) return std::nullopt;
    const int64_t rows = rope.tokens * rope.heads;
    const Normalize norm = {
        .x = Maybe() ? rope.x : Input(Random(rows * rope.head_size, DType::kF32, 1e25)),
        .rows = rows,
        .columns = rope.head_size,
        .epsilon = OneOf({1e-6F, 0.5F}),
        .weight = Input(Random(rope.head_size), AnyFloat()),
        .out = Output(rows * rope.head_size)};
    rope.x = {norm.out.data, norm.out.dtype};
    return norm;
  }

  // They leave the same values unwritten. A norm's sum has no fixed order, so it may change bits.
  static void ExpectAlike(Doubles got, Doubles want, bool normalized, DType dtype) {
    if (!normalized) {
      EXPECT_TRUE(Near(got, want));
      return;
    }
    for (size_t i = 0; i < want.size(); ++i) {
      if (std::isnan(got[i]) && std::isnan(want[i])) got[i] = want[i] = 0;
    }
    EXPECT_TRUE(WithinContract(got, want, 1, kBound, dtype));
  }
};

BALLAST_ON_EVERY_BACKEND(RotateAndAppendTest);

TEST_P(RotateAndAppendTest, WritesWhatItsMembersWrite) {
  constexpr int64_t kPages = 4;  // Two for each of two sequences.
  for (int trial = 0; trial < 50; ++trial) {
    SCOPED_TRACE(trial);
    const int size = OneOf({6, 64, 72, 128, 256});
    AppendToCache append = {.tokens = OneOf({0, 1, 5, 40}),
                            .kv_heads = OneOf({1, 5, 8}),
                            .head_size = size,
                            .value_size = OneOf({size, size, 24})};
    std::vector<int32_t> sequences(append.tokens);
    std::vector<int32_t> positions(append.tokens);
    for (int i = 0; i < append.tokens; ++i) {
      sequences[i] = OneOf({0, 1, 1, -1});
      positions[i] = 50 + i;
    }
    append.token_sequences = Upload(sequences);
    append.positions = Upload(positions);
    append.v = Input(Random(append.tokens * append.kv_heads * append.value_size), AnyFloat());

    Rope keys = {.tokens = append.tokens,
                 .heads = append.kv_heads,
                 .head_size = size,
                 .rotary_size = size / OneOf({2, 4}) * 2,
                 .split_halves = Maybe(),
                 .positions = {append.positions, DType::kI32}};
    keys.x = Input(Random(keys.tokens * keys.heads * size), AnyFloat());
    Rope queries = keys;
    queries.heads *= 2;
    const int64_t query_values = queries.tokens * queries.heads * size;
    queries.x = Input(Random(query_values));

    const DType dtype = AnyFloat();
    const int64_t layer_values = int64_t{append.kv_heads} * kPageTokens * 256;
    const bool has_queries = Maybe();
    const auto query_norm = has_queries ? MaybeNormalize(queries) : std::nullopt;
    const auto key_norm = MaybeNormalize(keys);
    const auto run = [&](auto execute) {
      const Out memory = Output(kPages * 2 * layer_values, dtype);
      std::vector<void*> pages(kPages);
      for (int i = 0; i < kPages; ++i) {
        pages[i] = static_cast<uint8_t*>(memory.data) + ByteSize(dtype, layer_values * 2 * i);
      }
      append.cache = {Upload(pages), 2, 0, ByteSize(dtype, layer_values), dtype};
      keys.out = Output(keys.tokens * keys.heads * size);
      append.k = {keys.out.data, keys.out.dtype};
      queries.out = Output(query_values);
      execute(RotateAndAppend{has_queries ? std::optional(queries) : std::nullopt, keys, append,
                              query_norm, key_norm});
      return std::pair(Values(memory, kPages * 2 * layer_values),
                       Values(queries.out, query_values));
    };
    const auto fused = run([&](const RotateAndAppend& op) { Execute(op); });
    const auto plain = run([&](const RotateAndAppend& op) {
      op.ForEachMember([&](const auto& member) { Execute(member); });
    });
    ExpectAlike(fused.first, plain.first, key_norm.has_value(), dtype);
    ExpectAlike(fused.second, plain.second, query_norm.has_value(), DType::kF32);
  }
}

}  // namespace
}  // namespace ballast::kernels
