// A decoder keeps only the last row of each sequence, and many encoders the first. What comes after
// their last attention works row by row, so it need be done for those rows alone:
//
//   mixed --> linear --> add --> ... --> pool        mixed --> pool --> linear --> add --> ...
//                         ^                                                         ^
//   residual -------------+                          residual --> pool -------------+
//
// The pool at the end stays, to give an empty sequence its zeros.
#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "engine/ops/reduce.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

bool HasTokenRows(const Graph& graph, const View& view) {
  return view.present() && graph.buffers[view.buffer].elements.axis == Axis::kTokens;
}

// Only floats can be pooled, and indices are checked for each token.
bool CanRunOnPooledRows(const Graph& graph, const Node& node) {
  const BatchRule rule = node.op->batch(node);
  const auto has_other_rows = [&](const View& view) {
    return HasTokenRows(graph, view) && !IsFloat(view.dtype);
  };
  return rule.cut == Cut::kAnywhere && !rule.needs_final &&
         (!rule.reads_tables || node.Is("low_rank")) &&
         std::ranges::none_of(node.inputs, has_other_rows);
}

// The nodes of whose results nothing is needed but the rows that `pool` picks.
std::set<int> NeededOnlyBy(int pool, const Graph& graph, const Flow& flow) {
  std::set<int> found = {pool};
  const auto is_for_those = [&](const View& view) {
    return HasTokenRows(graph, view) && flow.Writer(view) &&
           graph.buffers[view.buffer].kind == Buffer::Kind::kTemporary &&
           std::ranges::all_of(flow.Readers(view), [&](int node) { return found.contains(node); });
  };
  std::set<int, std::greater<>> candidates = {flow.LastWriter(graph.nodes[pool].inputs[0])};
  for (const int index : candidates) {  // It adds only earlier ones, which come later here.
    if (index < 0 || IsHole(graph.nodes[index])) continue;
    const Node& node = graph.nodes[index];
    if (!CanRunOnPooledRows(graph, node) || !std::ranges::all_of(node.outputs, is_for_those)) {
      continue;
    }
    found.insert(index);
    for (const View& input : node.inputs) candidates.insert(flow.LastWriter(input));
  }
  found.erase(pool);
  return found;
}

// What stands for `pool` and the nodes that it moves in front of. Those are left as holes.
std::vector<Node> PoolBefore(const std::set<int>& moved, Node pool, Graph& graph) {
  std::vector<Node> nodes;
  std::map<int, int> pooled;  // From a buffer of tokens to that of their sequences.
  const auto add_pooled = [&](int buffer) {
    const Buffer& rows = graph.buffers[buffer];
    const Dims shape = {{1, Axis::kSequences}, {rows.elements.count}};
    View made = graph.AddBuffer(Buffer::Kind::kTemporary, rows.dtype, shape);
    pooled[buffer] = made.buffer;
    return made;
  };
  const auto redirect = [&](View& view) {
    if (HasTokenRows(graph, view)) view.buffer = pooled.at(view.buffer);
    for (Dim& dim : view.shape) dim.axis = dim.open() ? Axis::kSequences : Axis::kFixed;
  };

  std::vector<Node> rest;
  for (const int index : moved) {
    Node& node = rest.emplace_back(std::exchange(graph.nodes[index], {}));
    for (const View& input : node.inputs) {
      if (!HasTokenRows(graph, input) || pooled.contains(input.buffer)) continue;
      Node& early = nodes.emplace_back(pool);
      early.outputs = {add_pooled(input.buffer)};
      const Dims shape = {{1, Axis::kTokens}, early.outputs[0].shape[1]};
      early.inputs = {View::Dense(input.buffer, input.dtype, shape)};
    }
    for (const View& output : node.outputs) add_pooled(output.buffer);
    std::ranges::for_each(node.inputs, redirect);
    std::ranges::for_each(node.outputs, redirect);
  }
  redirect(pool.inputs[0]);
  std::ranges::move(rest, std::back_inserter(nodes));
  nodes.push_back(std::move(pool));
  return nodes;
}

}  // namespace

Graph PoolEarly(Graph graph) {
  const Flow flow(graph);
  std::map<int, std::vector<Node>> replacements;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (!PoolsOneRow(graph.nodes[i])) continue;
    const std::set<int> moved = NeededOnlyBy(i, graph, flow);
    const auto is_linear = [&](int index) { return graph.nodes[index].Is("linear"); };
    if (std::ranges::none_of(moved, is_linear)) continue;
    replacements[i] = PoolBefore(moved, std::exchange(graph.nodes[i], {}), graph);
  }

  std::vector<Node> nodes;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (replacements.contains(i)) std::ranges::move(replacements[i], std::back_inserter(nodes));
    if (!IsHole(graph.nodes[i])) nodes.push_back(std::move(graph.nodes[i]));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace ballast
