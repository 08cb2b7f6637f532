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

Node LinearOfBand(Graph& graph, Node linear, Band band, std::span<View* const> reads) {
  const View whole = linear.outputs[0];
  const int64_t width = whole.columns();
  const int64_t own_width = band.end - band.first;
  Dims shape = whole.shape;
  shape.back() = {own_width};
  linear.outputs[0] = graph.AddBuffer(Buffer::Kind::kTemporary, whole.dtype, std::move(shape));
  linear.attributes.Set("first_row", linear.attributes.Whole("first_row") + band.first);
  if (View& bias = linear.inputs[2]; bias.present()) bias = bias.Sliced(0, band.first, own_width);

  for (View* read : reads) {
    const int64_t column = read->offset % width;
    if (read->buffer != whole.buffer || column >= band.end) continue;
    read->buffer = linear.outputs[0].buffer;
    read->offset = read->offset / width * own_width + column - band.first;
    for (int64_t& stride : read->strides) {
      if (stride % width == 0) stride = stride / width * own_width;
    }
  }
  return linear;
}

}  // namespace

Graph SplitLinears(Graph graph) {
  const Flow flow(graph);
  std::vector<Node> nodes;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    Node node = std::move(graph.nodes[i]);
    std::vector<View*> reads;
    std::vector<Band> bands;
    if (node.Is("linear") && node.outputs[0].elements().count > 0 &&
        graph.buffers[node.outputs[0].buffer].kind == Buffer::Kind::kTemporary) {
      reads = ReadsOf(graph, flow, node.outputs[0]);
      bands = BandsOf(reads, node.outputs[0].columns());
    }
    if (bands.empty() || !IsWorthSplitting(node, bands)) {
      nodes.push_back(std::move(node));
      continue;
    }
    for (const Band band : bands) nodes.push_back(LinearOfBand(graph, node, band, reads));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace ballast
