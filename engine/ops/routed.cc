// The Linear whose tokens choose their matrices. An index out of range is reported with the node's
// origin.
#include "engine/ops/routed.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

// What there is to choose from.
struct MatrixSet {
  std::vector<View> weights;
  bool separate = false;
  int64_t count = 0;
  int64_t n = 0;  // The most that one has.
  int64_t k = 0;
};

absl::StatusOr<MatrixSet> ReadMatrixSet(Builder& builder) {
  MatrixSet set;
  BALLAST_ASSIGN_OR_RETURN(set.weights, builder.ReadMatrices("weights"));
  const auto described = [&](const View& weight) {
    return Cat("weight ", builder.QuotedWeight(weight), " is ", weight.ToString());
  };
  const View& first = set.weights.front();
  set.separate = set.weights.size() > 1 || first.rank() != 3;
  set.count = set.separate ? std::ssize(set.weights) : first.shape[0].count;
  for (const View& weight : set.weights) {
    if (set.separate && weight.rank() != 2) {
      return InvalidArgument(described(weight), ", and it takes one 3-D weight, or 2-D ones");
    }
    if (weight.dtype != first.dtype || (weight.shape != first.shape && !IsFloat(weight.dtype))) {
      return InvalidArgument(described(first), " and ", described(weight),
                             ": they need one dtype, and if quantized, one shape");
    }
    set.n = std::max(set.n, weight.shape.end()[-2].count);
    set.k = std::max(set.k, weight.columns());
  }
  if (set.count >= 1 && set.count <= kernels::kMaxRoutedMatrices) return set;
  return InvalidArgument("it has ", set.count, " matrices, and takes from 1 to ",
                         kernels::kMaxRoutedMatrices);
}

absl::StatusOr<View> ReadChoices(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View indices, builder.ReadIndices("indices"));
  if (indices.rank() > 0) BALLAST_RETURN_IF_ERROR(builder.FixedAxis(indices, -1).status());
  if (indices.rank() == 0 || indices.columns() < 1 || indices.columns() > kernels::kMaxChoices) {
    return InvalidArgument("indices is ", indices.ToString(), ", and needs a last axis of 1 to ",
                           kernels::kMaxChoices, " choices");
  }
  return builder.Dense(indices);
}

absl::StatusOr<View> ReadOptionalFloats(Builder& builder, std::string_view role,
                                        const Dims& shape) {
  if (builder.Find(role) == nullptr) return View{};
  BALLAST_ASSIGN_OR_RETURN(const View value, builder.ReadFloats(role));
  if (value.shape == shape) return builder.Dense(value);
  return InvalidArgument(role, " is ", value.ToString(), ", and must have shape ", ToString(shape));
}

absl::Status InferRoutedLinear(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const MatrixSet set, ReadMatrixSet(builder));
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  BALLAST_ASSIGN_OR_RETURN(const View indices, ReadChoices(builder));
  const auto rows_of = [&](int64_t columns, bool by_choice) {
    Dims shape(indices.shape.begin(), indices.shape.end() - (by_choice ? 0 : 1));
    shape.push_back({columns});
    return shape;
  };
  if (x.shape != rows_of(set.k, false) && x.shape != rows_of(set.k, true)) {
    return InvalidArgument("x is ", x.ToString(), ", and with indices ", indices.ToString(),
                           " and matrices of ", set.k, " columns it must have shape ",
                           ToString(rows_of(set.k, false)), " or ", ToString(rows_of(set.k, true)));
  }
  BALLAST_ASSIGN_OR_RETURN(const View bias,
                           ReadOptionalFloats(builder, "bias", {{set.count}, {set.n}}));
  BALLAST_ASSIGN_OR_RETURN(const View scales, ReadOptionalFloats(builder, "scales", indices.shape));
  BALLAST_ASSIGN_OR_RETURN(const View y,
                           builder.NewFloats(x.dtype, rows_of(set.n, !scales.present())));

  const View& first = set.weights.front();
  Attributes attributes = {
      {"matrices", set.count},
      {"range", Cat("the ", set.count, " matrices ", set.separate ? "that start with" : "of",
                    " weight ", builder.QuotedWeight(first))}};
  View table;
  if (set.separate) {
    constexpr int64_t kEntryWords = sizeof(kernels::Matrix) / sizeof(int64_t);
    table = builder.UnfilledLiteral(DType::kI64, set.count * kEntryWords);
    std::vector<int64_t> buffers;
    for (const View& weight : set.weights) buffers.push_back(weight.buffer);
    attributes.Set("weights", std::move(buffers));
  }
  builder.Add("routed_linear", {first, indices, x, bias, scales, table}, {y},
              std::move(attributes));
  return builder.Yield({y});
}

Work CostOfRoutedLinear(const Node& node, const BatchShape& shape) {
  const double work = ValuesOf(node.inputs[kRoutedIndices], shape) *
                      static_cast<double>(node.outputs[0].columns()) *
                      static_cast<double>(node.inputs[kRoutedX].columns());
  return node.inputs[kRoutedWeight].dtype == DType::kF32 ? Work{.plain = work}
                                                         : Work{.matrix = work};
}

kernels::Op BindRoutedLinear(const Node& node, const Placement& place) {
  const View& indices = node.inputs[kRoutedIndices];
  const View& x = node.inputs[kRoutedX];
  const View& y = node.outputs[0];
  kernels::RoutedLinear op = {
      .x = place.in(x),
      .x_by_choice = x.rank() > indices.rank(),
      .indices = place.in(indices),
      .m = place.size(indices.rows()),
      .choices = static_cast<int>(indices.columns()),
      .weight = place.matrix(node.inputs[kRoutedWeight]),
      .table = static_cast<const kernels::Matrix*>(place.in(node.inputs[kRoutedTable]).data),
      .matrices = static_cast<int>(node.attributes.Whole("matrices")),
      .n = y.columns(),
      .bias = place.in(node.inputs[kRoutedBias]),
      .scales = place.in(node.inputs[kRoutedScales]),
      .y = place.out(y),
      .fault = place.fault,
      .tag = node.origin};
  if (op.table != nullptr) op.weight = {nullptr, op.weight.dtype, op.n, x.columns()};
  return op;
}

constexpr std::array kRoutedOps = {OpDef{"routed_linear", InferRoutedLinear, BatchOfIndexing,
                                         CostOfRoutedLinear, BindRoutedLinear}};

}  // namespace

void FillMatrixTables(std::span<const PlacedWeight> weights, Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!node.Is("routed_linear") || !node.attributes.Has("weights")) continue;
    std::string& table = graph.buffers[node.inputs[kRoutedTable].buffer].literal;
    std::vector<int64_t> known;
    for (const int64_t buffer : node.attributes.List("weights")) {
      const PlacedWeight& weight = weights[graph.buffers[buffer].weight];
      table.append(reinterpret_cast<const char*>(&weight.matrix), sizeof(weight.matrix));
      // The padding is cleared, so that equal tables have equal bytes.
      const auto entry = table.end() - sizeof(weight.matrix);
      std::fill(entry + offsetof(kernels::Matrix, dtype) + sizeof(DType),
                entry + offsetof(kernels::Matrix, rows), 0);
      known.push_back(static_cast<int64_t>(weight.residency));
    }
    node.attributes.Set("weights", std::move(known));
  }
}

std::span<const OpDef> RoutedOps() { return kRoutedOps; }

}  // namespace ballast
