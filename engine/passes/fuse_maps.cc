// A map takes in each map whose result only it reads, for as long as the kernel has room. Every
// instruction still rounds to its own dtype, as the separate ops would.
#include <algorithm>

#include "engine/ops/map.h"
#include "engine/passes/flow.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

// `source` has the shape of `written`. This gives what `read`, a view of the buffer of `written`,
// is to that buffer, if it takes every element: in any order of axes, any shape, or repeatedly.
std::optional<View> SeenThrough(const View& source, const View& written, const View& read) {
  std::vector<int> axes = read.MemoryOrder();
  std::erase_if(axes,
                [&](int axis) { return read.strides[axis] == 0 || read.shape[axis] == Dim{1}; });
  const View in_order = read.Permuted(axes);
  if (!in_order.IsDense() || in_order.elements() != written.elements()) return std::nullopt;

  std::vector<int> order = written.MemoryOrder();
  const std::optional<View> reshaped = source.Permuted(order).Reshaped(in_order.shape);
  if (!reshaped) return std::nullopt;
  View seen = {source.buffer, source.dtype, read.shape, std::vector<int64_t>(read.rank()),
               source.offset};
  for (size_t i = 0; i < axes.size(); ++i) seen.strides[axes[i]] = reshaped->strides[i];
  return seen;
}

// Collects a map's inputs, each once, and its instructions.
class Chain {
 public:
  // Appends `code`, whose input i is register registers[i] here. Returns its result's register.
  int Append(const Instructions& code, std::span<const int> registers) {
    const int first = static_cast<int>(code_.size());
    for (kernels::Instruction step : code) {
      for (uint8_t& operand : std::span(step.operands).first(kernels::Arity(step.function))) {
        operand = operand < kernels::kMaxMapInputs ? registers[operand] : operand + first;
      }
      code_.push_back(step);
    }
    return kernels::kMaxMapInputs + static_cast<int>(code_.size()) - 1;
  }

  int Input(const View& view) {
    const auto index = std::ranges::find(inputs_, view) - inputs_.begin();
    if (index == std::ssize(inputs_)) inputs_.push_back(view);
    return static_cast<int>(index);
  }

  bool fits() const {
    return std::ssize(inputs_) <= kernels::kMaxMapInputs &&
           std::ssize(code_) <= kernels::kMaxMapInstructions;
  }

  void MoveInto(Node& node) && {
    node.inputs = std::move(inputs_);
    node.attributes = MapCode(std::move(code_));
  }

 private:
  std::vector<View> inputs_;
  Instructions code_;
};

std::optional<Chain> Compose(const Node& producer, const Node& consumer, const View& read) {
  const View& written = producer.outputs[0];
  // An index is along the axes of its own node.
  if (CodeOf(producer).front().function == kernels::Function::kIndex) return std::nullopt;
  Chain chain;
  std::vector<int> registers;
  for (const View& input : producer.inputs) {
    const std::optional<View> seen = SeenThrough(input, written, read);
    if (!seen) return std::nullopt;
    registers.push_back(chain.Input(*seen));
  }
  const int result = chain.Append(CodeOf(producer), registers);

  registers.clear();
  for (const View& input : consumer.inputs) {
    if (input.buffer == written.buffer && input != read) return std::nullopt;
    registers.push_back(input == read ? result : chain.Input(input));
  }
  chain.Append(CodeOf(consumer), registers);
  return chain.fits() ? std::optional(std::move(chain)) : std::nullopt;
}

class MapFuser {
 public:
  explicit MapFuser(Graph& graph)
      : graph_(graph), flow_(graph), taken_by_(graph.nodes.size(), -1) {}

  // Returns whether the map at `index` took in another.
  bool TakeInOne(int index) {
    Node& consumer = graph_.nodes[index];
    for (const View& read : consumer.inputs) {
      const std::optional<int> writer = flow_.Writer(read);
      if (!writer || !graph_.nodes[*writer].Is("elementwise") || !IsOnlyFor(read, index)) continue;
      std::optional<Chain> chain = Compose(graph_.nodes[*writer], consumer, read);
      if (!chain) continue;
      std::move(*chain).MoveInto(consumer);
      graph_.nodes[*writer] = {};
      taken_by_[*writer] = index;
      return true;
    }
    return false;
  }

 private:
  bool IsOnlyFor(const View& view, int index) const {
    const auto is_part = [&](int reader) { return reader == index || taken_by_[reader] == index; };
    return graph_.buffers[view.buffer].kind == Buffer::Kind::kTemporary &&
           view.elements().count > 0 && std::ranges::all_of(flow_.Readers(view), is_part);
  }

  Graph& graph_;
  const Flow flow_;
  std::vector<int> taken_by_;
};

}  // namespace

Graph FuseMaps(Graph graph) {
  MapFuser fuser(graph);
  for (int i = static_cast<int>(graph.nodes.size()) - 1; i >= graph.folded; --i) {
    if (IsHole(graph.nodes[i]) || !graph.nodes[i].Is("elementwise")) continue;
    while (fuser.TakeInOne(i)) {
    }
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
