// The ops that read a weight in its own format.
#include "engine/program/checker.h"

namespace ballast {

absl::Status Lower(const ops::Linear& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  BALLAST_ASSIGN_OR_RETURN(const Checker::Weight weight, checker.ReadWeight(op.weight));
  if (x.shape.back() != weight.type.columns()) {
    return InvalidArgument("x is ", x.ToString(), " and so has ", x.shape.back(),
                           " columns, but weight ", Quote(op.weight), " is ",
                           weight.type.ToString(), " and needs ", weight.type.columns());
  }

  int64_t first_row = 0;
  int64_t n = weight.type.rows();
  if (op.index) {
    const Shape& stack = weight.type.shape();
    if (stack.size() != 3 || *op.index < 0 || *op.index >= stack[0]) {
      return InvalidArgument("index ", *op.index, " picks no matrix of weight ", Quote(op.weight),
                             ", which is ", weight.type.ToString(),
                             stack.size() == 3 ? "" : " and not 3-D");
    }
    n = stack[1];
    first_row = *op.index * n;
  }
  BALLAST_ASSIGN_OR_RETURN(const Value bias, checker.ReadOptionalVector(op.bias, "bias", n));

  Shape shape = x.shape;
  shape.back() = n;
  BALLAST_ASSIGN_OR_RETURN(const Value y, checker.FloatResult(x.dtype, std::move(shape)));
  checker.Emit(weight.type.dtype(), y, [=, index = weight.index](const Frame& frame) {
    return kernels::Linear{.x = frame.in(x),
                           .weight = frame.weights[index],
                           .m = frame.rows(x),
                           .first_row = first_row,
                           .n = n,
                           .bias = frame.in(bias),
                           .y = frame.out(y)};
  });
  return absl::OkStatus();
}

absl::Status Lower(const ops::Gather& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Checker::Weight weight, checker.ReadWeight(op.weight));
  BALLAST_ASSIGN_OR_RETURN(const Value indices, checker.Read(op.indices, "indices"));
  if (!IsIndex(indices.dtype)) {
    return InvalidArgument("indices is ", indices.ToString(), ", and must be i32 or i64");
  }
  // Pooling part of a sequence gives a provisional row, which must not be judged as an index.
  if (indices.open_axis() == kSequencesAxis) checker.LimitCut(Cut::kBetweenSequences);

  Shape shape = indices.shape;
  shape.push_back(weight.type.columns());
  BALLAST_ASSIGN_OR_RETURN(const Value rows, checker.FloatResult(DType::kF32, std::move(shape)));
  checker.Emit(weight.type.dtype(), rows,
               [=, index = weight.index, tag = checker.op_index()](const Frame& frame) {
                 return kernels::Gather{.table = frame.weights[index],
                                        .indices = frame.in(indices),
                                        .count = frame.elements(indices),
                                        .out = frame.out(rows),
                                        .fault = frame.fault,
                                        .tag = tag};
               });
  return absl::OkStatus();
}

}  // namespace ballast
