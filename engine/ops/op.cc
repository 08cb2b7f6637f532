#include "engine/ops/op.h"

#include <algorithm>
#include <map>

namespace ballast {
namespace {

const std::map<std::string_view, const OpDef*>& AllOps() {
  static const auto all = [] {
    std::map<std::string_view, const OpDef*> by_name;
    for (const auto family :
         {AttentionOps(), FusedOps(), IndexOps(), LowRankOps(), MapOps(), NormOps(), ProductOps(),
          ReduceOps(), RopeOps(), RoutedOps(), SampleOps(), ViewOps()}) {
      for (const OpDef& op : family) by_name.emplace(op.name, &op);
    }
    return by_name;
  }();
  return all;
}

}  // namespace

kernels::Strided Placement::strided(const View& view) const {
  kernels::Strided operand = {.array = in(view)};
  std::ranges::copy(view.strides, operand.strides.begin());
  return operand;
}

const OpDef* FindOp(std::string_view name) {
  const auto found = AllOps().find(name);
  return found == AllOps().end() ? nullptr : found->second;
}

std::vector<std::string_view> OpNames() {
  std::vector<std::string_view> names;
  for (const auto& [name, op] : AllOps()) {
    if (&op->infer != &NoStatement) names.push_back(name);
  }
  return names;
}

absl::Status NoStatement(Builder& /*builder*/) {
  return InvalidArgument("a program cannot name this op");
}

BatchRule RowByRow(const Node& /*node*/) { return {Cut::kAnywhere, /*reads_tables=*/false}; }

BatchRule BatchOfIndexing(const Node& /*node*/) {
  return {.cut = Cut::kAnywhere, .reads_tables = false, .needs_final = 1};
}

Work OnePass(const Node& node, const BatchShape& shape) {
  const double read = node.inputs.empty() ? 0 : Touching(node.inputs.front(), shape).plain;
  const double written = node.outputs.empty() ? 0 : Touching(node.outputs.front(), shape).plain;
  return {.plain = read + written};
}

double ValuesOf(const View& view, const BatchShape& shape) {
  const Dim elements = view.elements();
  return static_cast<double>(elements.count) * static_cast<double>(shape.Size(elements.axis));
}

Work Touching(const View& view, const BatchShape& shape, int times) {
  constexpr double kMultiplyAddsPerValue = 4;  // What reading or writing one takes, in time.
  return {.plain = kMultiplyAddsPerValue * times * ValuesOf(view, shape)};
}

}  // namespace ballast
