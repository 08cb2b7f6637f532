// Rotary position embedding.
#include <array>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

absl::StatusOr<View> ReadPositions(Builder& builder, const View& x) {
  const Dim rows = x.shape[0];
  if (builder.Find("positions") != nullptr) {
    BALLAST_ASSIGN_OR_RETURN(const View positions, builder.Read("positions"));
    if (IsIndex(positions.dtype) && positions.shape == Dims{rows}) return builder.Dense(positions);
    return InvalidArgument("positions is ", positions.ToString(),
                           ", and must be i32 or i64 with one for each row of x, which is ",
                           x.ToString());
  }
  if (builder.has_tokens() && rows == builder.tokens()) return builder.Positions();
  if (!rows.open()) return builder.Range(DType::kI64, rows.count);
  return InvalidArgument("x is ", x.ToString(), ", which needs positions to be given");
}

absl::Status InferRope(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const double base,
                           builder.Finite("base", 10000, std::numeric_limits<float>::min()));
  BALLAST_ASSIGN_OR_RETURN(const double frequency_scale, builder.Finite("frequency_scale", 1));
  BALLAST_ASSIGN_OR_RETURN(const double amplitude, builder.Finite("amplitude", 1));
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  if (x.rank() < 2) {
    return InvalidArgument("x is ", x.ToString(), ", and must be [tokens, ..., size]");
  }
  BALLAST_RETURN_IF_ERROR(builder.NeedOpenAxisFirst(x));
  const int64_t rotary_size = builder.settings().Whole("rotary_size", x.columns());
  if (rotary_size < 0 || rotary_size > x.columns() || rotary_size % 2 != 0) {
    return InvalidArgument("cannot rotate ", rotary_size, " values of each head of ", x.ToString(),
                           ": that must be even, and at most the head's size");
  }
  const int64_t pairs = rotary_size / 2;
  BALLAST_ASSIGN_OR_RETURN(const View positions, ReadPositions(builder, x));
  BALLAST_ASSIGN_OR_RETURN(const View factors, builder.ReadOptionalVector("factors", pairs));
  BALLAST_ASSIGN_OR_RETURN(const View frequencies,
                           builder.ReadOptionalVector("frequencies", pairs));
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, x.shape));
  builder.Add("rope", {x, positions, factors, frequencies}, {result},
              {{"rotary_size", rotary_size},
               {"split_halves", builder.settings().Whole("split_halves")},
               {"base", base},
               {"frequency_scale", frequency_scale},
               {"amplitude", amplitude}});
  return builder.Yield({result});
}

kernels::Op BindRope(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  kernels::Rope rope;
  rope.x = place.in(x);
  rope.tokens = place.size(x.shape[0]);
  rope.heads = Volume(std::span(x.shape).subspan(1, x.rank() - 2)).count;
  rope.head_size = x.columns();
  rope.rotary_size = node.attributes.Whole("rotary_size");
  rope.split_halves = node.attributes.Whole("split_halves") != 0;
  rope.base = node.attributes.Real("base");
  rope.frequency_scale = node.attributes.Real("frequency_scale");
  rope.amplitude = static_cast<float>(node.attributes.Real("amplitude"));
  rope.positions = place.in(node.inputs[1]);
  rope.factors = place.in(node.inputs[2]);
  rope.frequencies = place.in(node.inputs[3]);
  rope.out = place.out(node.outputs[0]);
  return rope;
}

constexpr std::array kRopeOps = {OpDef{"rope", InferRope, RowByRow, OnePass, BindRope}};

}  // namespace

std::span<const OpDef> RopeOps() { return kRopeOps; }

}  // namespace ballast
