// The ops that work along a row: normalization, softmax, rotation and selection.
#include <cmath>

#include "engine/program/checker.h"

namespace ballast {
namespace {

using NormalizeKind = ops::Normalize::Kind;

absl::Status LowerBatchNormalize(const ops::Normalize& op, float epsilon, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadFloats(op.x, "x"));
  if (x.rank() < 2) {
    return InvalidArgument("x is ", x.ToString(), ", and must be [batch, channels, ...]");
  }
  const int64_t channels = x.shape[1];
  const auto read = [&](const Operand& operand, std::string_view role) {
    return checker.ReadOptionalVector(operand, role, channels);
  };
  BALLAST_ASSIGN_OR_RETURN(const Value weight, read(op.weight, "weight"));
  BALLAST_ASSIGN_OR_RETURN(const Value bias, read(op.bias, "bias"));
  BALLAST_ASSIGN_OR_RETURN(const Value mean, read(op.mean, "mean"));
  BALLAST_ASSIGN_OR_RETURN(const Value variance, read(op.variance, "variance"));
  if (mean.present() != variance.present()) {
    return InvalidArgument("give both mean and variance, or neither");
  }
  // The statistics are the whole request's, and no one else's.
  if (!mean.present() && x.open_axis() != 0) checker.LimitCut(Cut::kNowhere);

  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(x.dtype, x.shape));
  checker.Emit(x.dtype, result, [=](const Frame& frame) {
    return kernels::BatchNormalize{.x = frame.in(x),
                                   .outer = frame.Extent(x, 0, 1),
                                   .channels = channels,
                                   .inner = frame.Extent(x, 2, x.rank()),
                                   .epsilon = epsilon,
                                   .weight = frame.in(weight),
                                   .bias = frame.in(bias),
                                   .mean = frame.in(mean),
                                   .variance = frame.in(variance),
                                   .out = frame.out(result)};
  });
  return absl::OkStatus();
}

kernels::Norm RowNorm(NormalizeKind kind) {
  if (kind == NormalizeKind::kRms) return kernels::Norm::kRms;
  return kind == NormalizeKind::kLayer ? kernels::Norm::kLayer : kernels::Norm::kL2;
}

// Absent if the batch's own positions are to be used.
absl::StatusOr<Value> ReadPositions(const ops::Rope& op, const Value& x, Checker& checker) {
  if (!IsAbsent(op.positions)) {
    BALLAST_ASSIGN_OR_RETURN(Value positions, checker.Read(op.positions, "positions"));
    if (!IsIndex(positions.dtype) || positions.shape != Shape{x.shape[0]}) {
      return InvalidArgument("positions is ", positions.ToString(),
                             ", and must be i32 or i64 with one for each row of x, which is ",
                             x.ToString());
    }
    return positions;
  }
  if (x.open_axis() == 0) return checker.Range(x.shape[0]);
  if (x.open_axis() != kTokensAxis) {
    return InvalidArgument("x is ", x.ToString(), ", which needs positions to be given");
  }
  checker.UseTables();
  return Value{};
}

absl::Status CheckSelection(const Value& x, int64_t k) {
  const int64_t columns = x.shape.back();
  if (columns > std::numeric_limits<int32_t>::max()) {
    return InvalidArgument("x is ", x.ToString(), ", whose indices do not fit an i32");
  }
  if (k < 1 || k > std::min<int64_t>(columns, kernels::kMaxTopK)) {
    return InvalidArgument("cannot pick ", k, " from each row of ", x.ToString(),
                           ": k is from 1 to the row's length, and at most ", kernels::kMaxTopK);
  }
  return absl::OkStatus();
}

void EmitSelection(const Value& x, int64_t k, const Value& values, const Value& indices,
                   Checker& checker) {
  checker.Emit(x.dtype, indices, [=](const Frame& frame) {
    return kernels::TopK{.x = frame.in(x),
                         .rows = frame.rows(x),
                         .columns = x.shape.back(),
                         .k = static_cast<int>(k),
                         .values = frame.out(values),
                         .indices = static_cast<int32_t*>(frame.out(indices).data)};
  });
}

}  // namespace

