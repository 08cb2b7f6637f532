#include "engine/program/fusion.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

namespace ballast {
namespace {

template <class Kernel>
Kernel KernelOf(const Step& step, const Frame& frame) {
  return std::get<Kernel>(step.recipe(frame));
}

class Fuser {
 public:
  Fuser(const Program& source, const CheckedProgram& program)
      : source_(source), slots_(program.slots), steps_(program.steps) {}

  // The step that stands for steps [first, first + count).
  struct Match {
    size_t count;
    Step step;
  };

  std::optional<Match> At(size_t first) const {
    if (auto match = Linears(first)) return match;
    return RotationsAndAppend(first);
  }

 private:
  // Null unless step `index` is such a kernel, and has work whenever there are tokens.
  template <class Kernel>
  const Step* StepAt(size_t index) const {
    if (index >= steps_.size() || *steps_[index].kernel != typeid(Kernel)) return nullptr;
    const Shape& shape = steps_[index].result.shape;
    return std::ranges::count(shape, 0) == 0 ? &steps_[index] : nullptr;
  }

  static int64_t Reads(const Step& step, const Value& value) {
    return std::ranges::count(step.operands, value.slot, &Value::slot);
  }

  // Whether step `writer`'s result may go unwritten, if steps up to `last` make `reads` reads of it
  // within one kernel.
  bool IsInner(size_t writer, size_t last, int64_t reads) const {
    const Value& value = steps_[writer].result;
    for (size_t i = writer + 1; i <= last; ++i) reads -= Reads(steps_[i], value);
    const Slot& slot = slots_[value.slot];
    return reads == 0 && value.dtype == DType::kF32 && slot.kind == Slot::Kind::kTemporary &&
           slot.last_op <= steps_[last].op_index;
  }

  static bool AreSame(const Value& a, const Value& b) {
    return a.slot == b.slot && a.shape == b.shape;
  }

  // How many linears from `first` on have one x, and do not need each other's results.
  size_t CountLinears(size_t first) const {
    constexpr size_t kMost = 8;
    size_t end = first;
    for (; end < first + kMost; ++end) {
      const Step* step = StepAt<kernels::Linear>(end);
      if (step == nullptr || !AreSame(step->operands[0], steps_[first].operands[0])) break;
      const auto is_read = [&](const Step& earlier) { return Reads(*step, earlier.result) > 0; };
      if (std::ranges::any_of(steps_.subspan(first, end - first), is_read)) break;
    }
    return end - first;
  }

  // If the step after those linears can be their join, whether its operands must change places.
  std::optional<bool> JoinSwaps(size_t first, size_t count) const {
    const size_t index = first + count;
    const Step* step = StepAt<kernels::Elementwise>(index);
    if (step == nullptr || count > 2 || step->operands.size() != 2) return std::nullopt;
    const auto* op = std::get_if<ops::Elementwise>(&source_.ops()[step->op_index].kind);
    if (op == nullptr || !kernels::IsJoin(op->function)) return std::nullopt;
    for (const Value& operand : step->operands) {
      if (operand.dtype != DType::kF32 || operand.shape != step->result.shape) return std::nullopt;
    }
    for (size_t i = first; i < index; ++i) {
      if (!IsInner(i, index, 1)) return std::nullopt;
    }
    const bool swaps = step->operands[1].slot != steps_[index - 1].result.slot;
    return swaps && op->function != kernels::Function::kAdd ? std::nullopt : std::optional(swaps);
  }

