// Elementwise, and NumPy's broadcasting.
#include <array>

#include "engine/program/checker.h"

namespace ballast {
namespace {

// The dimension of `shape` that lines up with `axis` of a result of `rank`.
int64_t Aligned(const Shape& shape, int axis, int rank) {
  const int64_t own_axis = axis - (rank - std::ssize(shape));
  return own_axis < 0 ? 1 : shape[own_axis];
}

absl::StatusOr<Shape> Broadcast(const Value& a, const Value& b) {
  const int rank = std::max(a.rank(), b.rank());
  Shape shape(rank);
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t left = Aligned(a.shape, axis, rank);
    const int64_t right = Aligned(b.shape, axis, rank);
    shape[axis] = left == 1 ? right : left;
    const bool agree = left == right || left == 1 || right == 1;
    if (!agree || (axis > 0 && shape[axis] < 0)) {
      return InvalidArgument("a is ", a.ToString(), " and b is ", b.ToString(),
                             ", which do not broadcast");
    }
  }
  return shape;
}

// Fills in the shape and strides, merging neighbouring axes along which each operand behaves alike.
void LayOutAxes(const Frame& frame, const Value& a, const Value& b, const Value& result,
                kernels::Elementwise& op) {
  struct Axis {
    int64_t size;
    std::array<bool, 2> varies;
  };
  std::vector<Axis> axes;
  for (int i = 0; i < result.rank(); ++i) {
    const Axis axis = {
        frame.shape.Size(result.shape[i]),
        {Aligned(a.shape, i, result.rank()) != 1, Aligned(b.shape, i, result.rank()) != 1}};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().varies == axis.varies) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.push_back({1, {a.present(), b.present()}});

  op.rank = static_cast<int>(axes.size());
  std::array<int64_t, 2> strides = {1, 1};
  const std::array operands = {&op.a, &op.b};
  for (int i = op.rank - 1; i >= 0; --i) {
    op.shape[i] = axes[i].size;
    for (const int side : {0, 1}) {
      if (!axes[i].varies[side]) continue;
      operands[side]->strides[i] = strides[side];
      strides[side] *= axes[i].size;
    }
  }
}

float ScalarOf(const Operand& operand) {
  const auto* scalar = std::get_if<double>(&operand);
  return scalar != nullptr ? static_cast<float>(*scalar) : 0;
}

// A scalar is an absent value.
absl::StatusOr<Value> ReadArgument(const Operand& operand, std::string_view role, bool any_dtype,
                                   Checker& checker) {
  if (std::holds_alternative<double>(operand)) return Value{};
  return any_dtype ? checker.Read(operand, role) : checker.ReadFloats(operand, role);
}

absl::StatusOr<Value> CastResult(Shape shape, Checker& checker) {
  const std::optional<DType> dtype = checker.output_dtype();
  if (!dtype || !IsValueType(*dtype)) {
    return InvalidArgument("cast needs an output dtype of f32, f16, bf16, i32, i64 or bool");
  }
  return checker.Result({*dtype, std::move(shape)});
}

}  // namespace

absl::Status Lower(const ops::Elementwise& op, Checker& checker) {
  const bool cast = op.function == kernels::Function::kCast;
  BALLAST_ASSIGN_OR_RETURN(const Value a, ReadArgument(op.a, "a", cast, checker));
  Value b;
  if (kernels::IsBinary(op.function)) {
    BALLAST_ASSIGN_OR_RETURN(b, ReadArgument(op.b, "b", cast, checker));
  } else if (!IsAbsent(op.b)) {
    return InvalidArgument("b is given, but the function takes one operand");
  }

  DType dtype = a.present() ? a.dtype : b.dtype;
  if (b.present() && b.dtype != dtype) dtype = DType::kF32;
  BALLAST_ASSIGN_OR_RETURN(const Shape shape, Broadcast(a, b));
  BALLAST_ASSIGN_OR_RETURN(const Value result,
                           cast ? CastResult(shape, checker) : checker.FloatResult(dtype, shape));

  const kernels::Elementwise settings = {
      .function = op.function, .a = {.scalar = ScalarOf(op.a)}, .b = {.scalar = ScalarOf(op.b)}};
  checker.Emit(dtype, result, [=](const Frame& frame) {
    kernels::Elementwise kernel = settings;
    kernel.a.array = frame.in(a);
    kernel.b.array = frame.in(b);
    kernel.out = frame.out(result);
    LayOutAxes(frame, a, b, result, kernel);
    return kernel;
  });
  return absl::OkStatus();
}

}  // namespace ballast
