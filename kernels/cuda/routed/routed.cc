// Chooses how to compute a routed Linear, or the experts of a mixture, and lays out its scratch.
//
//   [sort]  ->  [gate and partner]  ->  [activation]  ->  product  ->  [mix]
#include <algorithm>
#include <optional>
#include <utility>
#include <variant>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

// Products with the same routes. Only the last may have scales.
struct Steps {
  std::optional<RoutedProducts> before;
  // Optional. It comes between the two, so the tokens must be one panel. It does not care that its
  // rows may be sorted.
  const RoutedFeedForward::Activation* activation = nullptr;
  RoutedProducts last;

  const RoutedProducts& front() const { return before ? *before : last; }

  Steps Tokens(int64_t first, int64_t count) const {
    Steps part = {.activation = activation, .last = last.Tokens(first, count)};
    if (before) part.before = before->Tokens(first, count);
    return part;
  }
};

enum class Storage : uint8_t { kTiles, kHalves, kRows };
enum class Path : uint8_t { kStream, kTiles, kHalves, kDot };

Storage StorageOf(const RoutedLinear& op) {
  if (IsTiled(op.weight)) return Storage::kTiles;
  const bool halves = op.weight.dtype == DType::kF16 || op.weight.dtype == DType::kBF16;
  return halves && op.weight.columns % 8 == 0 ? Storage::kHalves : Storage::kRows;
}

// For panels of up to `tokens`.
struct RoutedPlan {
  Path path;
  int64_t tokens;
  bool product_mixes;
  bool mixes;  // The last product writes to scratch, rather than y.
  int group_size;
  int most_groups;
  // In scratch.
  int64_t rows_at, groups_at, count_at, slots_at, places_at, activations_at, factors_at;
  int64_t scratch_bytes;
};

int GroupSize(Path path, const RoutedProducts& op) {
  if (path == Path::kTiles) return WgmmaGroupSize(op);
  if (path == Path::kDot) return kDotTokens;
  return kHalvesGroups[op.Slots() > kHalvesGroups[0] / 2 * op.first().matrices ? 1 : 0];
}

