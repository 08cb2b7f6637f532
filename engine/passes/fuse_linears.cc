#include <algorithm>

#include "engine/ops/map.h"
#include "engine/ops/norms.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

class LinearFuser {
 public:
  explicit LinearFuser(Graph& graph) : graph_(graph), flow_(graph) {}

  // Fuses the Linear at `first` with whatever belongs with it.
  void Fuse(int first) {
    std::vector<int> linears = Siblings(first);
    const std::optional<int> norm = NormBefore(linears);
    const std::optional<int> join = ArrangeForJoin(linears);
    std::vector<int> members = linears;
    if (norm) members.insert(members.begin(), *norm);
    if (join) members.push_back(*join);
    if (join && linears.size() == 1) {
      if (const std::optional<int> last = LayerNormAfter(first, *join)) members.push_back(*last);
    }
    if (members.size() > 1)
      FuseNodes(graph_, "fused_linears", members, first, join.value_or(first));
  }

  bool IsLinear(int index) const {
    const Node& node = graph_.nodes[index];
    return !IsHole(node) && node.Is("linear") && node.outputs[0].elements().count > 0 &&
           x(index).elements().count > 0;
  }

 private:
  const View& x(int linear) const { return graph_.nodes[linear].inputs[1]; }
  const View& y(int linear) const { return graph_.nodes[linear].outputs[0]; }

  static bool HaveSameRows(const View& a, const View& b) {
    return a.buffer == b.buffer && a.offset == b.offset && a.elements() == b.elements() &&
           a.columns() == b.columns();
  }

  // It, and the later Linears of its x that could run in its place.
  std::vector<int> Siblings(int first) const {
    constexpr size_t kMost = 8;  // All their results are live at once.
    constexpr int kMostTried = 64;
    const std::vector<int>& readers = flow_.Readers(x(first));
    std::vector<int> linears = {first};
    auto next = std::ranges::upper_bound(readers, first);
    for (int tried = 0; next != readers.end() && tried < kMostTried; ++next, ++tried) {
      if (linears.size() < kMost && *next != linears.back() && IsLinear(*next) &&
          HaveSameRows(x(*next), x(first)) &&
          flow_.LastWriter(graph_.nodes[*next].inputs[2]) < first) {
        linears.push_back(*next);
      }
    }
    return linears;
  }

  std::optional<int> NormBefore(std::span<const int> linears) const {
    const View& input = x(linears[0]);
    const std::optional<int> norm = flow_.WriterOfWhole(input, "normalize");
    const bool fits = norm && HaveSameRows(graph_.nodes[*norm].outputs[0], input) &&
                      flow_.IsInnerFloat(input, linears);
    return fits ? norm : std::nullopt;
  }

  // The node that alone takes their results, if the kernel can apply it. The last Linear's result
  // is then made its last operand.
  std::optional<int> ArrangeForJoin(std::vector<int>& linears) {
    if (linears.size() > 2 || flow_.Readers(y(linears[0])).empty()) return std::nullopt;
    const int index = flow_.Readers(y(linears[0])).front();
    Node& join = graph_.nodes[index];
    const auto function = IsHole(join) ? std::nullopt : SoleFunction(join);
    const auto is_whole = [&](const View& view) {
      return IsFloat(view.dtype) && graph_.IsWhole(view);
    };
    const auto is_inner = [&](int linear) { return flow_.IsInnerFloat(y(linear), {&index, 1}); };
    const bool activates = function && linears.size() == 1 && kernels::IsActivation(*function);
    if (!function || !(activates || kernels::IsJoin(*function)) ||
        !std::ranges::all_of(join.inputs, is_whole) || !graph_.IsWhole(join.outputs[0]) ||
        !std::ranges::all_of(linears, is_inner) ||
        y(linears.front()).columns() != y(linears.back()).columns()) {
      return std::nullopt;
    }
    return PutLastResultLast(graph_, join, linears) ? std::optional(index) : std::nullopt;
  }

  // The layer norm of a Linear's sum with its residual, if it could run in the place of that sum.
  // Others may read the sum too, as in a model that normalizes before each block.
  std::optional<int> LayerNormAfter(int linear, int join) const {
    const Node& add = graph_.nodes[join];
    if (SoleFunction(add) != kernels::Function::kAdd) return std::nullopt;
    const View& sum = add.outputs[0];
    const auto is_ready = [&](const View& view) {
      return !view.present() || (graph_.Storage(view.buffer) == view.buffer &&
                                 flow_.LastWriter(view) < join && view.buffer != sum.buffer);
    };
    for (const int index : flow_.Readers(sum)) {
      const Node& norm = graph_.nodes[index];
      if (!IsHole(norm) && norm.Is("normalize") && NormOf(norm) == kernels::Norm::kLayer &&
          norm.parties == add.parties && HaveSameRows(norm.inputs[0], sum) &&
          sum.columns() == y(linear).columns() && flow_.Writer(norm.outputs[0]) == index &&
          is_ready(norm.inputs[1]) && is_ready(norm.inputs[2])) {
        return index;
      }
    }
    return std::nullopt;
  }

  Graph& graph_;
  const Flow flow_;
};

}  // namespace

Graph FuseLinears(Graph graph) {
  LinearFuser fuser(graph);
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (fuser.IsLinear(i)) fuser.Fuse(i);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
