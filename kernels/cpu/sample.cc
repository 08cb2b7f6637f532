#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/fault.h"
#include "kernels/sample_math.h"

namespace ballast::kernels::cpu {
namespace {

// Memory for one row at a time.
struct RowMemory {
  explicit RowMemory(int64_t columns) : scores(columns), ranked(columns), occurrences(columns) {}

  std::vector<float> scores;
  std::vector<float> ranked;
  std::vector<uint32_t> occurrences;
};

void CountOccurrences(const Sample& op, int64_t row, std::vector<uint32_t>& occurrences) {
  const auto of_row = [&](const Sample::TokenLists& lists) {
    return std::span(lists.tokens + row * lists.length, lists.length);
  };
  std::ranges::fill(occurrences, 0);
  for (const int32_t token : of_row(op.prompt)) {
    if (token >= 0 && token < op.columns) occurrences[token] = kInPrompt;
  }
  for (const int32_t token : of_row(op.written)) {
    if (token >= 0 && token < op.columns) ++occurrences[token];
  }
}

// The least score that top-k and top-p keep. `scores` is reordered.
float FloorOfTop(const SampleSettings& settings, const Tempering& tempered,
                 std::span<float> scores) {
  float floor = -kInfinity;
  if (CutsByCount(settings, std::ssize(scores))) {
    const auto last = scores.begin() + static_cast<int64_t>(settings.top_k) - 1;
    std::ranges::nth_element(scores, last, std::greater());
    floor = *last;
    const auto ties = [floor](float score) { return score == floor; };
    scores = {scores.begin(), std::partition(last, scores.end(), ties)};
  }
  if (settings.top_p == 1) return floor;

  double total = 0;
  for (const float score : scores) total += std::exp(tempered(score));
  // Taking from a heap sorts no more of them than are needed.
  std::ranges::make_heap(scores);
  for (double wanted = settings.top_p * total; wanted > 0 && !scores.empty();) {
    floor = scores.front();
    wanted -= std::exp(tempered(floor));
    std::ranges::pop_heap(scores);
    scores = scores.first(scores.size() - 1);
  }
  return floor;
}

uint32_t RunRace(std::span<const float> scores, float floor, const Tempering& tempered,
                 const GumbelNoise& noise) {
  uint64_t winner = 0;
  for (uint32_t token = 0; token < scores.size(); ++token) {
    if (scores[token] < floor) continue;
    winner = std::max(winner, Rank(tempered(scores[token]) + noise(token), token));
  }
  return static_cast<uint32_t>(~winner);
}

SampleFault DrawToken(const Sample& op, int64_t row, int32_t position, RowMemory& memory) {
  const SampleSettings& settings = op.settings[row];
  if (!AreValid(settings)) return SampleFault::kBadSettings;
  std::vector<float>& scores = memory.scores;
  LoadFloats(op.x, row * op.columns, op.columns, scores.data());
  if (!std::ranges::all_of(scores, [](float logit) { return logit < kInfinity; })) {
    return SampleFault::kBadLogit;
  }
  const float peak = std::ranges::max(scores);
  double sum = 0;
  CountOccurrences(op, row, memory.occurrences);
  for (uint32_t token = 0; token < op.columns; ++token) {
    sum += std::exp(scores[token] - peak);
    scores[token] = ScoreOf(op, settings, row, token, scores[token], memory.occurrences[token]);
  }

  const auto best = std::ranges::max_element(scores);
  if (*best == -kInfinity) return SampleFault::kNothingLeft;
  auto token = static_cast<uint32_t>(best - scores.begin());
  if (settings.temperature > 0) {
    const Tempering tempered(settings.temperature, *best);
    std::ranges::copy(scores, memory.ranked.begin());
    const float floor =
        std::max(FloorOfTop(settings, tempered, memory.ranked), FloorOfMinP(settings, *best));
    token = RunRace(scores, floor, tempered, GumbelNoise(op.seeds[row], position));
  }
  StoreToken(op, row, token, peak, static_cast<float>(sum));
  return SampleFault::kNone;
}

}  // namespace

template <>
void Run(const Sample& op, ThreadPool& pool) {
  // A loop's body must not throw, so each share of the rows has its memory beforehand.
  const int64_t grain = std::max(GrainFor(op.columns), CeilDiv(op.rows, pool.threads()));
  std::vector<RowMemory> memories(CeilDiv(op.rows, grain), RowMemory(op.columns));
  pool.ParallelFor(op.rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      StoreNoToken(op, row);
      const int32_t position = PositionOfRow(op, row);
      if (position < 0) continue;
      const SampleFault fault = DrawToken(op, row, position, memories[begin / grain]);
      if (fault != SampleFault::kNone) Raise(*op.fault, op.tag, static_cast<int64_t>(fault));
    }
  });
}

}  // namespace ballast::kernels::cpu