absl::Status Lower(const ops::Normalize& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const float epsilon, FiniteSetting("epsilon", op.epsilon, 0));
  if (op.kind == NormalizeKind::kBatch) return LowerBatchNormalize(op, epsilon, checker);
  if (!IsAbsent(op.mean) || !IsAbsent(op.variance)) {
    return InvalidArgument("only batch normalization takes a mean and a variance");
  }
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  const int64_t columns = x.shape.back();
  BALLAST_ASSIGN_OR_RETURN(const Value weight,
                           checker.ReadOptionalVector(op.weight, "weight", columns));
  BALLAST_ASSIGN_OR_RETURN(const Value bias, checker.ReadOptionalVector(op.bias, "bias", columns));
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(x.dtype, x.shape));
  checker.Emit(x.dtype, result, [=, norm = RowNorm(op.kind)](const Frame& frame) {
    return kernels::Normalize{.norm = norm,
                              .x = frame.in(x),
                              .rows = frame.rows(x),
                              .columns = columns,
                              .epsilon = epsilon,
                              .weight = frame.in(weight),
                              .bias = frame.in(bias),
                              .out = frame.out(result)};
  });
  return absl::OkStatus();
}

absl::Status Lower(const ops::Softmax& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const float scale, FiniteSetting("scale", op.scale));
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(x.dtype, x.shape));
  checker.Emit(x.dtype, result, [=](const Frame& frame) {
    return kernels::Softmax{.x = frame.in(x),
                            .rows = frame.rows(x),
                            .columns = x.shape.back(),
                            .scale = scale,
                            .out = frame.out(result)};
  });
  return absl::OkStatus();
}

absl::Status Lower(const ops::Rope& op, Checker& checker) {
  BALLAST_RETURN_IF_ERROR(
      FiniteSetting("base", op.base, std::numeric_limits<float>::min()).status());
  BALLAST_RETURN_IF_ERROR(FiniteSetting("frequency_scale", op.frequency_scale).status());
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  if (x.rank() < 2) {
    return InvalidArgument("x is ", x.ToString(), ", and must be [tokens, ..., size]");
  }
  const int64_t rotary_size = op.rotary_size.value_or(x.shape.back());
  if (rotary_size < 0 || rotary_size > x.shape.back() || rotary_size % 2 != 0) {
    return InvalidArgument("cannot rotate ", rotary_size, " values of each head of ", x.ToString(),
                           ": that must be even, and at most the head's size");
  }
  BALLAST_ASSIGN_OR_RETURN(const Value positions, ReadPositions(op, x, checker));
  BALLAST_ASSIGN_OR_RETURN(const Value factors,
                           checker.ReadOptionalVector(op.factors, "factors", rotary_size / 2));
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(x.dtype, x.shape));

  const kernels::Rope settings = {.head_size = x.shape.back(),
                                  .rotary_size = rotary_size,
                                  .split_halves = op.split_halves,
                                  .base = op.base,
                                  .frequency_scale = op.frequency_scale};
  checker.Emit(x.dtype, result, [=](const Frame& frame) {
    kernels::Rope kernel = settings;
    kernel.x = frame.in(x);
    kernel.tokens = frame.Extent(x, 0, 1);
    kernel.heads = frame.Extent(x, 1, x.rank() - 1);
    kernel.positions = positions.present() ? frame.in(positions)
                                           : kernels::In{frame.tables.positions, DType::kI32};
    kernel.factors = frame.in(factors);
    kernel.out = frame.out(result);
    return kernel;
  });
  return absl::OkStatus();
}

absl::Status Lower(const ops::Argmax& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  BALLAST_RETURN_IF_ERROR(CheckSelection(x, 1));
  BALLAST_ASSIGN_OR_RETURN(const Value indices,
                           checker.Result({DType::kI32, {x.shape.begin(), x.shape.end() - 1}}));
  EmitSelection(x, 1, Value{}, indices, checker);
  return absl::OkStatus();
}

absl::Status Lower(const ops::TopK& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadRows(op.x, "x"));
  BALLAST_RETURN_IF_ERROR(CheckSelection(x, op.k));
  Shape shape = x.shape;
  shape.back() = op.k;
  BALLAST_ASSIGN_OR_RETURN(const Value values, checker.FloatResult(x.dtype, shape));
  BALLAST_ASSIGN_OR_RETURN(const Value indices, checker.Result({DType::kI32, shape}));
  EmitSelection(x, op.k, values, indices, checker);
  return absl::OkStatus();
}

}  // namespace ballast
