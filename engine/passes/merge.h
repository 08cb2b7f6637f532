// One graph for several programs. What they have in common runs once over all of their rows, and
// anything else over the rows of those that have it. Where the parties of a value and of its reader
// differ, the reader gets a window on the rows that it needs, or else a copy of them.
#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "engine/passes/outline.h"

namespace ballast {

struct MergedGraph {
  Graph graph;  // Not yet fused. Its inputs are each party's in turn, and so are its outputs.
  std::vector<kernels::Matrix> weights;
  std::vector<std::string_view> op_names;  // By the nodes' origins.
  std::vector<int> outlines;               // Which of them each party is.
  // For each party: which of its program's adapters goes into each entry of its sequences' rows.
  std::vector<std::map<int, int>> adapters;
};

// Requests for one program can be one party, unless it has an input without an open axis. Its
// outline then comes once for each.
MergedGraph Merge(std::span<const Outline* const> outlines);

// For a merged graph, after fusion. Where a value was copied only so that some parties could change
// their rows of it, they change those in place.
Graph ChangeInPlace(Graph graph);

}  // namespace ballast
