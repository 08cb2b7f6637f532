// Some models keep q, k and v, or the gate and its partner, in one matrix, and slice the product.
// As separate Linears they need no copies, and reach the same fused kernels as other models' do.
#include <algorithm>

#include "engine/passes/flow.h"
#include "engine/passes/passes.h"
#include "kernels/ops.h"

namespace ballast {
namespace {

struct Band {
  int64_t first = 0;
  int64_t end = 0;
};

// The columns that `view` reads of rows of `width`, if it reads the same ones of each row.
std::optional<Band> BandOf(const View& view, int64_t width) {
  Band band = {view.offset % width, view.offset % width + 1};
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] % width == 0) continue;
    if (view.shape[axis].open()) return std::nullopt;
    band.end += (view.shape[axis].count - 1) * view.strides[axis];
  }
  if (band.end > width || view.elements().count == 0) return std::nullopt;
  return band;
}

// The inputs, of any node, that read `y`.
std::vector<View*> ReadsOf(Graph& graph, const Flow& flow, const View& y) {
  std::vector<int> readers = flow.Readers(y);
  readers.erase(std::unique(readers.begin(), readers.end()), readers.end());
  std::vector<View*> reads;
  for (const int reader : readers) {
    for (View& input : graph.nodes[reader].inputs) {
      if (input.buffer == y.buffer) reads.push_back(&input);
    }
  }
  return reads;
}

// In order, with those that overlap joined. Empty if some read is not a band.
std::vector<Band> BandsOf(std::span<View* const> reads, int64_t width) {
  std::vector<Band> all;
  for (const View* read : reads) {
    const std::optional<Band> band = BandOf(*read, width);
    if (!band) return {};
    all.push_back(*band);
  }
  std::ranges::sort(all, {}, &Band::first);
  std::vector<Band> joined;
  for (const Band& band : all) {
    if (joined.empty() || band.first >= joined.back().end) joined.push_back(band);
    joined.back().end = std::max(joined.back().end, band.end);
  }
  return joined;
}

// Whole tiles of the weight, and a part of the bias that starts on a boundary.
bool IsWorthSplitting(const Node& linear, std::span<const Band> bands) {
  constexpr size_t kMostBands = 3;  // As many as one launch takes.
  constexpr int64_t kGranule = 16;
  const View& bias = linear.inputs[2];
  return bands.size() > 1 && bands.size() <= kMostBands &&
         std::ranges::all_of(bands, [&](Band band) {
           return band.first % kGranule == 0 &&
                  (!bias.present() || ByteSize(bias.dtype, band.first) % kernels::kAlignment == 0);
         });
}

// Makes a Linear, or its low-rank update, compute one band alone.
Node NodeOfBand(Graph& graph, Node node, Band band) {
  View& y = node.outputs[0];
  y.shape.back() = {band.end - band.first};
  y = graph.AddBuffer(Buffer::Kind::kTemporary, y.dtype, y.shape);
  node.attributes.Set("first_row", node.attributes.Whole("first_row") + band.first);
  if (node.Is("linear") && node.inputs[2].present()) {
    node.inputs[2] = node.inputs[2].Sliced(0, band.first, y.columns());
  }
  return node;
}

// Points the reads of a band of `whole` at `part`. The bands before it have been done.
void RedirectReads(std::span<View* const> reads, const View& whole, Band band, const View& part) {
  const int64_t width = whole.columns();
  for (View* read : reads) {
    const int64_t column = read->offset % width;
    if (read->buffer != whole.buffer || column >= band.end) continue;
    read->buffer = part.buffer;
    read->offset = read->offset / width * part.columns() + column - band.first;
    for (int64_t& stride : read->strides) {
      if (stride % width == 0) stride = stride / width * part.columns();
    }
  }
}

// A Linear, and the updates of its x that its result goes through. Empty if one is an output.
std::vector<int> LinearAndUpdates(const Graph& graph, const Flow& flow, int linear) {
  for (std::vector<int> chain = {linear};;) {
    const View& y = graph.nodes[chain.back()].outputs[0];
    if (graph.buffers[y.buffer].kind != Buffer::Kind::kTemporary) return {};
    const std::vector<int>& readers = flow.Readers(y);
    if (readers.size() != 1 || !graph.nodes[readers[0]].Is("low_rank") ||
        graph.nodes[readers[0]].inputs != std::vector{graph.nodes[linear].inputs[1], y}) {
      return chain;
    }
    chain.push_back(readers[0]);
  }
}

// Appends what stands for the Linear at `index` to `nodes`, unless it is better left whole.
bool SplitLinear(Graph& graph, const Flow& flow, int index, std::vector<Node>& nodes) {
  const std::vector<int> chain = LinearAndUpdates(graph, flow, index);
  if (chain.empty()) return false;
  const View whole = graph.nodes[chain.back()].outputs[0];
  const std::vector<View*> reads = ReadsOf(graph, flow, whole);
  const std::vector<Band> bands = BandsOf(reads, whole.columns());
  if (!IsWorthSplitting(graph.nodes[index], bands)) return false;
  for (const Band band : bands) {
    for (const int member : chain) {
      Node node = NodeOfBand(graph, graph.nodes[member], band);
      if (member != index) node.inputs[1] = nodes.back().outputs[0];
      nodes.push_back(std::move(node));
    }
    RedirectReads(reads, whole, band, nodes.back().outputs[0]);
  }
  for (const int member : chain) graph.nodes[member] = {};
  return true;
}

}  // namespace

Graph SplitLinears(Graph graph) {
  const Flow flow(graph);
  std::vector<Node> nodes;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    Node& node = graph.nodes[i];
    if (IsHole(node)) continue;
    const bool multiplies = node.Is("linear") && node.outputs[0].elements().count > 0;
    if (!multiplies || !SplitLinear(graph, flow, i, nodes)) nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace ballast