  std::optional<Match> Linears(size_t first) const {
    const Step* norm = StepAt<kernels::Normalize>(first);
    const size_t first_linear = first + (norm != nullptr ? 1 : 0);
    const size_t count = CountLinears(first_linear);
    if (count == 0) return std::nullopt;
    if (norm != nullptr && !(AreSame(norm->result, steps_[first_linear].operands[0]) &&
                             IsInner(first, first + count, static_cast<int64_t>(count)))) {
      return std::nullopt;
    }
    const std::optional<bool> join_swaps = JoinSwaps(first_linear, count);
    const auto members = steps_.subspan(first, first_linear - first + count + (join_swaps ? 1 : 0));
    if (members.size() == 1) return std::nullopt;

    Step step = steps_[first_linear];
    step.kernel = &typeid(kernels::FusedLinears);
    step.recipe = [members = std::vector(members.begin(), members.end()),
                   swaps = join_swaps.value_or(false)](const Frame& frame) {
      kernels::FusedLinears fused;
      for (const Step& member : members) {
        if (*member.kernel == typeid(kernels::Normalize)) {
          fused.norm = KernelOf<kernels::Normalize>(member, frame);
        } else if (*member.kernel == typeid(kernels::Linear)) {
          fused.linears.push_back(KernelOf<kernels::Linear>(member, frame));
        } else {
          auto join = KernelOf<kernels::Elementwise>(member, frame);
          if (swaps) std::swap(join.a, join.b);
          fused.join = join;
        }
      }
      return fused;
    };
    return Match{members.size(), std::move(step)};
  }

  std::optional<Match> RotationsAndAppend(size_t first) const {
    const size_t ropes = StepAt<kernels::Rope>(first + 1) != nullptr ? 2 : 1;
    const Step* append = StepAt<kernels::AppendToCache>(first + ropes);
    if (StepAt<kernels::Rope>(first) == nullptr || append == nullptr) return std::nullopt;
    const Value& k = append->operands[1];
    const size_t keys = AreSame(steps_[first].result, k) ? first : first + ropes - 1;
    if (!AreSame(steps_[keys].result, k) || !IsInner(keys, first + ropes, 1)) return std::nullopt;

    std::optional<Step> queries;
    if (ropes == 2) {
      queries = steps_[keys == first ? first + 1 : first];
      const bool independent = Reads(steps_[keys], queries->result) == 0 &&
                               append->operands[2].slot != queries->result.slot;
      if (!independent || queries->result.open_axis() != kTokensAxis) return std::nullopt;
    }
    Step step = *append;
    step.kernel = &typeid(kernels::RotateAndAppend);
    step.recipe = [queries, keys = steps_[keys], append = *append](const Frame& frame) {
      kernels::RotateAndAppend fused = {.keys = KernelOf<kernels::Rope>(keys, frame),
                                        .append = KernelOf<kernels::AppendToCache>(append, frame)};
      if (queries) fused.queries = KernelOf<kernels::Rope>(*queries, frame);
      return fused;
    };
    return Match{ropes + 1, std::move(step)};
  }

  const Program& source_;
  std::span<const Slot> slots_;
  std::span<const Step> steps_;
};

}  // namespace

void Fuse(const Program& source, CheckedProgram& program) {
  // The members of a fused step run at once, so what is live during one is live during all.
  std::vector<int> earliest(source.ops().size());
  std::iota(earliest.begin(), earliest.end(), 0);
  std::vector<int> latest = earliest;

  const Fuser fuser(source, program);
  std::vector<Step> steps;
  for (size_t i = 0; i < program.steps.size();) {
    Fuser::Match match = fuser.At(i).value_or(Fuser::Match{1, program.steps[i]});
    const int first_op = program.steps[i].op_index;
    i += match.count;
    const int last_op = program.steps[i - 1].op_index;
    for (int op = first_op; op <= last_op; ++op) {
      earliest[op] = earliest[first_op];
      latest[op] = last_op;
    }
    steps.push_back(std::move(match.step));
  }
  program.steps = std::move(steps);
  for (Slot& slot : program.slots) {
    if (slot.kind != Slot::Kind::kTemporary) continue;
    slot.first_op = earliest[slot.first_op];
    slot.last_op = latest[slot.last_op];
  }
}

}  // namespace ballast
