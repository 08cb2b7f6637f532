#include "engine/program/program.h"

#include <algorithm>
#include <set>

namespace ballast {
namespace {

// Collects the weights that ops name.
class WeightFinder {
 public:
  void operator()(const ops::Linear& op) { Add(op.x, WeightName{op.weight}, op.bias); }
  void operator()(const ops::Attention& op) { Add(op.q, op.k, op.v, op.mask); }
  void operator()(const ops::Elementwise& op) { Add(op.a, op.b); }
  void operator()(const ops::Normalize& op) { Add(op.x, op.weight, op.bias, op.mean, op.variance); }
  void operator()(const ops::Rope& op) { Add(op.x, op.positions, op.factors); }
  void operator()(const ops::Gather& op) { Add(WeightName{op.weight}, op.indices); }
  void operator()(const ops::Concat& op) {
    for (const Operand& part : op.parts) Add(part);
  }
  void operator()(const ops::Positions& /*op*/) {}
  void operator()(const auto& one_operand_op) { Add(one_operand_op.x); }

  std::vector<std::string> names() const { return {names_.begin(), names_.end()}; }

 private:
  void Add(const Operand& operand, const auto&... more) {
    if (const auto* weight = std::get_if<WeightName>(&operand)) names_.insert(weight->name);
    (Add(more), ...);
  }

  std::set<std::string> names_;
};

// In units of the memory that one checked step takes.
int64_t SizeOf(const Op& op) {
  if (const auto* concat = std::get_if<ops::Concat>(&op.kind)) return std::ssize(concat->parts);
  const auto* attention = std::get_if<ops::Attention>(&op.kind);
  return attention != nullptr ? 2 + std::ssize(attention->key_lengths) / 64 : 1;
}

}  // namespace

std::string ValueType::ToString() const {
  std::string text = Cat(Info(dtype).name, "[");
  for (int axis = 0; axis < rank(); ++axis) {
    if (axis > 0) text += ',';
    if (axis == 0 && shape[0] == kTokensAxis) {
      text += "tokens";
    } else if (axis == 0 && shape[0] == kSequencesAxis) {
      text += "sequences";
    } else {
      text += Cat(shape[axis]);
    }
  }
  return text + "]";
}

std::vector<std::string_view> ops::Names() {
  return []<class... Kinds>(const std::variant<Kinds...>&) {
    return std::vector<std::string_view>{Kinds::kName...};
  }(Any{});
}

Program::Program(std::string id, std::vector<NamedValueType> inputs, std::vector<Op> ops,
                 std::vector<std::string> outputs)
    : id_(std::move(id)),
      inputs_(std::move(inputs)),
      ops_(std::move(ops)),
      outputs_(std::move(outputs)) {
  WeightFinder finder;
  int64_t size = 0;
  for (const Op& op : ops_) {
    std::visit(finder, op.kind);
    size += SizeOf(op);
  }
  cost_ += size / 1024;
  weights_ = finder.names();
}

int Program::WeightIndex(const std::string& name) const {
  return static_cast<int>(std::ranges::lower_bound(weights_, name) - weights_.begin());
}

}  // namespace ballast
