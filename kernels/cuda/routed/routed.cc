// Chooses how to compute a routed Linear, or the experts of a mixture, and lays out its scratch.
//
//   [sort]  ->  [gate and partner]  ->  product  ->  [mix]
#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

// Steps with the same routes, each of which reads the one before's y. Only the last may have
// scales.
using Steps = std::vector<RoutedProducts>;

enum class Storage : uint8_t { kTiles, kHalves, kRows };
enum class Path : uint8_t { kStream, kWgmma, kHalves, kDot };

Storage StorageOf(const RoutedLinear& op) {
  if (IsTiled(op.weight)) return Storage::kTiles;
  const bool halves = op.weight.dtype == DType::kF16 || op.weight.dtype == DType::kBF16;
  return halves && op.weight.columns % 8 == 0 ? Storage::kHalves : Storage::kRows;
}

Steps TokensOf(Steps steps, int64_t first, int64_t count) {
  for (RoutedProducts& step : steps) step = step.Tokens(first, count);
  return steps;
}

// For panels of up to `tokens`.
struct RoutedPlan {
  Path path;
  int64_t tokens;
  bool mixes;  // The last product writes to scratch, rather than y.
  int group_size;
  int most_groups;
  // In scratch.
  int64_t rows_at, groups_at, count_at, slots_at, places_at, activations_at, factors_at;
  int64_t scratch_bytes;
};

int GroupSize(Path path, const RoutedProducts& op) {
  if (path == Path::kWgmma) return WgmmaGroupSize(op);
  if (path == Path::kDot) return kDotTokens;
  return kHalvesGroups[op.Slots() > kHalvesGroups[0] / 2 * op.first().matrices ? 1 : 0];
}

RoutedPlan MakePlan(const Steps& steps, Path path, int64_t tokens) {
  const RoutedProducts panel = steps.front().Tokens(0, tokens);
  const RoutedLinear& last = steps.back().first();
  const int64_t slots = panel.Slots();
  RoutedPlan plan = {path, tokens, path == Path::kWgmma || last.scales.data != nullptr};
  ScratchLayout layout;
  if (plan.mixes) plan.rows_at = layout.Add(ByteSize(DType::kF32, slots * last.n));
  if (path != Path::kStream) {
    plan.group_size = GroupSize(path, panel);
    const int used = std::min(panel.Slots(), last.matrices);
    plan.most_groups = used + (panel.Slots() - used) / plan.group_size;
    plan.groups_at = layout.Add(plan.most_groups * int64_t{sizeof(Group)});
    plan.count_at = layout.Add(ByteSize(DType::kI32, 1));
    plan.slots_at = layout.Add(ByteSize(DType::kI32, slots));
    plan.places_at = layout.Add(slots * int64_t{sizeof(Place)});
  }
  if (path == Path::kWgmma) {
    const int64_t columns = RoundUp(std::max(panel.k(), last.weight.columns), kTileColumns);
    plan.activations_at =
        layout.Add(ByteSize(DType::kF16, columns * plan.most_groups * plan.group_size));
    plan.factors_at = layout.Add(ByteSize(DType::kF32, slots));
  }
  plan.scratch_bytes = layout.bytes();
  return plan;
}

// With the largest equal panels that fit in scratch, or else with one token.
RoutedPlan FittingPlan(const Steps& steps, Path path, const Context& context) {
  const RoutedLinear& op = steps.front().first();
  const int most_slots = path == Path::kStream ? kMostStreamedSlots : kMostSortedSlots;
  for (int64_t panels = CeilDiv(op.m, most_slots / op.choices);; panels += CeilDiv(panels, 2)) {
    const RoutedPlan plan = MakePlan(steps, path, CeilDiv(op.m, panels));
    if (plan.tokens == 1 || plan.scratch_bytes <= context.scratch_allowance()) return plan;
  }
}

// Streaming wins for as long as few matrices have more slots than a block takes.
bool HasFewSlots(const RoutedLinear& op, int64_t tokens) {
  constexpr int kMostSlots = 128;
  return tokens <= kByteTokens ||
         tokens * op.choices <= std::min(kMostSlots, kByteTokens * op.matrices);
}

RoutedPlan Choose(const Steps& steps, const Context& context) {
  const RoutedLinear& op = steps.front().first();
  if (StorageOf(op) == Storage::kHalves) return FittingPlan(steps, Path::kHalves, context);
  if (StorageOf(op) == Storage::kRows) return FittingPlan(steps, Path::kDot, context);
  if (context.has_wgmma()) {
    const RoutedPlan plan = FittingPlan(steps, Path::kWgmma, context);
    if (!HasFewSlots(op, plan.tokens)) return plan;
  }
  return FittingPlan(steps, Path::kStream, context);
}

