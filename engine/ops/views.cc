// Ops that compute nothing: they give another view of a value, or at most copy it.
#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_join.h"
#include "engine/ops/builder.h"
#include "engine/ops/map.h"

namespace ballast {
namespace {

std::vector<int> AllAxes(const View& x) {
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

std::string Listed(const std::vector<int64_t>& numbers) {
  return Cat("[", absl::StrJoin(numbers, ","), "]");
}

// The shape that a reshape of `x` asks for, with its -1 worked out.
absl::StatusOr<Dims> InferredShape(const View& x, Shape counts) {
  const auto inferred = std::ranges::find(counts, -1);
  const Dim elements = x.elements();
  if (elements.open() && inferred == counts.end()) {
    return InvalidArgument("the dimension that has the open axis must be -1");
  }
  if (inferred != counts.end()) *inferred = 1;
  BALLAST_ASSIGN_OR_RETURN(const TensorType rest, TensorType::Make(x.dtype, counts));
  Dims shape = Fixed(counts);
  if (inferred != counts.end()) {
    const int64_t count = rest.elements() > 0 ? elements.count / rest.elements() : 1;
    shape[inferred - counts.begin()] = {count, elements.axis};
  }
  return shape;
}

absl::Status InferReshape(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  const Shape& asked = builder.settings().List("shape");
  const std::string doing = Cat("cannot reshape ", x.ToString(), " to ", Listed(asked));
  const absl::StatusOr<Dims> shape = InferredShape(x, asked);
  if (!shape.ok()) return InContext(doing, shape.status());

  const auto before_open = [](const Dims& dims) {
    return Volume({dims.begin(), std::ranges::find_if(dims, &Dim::open)});
  };
  if (Volume(*shape) == x.elements() && before_open(*shape) == before_open(x.shape)) {
    std::optional<View> view = x.Reshaped(*shape);
    if (!view) view = builder.Dense(x).Reshaped(*shape);
    if (view) return builder.Yield({*view});
  }
  if (!x.elements().open()) return InvalidArgument(doing, ": the sizes differ");
  return builder.NeedFixedAxes(Cat(doing, " and keep each token's values together"));
}

absl::Status InferSlice(Builder& builder) {
  const Attributes& settings = builder.settings();
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const int axis, builder.FixedAxis(x, settings.Whole("axis")));
  const int64_t size = x.shape[axis].count;
  const auto from_start = [size](int64_t index) { return index < 0 ? index + size : index; };
  const int64_t start = from_start(settings.Whole("start"));
  const int64_t stop = from_start(settings.Whole("stop", size));
  if (start < 0 || start > stop || stop > size) {
    return InvalidArgument("axis ", axis, " of ", x.ToString(), " has no range ",
                           settings.Whole("start"), ":", settings.Whole("stop", size));
  }
  const int64_t step = settings.Whole("step", 1);
  if (step < 1) return InvalidArgument("step is ", step, ", and must be at least 1");
  const int64_t count = start == stop ? 0 : (stop - start - 1) / step + 1;
  return builder.Yield({x.Sliced(axis, start, count, step)});
}

absl::Status InferSelect(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const int axis, builder.FixedAxis(x, builder.settings().Whole("axis")));
  const int64_t size = x.shape[axis].count;
  const int64_t index = builder.settings().Whole("index");
  if (index < -size || index >= size) {
    return InvalidArgument("axis ", axis, " of ", x.ToString(), " has no index ", index);
  }
  std::vector<int> others = AllAxes(x);
  std::erase(others, axis);
  return builder.Yield({x.Sliced(axis, index < 0 ? index + size : index, 1).Permuted(others)});
}

absl::Status InferUnsqueeze(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(View x, builder.Read("x"));
  const int64_t asked = builder.settings().Whole("axis");
  const int64_t axis = asked < 0 ? asked + x.rank() + 1 : asked;
  if (axis < 0 || axis > x.rank())
    return InvalidArgument(x.ToString(), " cannot get an axis ", asked);
  x.shape.insert(x.shape.begin() + axis, Dim{1});
  x.strides.insert(x.strides.begin() + axis, 0);
  return builder.Yield({x});
}

absl::Status InferTranspose(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const int first, AxisOf(x, builder.settings().Whole("first")));
  BALLAST_ASSIGN_OR_RETURN(const int second, AxisOf(x, builder.settings().Whole("second")));
  std::vector<int> axes = AllAxes(x);
  std::swap(axes[first], axes[second]);
  return builder.Yield({x.Permuted(axes)});
}

absl::Status InferPermute(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  const std::vector<int64_t>& asked = builder.settings().List("axes");
  std::vector<int> axes;
  for (const int64_t axis : asked) {
    BALLAST_ASSIGN_OR_RETURN(axes.emplace_back(), AxisOf(x, axis));
  }
  if (!std::ranges::is_permutation(AllAxes(x), axes)) {
    return InvalidArgument(Listed(asked), " does not name each axis of ", x.ToString(), " once");
  }
  return builder.Yield({x.Permuted(axes)});
}

absl::Status InferExpand(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  const Shape& asked = builder.settings().List("shape");
  Dims shape = Fixed(asked);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (asked[axis] != kTokensAxis && asked[axis] != kSequencesAxis) continue;
    const int64_t own = axis - (std::ssize(shape) - x.rank());
    if (own >= 0 && x.shape[own] != Dim{1}) {
      shape[axis] = x.shape[own];
    } else if (builder.has_tokens()) {
      shape[axis] = asked[axis] == kTokensAxis ? builder.tokens() : builder.sequences();
    } else {
      return InvalidArgument("no input has the tokens axis");
    }
  }
  if (Broadcast(x.shape, shape) != shape) {
    return InvalidArgument(x.ToString(), " does not broadcast to ", ToString(shape));
  }
  return builder.Yield({x.Expanded(shape)});
}

