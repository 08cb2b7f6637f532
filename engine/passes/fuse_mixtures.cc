#include <array>

#include "engine/ops/map.h"
#include "engine/ops/routed.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

class MixtureFuser {
 public:
  explicit MixtureFuser(Graph& graph) : graph_(graph), flow_(graph) {}

  // It stands in the top k's place, since the indices may be read before the softmax.
  void FuseRouter(int softmax) {
    const View& values = node(softmax).inputs[0];
    const std::optional<int> top = InnerWriter(values, "top_k", softmax);
    if (!top || values != node(*top).outputs[0]) return;
    FuseNodes(graph_, "top_k_and_softmax", std::array{*top, softmax}, *top, *top);
  }

  void FuseExperts(int down) {
    const std::optional<int> join = InnerWriter(node(down).inputs[kRoutedX], "elementwise", down);
    const auto function = join ? SoleFunction(node(*join)) : std::nullopt;
    if (!join || !function || !kernels::IsJoin(*function)) return;
    const std::optional<int> gate = InnerWriter(node(*join).inputs[0], "routed_linear", *join);
    const std::optional<int> up = InnerWriter(node(*join).inputs[1], "routed_linear", *join);
    if (!gate || !up || !Feeds(node(*gate), node(down)) || !Feeds(node(*up), node(down)) ||
        node(*gate).inputs[kRoutedX] != node(*up).inputs[kRoutedX]) {
      return;
    }
    FuseNodes(graph_, "routed_feed_forward", std::array{*gate, *up, *join, down}, *gate, down);
    Node& fused = graph_.nodes[down];
    fused.attributes.Set("range", fused.members.front().attributes.Text("range"));
  }

 private:
  const Node& node(int index) const { return graph_.nodes[index]; }

  // The node that writes `view`, if it is such an op and only `reader` needs it.
  std::optional<int> InnerWriter(const View& view, std::string_view op, int reader) const {
    return flow_.IsInner(view, {&reader, 1}) ? flow_.WriterOfWhole(view, op) : std::nullopt;
  }

  // Whether it gives a row for each of down's choices, among as many matrices.
  static bool Feeds(const Node& linear, const Node& down) {
    return !linear.inputs[kRoutedScales].present() &&
           linear.inputs[kRoutedIndices] == down.inputs[kRoutedIndices] &&
           linear.attributes.Whole("matrices") == down.attributes.Whole("matrices") &&
           linear.outputs[0].shape == down.inputs[kRoutedX].shape;
  }

  Graph& graph_;
  const Flow flow_;
};

}  // namespace

Graph FuseMixtures(Graph graph) {
  MixtureFuser fuser(graph);
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (graph.nodes[i].Is("softmax")) {
      fuser.FuseRouter(i);
    } else if (graph.nodes[i].Is("routed_linear")) {
      fuser.FuseExperts(i);
    }
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
