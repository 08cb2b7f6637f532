// The passes that take work away.
#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "engine/ops/map.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

bool CopiesUnchanged(const Graph& graph, const Node& node) {
  return SoleFunction(node) == kernels::Function::kCast &&
         node.inputs[0].dtype == node.outputs[0].dtype && graph.IsWhole(node.inputs[0]);
}

// In the arena, where it starts on a boundary.
int64_t BytesOfConstant(const Buffer& buffer) {
  return RoundUp(ByteSize(buffer.dtype, buffer.elements.count), kernels::kAlignment);
}

// Running it again must be brief, since another program's batch overwrites its results.
bool IsCheapConstant(const Graph& graph, const Node& node) {
  constexpr double kMostWork = 1e8;
  const auto is_open = [](const View& view) { return view.elements().open(); };
  const auto is_returned = [&](const View& view) {
    return graph.buffers[view.buffer].kind == Buffer::Kind::kOutput;
  };
  if (node.op->batch(node).reads_tables || std::ranges::any_of(node.outputs, is_open) ||
      std::ranges::any_of(node.outputs, is_returned)) {
    return false;
  }
  const Work work = node.op->cost(node, {});
  return work.matrix + work.plain + work.split <= kMostWork;
}

}  // namespace

Graph MergeRepeats(Graph graph) {
  const Flow flow(graph);
  std::vector<int> stand_ins(graph.buffers.size());
  std::iota(stand_ins.begin(), stand_ins.end(), 0);
  std::unordered_map<std::string_view, int> literals;
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    if (graph.buffers[i].literal.empty()) continue;
    const int first = literals.emplace(graph.buffers[i].literal, i).first->second;
    if (graph.buffers[first] == graph.buffers[i]) stand_ins[i] = first;
  }

  const auto has_one_writer = [&](const View& view) { return flow.Writer(view).has_value(); };
  const auto is_temporary = [&](const View& view) {
    return graph.buffers[view.buffer].kind == Buffer::Kind::kTemporary;
  };
  std::unordered_map<std::string, std::vector<View>> results;
  for (Node& node : graph.nodes) {
    for (View& input : node.inputs) {
      if (input.present()) input.buffer = stand_ins[input.buffer];
    }
    // What reads a cache depends on more than its inputs.
    if (node.attributes.Has("cache") || !std::ranges::all_of(node.outputs, has_one_writer))
      continue;
    const std::vector<View>& equal =
        CopiesUnchanged(graph, node)
            ? node.inputs
            : results.try_emplace(node.ToString(), node.outputs).first->second;
    if (equal == node.outputs || !std::ranges::all_of(node.outputs, is_temporary)) continue;
    for (size_t i = 0; i < equal.size(); ++i) stand_ins[node.outputs[i].buffer] = equal[i].buffer;
    node = {};
  }
  return CloseHoles(std::move(graph));
}

Graph DropDead(Graph graph) {
  std::vector<bool> needed(graph.buffers.size());
  for (const View& output : graph.outputs) needed[output.buffer] = true;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    Node& node = graph.nodes[i];
    const auto is_needed = [&](const View& view) -> bool { return needed[view.buffer]; };
    if (!node.Is("append") && std::ranges::none_of(node.outputs, is_needed)) node = {};
    for (const View& input : node.inputs) {
      if (input.present()) needed[input.buffer] = true;
    }
  }
  return CloseHoles(std::move(graph));
}

Graph FoldConstants(Graph graph, int64_t most_bytes) {
  std::vector<bool> varies;
  for (const Buffer& buffer : graph.buffers) {
    varies.push_back(buffer.kind == Buffer::Kind::kInput ||
                     buffer.kind == Buffer::Kind::kPositions);
  }
  const auto is_varying = [&](const View& view) { return view.present() && varies[view.buffer]; };
  for (const Node& node : graph.nodes) {
    bool folds = std::ranges::none_of(node.inputs, is_varying) && IsCheapConstant(graph, node);
    int64_t bytes = 0;
    for (const View& output : node.outputs) bytes += BytesOfConstant(graph.buffers[output.buffer]);
    folds = folds && bytes <= most_bytes;
    if (folds) most_bytes -= bytes;
    for (const View& output : node.outputs) varies[output.buffer] = varies[output.buffer] || !folds;
  }

  const auto is_folded = [&](const Node& node) {
    return !node.outputs.empty() && std::ranges::none_of(node.outputs, is_varying);
  };
  const auto rest = std::stable_partition(graph.nodes.begin(), graph.nodes.end(), is_folded);
  graph.folded = static_cast<int>(rest - graph.nodes.begin());
  for (const Node& node : std::span(rest, graph.nodes.end())) {
    for (const View& input : node.inputs) {
      if (!input.present() || is_varying(input)) continue;
      Buffer::Kind& kind = graph.buffers[input.buffer].kind;
      if (kind == Buffer::Kind::kTemporary) kind = Buffer::Kind::kConstant;
    }
  }
  return graph;
}

}  // namespace ballast
