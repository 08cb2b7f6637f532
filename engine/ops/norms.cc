// Ops that rescale each row, or each channel, by its own statistics.
#include "engine/ops/norms.h"

#include <array>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

// In the order of ballast.v1.Normalization, whose next is that of a batch.
constexpr std::array kRowNorms = {kernels::Norm::kRms, kernels::Norm::kLayer, kernels::Norm::kL2};

absl::Status InferBatchNorm(Builder& builder, double epsilon) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadFloats("x"));
  if (x.rank() < 2) {
    return InvalidArgument("x is ", x.ToString(), ", and must be [batch, channels, ...]");
  }
  BALLAST_RETURN_IF_ERROR(builder.NeedOpenAxisFirst(x));
  std::vector<View> inputs = {builder.Dense(x)};
  for (const std::string_view role : {"weight", "bias", "mean", "variance"}) {
    BALLAST_ASSIGN_OR_RETURN(inputs.emplace_back(),
                             builder.ReadOptionalVector(role, x.shape[1].count));
  }
  if (inputs[3].present() != inputs[4].present()) {
    return InvalidArgument("give both mean and variance, or neither");
  }
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, x.shape));
  builder.Add("batch_norm", std::move(inputs), {result}, {{"epsilon", epsilon}});
  return builder.Yield({result});
}

// Its own statistics are the whole request's, and no one else's.
BatchRule BatchOfBatchNorm(const Node& node) {
  const bool spans_rows = !node.inputs[3].present() && node.inputs[0].shape[0].open();
  return {spans_rows ? Cut::kNowhere : Cut::kAnywhere, /*reads_tables=*/false};
}

kernels::Op BindBatchNorm(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  return kernels::BatchNormalize{.x = place.in(x),
                                 .outer = place.size(x.shape[0]),
                                 .channels = x.shape[1].count,
                                 .inner = Volume(std::span(x.shape).subspan(2)).count,
                                 .epsilon = static_cast<float>(node.attributes.Real("epsilon")),
                                 .weight = place.in(node.inputs[1]),
                                 .bias = place.in(node.inputs[2]),
                                 .mean = place.in(node.inputs[3]),
                                 .variance = place.in(node.inputs[4]),
                                 .out = place.out(node.outputs[0])};
}

absl::Status InferNormalize(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const int64_t kind, builder.Choice("kind"));
  BALLAST_ASSIGN_OR_RETURN(const double epsilon, builder.Finite("epsilon", 0, /*least=*/0));
  if (kind > std::ssize(kRowNorms)) return InferBatchNorm(builder, epsilon);
  if (builder.Find("mean") != nullptr || builder.Find("variance") != nullptr) {
    return InvalidArgument("only batch normalization takes a mean and a variance");
  }
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  BALLAST_ASSIGN_OR_RETURN(const View weight, builder.ReadOptionalVector("weight", x.columns()));
  BALLAST_ASSIGN_OR_RETURN(const View bias, builder.ReadOptionalVector("bias", x.columns()));
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, x.shape));
  builder.Add("normalize", {x, weight, bias}, {result}, {{"kind", kind}, {"epsilon", epsilon}});
  return builder.Yield({result});
}

kernels::Op BindNormalize(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  return kernels::Normalize{.norm = NormOf(node),
                            .x = place.in(x),
                            .rows = place.size(x.rows()),
                            .columns = x.columns(),
                            .epsilon = static_cast<float>(node.attributes.Real("epsilon")),
                            .weight = place.in(node.inputs[1]),
                            .bias = place.in(node.inputs[2]),
                            .out = place.out(node.outputs[0])};
}

absl::Status InferSoftmax(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const double scale, builder.Finite("scale", 1));
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(x.dtype, x.shape));
  builder.Add("softmax", {x}, {result}, {{"scale", scale}});
  return builder.Yield({result});
}

kernels::Op BindSoftmax(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  return kernels::Softmax{.x = place.in(x),
                          .rows = place.size(x.rows()),
                          .columns = x.columns(),
                          .scale = static_cast<float>(node.attributes.Real("scale")),
                          .out = place.out(node.outputs[0])};
}

constexpr std::array kNormOps = {
    OpDef{"normalize", InferNormalize, RowByRow, OnePass, BindNormalize},
    OpDef{"batch_norm", NoStatement, BatchOfBatchNorm, OnePass, BindBatchNorm},
    OpDef{"softmax", InferSoftmax, RowByRow, OnePass, BindSoftmax}};

}  // namespace

kernels::Norm NormOf(const Node& node) { return kRowNorms.at(node.attributes.Whole("kind") - 1); }

std::span<const OpDef> NormOps() { return kNormOps; }

}  // namespace ballast
