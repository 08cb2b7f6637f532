#include <algorithm>

#include "engine/passes/passes.h"

namespace ballast {
namespace {

// The outputs at the axes' examples, or with `larger` at twice those where that is allowed.
absl::StatusOr<std::vector<View>> OutputsAt(const Program& program,
                                            std::span<const TensorType> weights, bool larger) {
  constexpr int64_t kSequences = 60;  // These have many divisors, for the sake of reshapes.
  constexpr int64_t kTokens = 5040;
  const int64_t factor = larger ? 2 : 1;
  std::vector<std::optional<int64_t>> axes;
  for (const SizeRule& rule : program.sizes()) {
    const bool grows = larger && rule.example > 0 && rule.example < TensorType::kMaxElements;
    axes.emplace_back(grows ? std::min(2 * rule.example, rule.most) : rule.example);
  }
  BALLAST_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, ComputeSizes(program.sizes(), axes));
  const BatchShape request = {.tokens = factor * kTokens, .sequences = factor * kSequences};
  BALLAST_ASSIGN_OR_RETURN(Graph graph, Check(program, {weights, sizes, request}));
  return std::move(graph.outputs);
}

}  // namespace

absl::StatusOr<std::vector<NamedValueType>> DescribeOutputs(const Program& program,
                                                            std::span<const TensorType> weights) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<View> outputs, OutputsAt(program, weights, false));
  const std::vector<View> larger = OutputsAt(program, weights, true).value_or(outputs);
  std::vector<NamedValueType> described;
  for (size_t i = 0; i < outputs.size(); ++i) {
    ValueType& type =
        described.emplace_back(NamedValueType{program.outputs()[i], {outputs[i].dtype}}).type;
    for (int axis = 0; axis < outputs[i].rank(); ++axis) {
      const Dim dim = outputs[i].shape[axis];
      const bool varies = dim.open() || dim != larger[i].shape[axis];
      type.shape.push_back(dim == Dim{1, Axis::kSequences} ? kSequencesAxis
                           : varies                        ? kTokensAxis
                                                           : dim.count);
    }
  }
  return described;
}

}  // namespace ballast
