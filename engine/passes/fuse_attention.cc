#include <algorithm>

#include "engine/ops/norms.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

// The RMS norm of each head, with a weight and no bias, that only `rope` reads.
std::optional<int> HeadNormBefore(const Graph& graph, const Flow& flow, int rope) {
  const View& x = graph.nodes[rope].inputs[0];
  const std::optional<int> index = flow.WriterOfWhole(x, "normalize");
  if (!index || !flow.IsInnerFloat(x, {&rope, 1})) return std::nullopt;
  const Node& norm = graph.nodes[*index];
  const bool fits = NormOf(norm) == kernels::Norm::kRms && norm.inputs[1].present() &&
                    !norm.inputs[2].present() && norm.outputs[0].columns() == x.columns();
  return fits ? index : std::nullopt;
}

// [norm] rope, if those make `heads` for `reader` alone. Otherwise empty.
std::vector<int> RotationOf(const Graph& graph, const Flow& flow, const View& heads, int reader) {
  const std::optional<int> rope = flow.WriterOfWhole(heads, "rope");
  if (!rope || !flow.IsInnerFloat(heads, {&reader, 1})) return {};
  const View& rotated = graph.nodes[*rope].outputs[0];
  if (rotated.shape[0] != heads.shape[0] || rotated.columns() != heads.columns()) return {};
  if (const auto norm = HeadNormBefore(graph, flow, *rope)) return {*norm, *rope};
  return {*rope};
}

// Whether a rope's positions or tables, or a norm's weight, are computed for each batch.
bool HasComputedSettings(const Graph& graph, const Flow& flow, const Node& node) {
  return !node.Is("append") &&
         std::any_of(node.inputs.begin() + 1, node.inputs.end(),
                     [&](const View& input) { return flow.LastWriter(input) >= graph.folded; });
}

}  // namespace

Graph FuseAttention(Graph graph) {
  const Flow flow(graph);
  for (int append = 0; append < std::ssize(graph.nodes); ++append) {
    if (IsHole(graph.nodes[append]) || !graph.nodes[append].Is("append")) continue;
    // Its attention follows it, unless nothing needs that.
    const int next = append + 1;
    const bool attends = next < std::ssize(graph.nodes) && graph.nodes[next].Is("attention") &&
                         graph.nodes[next].attributes.Has("cache") &&
                         graph.nodes[next].parties == graph.nodes[append].parties;

    const std::vector<int> keys = RotationOf(graph, flow, graph.nodes[append].inputs[0], append);
    std::vector<int> members;
    if (attends && !keys.empty()) {
      members = RotationOf(graph, flow, graph.nodes[next].inputs[0], next);
    }
    members.insert(members.end(), keys.begin(), keys.end());
    members.push_back(append);

    const auto has_computed = [&](int index) {
      return HasComputedSettings(graph, flow, graph.nodes[index]);
    };
    if (attends && std::ranges::none_of(members, has_computed)) {
      members.push_back(next);
      FuseNodes(graph, "append_and_attend", members, next, next);
    } else if (!keys.empty()) {
      FuseNodes(graph, "rotate_and_append", members, append, append);
    }
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