RoutedPlan MakePlan(const Steps& steps, Path path, int64_t tokens) {
  const RoutedProducts panel = steps.front().Tokens(0, tokens);
  const RoutedLinear& last = steps.last.first();
  const int64_t slots = panel.Slots();
  RoutedPlan plan = {path, tokens};
  plan.product_mixes = path == Path::kStream && CanStreamAndMix(steps.last.Tokens(0, tokens));
  plan.mixes = path == Path::kTiles || (last.scales.data != nullptr && !plan.product_mixes);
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
  if (path == Path::kTiles) {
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
  const RoutedPlan plan = FittingPlan(steps, Path::kTiles, context);
  return HasFewSlots(op, plan.tokens) ? FittingPlan(steps, Path::kStream, context) : plan;
}

// Has the last step write its rows to scratch, and says how they become its y.
Mixture Divert(RoutedProducts& step, const RoutedPlan& plan, Scratch scratch) {
  if (!plan.mixes) return {};
  RoutedLinear& last = step.linears.front();
  auto* rows = At<float>(scratch, plan.rows_at);
  return {.rows = rows,
          .places = plan.path == Path::kTiles ? At<Place>(scratch, plan.places_at) : nullptr,
          .scales = last.scales,
          .choices = last.scales.data != nullptr ? last.choices : 1,
          .n = last.n,
          .residual = step.residual,
          .y = std::exchange(last.y, {rows, DType::kF32})};
}

SortedSlots SortedIn(Scratch scratch, const RoutedPlan& plan) {
  return {.group_size = plan.group_size,
          .most_groups = plan.most_groups,
          .groups = {At<Group>(scratch, plan.groups_at), At<int>(scratch, plan.count_at),
                     At<int>(scratch, plan.slots_at)},
          .places = At<Place>(scratch, plan.places_at)};
}

// `follows` says that it is the second of two.
cudaError_t LaunchStep(const RoutedProducts& step, bool follows, const RoutedPlan& plan,
                       Context& context, Scratch scratch) {
  if (plan.path == Path::kStream) {
    const bool mixes = plan.product_mixes && step.first().scales.data != nullptr;
    return (mixes ? StreamAndMix : StreamRouted)(step, follows, context);
  }
  const SortedSlots sorted = SortedIn(scratch, plan);
  if (!follows) BALLAST_CUDA_TRY(Sort(step.Routed(), sorted, context));
  if (plan.path == Path::kTiles) {
    auto* activations = At<uint8_t>(scratch, plan.activations_at);
    auto* factors = At<float>(scratch, plan.factors_at);
    BALLAST_CUDA_TRY(Prepare({.x = step.first().x,
                              .m = step.Slots(),
                              .k = step.k(),
                              .form = ActivationForm::kSwizzled,
                              .block_tokens = sorted.group_size,
                              .out = activations,
                              .factors = factors,
                              .places = sorted.places,
                              .sharing = follows ? 0 : step.Sharing()},
                             context));
    return (context.has_wgmma() ? WgmmaRouted : MmaRouted)(step, sorted, activations, factors,
                                                           context);
  }
  const auto multiply = plan.path == Path::kHalves ? HalvesRouted : DotRouted;
  for (int i = 0; i < std::ssize(step.linears); ++i) {
    BALLAST_CUDA_TRY(multiply(step.ByRows(i, sorted.groups), sorted, context));
  }
  return cudaSuccess;
}

cudaError_t LaunchPanel(Steps steps, const RoutedPlan& plan, Context& context, Scratch scratch) {
  const Mixture mixture = Divert(steps.last, plan, scratch);
  if (steps.before) BALLAST_CUDA_TRY(LaunchStep(*steps.before, false, plan, context, scratch));
  if (steps.activation != nullptr) {
    BALLAST_CUDA_TRY(
        std::visit([&](const auto& op) { return Launch(op, context, {}); }, *steps.activation));
  }
  BALLAST_CUDA_TRY(LaunchStep(steps.last, steps.before.has_value(), plan, context, scratch));
  return plan.mixes ? Mix(mixture, steps.last.Slots() / mixture.choices, context) : cudaSuccess;
}

bool IsEmpty(const Steps& steps) { return steps.last.first().m == 0 || steps.last.first().n == 0; }

int64_t ScratchOf(const Steps& steps, const Context& context) {
  return IsEmpty(steps) ? 0 : Choose(steps, context).scratch_bytes;
}

cudaError_t LaunchSteps(const Steps& steps, Context& context, Scratch scratch) {
  if (IsEmpty(steps)) return cudaSuccess;
  const RoutedPlan plan = Choose(steps, context);
  if (scratch.bytes < plan.scratch_bytes) return cudaErrorInvalidValue;
  const int64_t m = steps.front().first().m;
  return ForEachTokenPanel(m, plan.tokens, [&](int64_t first, int64_t count) {
    return LaunchPanel(steps.Tokens(first, count), plan, context, scratch);
  });
}

Steps StepsOf(const RoutedLinear& op) {
  const int64_t first = op.m * op.part.index / op.part.count;
  const int64_t end = op.m * (op.part.index + 1) / op.part.count;
  return Steps{.last = {.linears = {op}}}.Tokens(first, end - first);
}

// Nothing, if its products cannot take one path, or if an activation would need several panels.
std::optional<Steps> StepsOf(const RoutedFeedForward& op, const Context& context) {
  const RoutedLinear& gate = op.gate;
  const RoutedLinear& up = op.up ? *op.up : gate;
  const Storage storage = StorageOf(op.down);
  if (gate.n == 0 || StorageOf(gate) != storage || StorageOf(up) != storage ||
      gate.weight.dtype != up.weight.dtype || (gate.table == nullptr) != (up.table == nullptr)) {
    return std::nullopt;
  }
  Steps steps = {.before = RoutedProducts{{gate}}, .last = {{op.down}}};
  if (op.up) steps.before->linears.push_back(up);
  if (op.add) {
    steps.last.residual = static_cast<const float*>(op.add->a.array.data);
    steps.last.linears.front().y = op.add->out;
  }
  if (op.joins) {
    const auto& join = std::get<Elementwise>(op.activation);
    steps.before->join = join.function;
    for (RoutedLinear& linear : steps.before->linears) linear.y = join.out;
    return steps;
  }
  steps.activation = &op.activation;
  if (IsEmpty(steps) || Choose(steps, context).tokens == gate.m) return steps;
  return std::nullopt;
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
  if (const auto steps = StepsOf(op, context)) return ScratchOf(*steps, context);
  int64_t bytes = 0;
  op.ForEachMember(
      [&](const auto& member) { bytes = std::max(bytes, ScratchBytes(member, context)); });
  return bytes;
}

template <>
cudaError_t Launch(const RoutedFeedForward& op, Context& context, Scratch scratch) {
  const auto steps = StepsOf(op, context);
  return steps ? LaunchSteps(*steps, context, scratch) : LaunchMembers(op, context, scratch);
}

}  // namespace ballast::kernels::cuda
