// Ops that read where their indices say. An index out of range is reported with the node's origin.
#include <algorithm>
#include <array>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

// Of a table, it reads only as much as it writes.
Work CostOfIndexing(const Node& node, const BatchShape& shape) {
  return Touching(node.outputs[0], shape, /*times=*/2);
}

absl::Status InferGather(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View table, builder.ReadMatrix("weight"));
  BALLAST_ASSIGN_OR_RETURN(const View indices, builder.ReadIndices("indices"));
  Dims shape = indices.shape;
  shape.push_back(table.shape.back());
  BALLAST_ASSIGN_OR_RETURN(const View rows, builder.NewFloats(DType::kF32, std::move(shape)));
  const std::string range =
      Cat("the ", table.rows().count, " rows of weight ", builder.QuotedWeight(table));
  builder.Add("gather", {table, builder.Dense(indices)}, {rows}, {{"range", range}});
  return builder.Yield({rows});
}

kernels::Op BindGather(const Node& node, const Placement& place) {
  return kernels::Gather{.table = place.matrix(node.inputs[0]),
                         .indices = place.in(node.inputs[1]),
                         .count = place.size(node.inputs[1].elements()),
                         .out = place.out(node.outputs[0]),
                         .fault = place.fault,
                         .tag = node.origin};
}

// `x` and `indices` have the result's shape, and `x` stays at index 0 of `axis` of `source`.
absl::Status Take(Builder& builder, const View& source, int axis, const View& x,
                  const View& indices) {
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewValue(x.dtype, x.shape));
  builder.Add("take_along", {x, indices}, {result},
              {{"axis_size", source.shape[axis].count},
               {"axis_stride", source.strides[axis]},
               {"range", Cat("axis ", axis, " of ", source.ToString())}});
  return builder.Yield({result});
}

absl::Status InferIndexSelect(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View source, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(View indices, builder.ReadIndices("indices"));
  BALLAST_ASSIGN_OR_RETURN(const int axis,
                           builder.FixedAxis(source, builder.settings().Whole("axis")));
  View x = source;
  x.shape.insert(x.shape.erase(x.shape.begin() + axis), indices.shape.begin(), indices.shape.end());
  x.strides.insert(x.strides.erase(x.strides.begin() + axis), indices.rank(), 0);
  indices.strides.insert(indices.strides.begin(), axis, 0);
  indices.strides.resize(x.rank());
  indices.shape = x.shape;
  return Take(builder, source, axis, x, indices);
}

absl::Status InferTakeAlong(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View source, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const View indices, builder.ReadIndices("indices"));
  BALLAST_ASSIGN_OR_RETURN(const int axis,
                           builder.FixedAxis(source, builder.settings().Whole("axis")));
  const View first = source.Sliced(axis, 0, 1);
  const std::optional<Dims> shape = Broadcast(first.shape, indices.shape);
  if (!shape || indices.rank() != source.rank()) {
    return InvalidArgument("x is ", source.ToString(), " and indices is ", indices.ToString(),
                           ", which must have one rank, and broadcast but for axis ", axis);
  }
  return Take(builder, source, axis, first.Expanded(*shape), indices.Expanded(*shape));
}

kernels::Op BindTake(const Node& node, const Placement& place) {
  const View& out = node.outputs[0];
  const std::vector<int> order = out.MemoryOrder();
  kernels::Take take = {.rank = std::max(out.rank(), 1),
                        .shape = {1},
                        .x = place.strided(node.inputs[0].Permuted(order)),
                        .axis_stride = node.attributes.Whole("axis_stride"),
                        .axis_size = node.attributes.Whole("axis_size"),
                        .indices = place.strided(node.inputs[1].Permuted(order)),
                        .out = place.out(out),
                        .fault = place.fault,
                        .tag = node.origin};
  for (int i = 0; i < out.rank(); ++i) take.shape[i] = place.size(out.shape[order[i]]);
  return take;
}

BatchRule BatchOfSpread(const Node& /*node*/) {
  return {.cut = Cut::kAnywhere, .reads_tables = true, .needs_final = 0};
}

// Padding belongs to no sequence, and gets zeros.
kernels::Op BindSpread(const Node& node, const Placement& place) {
  const View& out = node.outputs[0];
  const View x = node.inputs[0].Permuted(out.MemoryOrder());
  kernels::Take take = {.rank = x.rank(),
                        .x = place.strided(x),
                        .axis_stride = x.strides[0],
                        .axis_size = place.shape.sequences,
                        .indices = {{place.tables.token_sequences, DType::kI32}, {1}},
                        .out = place.out(out)};
  for (int i = 1; i < x.rank(); ++i) take.shape[i] = x.shape[i].count;
  take.shape[0] = place.shape.tokens;
  take.x.strides[0] = 0;
  return take;
}

constexpr std::array kIndexOps = {
    OpDef{"gather", InferGather, BatchOfIndexing, CostOfIndexing, BindGather},
    OpDef{"index_select", InferIndexSelect, BatchOfIndexing, CostOfIndexing, BindTake},
    OpDef{"take_along", InferTakeAlong, BatchOfIndexing, CostOfIndexing, BindTake},
    OpDef{"spread", NoStatement, BatchOfSpread, CostOfIndexing, BindSpread}};

}  // namespace

std::span<const OpDef> IndexOps() { return kIndexOps; }

}  // namespace ballast