// Has the last step write its rows to scratch, and says how they become its y.
Mixture Divert(RoutedLinear& last, const RoutedPlan& plan, Scratch scratch) {
  if (!plan.mixes) return {};
  auto* rows = At<float>(scratch, plan.rows_at);
  return {.rows = rows,
          .places = plan.path == Path::kWgmma ? At<Place>(scratch, plan.places_at) : nullptr,
          .scales = last.scales,
          .choices = last.scales.data != nullptr ? last.choices : 1,
          .n = last.n,
          .y = std::exchange(last.y, {rows, DType::kF32})};
}

cudaError_t LaunchSorted(const Steps& steps, const RoutedPlan& plan, Context& context,
                         Scratch scratch) {
  const SortedSlots sorted = {
      .group_size = plan.group_size,
      .most_groups = plan.most_groups,
      .groups = {At<Group>(scratch, plan.groups_at), At<int>(scratch, plan.count_at),
                 At<int>(scratch, plan.slots_at)},
      .places = At<Place>(scratch, plan.places_at)};
  BALLAST_CUDA_TRY(Sort(steps.front().Routed(), sorted, context));
  for (const RoutedProducts& step : steps) {
    if (plan.path == Path::kWgmma) {
      BALLAST_CUDA_TRY(WgmmaRouted(step, sorted, /*x_is_sorted=*/&step != steps.data(),
                                   At<void>(scratch, plan.activations_at),
                                   At<float>(scratch, plan.factors_at), context));
      continue;
    }
    const auto multiply = plan.path == Path::kHalves ? HalvesRouted : DotRouted;
    for (int i = 0; i < std::ssize(step.linears); ++i) {
      BALLAST_CUDA_TRY(multiply(step.ByRows(i, sorted.groups), sorted, context));
    }
  }
  return cudaSuccess;
}

cudaError_t LaunchPanel(Steps steps, const RoutedPlan& plan, Context& context, Scratch scratch) {
  const Mixture mixture = Divert(steps.back().linears.front(), plan, scratch);
  if (plan.path == Path::kStream) {
    for (const RoutedProducts& step : steps) {
      BALLAST_CUDA_TRY(StreamRouted(step, /*follows=*/&step != steps.data(), context));
    }
  } else {
    BALLAST_CUDA_TRY(LaunchSorted(steps, plan, context, scratch));
  }
  return plan.mixes ? Mix(mixture, steps.back().Slots() / mixture.choices, context) : cudaSuccess;
}

bool IsEmpty(const Steps& steps) {
  return steps.back().first().m == 0 || steps.back().first().n == 0;
}

int64_t ScratchOf(const Steps& steps, const Context& context) {
  return IsEmpty(steps) ? 0 : Choose(steps, context).scratch_bytes;
}

cudaError_t LaunchSteps(const Steps& steps, Context& context, Scratch scratch) {
  if (IsEmpty(steps)) return cudaSuccess;
  const RoutedPlan plan = Choose(steps, context);
  if (scratch.bytes < plan.scratch_bytes) return cudaErrorInvalidValue;
  const int64_t m = steps.front().first().m;
  return ForEachTokenPanel(m, plan.tokens, [&](int64_t first, int64_t count) {
    return LaunchPanel(TokensOf(steps, first, count), plan, context, scratch);
  });
}

Steps StepsOf(const RoutedLinear& op) {
  const int64_t first = op.m * op.part.index / op.part.count;
  const int64_t end = op.m * (op.part.index + 1) / op.part.count;
  return TokensOf({{.linears = {op}}}, first, end - first);
}

// None, if its products cannot take one path.
Steps StepsOf(RoutedFeedForward op) {
  const Storage storage = StorageOf(op.down);
  if (op.gate.n == 0 || StorageOf(op.gate) != storage || StorageOf(op.up) != storage ||
      op.gate.weight.dtype != op.up.weight.dtype ||
      (op.gate.table == nullptr) != (op.up.table == nullptr)) {
    return {};
  }
  op.gate.y = op.up.y = op.join.out;
  return {{{op.gate, op.up}, op.join.function}, {{op.down}}};
}

}  // namespace

int64_t ScratchBytes(const RoutedLinear& op, const Context& context) {
  return ScratchOf(StepsOf(op), context);
}

template <>
cudaError_t Launch(const RoutedLinear& op, Context& context, Scratch scratch) {
  return LaunchSteps(StepsOf(op), context, scratch);
}

int64_t ScratchBytes(const RoutedFeedForward& op, const Context& context) {
  if (const Steps steps = StepsOf(op); !steps.empty()) return ScratchOf(steps, context);
  int64_t bytes = 0;
  op.ForEachMember(
      [&](const auto& member) { bytes = std::max(bytes, ScratchBytes(member, context)); });
  return bytes;
}

template <>
cudaError_t Launch(const RoutedFeedForward& op, Context& context, Scratch scratch) {
  if (const Steps steps = StepsOf(op); !steps.empty()) return LaunchSteps(steps, context, scratch);
  cudaError_t error = cudaSuccess;
  op.ForEachMember([&](const auto& member) {
    if (error == cudaSuccess) error = Launch(member, context, scratch);
  });
  return error;
}

}  // namespace ballast::kernels::cuda
