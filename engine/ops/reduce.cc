// Ops that sum up, or choose, along an axis.
#include "engine/ops/reduce.h"

#include <algorithm>
#include <array>
#include <set>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

// In the order of ballast.v1.Reduction and of ballast.v1.Pooling.
constexpr std::array kReductions = {kernels::Reduction::kSum, kernels::Reduction::kMean,
                                    kernels::Reduction::kMax, kernels::Reduction::kMin};
constexpr std::array kPoolings = {kernels::Pooling::kFirst, kernels::Pooling::kLast,
                                  kernels::Pooling::kMean, kernels::Pooling::kMax,
                                  kernels::Pooling::kSum};

// Axes [first, end) of a dense value, as the middle of three.
Attributes MiddleAxis(const View& x, int first, int end) {
  const auto fixed_volume = [&](int from, int to) {
    int64_t volume = 1;
    for (int axis = from; axis < to; ++axis)
      volume *= x.shape[axis].open() ? 1 : x.shape[axis].count;
    return volume;
  };
  return {{"length", fixed_volume(first, end)}, {"inner", fixed_volume(end, x.rank())}};
}

absl::StatusOr<std::set<int>> ReducedAxes(Builder& builder, const View& x) {
  std::vector<int64_t> asked = builder.settings().List("axes");
  if (asked.empty()) {
    for (int axis = 0; axis < x.rank(); ++axis) asked.push_back(axis);
  }
  std::set<int> axes;
  for (const int64_t each : asked) {
    BALLAST_ASSIGN_OR_RETURN(const int axis, builder.FixedAxis(x, each));
    if (!axes.insert(axis).second) return InvalidArgument("axis ", axis, " is named twice");
  }
  return axes;
}

absl::Status InferReduce(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const int64_t kind, builder.Choice("kind"));
  const kernels::Reduction reduction = kReductions.at(kind - 1);
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const std::set<int> axes, ReducedAxes(builder, x));

  // The reduced axes gather at the last of them.
  std::vector<int> order;
  Dims shape;
  int end = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!axes.contains(axis)) {
      order.push_back(axis);
      shape.push_back(x.shape[axis]);
      continue;
    }
    if (builder.settings().Whole("keep_axes") != 0) shape.push_back({1});
    if (axis != *axes.rbegin()) continue;
    order.insert(order.end(), axes.begin(), axes.end());
    end = static_cast<int>(order.size());
  }
  const View gathered = x.Permuted(order);
  Attributes attributes = MiddleAxis(gathered, end - static_cast<int>(axes.size()), end);
  attributes.Set("kind", kind);
  const bool sums = reduction == kernels::Reduction::kSum;
  const bool averages = reduction == kernels::Reduction::kMean;
  if (attributes.Whole("length") == 0 && !sums) {
    return InvalidArgument(x.ToString(), " has no values along those axes");
  }

  const DType dtype = IsFloat(x.dtype) ? x.dtype : averages ? DType::kF32 : DType::kI64;
  BALLAST_ASSIGN_OR_RETURN(const View result, IsFloat(dtype) ? builder.NewFloats(dtype, shape)
                                                             : builder.NewValue(dtype, shape));
  builder.Add("reduce", {builder.DenseAs(dtype, gathered)}, {result}, std::move(attributes));
  const bool keeps_dtype = !IsFloat(dtype) && !sums;
  return builder.Yield({keeps_dtype ? builder.DenseAs(x.dtype, result) : result});
}

kernels::Op BindReduce(const Node& node, const Placement& place) {
  const int64_t inner = node.attributes.Whole("inner");
  return kernels::Reduce{.reduction = kReductions.at(node.attributes.Whole("kind") - 1),
                         .x = place.in(node.inputs[0]),
                         .outer = place.size(node.outputs[0].elements()) / inner,
                         .length = node.attributes.Whole("length"),
                         .inner = inner,
                         .out = place.out(node.outputs[0])};
}

absl::Status InferCumsum(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const int axis, builder.FixedAxis(x, builder.settings().Whole("axis")));
  const DType dtype = IsFloat(x.dtype) ? x.dtype : DType::kI64;
  BALLAST_ASSIGN_OR_RETURN(const View result, IsFloat(dtype) ? builder.NewFloats(dtype, x.shape)
                                                             : builder.NewValue(dtype, x.shape));
  builder.Add("cumsum", {builder.DenseAs(dtype, x)}, {result}, MiddleAxis(x, axis, axis + 1));
  return builder.Yield({result});
}

