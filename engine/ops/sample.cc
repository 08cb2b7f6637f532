// The op that draws tokens.
#include "engine/ops/sample.h"

#include <array>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

constexpr int64_t kSettingsPerRow = sizeof(kernels::SampleSettings) / sizeof(float);

// An operand of this type and shape. With `has_list`, it has one more axis, of any size.
absl::StatusOr<View> ReadForRows(Builder& builder, std::string_view role, DType dtype, Dims shape,
                                 bool has_list = false) {
  BALLAST_ASSIGN_OR_RETURN(const View value, builder.Read(role));
  if (has_list) {
    const bool fits = value.rank() == 2 && !value.shape[1].open();
    shape.push_back(fits ? value.shape[1] : Dim{1});
  }
  if (value.dtype == dtype && value.shape == shape) return builder.Dense(value);
  return InvalidArgument(role, " is ", value.ToString(), ", and must be ", Info(dtype).name,
                         ToString(shape), has_list ? " or have longer rows" : "");
}

absl::Status InferSample(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View x, builder.ReadRows("x"));
  if (x.rank() != 2 || x.columns() < 1 || x.columns() > kernels::kMaxVocabulary) {
    return InvalidArgument("x is ", x.ToString(), ", and must be [rows, vocabulary], with 1 to ",
                           kernels::kMaxVocabulary, " tokens");
  }
  const Dim rows = x.shape[0];
  const bool by_sequence = builder.has_tokens() && rows == builder.sequences();
  const bool by_token = builder.has_tokens() && !by_sequence && rows == builder.tokens();
  if (rows.open() && !by_sequence && !by_token) {
    return builder.NeedFixedAxes(
        Cat("x is ", x.ToString(), ", with several rows for each position"));
  }

  std::vector<View> inputs = {x, {}, {}, {}, {}, {}};
  BALLAST_ASSIGN_OR_RETURN(
      inputs[1], ReadForRows(builder, "settings", DType::kF32, {rows, {kSettingsPerRow}}));
  BALLAST_ASSIGN_OR_RETURN(inputs[2], ReadForRows(builder, "seeds", DType::kI64, {rows}));
  if (builder.Find("mask") != nullptr) {
    const Dim words = {CeilDiv(x.columns(), kernels::kMaskWordBits)};
    BALLAST_ASSIGN_OR_RETURN(inputs[3], ReadForRows(builder, "mask", DType::kI32, {rows, words}));
  }
  for (const auto& [place, role] : {std::pair(4, "prompt"), std::pair(5, "written")}) {
    if (builder.Find(role) == nullptr) continue;
    BALLAST_ASSIGN_OR_RETURN(inputs[place],
                             ReadForRows(builder, role, DType::kI32, {rows}, /*has_list=*/true));
  }

  std::vector<View> results;
  for (const DType dtype : {DType::kI32, DType::kF32, DType::kF32}) {
    BALLAST_ASSIGN_OR_RETURN(results.emplace_back(), builder.NewValue(dtype, {rows}));
  }
  builder.Add("sample", std::move(inputs), results,
              {{"by_sequence", int64_t{by_sequence}}, {"by_token", int64_t{by_token}}});
  return builder.Yield(results);
}

// A sequence's earlier slices draw too, and its last slice's token is the one to stay.
BatchRule BatchOfSample(const Node& node) {
  return {Cut::kAnywhere, /*reads_tables=*/node.attributes.Whole("by_sequence") != 0 ||
                              node.attributes.Whole("by_token") != 0};
}

Work CostOfSample(const Node& node, const BatchShape& shape) {
  constexpr int kPasses = 8;
  constexpr int64_t kTokensPerScan = 4096;  // A GPU goes through the lists once for so many.
  const auto scans = static_cast<int>(CeilDiv(node.inputs[0].columns(), kTokensPerScan));
  Work work = Touching(node.inputs[0], shape, kPasses);
  for (const View& list : std::span(node.inputs).last(2)) {
    if (list.present()) work.plain += Touching(list, shape, scans).plain;
  }
  return work;
}

kernels::Op BindSample(const Node& node, const Placement& place) {
  const auto input = [&](int index) { return place.in(node.inputs[index]).data; };
  const auto output = [&](int index) { return place.out(node.outputs[index]).data; };
  const auto lists = [&](int index) {
    const View& view = node.inputs[index];
    return kernels::Sample::TokenLists{static_cast<const int32_t*>(input(index)),
                                       view.present() ? view.columns() : 0};
  };
  const bool by_sequence = node.attributes.Whole("by_sequence") != 0;
  const bool by_token = node.attributes.Whole("by_token") != 0;
  const View& x = node.inputs[0];
  return kernels::Sample{.x = place.in(x),
                         .rows = place.size(x.rows()),
                         .columns = x.columns(),
                         .settings = static_cast<const kernels::SampleSettings*>(input(1)),
                         .seeds = static_cast<const uint64_t*>(input(2)),
                         .mask = static_cast<const uint32_t*>(input(3)),
                         .prompt = lists(4),
                         .written = lists(5),
                         .positions = by_sequence || by_token ? place.tables.positions : nullptr,
                         .token_sequences = by_token ? place.tables.token_sequences : nullptr,
                         .starts = by_sequence ? place.tables.query_starts : nullptr,
                         .tokens = static_cast<int32_t*>(output(0)),
                         .log_probabilities = static_cast<float*>(output(1)),
                         .log_sums = static_cast<float*>(output(2)),
                         .fault = place.fault,
                         .tag = node.origin};
}

constexpr std::array kSampleOps = {
    OpDef{"sample", InferSample, BatchOfSample, CostOfSample, BindSample}};

}  // namespace

std::span<const OpDef> SampleOps() { return kSampleOps; }

std::string_view Explain(kernels::SampleFault fault) {
  switch (fault) {
    case kernels::SampleFault::kBadSettings:
      return "a row's settings are out of range: they are a finite temperature of 0 or more, a "
             "whole top-k of 0 or more, top-p in (0, 1], min-p in [0, 1], a repetition penalty "
             "above 0, and finite presence and frequency penalties";
    case kernels::SampleFault::kBadLogit:
      return "a row has a logit that is NaN or +inf";
    default:
      return "a row has no token to draw: each is masked, or its logit is -inf";
  }
}

}  // namespace ballast
