#include "engine/passes/flow.h"

#include <algorithm>
#include <utility>

#include "engine/ops/map.h"
#include "engine/ops/op.h"

namespace ballast {

Flow::Flow(const Graph& graph)
    : graph_(graph), writers_(graph.buffers.size()), readers_(graph.buffers.size()) {
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    for (const View& output : graph.nodes[i].outputs) {
      writers_[graph.Storage(output.buffer)].push_back(i);
    }
    for (const View& input : graph.nodes[i].inputs) {
      if (!input.present()) continue;
      readers_[input.buffer].push_back(i);
      if (const int whole = graph.Storage(input.buffer); whole != input.buffer) {
        readers_[whole].push_back(i);
      }
    }
  }
}

std::optional<int> Flow::Writer(const View& view) const {
  const std::vector<int>& writers = writers_[view.buffer];
  if (writers.size() != 1 || writers[0] < graph_.folded) return std::nullopt;
  return writers[0];
}

std::optional<int> Flow::WriterOfWhole(const View& view, std::string_view op) const {
  const std::optional<int> writer = Writer(view);
  if (!writer || IsHole(graph_.nodes[*writer]) || !graph_.nodes[*writer].Is(op))
    return std::nullopt;
  return graph_.IsWhole(view) ? writer : std::nullopt;
}

int Flow::LastWriter(const View& view) const {
  if (!view.present()) return -1;
  const std::vector<int>& writers = writers_[graph_.Storage(view.buffer)];
  return writers.empty() ? -1 : writers.back();
}

bool Flow::IsInnerFloat(const View& view, std::span<const int> readers) const {
  const Buffer& buffer = graph_.buffers[view.buffer];
  return buffer.kind == Buffer::Kind::kTemporary && IsFloat(buffer.dtype) &&
         buffer.elements.count > 0 && std::ranges::is_permutation(Readers(view), readers);
}

bool Flow::IsInner(const View& view, std::span<const int> readers) const {
  return graph_.buffers[view.buffer].dtype == DType::kF32 && IsInnerFloat(view, readers);
}

void FuseNodes(Graph& graph, std::string_view op, std::span<const int> members, int lead,
               int place) {
  const Node& first = graph.nodes[lead];
  const auto differs = [&](int index) { return graph.nodes[index].parties != first.parties; };
  if (std::ranges::any_of(members, differs)) return;
  Node fused = {FindOp(op), first.inputs, first.outputs, {}, first.origin, {}, first.parties};
  for (const int index : members) {
    const Node& member = fused.members.emplace_back(std::exchange(graph.nodes[index], {}));
    if (index == lead) continue;
    fused.inputs.insert(fused.inputs.end(), member.inputs.begin(), member.inputs.end());
    fused.outputs.insert(fused.outputs.end(), member.outputs.begin(), member.outputs.end());
  }
  graph.nodes[place] = std::move(fused);
}

bool PutLastResultLast(const Graph& graph, Node& join, std::span<int> writers) {
  if (join.inputs.back().buffer == graph.nodes[writers.back()].outputs[0].buffer) return true;
  if (writers.size() == 2) {
    std::swap(writers[0], writers[1]);
    return true;
  }
  if (SoleFunction(join) != kernels::Function::kAdd) return false;
  std::swap(join.inputs[0], join.inputs[1]);
  return true;
}

Graph CloseHoles(Graph graph) {
  std::erase_if(graph.nodes, IsHole);
  return graph;
}

}  // namespace ballast
