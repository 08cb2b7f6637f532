#include "tests/kernels/attention_fixture.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/common.h"
#include "kernels/quantized_cache.h"

namespace ballast::kernels {
namespace {

using Layout = Attention::Layout;
using Sequence = AttentionProblem::Sequence;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

std::vector<int32_t> RunningTotals(const std::vector<Sequence>& sequences, int Sequence::* count) {
  std::vector<int32_t> totals = {0};
  for (const Sequence& sequence : sequences) totals.push_back(totals.back() + sequence.*count);
  return totals;
}

// [_, a, b, size] to [_, b, a, size].
std::vector<double> SwapAxes(const std::vector<double>& values, int64_t a, int64_t b, int size) {
  std::vector<double> swapped(values.size());
  for (int64_t row = 0; row < std::ssize(values) / size; ++row) {
    const int64_t target = row / (a * b) * a * b + row % b * a + row / b % a;
    std::copy_n(&values[row * size], size, &swapped[target * size]);
  }
  return swapped;
}

// What the masks add to a score: -inf if the key is hidden.
double Bias(const AttentionProblem& problem, int sequence, int head, int query, int key) {
  const auto [queries, keys] = problem.sequences[sequence];
  const int position = query + keys - queries;
  if (problem.causal && key > position) return -kInfinity;
  if (problem.window > 0 && std::abs(position - key) >= problem.window) return -kInfinity;
  if (!problem.mask_type) return 0;
  const auto& strides = problem.mask_strides;
  const double value =
      problem
          .mask[sequence * strides[0] + head * strides[1] + query * strides[2] + key * strides[3]];
  if (problem.mask_type != DType::kBool) return value;
  return value != 0 ? 0 : -kInfinity;
}

}  // namespace

int AttentionProblem::MostQueries() const {
  return sequences.empty() ? 0 : std::ranges::max(sequences, {}, &Sequence::queries).queries;
}

int AttentionProblem::MostKeys() const {
  return sequences.empty() ? 0 : std::ranges::max(sequences, {}, &Sequence::keys).keys;
}

std::vector<int32_t> AttentionProblem::QueryStarts() const {
  return RunningTotals(sequences, &Sequence::queries);
}

std::vector<int32_t> AttentionProblem::KeyStarts() const {
  return RunningTotals(sequences, &Sequence::keys);
}

std::ostream& operator<<(std::ostream& stream, const AttentionProblem& problem) {
  constexpr std::array kLayouts = {"dense", "packed", "paged"};
  stream << kLayouts[static_cast<int>(problem.layout)] << " " << Info(problem.dtype).name << " to "
         << Info(problem.output_type).name << ", heads " << problem.heads << "/" << problem.kv_heads
         << ", sizes " << problem.head_size << "/" << problem.value_size << ", scale "
         << problem.scale << ", cap " << problem.soft_cap << ", causal " << problem.causal
         << ", window " << problem.window << ", mask "
         << (problem.mask_type ? Info(*problem.mask_type).name : "none") << ", sinks "
         << problem.sinks.size() << ", queries x keys";
  for (const auto [queries, keys] : problem.sequences) stream << " " << queries << "x" << keys;
  return stream;
}

std::vector<double> ReferenceAttention(const AttentionProblem& problem) {
  const std::vector<int32_t> query_starts = problem.QueryStarts();
  const std::vector<int32_t> key_starts = problem.KeyStarts();
  std::vector<double> out(int64_t{query_starts.back()} * problem.heads * problem.value_size);

  const auto attend = [&](int sequence, int head, int query) {
    const int64_t row = int64_t{query_starts[sequence] + query} * problem.heads + head;
    const auto key_row = [&](int64_t key) {
      return (key_starts[sequence] + key) * problem.kv_heads +
             head / (problem.heads / problem.kv_heads);
    };
    const double* q = &problem.q[row * problem.head_size];
    std::vector<std::pair<int, double>> scores;
    double largest = -kInfinity;
    for (int key = 0; key < problem.sequences[sequence].keys; ++key) {
      const double bias = Bias(problem, sequence, head, query, key);
      if (bias == -kInfinity) continue;
      const double* k = &problem.k[key_row(key) * problem.head_size];
      double score = problem.scale * std::inner_product(q, q + problem.head_size, k, 0.0);
      if (problem.soft_cap > 0) score = problem.soft_cap * std::tanh(score / problem.soft_cap);
      scores.emplace_back(key, score + bias);
      largest = std::max(largest, score + bias);
    }
    double total = problem.sinks.empty() ? 0 : std::exp(problem.sinks[head] - largest);
    for (const auto& [key, score] : scores) total += std::exp(score - largest);
    double* result = &out[row * problem.value_size];
    for (const auto& [key, score] : scores) {
      const double weight = std::exp(score - largest) / total;
      const double* v = &problem.v[key_row(key) * problem.value_size];
      for (int i = 0; i < problem.value_size; ++i) result[i] += weight * v[i];
    }
  };

  for (int sequence = 0; sequence < std::ssize(problem.sequences); ++sequence) {
    for (int query = 0; query < problem.sequences[sequence].queries; ++query) {
      for (int head = 0; head < problem.heads; ++head) attend(sequence, head, query);
    }
  }
  return out;
}

Doubles AsCached(Doubles values, DType dtype) {
  if (dtype != DType::kQ8_0) return Rounded(values, dtype);
  for (size_t first = 0; first < values.size(); first += q8::kBlock) {
    const auto block = std::span(values).subspan(first, q8::kBlock);
    const double largest = std::max(std::ranges::max(block), -std::ranges::min(block));
    const auto scale = static_cast<float>(q8::ScaleFor(static_cast<float>(largest)));
    for (double& value : block) value = std::nearbyint(value / scale) * scale;
  }
  return values;
}

void AttentionFixture::Fill(AttentionProblem& problem) {
  const int64_t query_rows = int64_t{problem.QueryStarts().back()} * problem.heads;
  const int64_t key_rows = int64_t{problem.KeyStarts().back()} * problem.kv_heads;
  // A paged q may be rounded to the cache's type, so draw one that both types hold.
  const DType query_type =
      problem.layout == Layout::kPaged ? problem.paged_query_type : DType::kF32;
  const DType drawn = IsFloat(problem.dtype) ? problem.dtype : DType::kF16;
  problem.q = Rounded(Random(query_rows * problem.head_size, drawn), query_type);
  problem.k = AsCached(Random(key_rows * problem.head_size, drawn), problem.dtype);
  problem.v = AsCached(Random(key_rows * problem.value_size, drawn), problem.dtype);
}

void AttentionFixture::AddMask(AttentionProblem& problem, DType type, std::array<bool, 4> varies) {
  const std::array<int64_t, 4> shape = {std::ssize(problem.sequences), problem.heads,
                                        problem.MostQueries(), problem.MostKeys()};
  int64_t count = 1;
  for (int axis = 3; axis >= 0; --axis) {
    problem.mask_strides[axis] = varies[axis] ? count : 0;
    if (varies[axis]) count *= shape[axis];
  }
  const bool boolean = type == DType::kBool;
  problem.mask_type = type;
  problem.mask = boolean ? std::vector<double>(count, 1) : Random(count, type);
  for (double& value : problem.mask) {
    if (random_() % 3 == 0) value = boolean ? 0 : -kInfinity;
  }
}

PagedCache AttentionFixture::FillCache(const AttentionProblem& problem,
                                       int64_t pages_per_sequence) {
  const auto layer_bytes = [&](int size) {
    return RoundUp(ByteSize(problem.dtype, int64_t{problem.kv_heads} * kPageTokens * size),
                   kAlignment);
  };
  PagedCache cache = {.pages_per_sequence = pages_per_sequence, .dtype = problem.dtype};
  cache.key_offset = kAlignment;
  cache.value_offset = cache.key_offset + layer_bytes(problem.head_size) + kAlignment;
  const int64_t page_bytes = cache.value_offset + layer_bytes(problem.value_size);

  std::vector<int64_t> entries;  // Of the page table, those in use.
  std::vector<int32_t> token_sequences;
  std::vector<int32_t> positions;
  for (int sequence = 0; sequence < std::ssize(problem.sequences); ++sequence) {
    for (int key = 0; key < problem.sequences[sequence].keys; ++key) {
      if (key % kPageTokens == 0)
        entries.push_back(sequence * pages_per_sequence + key / kPageTokens);
      token_sequences.push_back(sequence);
      positions.push_back(key);
    }
  }
  std::ranges::shuffle(entries, random_);
  auto* memory = static_cast<uint8_t*>(Allocate(std::ssize(entries) * page_bytes));
  std::vector<void*> table(problem.sequences.size() * pages_per_sequence);
  for (int64_t i = 0; i < std::ssize(entries); ++i) table[entries[i]] = memory + i * page_bytes;
  cache.pages = Upload(table);

  // Padding tokens hold NaN, and claim the first position.
  const auto padded = [&](std::vector<double> values, int size) {
    values.resize(values.size() + size_t{1} * problem.padding_rows * problem.kv_heads * size, kNaN);
    return Input(values,
                 random_() % 2 == 0 || !IsFloat(problem.dtype) ? DType::kF32 : problem.dtype);
  };
  token_sequences.resize(token_sequences.size() + problem.padding_rows, -1);
  positions.resize(token_sequences.size(), 0);
  Execute(AppendToCache{.k = padded(problem.k, problem.head_size),
                        .v = padded(problem.v, problem.value_size),
                        .tokens = std::ssize(positions),
                        .kv_heads = problem.kv_heads,
                        .head_size = problem.head_size,
                        .value_size = problem.value_size,
                        .token_sequences = Upload(token_sequences),
                        .positions = Upload(positions),
                        .cache = cache});
  return cache;
}

Attention AttentionFixture::Prepare(const AttentionProblem& problem) {
  Attention op = {.layout = problem.layout,
                  .sequences = std::ssize(problem.sequences),
                  .heads = problem.heads,
                  .kv_heads = problem.kv_heads,
                  .head_size = problem.head_size,
                  .value_size = problem.value_size,
                  .queries = problem.MostQueries(),
                  .keys = problem.MostKeys(),
                  .scale = problem.scale,
                  .soft_cap = problem.soft_cap,
                  .causal = problem.causal,
                  .window = problem.window,
                  .mask_strides = problem.mask_strides};
  if (problem.mask_type) op.mask = Input(problem.mask, *problem.mask_type);
  if (!problem.sinks.empty()) op.sinks = Input(problem.sinks);
  if (problem.layout == Layout::kDense) {
    op.q = Input(SwapAxes(problem.q, op.queries, op.heads, op.head_size), problem.dtype);
    op.k = Input(SwapAxes(problem.k, op.keys, op.kv_heads, op.head_size), problem.dtype);
    op.v = Input(SwapAxes(problem.v, op.keys, op.kv_heads, op.value_size), problem.dtype);
    return op;
  }

  op.tokens = problem.QueryStarts().back() + problem.padding_rows;
  op.query_starts = Upload(problem.QueryStarts());
  op.key_starts = Upload(problem.KeyStarts());
  std::vector<double> q = problem.q;
  q.resize(op.tokens * op.heads * op.head_size, kNaN);
  if (problem.layout == Layout::kPacked) {
    op.q = Input(q, problem.dtype);
    op.k = Input(problem.k, problem.dtype);
    op.v = Input(problem.v, problem.dtype);
  } else {
    op.q = Input(q, problem.paged_query_type);
    op.cache = FillCache(problem, CeilDiv(op.keys, kPageTokens));
    op.keys = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(op.keys)));
  }
  return op;
}

std::vector<double> AttentionFixture::Solve(const AttentionProblem& problem, Attention op) {
  const int64_t token_values = int64_t{op.heads} * op.value_size;
  const int64_t used = problem.QueryStarts().back() * token_values;
  const int64_t count = std::max(used, op.tokens * token_values);
  op.out = Output(count, problem.output_type);
  Execute(op);
  std::vector<double> out = Values(op.out, count);
  if (problem.layout == Layout::kDense) return SwapAxes(out, op.heads, op.queries, op.value_size);

  const auto padding =
      Download(static_cast<const uint8_t*>(op.out.data) + ByteSize(op.out.dtype, used),
               ByteSize(op.out.dtype, count - used));
  EXPECT_EQ(std::ranges::count(padding, 0xff), std::ssize(padding)) << "padding rows: " << problem;
  out.resize(used);
  return out;
}

::testing::AssertionResult AttentionFixture::IsSolution(const std::vector<double>& got,
                                                        const AttentionProblem& problem) {
  return WithinContract(got, ReferenceAttention(problem), problem.value_size,
                        problem.dtype == DType::kF32 ? 1e-9 : 2e-5, problem.output_type)
         << " (" << problem << ")";
}

}  // namespace ballast::kernels