kernels::Op BindCumsum(const Node& node, const Placement& place) {
  const int64_t length = node.attributes.Whole("length");
  const int64_t inner = node.attributes.Whole("inner");
  return kernels::CumulativeSum{.x = place.in(node.inputs[0]),
                                .outer = place.size(node.outputs[0].elements()) / (length * inner),
                                .length = length,
                                .inner = inner,
                                .out = place.out(node.outputs[0])};
}

absl::Status InferPool(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const int64_t kind, builder.Choice("kind"));
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadFloats("x"));
  if (!builder.has_tokens() || x.rank() == 0 || x.shape[0] != builder.tokens()) {
    return InvalidArgument("x is ", x.ToString(), ", and needs the tokens axis first");
  }
  Dims shape = x.shape;
  shape[0] = builder.sequences();
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, std::move(shape)));
  builder.Add("pool", {builder.Dense(x)}, {result}, {{"kind", kind}});
  return builder.Yield({result});
}

kernels::Pooling PoolingOf(const Node& node) {
  return kPoolings.at(node.attributes.Whole("kind") - 1);
}

// The last token of a sequence's last slice is the sequence's own, so its row is the one to stay.
BatchRule BatchOfPool(const Node& node) {
  const bool takes_last = PoolingOf(node) == kernels::Pooling::kLast;
  return {takes_last ? Cut::kAnywhere : Cut::kBetweenSequences, /*reads_tables=*/true};
}

kernels::Op BindPool(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  return kernels::Pool{.pooling = PoolingOf(node),
                       .x = place.in(x),
                       .starts = place.tables.query_starts,
                       .sequences = place.shape.sequences,
                       .columns = Volume(std::span(x.shape).subspan(1)).count,
                       .out = place.out(node.outputs[0]),
                       .is_picked = x.elements().axis == Axis::kSequences};
}

absl::StatusOr<View> ReadCandidates(Builder& builder, int64_t k) {
  BALLAST_ASSIGN_OR_RETURN(View x, builder.ReadRows("x"));
  if (x.columns() > std::numeric_limits<int32_t>::max()) {
    return InvalidArgument("x is ", x.ToString(), ", whose indices do not fit an i32");
  }
  if (k < 1 || k > std::min<int64_t>(x.columns(), kernels::kMaxTopK)) {
    return InvalidArgument("cannot pick ", k, " from each row of ", x.ToString(),
                           ": k is from 1 to the row's length, and at most ", kernels::kMaxTopK);
  }
  return x;
}

absl::Status InferArgmax(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, ReadCandidates(builder, 1));
  BALLAST_ASSIGN_OR_RETURN(const View indices,
                           builder.NewValue(DType::kI32, {x.shape.begin(), x.shape.end() - 1}));
  builder.Add("argmax", {x}, {indices});
  return builder.Yield({indices});
}

absl::Status InferTopK(Builder& builder) {
  const int64_t k = builder.settings().Whole("k");
  BALLAST_ASSIGN_OR_RETURN(const View x, ReadCandidates(builder, k));
  Dims shape = x.shape;
  shape.back() = {k};
  BALLAST_ASSIGN_OR_RETURN(const View values, builder.NewFloats(x.dtype, shape));
  BALLAST_ASSIGN_OR_RETURN(const View indices, builder.NewValue(DType::kI32, shape));
  builder.Add("top_k", {x}, {values, indices});
  return builder.Yield({values, indices});
}

kernels::Op BindSelection(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  const bool has_values = node.outputs.size() > 1;
  return kernels::TopK{.x = place.in(x),
                       .rows = place.size(x.rows()),
                       .columns = x.columns(),
                       .k = has_values ? static_cast<int>(node.outputs[0].columns()) : 1,
                       .values = has_values ? place.out(node.outputs[0]) : kernels::Out{},
                       .indices = static_cast<int32_t*>(place.out(node.outputs.back()).data)};
}

constexpr std::array kReduceOps = {OpDef{"reduce", InferReduce, RowByRow, OnePass, BindReduce},
                                   OpDef{"cumsum", InferCumsum, RowByRow, OnePass, BindCumsum},
                                   OpDef{"pool", InferPool, BatchOfPool, OnePass, BindPool},
                                   OpDef{"argmax", InferArgmax, RowByRow, OnePass, BindSelection},
                                   OpDef{"top_k", InferTopK, RowByRow, OnePass, BindSelection}};

}  // namespace

bool PoolsOneRow(const Node& node) {
  return node.Is("pool") && (PoolingOf(node) == kernels::Pooling::kFirst ||
                             PoolingOf(node) == kernels::Pooling::kLast);
}

std::span<const OpDef> ReduceOps() { return kReduceOps; }

}  // namespace ballast
