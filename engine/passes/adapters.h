// The passes for low-rank adapters (LoRA).
#pragma once

#include "engine/graph/graph.h"

namespace ballast {

// Each y + linear(linear(x, a), b) * scale becomes a low_rank node, and an entry of
// Graph::adapters. It comes before SplitLinears().
Graph FindAdapters(Graph graph);

// linear... low_rank... [add or gate]: Linears of one x, with their updates and what those feed. It
// comes before FuseLinears().
Graph FuseAdapters(Graph graph);

}  // namespace ballast
