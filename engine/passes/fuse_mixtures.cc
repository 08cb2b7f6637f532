#include <algorithm>
#include <vector>

#include "engine/ops/map.h"
#include "engine/ops/routed.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

class MixtureFuser {
 public:
  explicit MixtureFuser(Graph& graph) : graph_(graph), flow_(graph) {}

  // It stands in its first member's place, since others may read the norm or the indices early.
  void FuseRouter(int second) {
    const View& between = node(second).inputs[0];
    const auto first = InnerWriter(between, node(second).Is("top_k") ? "softmax" : "top_k", second);
    if (!first || between != node(*first).outputs[0]) return;
    std::vector<int> members = {*first, second};
    const std::optional<int> scores = ScoresOf(*first);
    if (!scores) return FuseNodes(graph_, "top_k_and_softmax", members, *first, *first);
    members.insert(members.begin(), *scores);
    if (const std::optional<int> norm = NormOf(*scores)) members.insert(members.begin(), *norm);
    FuseNodes(graph_, "router", members, *scores, members.front());
  }

  void FuseExperts(int down) {
    const auto activation = InnerWriter(node(down).inputs[kRoutedX], "elementwise", down);
    if (!activation) return;
    std::vector<int> members = ProductsOf(*activation, down);
    if (members.empty()) return;
    const auto function = SoleFunction(node(*activation));
    const bool joins = function && kernels::IsJoin(*function) && members.size() == 2 &&
                       std::ranges::all_of(node(*activation).inputs, [&](const View& input) {
                         return graph_.IsWhole(input);
                       });
    members.insert(members.end(), {*activation, down});
    if (const std::optional<int> add = ArrangeForAdd(down)) members.push_back(*add);
    FuseNodes(graph_, "routed_feed_forward", members, members.front(), members.back());
    Node& fused = graph_.nodes[members.back()];
    fused.attributes.Set("range", fused.members.front().attributes.Text("range"));
    fused.attributes.Set("joins", int64_t{joins ? 1 : 0});
  }

 private:
  const Node& node(int index) const { return graph_.nodes[index]; }

  // The node that writes `view`, if it is such an op and only `reader` needs it.
  std::optional<int> InnerWriter(const View& view, std::string_view op, int reader) const {
    return flow_.IsInner(view, {&reader, 1}) ? flow_.WriterOfWhole(view, op) : std::nullopt;
  }

  // Other Linears, such as a model's last, gain more from FuseLinears().
  std::optional<int> ScoresOf(int choice) const {
    constexpr int64_t kMostExperts = 512;
    const View& scores = node(choice).inputs[0];
    const std::optional<int> linear = InnerWriter(scores, "linear", choice);
    if (!linear || scores != node(*linear).outputs[0]) return std::nullopt;
    const View& weight = node(*linear).inputs[0];
    const bool is_router = graph_.buffers[weight.buffer].kind == Buffer::Kind::kWeight &&
                           IsFloat(weight.dtype) && scores.columns() <= kMostExperts;
    return is_router ? linear : std::nullopt;
  }

  std::optional<int> NormOf(int linear) const {
    const View& x = node(linear).inputs[1];
    const std::optional<int> norm = flow_.WriterOfWhole(x, "normalize");
    const bool fits = norm && x.dtype == DType::kF32 && x.elements().count > 0 &&
                      x.columns() == node(*norm).outputs[0].columns() &&
                      flow_.LastWriter(node(linear).inputs[2]) < *norm;
    return fits ? norm : std::nullopt;
  }

  // The one or two products that an activation reads, if it reads nothing else and treats all slots
  // alike. Otherwise none.
  std::vector<int> ProductsOf(int activation, int down) const {
    const Node& map = node(activation);
    const auto reads_index = [](const kernels::Instruction& step) {
      return step.function == kernels::Function::kIndex;
    };
    if (map.outputs[0] != node(down).inputs[kRoutedX] ||
        std::ranges::any_of(CodeOf(map), reads_index)) {
      return {};
    }
    std::vector<int> products;
    for (const View& input : map.inputs) {
      const std::optional<int> writer = flow_.Writer(input);
      const std::vector readers(std::ranges::count(map.inputs, input.buffer, &View::buffer),
                                activation);
      if (!writer || IsHole(node(*writer)) || !node(*writer).Is("routed_linear") ||
          !flow_.IsInner(input, readers) || !Feeds(node(*writer), node(down)) ||
          !KeepsRows(input, node(*writer).outputs[0])) {
        return {};
      }
      if (std::ranges::count(products, *writer) == 0) products.push_back(*writer);
    }
    if (products.empty() || products.size() > 2) return {};
    const Node& gate = node(products.front());
    const Node& up = node(products.back());
    const bool alike = gate.inputs[kRoutedX] == up.inputs[kRoutedX] &&
                       gate.outputs[0].shape == up.outputs[0].shape;
    return alike ? products : std::vector<int>{};
  }

  // Whether it gives a row for each of down's choices, among as many matrices.
  static bool Feeds(const Node& linear, const Node& down) {
    return !linear.inputs[kRoutedScales].present() &&
           linear.inputs[kRoutedIndices] == down.inputs[kRoutedIndices] &&
           linear.attributes.Whole("matrices") == down.attributes.Whole("matrices") &&
           linear.outputs[0].rank() == down.inputs[kRoutedX].rank();
  }

  // Whether each row of `read` lies within the same row of `written`.
  static bool KeepsRows(const View& read, const View& written) {
    if (read.rank() != written.rank() || read.shape.back().open()) return false;
    for (int axis = 0; axis < read.rank() - 1; ++axis) {
      if (read.shape[axis] != written.shape[axis] ||
          (read.shape[axis] != Dim{1} && read.strides[axis] != written.strides[axis])) {
        return false;
      }
    }
    const int64_t last = read.offset + (read.columns() - 1) * read.strides.back();
    return std::min(read.offset, last) >= 0 && std::max(read.offset, last) < written.columns();
  }

  // The sum that alone takes its weighted result, which is then made the second operand.
  std::optional<int> ArrangeForAdd(int down) {
    const View& y = node(down).outputs[0];
    if (!node(down).inputs[kRoutedScales].present() || flow_.Readers(y).empty()) {
      return std::nullopt;
    }
    const int index = flow_.Readers(y).front();
    Node& add = graph_.nodes[index];
    const auto is_whole = [&](const View& view) {
      return view.dtype == DType::kF32 && graph_.IsWhole(view);
    };
    if (IsHole(add) || SoleFunction(add) != kernels::Function::kAdd || add.inputs.size() != 2 ||
        !flow_.IsInner(y, {&index, 1}) || !std::ranges::all_of(add.inputs, is_whole) ||
        !graph_.IsWhole(add.outputs[0])) {
      return std::nullopt;
    }
    if (add.inputs[0].buffer == y.buffer) std::swap(add.inputs[0], add.inputs[1]);
    return index;
  }

  Graph& graph_;
  const Flow flow_;
};

}  // namespace

Graph FuseRouters(Graph graph) {
  MixtureFuser fuser(graph);
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (graph.nodes[i].Is("softmax") || graph.nodes[i].Is("top_k")) fuser.FuseRouter(i);
  }
  return CloseHoles(std::move(graph));
}

Graph FuseExperts(Graph graph) {
  MixtureFuser fuser(graph);
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (!IsHole(graph.nodes[i]) && graph.nodes[i].Is("routed_linear")) fuser.FuseExperts(i);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