absl::Status InferUnfold(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  BALLAST_ASSIGN_OR_RETURN(const int axis, builder.FixedAxis(x, builder.settings().Whole("axis")));
  const int64_t size = builder.settings().Whole("size");
  const int64_t step = builder.settings().Whole("step");
  if (size < 1 || size > x.shape[axis].count || step < 1) {
    return InvalidArgument("axis ", axis, " of ", x.ToString(), " has no windows of ", size,
                           " that are ", step, " apart");
  }
  View windows = x.Sliced(axis, 0, (x.shape[axis].count - size) / step + 1, step);
  windows.shape.push_back({size});
  windows.strides.push_back(x.strides[axis]);
  return builder.Yield({windows});
}

absl::Status InferConcat(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<View> parts, builder.ReadAll("parts"));
  if (parts.empty()) return InvalidArgument("there is nothing to join");
  const int64_t asked = builder.settings().Whole("axis");
  BALLAST_ASSIGN_OR_RETURN(const int axis, AxisOf(parts.front(), asked));

  Dims shape = parts.front().shape;
  int64_t total = 0;
  for (const View& part : parts) {
    if (part.shape.size() == shape.size()) shape[axis] = part.shape[axis];
    if (part.dtype != parts.front().dtype || part.shape != shape) {
      return InvalidArgument("cannot join ", parts.front().ToString(), " and ", part.ToString(),
                             " along axis ", axis);
    }
    BALLAST_RETURN_IF_ERROR(builder.FixedAxis(part, axis).status());
    total = std::min(total + shape[axis].count, TensorType::kMaxElements + 1);
  }
  shape[axis] = {total};
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewValue(parts.front().dtype, shape));
  int64_t start = 0;
  for (const View& part : parts) {
    builder.Copy(part, result.Sliced(axis, start, part.shape[axis].count));
    start += part.shape[axis].count;
  }
  return builder.Yield({result});
}

absl::Status InferPad(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.Read("x"));
  const std::vector<int64_t>& before = builder.settings().List("before");
  const std::vector<int64_t>& after = builder.settings().List("after");
  const auto is_width = [](int64_t width) {
    return width >= 0 && width <= TensorType::kMaxElements;
  };
  if (before.size() != after.size() || std::ssize(before) > x.rank() ||
      !std::ranges::all_of(before, is_width) || !std::ranges::all_of(after, is_width)) {
    return InvalidArgument("cannot put ", Listed(before), " before and ", Listed(after),
                           " after the last axes of ", x.ToString());
  }
  const int first = x.rank() - static_cast<int>(before.size());
  Dims shape = x.shape;
  for (int axis = first; axis < x.rank(); ++axis) {
    const int64_t added = before[axis - first] + after[axis - first];
    if (added > 0) BALLAST_RETURN_IF_ERROR(builder.FixedAxis(x, axis).status());
    shape[axis].count += added;
  }
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewValue(x.dtype, shape));
  View middle = result;
  for (int axis = first; axis < x.rank(); ++axis) {
    if (shape[axis] == x.shape[axis]) continue;
    middle = middle.Sliced(axis, before[axis - first], x.shape[axis].count);
  }
  const kernels::Instruction fill = {.function = kernels::Function::kConstant,
                                     .dtype = x.dtype,
                                     .real = builder.settings().Real("value")};
  builder.Add("elementwise", {}, {result}, MapCode({fill}));
  builder.Copy(x, middle);
  return builder.Yield({result});
}

absl::Status InferConstant(Builder& builder) {
  const Attributes& settings = builder.settings();
  BALLAST_ASSIGN_OR_RETURN(const int64_t dtype, builder.Choice("type.dtype"));
  BALLAST_ASSIGN_OR_RETURN(const TensorType type, TensorType::Make(static_cast<DType>(dtype),
                                                                   settings.List("type.shape")));
  if (!IsValueType(type.dtype())) {
    return InvalidArgument("it is ", type.ToString(),
                           ", and a value must be f32, f16, bf16, i32, i64 or bool");
  }
  const std::string& data = settings.Text("data");
  if (std::ssize(data) != type.bytes()) {
    return InvalidArgument(type.ToString(), " takes ", type.bytes(), " bytes, but its data has ",
                           data.size());
  }
  return builder.Yield({builder.Literal(type, data)});
}

absl::Status InferPositions(Builder& builder) {
  if (!builder.has_tokens()) return InvalidArgument("no input has the tokens axis");
  return builder.Yield({builder.Positions()});
}

// The only nodes that these make are copies.
constexpr OpDef Rearranging(std::string_view name, OpDef::Infer& infer) {
  return {name, infer, RowByRow, OnePass, BindMap};
}

constexpr std::array kViewOps = {
    Rearranging("reshape", InferReshape),     Rearranging("slice", InferSlice),
    Rearranging("select", InferSelect),       Rearranging("unsqueeze", InferUnsqueeze),
    Rearranging("transpose", InferTranspose), Rearranging("permute", InferPermute),
    Rearranging("expand", InferExpand),       Rearranging("unfold", InferUnfold),
    Rearranging("concat", InferConcat),       Rearranging("pad", InferPad),
    Rearranging("constant", InferConstant),   Rearranging("positions", InferPositions)};

}  // namespace

std::span<const OpDef> ViewOps() { return kViewOps; }

}  // namespace ballast
