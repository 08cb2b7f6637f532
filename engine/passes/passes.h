// From a program to the graph that runs. Each pass finds its work by data flow, never by position,
// and changes results by rounding at most.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/graph/graph.h"
#include "engine/graph/program.h"

namespace ballast {

// What a graph depends on, besides its program.
struct Signature {
  std::span<const TensorType> weights;  // Of each of program.weights().
  std::span<const int64_t> sizes;       // Each of program.sizes().
  BatchShape request;                   // Used only if the program's axes cannot stay open.
};

// An error names the op and the shapes.
absl::StatusOr<Graph> Check(const Program& program, const Signature& signature);

// Checks it at example sizes. A dimension that depends on the request is given as open.
absl::StatusOr<std::vector<NamedValueType>> DescribeOutputs(const Program& program,
                                                            std::span<const TensorType> weights);

// Drops copies that change nothing, and nodes that repeat an earlier one.
Graph MergeRepeats(Graph graph);

// Drops nodes that no output and no cache depends on.
Graph DropDead(Graph graph);

// A Linear whose result is read only in bands of columns becomes a Linear for each band.
Graph SplitLinears(Graph graph);

// Where only one row of each sequence is pooled, the row-wise nodes before that run on those rows.
Graph PoolEarly(Graph graph);

// Moves cheap nodes that depend on weights and literals alone to the front, where they need not run
// for each batch. Their results take at most `most_bytes`.
Graph FoldConstants(Graph graph, int64_t most_bytes);

// [[norm] linear] top_k softmax, or with the softmax first: a mixture's choice of experts.
Graph FuseRouters(Graph graph);

// [norm] linear... [add [layer norm] or gate]: Linears of one x, with what feeds them and what they
// feed.
Graph FuseLinears(Graph graph);

// [[[norm] rope] [norm] rope] append [attention]: the queries' and the keys' rotations, the KV
// append, and the attention over that cache.
Graph FuseAttention(Graph graph);

// A chain of elementwise nodes becomes one.
Graph FuseMaps(Graph graph);

// routed [routed] elementwise routed [add]: a mixture's experts, and the residual.
Graph FuseExperts(Graph graph);

// The passes after Check(), in the order above. Programs are merged between the two. Without
// `will_fuse`, each op keeps its own kernels.
Graph Simplify(Graph graph, bool will_fuse, int64_t most_constant_bytes);
Graph Fuse(Graph graph);

}  // namespace ballast
