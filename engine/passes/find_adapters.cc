// Clients write LoRA with ordinary ops. Once its matrices and its scale are out of the graph,
// programs that differ only in their adapters are one program.
#include <algorithm>

#include "engine/ops/map.h"
#include "engine/passes/adapters.h"
#include "engine/passes/flow.h"

namespace ballast {
namespace {

// The number by which an elementwise node multiplies its one input.
std::optional<float> SoleFactor(const Node& map) {
  const Instructions& code = CodeOf(map);
  if (map.inputs.size() != 1 || code.size() != 2 ||
      code[0].function != kernels::Function::kConstant ||
      code[1].function != kernels::Function::kMul || !IsFloat(code[1].dtype)) {
    return std::nullopt;
  }
  return code[0].integer ? static_cast<float>(code[0].whole) : static_cast<float>(code[0].real);
}

// Walks from the sum's operand back to x, over nodes whose results nothing else needs.
class UpdateWalk {
 public:
  UpdateWalk(const Graph& graph, const Flow& flow, View start)
      : graph_(graph), flow_(flow), value_(std::move(start)) {}

  // Steps over any factors, and then a Linear with a whole float matrix and no bias. Gives that.
  std::optional<View> PastLinear() {
    while (const std::optional<int> map = OnlyWriter("elementwise")) {
      const std::optional<float> factor = SoleFactor(graph_.nodes[*map]);
      if (!factor) return std::nullopt;
      scale_ *= *factor;
      Step(*map, 0);
    }
    const std::optional<int> linear = OnlyWriter("linear");
    if (!linear) return std::nullopt;
    const std::vector<View>& inputs = graph_.nodes[*linear].inputs;
    if (inputs[2].present() || !IsFloat(inputs[0].dtype) || inputs[0].rank() != 2 ||
        graph_.buffers[inputs[0].buffer].kind != Buffer::Kind::kWeight ||
        inputs[0].shape[0].count != value_.columns()) {
      return std::nullopt;
    }
    Step(*linear, 1);
    return inputs[0];
  }

  const View& value() const { return value_; }
  float scale() const { return scale_; }
  const std::vector<int>& nodes() const { return nodes_; }

 private:
  std::optional<int> OnlyWriter(std::string_view op) const {
    const bool is_private = graph_.buffers[value_.buffer].kind == Buffer::Kind::kTemporary &&
                            flow_.Readers(value_).size() == 1;
    return is_private && value_.rank() > 0 ? flow_.WriterOfWhole(value_, op) : std::nullopt;
  }

  void Step(int node, int input) {
    nodes_.push_back(node);
    value_ = graph_.nodes[node].inputs[input];
  }

  const Graph& graph_;
  const Flow& flow_;
  View value_;
  float scale_ = 1;
  std::vector<int> nodes_;
};

// Floats, with one row for each token or for each sequence.
bool HasOpenRows(const Graph& graph, const View& view) {
  return view.rank() > 1 && IsFloat(view.dtype) && graph.IsWhole(view) && view.rows().open() &&
         view.rows().count == 1 && view.columns() > 0;
}

// Makes the sum at `index` a low_rank node, if its operand `side` is an update.
bool ReplaceSum(Graph& graph, const Flow& flow, int index, int side) {
  Node& sum = graph.nodes[index];
  const View y = sum.inputs[1 - side];
  UpdateWalk walk(graph, flow, sum.inputs[side]);
  const std::optional<View> b = walk.PastLinear();
  const std::optional<View> a = b ? walk.PastLinear() : std::nullopt;
  const View& x = walk.value();
  if (!b || !a || a->dtype != b->dtype || b->columns() == 0 ||
      b->columns() > kernels::kMaxAdapterRank || !HasOpenRows(graph, x) || !HasOpenRows(graph, y) ||
      !HasOpenRows(graph, sum.outputs[0]) || x.columns() % kernels::kAdapterColumnGranule != 0) {
    return false;
  }
  const int64_t entry = std::ssize(graph.adapters);
  graph.adapters.push_back(
      {graph.buffers[a->buffer].weight, graph.buffers[b->buffer].weight, walk.scale()});
  sum.op = FindOp("low_rank");
  sum.inputs = {x, y};
  sum.attributes = {{"entry", entry}, {"first_row", int64_t{0}}};
  for (const int node : walk.nodes()) graph.nodes[node] = {};
  return true;
}

}  // namespace

Graph FindAdapters(Graph graph) {
  const Flow flow(graph);
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (SoleFunction(graph.nodes[i]) != kernels::Function::kAdd) continue;
    if (!ReplaceSum(graph, flow, i, 1)) ReplaceSum(graph, flow, i, 0);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
