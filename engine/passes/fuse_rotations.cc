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
  if (!rope || graph.buffers[heads.buffer].kind != Buffer::Kind::kTemporary ||
      flow.Readers(heads) != std::vector{reader}) {
    return {};
  }
  const View& rotated = graph.nodes[*rope].outputs[0];
  if (rotated.shape[0] != heads.shape[0] || rotated.columns() != heads.columns()) return {};
  if (const auto norm = HeadNormBefore(graph, flow, *rope)) return {*norm, *rope};
  return {*rope};
}

}  // namespace

Graph FuseRotations(Graph graph) {
  const Flow flow(graph);
  for (int append = 0; append < std::ssize(graph.nodes); ++append) {
    if (IsHole(graph.nodes[append]) || !graph.nodes[append].Is("append")) continue;
    const View k = graph.nodes[append].inputs[0];
    const std::vector<int> keys = RotationOf(graph, flow, k, append);
    if (keys.empty() || !flow.IsInnerFloat(k, {&append, 1})) continue;

    // Its attention follows it, unless nothing needs that.
    std::vector<int> members;
    const int next = append + 1;
    if (next < std::ssize(graph.nodes) && graph.nodes[next].Is("attention") &&
        graph.nodes[next].attributes.Has("cache")) {
      members = RotationOf(graph, flow, graph.nodes[next].inputs[0], next);
    }
    members.insert(members.end(), keys.begin(), keys.end());
    members.push_back(append);
    FuseNodes(graph, "rotate_and_append", members, append, append);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
