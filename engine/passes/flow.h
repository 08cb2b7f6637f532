// Which nodes write and read each buffer of a graph, and the edits that passes share.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"

namespace ballast {

// Of the graph as it was when this was made. Nodes go by their indices. To read or write a window
// is to read or write its whole, and a window itself has no writer.
class Flow {
 public:
  explicit Flow(const Graph& graph);

  // The one node that writes all of the view's buffer, unless that node is folded.
  std::optional<int> Writer(const View& view) const;
  // Likewise, if it is such an op, and `view` is all of what it writes.
  std::optional<int> WriterOfWhole(const View& view, std::string_view op) const;
  // The last node that writes to its buffer, or for a window to the whole, or -1.
  int LastWriter(const View& view) const;
  // In order, once for each input that is a view of its buffer.
  const std::vector<int>& Readers(const View& view) const { return readers_[view.buffer]; }

  // Whether a fused kernel that has exactly these reads of it may leave it unwritten.
  bool IsInnerFloat(const View& view, std::span<const int> readers) const;
  // The same, for a kernel that needs it to be F32.
  bool IsInner(const View& view, std::span<const int> readers) const;

 private:
  const Graph& graph_;
  std::vector<std::vector<int>> writers_;
  std::vector<std::vector<int>> readers_;
};

// Replaces the members by one node, which stands at `place` and is filed under `lead`. Both are
// among the members. It leaves holes, so that indices stay valid until CloseHoles().
// Nodes for different parties stay apart.
void FuseNodes(Graph& graph, std::string_view op, std::span<const int> members, int lead,
               int place);

// Arranges for `join` to take the result of the last of `writers`, which are one or two nodes, as
// its last operand. False if it cannot.
bool PutLastResultLast(const Graph& graph, Node& join, std::span<int> writers);

inline bool IsHole(const Node& node) { return node.op == nullptr; }
Graph CloseHoles(Graph graph);

}  // namespace ballast
