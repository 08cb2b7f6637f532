#include <algorithm>

#include "engine/ops/map.h"
#include "engine/passes/adapters.h"
#include "engine/passes/flow.h"

namespace ballast {
namespace {

class AdapterFuser {
 public:
  explicit AdapterFuser(Graph& graph) : graph_(graph), flow_(graph) {}

  // Fuses the Linear at `first` with those of its x, if some of them have updates.
  void Fuse(int first) {
    constexpr ptrdiff_t kMostTried = 64;
    const std::vector<int>& readers = flow_.Readers(node(first).inputs[1]);
    const auto later = std::ranges::lower_bound(readers, first);
    std::vector<int> members;
    std::vector<int> updates;
    for (const int linear : std::span(later, later + std::min(readers.end() - later, kMostTried))) {
      if (members.size() == kernels::AdaptedLinears::kMostUpdates) break;
      if (!CanJoin(linear, first)) continue;
      members.push_back(linear);
      if (const std::optional<int> update = UpdateOf(linear)) updates.push_back(*update);
    }
    if (updates.empty()) return;
    const std::optional<int> join = ArrangeForJoin(members.size(), updates);
    members.insert(members.end(), updates.begin(), updates.end());
    if (join) members.push_back(*join);
    FuseNodes(graph_, "adapted_linears", members, first, join.value_or(first));
  }

  bool Is(int index, std::string_view op) const {
    return !IsHole(node(index)) && node(index).Is(op);
  }

 private:
  const Node& node(int index) const { return graph_.nodes[index]; }
  const View& result(int index) const { return node(index).outputs[0]; }

  // Whether it is a Linear of the same x that could run in the place of `first`.
  bool CanJoin(int linear, int first) const {
    return Is(linear, "linear") && result(linear).elements().count > 0 &&
           node(linear).inputs[1] == node(first).inputs[1] &&
           node(linear).parties == node(first).parties &&
           flow_.LastWriter(node(linear).inputs[2]) < first;
  }

  std::optional<int> UpdateOf(int linear) const {
    const std::optional<int> reader = OnlyReader(linear);
    const bool found = reader && Is(*reader, "low_rank") &&
                       node(*reader).inputs == std::vector{node(linear).inputs[1], result(linear)};
    return found ? reader : std::nullopt;
  }

  // Of the node's result, if it is for the same parties.
  std::optional<int> OnlyReader(int index) const {
    const std::vector<int>& readers = flow_.Readers(result(index));
    const bool found = graph_.buffers[result(index).buffer].kind == Buffer::Kind::kTemporary &&
                       readers.size() == 1 && !IsHole(node(readers[0])) &&
                       node(readers[0]).parties == node(index).parties;
    return found ? std::optional(readers[0]) : std::nullopt;
  }

  // The node that alone takes the results of all the Linears, if the kernel can apply it. The last
  // update's result is then made its second operand.
  std::optional<int> ArrangeForJoin(size_t linears, std::vector<int>& updates) {
    const std::optional<int> index = OnlyReader(updates[0]);
    if (linears > 2 || updates.size() < linears || !index) return std::nullopt;
    Node& join = graph_.nodes[*index];
    const auto function = SoleFunction(join);
    const auto is_whole = [&](const View& view) {
      return IsFloat(view.dtype) && graph_.IsWhole(view);
    };
    const auto is_inner = [&](int update) {
      return OnlyReader(update) == index &&
             result(update).columns() == result(updates[0]).columns();
    };
    if (!function || !kernels::IsJoin(*function) || !std::ranges::all_of(join.inputs, is_whole) ||
        !is_whole(join.outputs[0]) || !std::ranges::all_of(updates, is_inner)) {
      return std::nullopt;
    }
    return PutLastResultLast(graph_, join, updates) ? index : std::nullopt;
  }

  Graph& graph_;
  const Flow flow_;
};

}  // namespace

Graph FuseAdapters(Graph graph) {
  AdapterFuser fuser(graph);
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (fuser.Is(i, "linear")) fuser.Fuse(i);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
