// Sums of products: with a weight in its own format, of two values, and sliding over an image.
#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "engine/ops/builder.h"

namespace ballast {
namespace {

// Matmul and convolution work in tiles, so a narrower side costs as much as this.
constexpr int64_t kLeastSide = 16;
// One sum is never divided among turns, and is kept in F32.
constexpr int64_t kMostTerms = int64_t{1} << 24;

double WasteOfTiles(Dim side) {
  return side.open() ? 1
                     : std::max(1.0, kLeastSide / std::max(1.0, static_cast<double>(side.count)));
}

absl::Status InferLinear(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  BALLAST_ASSIGN_OR_RETURN(const View weight, builder.ReadMatrix("weight"));
  if (x.columns() != weight.columns()) {
    return InvalidArgument("x is ", x.ToString(), " and so has ", x.columns(),
                           " columns, but weight ", builder.QuotedWeight(weight), " is ",
                           weight.ToString(), " and needs ", weight.columns());
  }
  int64_t first_row = 0;
  int64_t n = weight.rows().count;
  if (builder.settings().Has("index")) {
    const int64_t index = builder.settings().Whole("index");
    if (weight.rank() != 3 || index < 0 || index >= weight.shape[0].count) {
      return InvalidArgument("index ", index, " picks no matrix of weight ",
                             builder.QuotedWeight(weight), ", which is ", weight.ToString(),
                             weight.rank() == 3 ? "" : " and not 3-D");
    }
    n = weight.shape[1].count;
    first_row = index * n;
  }
  BALLAST_ASSIGN_OR_RETURN(const View bias, builder.ReadOptionalVector("bias", n));

  Dims shape = x.shape;
  shape.back() = {n};
  BALLAST_ASSIGN_OR_RETURN(const View y, builder.NewFloats(x.dtype, std::move(shape)));
  Attributes attributes = {{"first_row", first_row}};
  if (builder.settings().Whole("fp8_activations") != 0) {
    if (weight.dtype != DType::kFP8_G32 && weight.dtype != DType::kFP8_G128) {
      return InvalidArgument("fp8_activations needs an FP8 weight, but weight ",
                             builder.QuotedWeight(weight), " is ", weight.ToString());
    }
    attributes.Set("fp8_activations", int64_t{1});
  }
  builder.Add("linear", {weight, x, bias}, {y}, std::move(attributes));
  return builder.Yield({y});
}

Work CostOfLinear(const Node& node, const BatchShape& shape) {
  const View& weight = node.inputs[0];
  const double work = ValuesOf(node.outputs[0], shape) * static_cast<double>(weight.columns());
  return weight.dtype == DType::kF32 ? Work{.split = work} : Work{.matrix = work};
}

kernels::Op BindLinear(const Node& node, const Placement& place) {
  const View& y = node.outputs[0];
  return kernels::Linear{.x = place.in(node.inputs[1]),
                         .weight = place.matrix(node.inputs[0]),
                         .m = place.size(y.rows()),
                         .first_row = node.attributes.Whole("first_row"),
                         .n = y.columns(),
                         .bias = place.in(node.inputs[2]),
                         .y = place.out(y),
                         .fp8_activations = node.attributes.Has("fp8_activations")};
}

View WithNewAxis(View x, int axis) {
  x.shape.insert(x.shape.begin() + axis, Dim{1});
  x.strides.insert(x.strides.begin() + axis, 0);
  return x;
}

Dims Joined(Dims batch, Dim rows, Dim columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

// The node's inputs are [batch..., m, k] and [batch..., k, n], and its output [batch..., m, n].
absl::Status InferMatmul(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View given_a, builder.ReadFloats("a"));
  BALLAST_ASSIGN_OR_RETURN(const View given_b, builder.ReadFloats("b"));
  const auto refuse = [&](std::string_view why) {
    return InvalidArgument("a is ", given_a.ToString(), " and b is ", given_b.ToString(), ": ",
                           why);
  };
  if (given_a.rank() == 0 || given_b.rank() == 0) return refuse("each needs an axis");
  const View a = given_a.rank() == 1 ? WithNewAxis(given_a, 0) : given_a;
  const View b = given_b.rank() == 1 ? WithNewAxis(given_b, 1) : given_b;
  const Dim m = a.shape.end()[-2];
  const Dim k = a.shape.back();
  const Dim n = b.shape.back();
  if (k != b.shape.end()[-2]) return refuse("a's columns are not b's rows");
  BALLAST_RETURN_IF_ERROR(builder.FixedAxis(a, -1).status());
  if (k.count > kMostTerms) return refuse(Cat("a sum may have at most ", kMostTerms, " terms"));
  const std::optional<Dims> batch =
      Broadcast({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  if (!batch) return refuse("their leading axes do not broadcast");
  if (std::ssize(*batch) > kernels::kMaxRank - 3) return refuse("they have too many axes");

  const DType dtype = a.dtype == b.dtype ? a.dtype : DType::kF32;
  BALLAST_ASSIGN_OR_RETURN(const View product, builder.NewFloats(dtype, Joined(*batch, m, n)));
  builder.Add("matmul", {a.Expanded(Joined(*batch, m, k)), b.Expanded(Joined(*batch, k, n))},
              {product});

  std::vector<int> kept;
  for (int axis = 0; axis < product.rank(); ++axis) {
    const bool added = (axis == product.rank() - 2 && given_a.rank() == 1) ||
                       (axis == product.rank() - 1 && given_b.rank() == 1);
    if (!added) kept.push_back(axis);
  }
  return builder.Yield({product.Permuted(kept)});
}

Work CostOfMatmul(const Node& node, const BatchShape& shape) {
  const View& out = node.outputs[0];
  const double waste = WasteOfTiles(out.shape.end()[-2]) * WasteOfTiles(out.shape.back());
  return {.plain = waste * ValuesOf(out, shape) * static_cast<double>(node.inputs[0].columns())};
}

// The kernel's output is row-major, and the node's has its open axis first. So an open m or n
// becomes the first axis of the batch; and axes of the batch that only extend m go back into it.
kernels::Op BindMatmul(const Node& node, const Placement& place) {
  struct ProductAxis {
    int64_t size, a_stride, b_stride;
  };
  const View& a = node.inputs[0];
  const View& b = node.inputs[1];
  const View& out = node.outputs[0];
  const int rows = out.rank() - 2;
  const int columns = out.rank() - 1;
  std::vector<ProductAxis> axes;
  for (int axis = 0; axis < out.rank(); ++axis) {
    const ProductAxis own = {place.size(out.shape[axis]), axis == columns ? 0 : a.strides[axis],
                             axis == rows ? 0 : b.strides[axis]};
    axes.insert(out.shape[axis].open() ? axes.begin() : axes.end(), own);
    if (out.shape[axis].open() && axis >= rows) axes.push_back({1, 0, 0});
  }
  const ProductAxis n = axes.back();
  ProductAxis m = axes.end()[-2];
  axes.resize(axes.size() - 2);
  std::erase_if(axes, [](const ProductAxis& axis) { return axis.size == 1; });
  for (; !axes.empty() && axes.back().b_stride == 0; axes.pop_back()) {
    if (m.size == 1) m.a_stride = axes.back().a_stride;
    if (axes.back().a_stride != m.size * m.a_stride) break;
    m.size *= axes.back().size;
  }

  kernels::Product product = {.rank = static_cast<int>(axes.size()),
                              .m = m.size,
                              .n = n.size,
                              .k = a.columns(),
                              .a = {.array = place.in(a)},
                              .b = {.array = place.in(b)},
                              .out = place.out(out)};
  axes.push_back({0, m.a_stride, b.strides[rows]});
  axes.push_back({0, a.strides[columns], n.b_stride});
  for (size_t i = 0; i < axes.size(); ++i) {
    product.batch[i] = axes[i].size;
    product.a.strides[i] = axes[i].a_stride;
    product.b.strides[i] = axes[i].b_stride;
  }
  return product;
}

// A setting for the height and the width. A 1-D convolution's height is 1.
absl::StatusOr<std::vector<int64_t>> ForEachSide(const Builder& builder, std::string_view name,
                                                 int sides, int64_t least) {
  constexpr int64_t kMost = int64_t{1} << 16;
  std::vector<int64_t> values = builder.settings().List(name);
  if (values.size() <= 1) values.assign(sides, values.empty() ? least : values.front());
  const auto is_wrong = [&](int64_t value) { return value < least || value > kMost; };
  if (std::ssize(values) != sides || std::ranges::any_of(values, is_wrong)) {
    return InvalidArgument(name, " is [", absl::StrJoin(values, ","), "], and must be ", sides,
                           " number(s) from ", least, " to ", kMost);
  }
  if (sides == 1) values.insert(values.begin(), least);
  return values;
}

absl::Status InferConvolution(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadFloats("x"));
  BALLAST_ASSIGN_OR_RETURN(const View weight, builder.ReadFloats("weight"));
  const auto refuse = [&](std::string_view why) {
    return InvalidArgument("x is ", x.ToString(), " and weight is ", weight.ToString(), ": ", why);
  };
  const int sides = x.rank() - 2;
  if (sides < 1 || sides > 2 || weight.rank() != x.rank())
    return refuse("both need 3 axes, or both 4");
  BALLAST_RETURN_IF_ERROR(builder.NeedOpenAxisFirst(x));
  if (weight.open_axis()) return builder.NeedFixedAxes(Cat("weight is ", weight.ToString()));
  const int64_t groups = builder.settings().Whole("groups", 1);
  const int64_t channels = x.shape[1].count;
  const int64_t outputs = weight.shape[0].count;
  if (groups < 1 || channels % groups != 0 || outputs % groups != 0 ||
      weight.shape[1].count != channels / groups) {
    return refuse(Cat("their channels do not make ", groups, " group(s)"));
  }
  BALLAST_ASSIGN_OR_RETURN(const auto stride, ForEachSide(builder, "stride", sides, 1));
  BALLAST_ASSIGN_OR_RETURN(const auto padding, ForEachSide(builder, "padding", sides, 0));
  BALLAST_ASSIGN_OR_RETURN(const auto dilation, ForEachSide(builder, "dilation", sides, 1));
  BALLAST_ASSIGN_OR_RETURN(const View bias, builder.ReadOptionalVector("bias", outputs));

  Dims shape = {x.shape[0], {outputs}};
  for (int axis = 2; axis < x.rank(); ++axis) {
    const int side = axis - sides;
    const int64_t taps = weight.shape[axis].count;
    const int64_t room = x.shape[axis].count + 2 * padding[side] - dilation[side] * (taps - 1) - 1;
    if (taps < 1 || room < 0) return refuse("the kernel does not fit");
    shape.push_back({room / stride[side] + 1});
  }
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, std::move(shape)));
  builder.Add(
      "convolution", {builder.Dense(x), builder.Dense(weight), bias}, {result},
      {{"stride", stride}, {"padding", padding}, {"dilation", dilation}, {"groups", groups}});
  return builder.Yield({result});
}

Work CostOfConvolution(const Node& node, const BatchShape& shape) {
  const View& out = node.outputs[0];
  const int64_t taps = Volume(std::span(node.inputs[1].shape).subspan(1)).count;
  const double waste = WasteOfTiles({out.shape[1].count / node.attributes.Whole("groups")}) *
                       WasteOfTiles(Volume(std::span(out.shape).subspan(2)));
  return {.plain = waste * ValuesOf(out, shape) * static_cast<double>(taps)};
}

kernels::Op BindConvolution(const Node& node, const Placement& place) {
  using Sides = std::array<int64_t, 2>;
  const auto sides_of = [](const View& view) {
    return Sides{view.rank() == 4 ? view.shape[2].count : 1, view.columns()};
  };
  const auto setting = [&](std::string_view name) {
    return Sides{node.attributes.List(name)[0], node.attributes.List(name)[1]};
  };
  const View& x = node.inputs[0];
  const View& out = node.outputs[0];
  return kernels::Convolution{.x = place.in(x),
                              .weight = place.in(node.inputs[1]),
                              .bias = place.in(node.inputs[2]),
                              .batch = place.size(x.shape[0]),
                              .in_channels = x.shape[1].count,
                              .out_channels = out.shape[1].count,
                              .groups = node.attributes.Whole("groups"),
                              .size = sides_of(x),
                              .kernel = sides_of(node.inputs[1]),
                              .stride = setting("stride"),
                              .padding = setting("padding"),
                              .dilation = setting("dilation"),
                              .out_size = sides_of(out),
                              .out = place.out(out)};
}

constexpr std::array kProductOps = {
    OpDef{"linear", InferLinear, RowByRow, CostOfLinear, BindLinear},
    OpDef{"matmul", InferMatmul, RowByRow, CostOfMatmul, BindMatmul},
    OpDef{"convolution", InferConvolution, RowByRow, CostOfConvolution, BindConvolution}};

}  // namespace

std::span<const OpDef> ProductOps() { return kProductOps; }

}  // namespace ballast
