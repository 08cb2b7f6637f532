// The ops that rearrange values, and those that know about sequences.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/program/checker.h"

namespace ballast {
namespace {

// Counts a negative axis from the end.
absl::StatusOr<int> FixedAxis(const Value& x, int64_t axis) {
  if (axis < -x.rank() || axis >= x.rank()) {
    return InvalidArgument(x.ToString(), " has no axis ", axis);
  }
  const int index = static_cast<int>(axis < 0 ? axis + x.rank() : axis);
  if (x.shape[index] < 0) {
    return InvalidArgument("axis ", axis, " of ", x.ToString(), " has no fixed size");
  }
  return index;
}

// A run of indices along an axis of a value.
struct Band {
  Value value;
  int64_t start = 0;
};

void EmitCopy(const Band& source, const Band& target, int axis, int64_t length, Checker& checker) {
  if (length == 0) return;
  checker.Emit(source.value.dtype, target.value, [=](const Frame& frame) {
    const Value& x = source.value;
    const int64_t unit = ByteSize(x.dtype, frame.Extent(x, axis + 1, x.rank()));
    return kernels::Copy{.source = frame.slots[x.slot] + source.start * unit,
                         .source_pitch = x.shape[axis] * unit,
                         .target = frame.slots[target.value.slot] + target.start * unit,
                         .target_pitch = target.value.shape[axis] * unit,
                         .rows = frame.Extent(x, 0, axis),
                         .row_bytes = length * unit};
  });
}

}  // namespace

absl::Status Lower(const ops::Reshape& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.Read(op.x, "x"));
  const auto refuse = [&](std::string_view why) {
    return InvalidArgument("cannot reshape ", x.ToString(), " to [", absl::StrJoin(op.shape, ","),
                           "]: ", why);
  };
  Shape shape = op.shape;
  const auto inferred = std::ranges::find(shape, -1);
  if (x.open_axis() != 0 && (shape.empty() || inferred != shape.begin())) {
    return refuse("the first dimension must stay -1");
  }
  if (inferred != shape.end()) *inferred = 1;

  const absl::StatusOr<TensorType> rest = TensorType::Make(x.dtype, shape);
  if (!rest.ok()) return refuse(std::string(rest.status().message()));
  BALLAST_ASSIGN_OR_RETURN(const TensorType source, Resolve(x, {.tokens = 1, .sequences = 1}));
  const bool free = inferred != shape.end() && x.open_axis() == 0 && rest->elements() > 0;
  const int64_t factor = free ? source.elements() / rest->elements() : 1;
  if (rest->elements() * factor != source.elements()) return refuse("the sizes differ");
  if (inferred != shape.end()) *inferred = x.open_axis() != 0 ? x.open_axis() : factor;
  return checker.Alias(x, std::move(shape));
}

absl::Status Lower(const ops::Slice& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.Read(op.x, "x"));
  BALLAST_ASSIGN_OR_RETURN(const int axis, FixedAxis(x, op.axis));
  const int64_t size = x.shape[axis];
  const auto from_start = [size](int64_t index) { return index < 0 ? index + size : index; };
  const int64_t start = from_start(op.start);
  const int64_t stop = from_start(op.stop.value_or(size));
  if (start < 0 || start > stop || stop > size) {
    return InvalidArgument("axis ", axis, " of ", x.ToString(), " has no range ", op.start, ":",
                           op.stop.value_or(size));
  }
  ValueType type = x;
  type.shape[axis] = stop - start;
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.Result(std::move(type)));
  EmitCopy({x, start}, {result, 0}, axis, stop - start, checker);
  return absl::OkStatus();
}

absl::Status Lower(const ops::Concat& op, Checker& checker) {
  if (op.parts.empty()) return InvalidArgument("there is nothing to join");
  std::vector<Value> parts;
  for (const Operand& operand : op.parts) {
    BALLAST_ASSIGN_OR_RETURN(parts.emplace_back(), checker.Read(operand, "a part"));
  }
  BALLAST_ASSIGN_OR_RETURN(const int axis, FixedAxis(parts.front(), op.axis));

  ValueType type = parts.front();
  int64_t total = 0;
  for (const Value& part : parts) {
    if (part.rank() == type.rank()) type.shape[axis] = part.shape[axis];
    if (part.dtype != type.dtype || part.shape != type.shape || type.shape[axis] < 0) {
      return InvalidArgument("cannot join ", parts.front().ToString(), " and ", part.ToString(),
                             " along axis ", axis);
    }
    total = std::min(total + part.shape[axis], TensorType::kMaxElements + 1);
  }
  type.shape[axis] = total;
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.Result(std::move(type)));

  int64_t start = 0;
  for (const Value& part : parts) {
    EmitCopy({part, 0}, {result, start}, axis, part.shape[axis], checker);
    start += part.shape[axis];
  }
  return absl::OkStatus();
}

absl::Status Lower(const ops::Pool& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Value x, checker.ReadFloats(op.x, "x"));
  if (x.open_axis() != kTokensAxis) {
    return InvalidArgument("x is ", x.ToString(), ", and needs the tokens axis");
  }
  checker.UseTables();
  // The last token of a sequence's last slice is the sequence's own, so its row is the one to stay.
  if (op.kind != kernels::Pooling::kLast) checker.LimitCut(Cut::kBetweenSequences);

  Shape shape = x.shape;
  shape[0] = kSequencesAxis;
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(x.dtype, std::move(shape)));
  checker.Emit(x.dtype, result, [=, kind = op.kind](const Frame& frame) {
    return kernels::Pool{.pooling = kind,
                         .x = frame.in(x),
                         .starts = frame.tables.query_starts,
                         .sequences = frame.shape.sequences,
                         .columns = frame.Extent(x, 1, x.rank()),
                         .out = frame.out(result)};
  });
  return absl::OkStatus();
}

absl::Status Lower(const ops::Positions& /*op*/, Checker& checker) {
  if (!checker.has_tokens()) return InvalidArgument("no input has the tokens axis");
  checker.UseTables();
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.Result({DType::kI32, {kTokensAxis}}));
  checker.Emit(result.dtype, result, [=](const Frame& frame) {
    const int64_t bytes = ByteSize(result.dtype, frame.shape.tokens);
    return kernels::Copy{frame.tables.positions, bytes, frame.out(result).data, bytes, 1, bytes};
  });
  return absl::OkStatus();
}

}  // namespace ballast
