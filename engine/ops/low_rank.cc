// What FindAdapters() makes. A "low_rank" node takes x and y, and its "entry" is
// a place in each sequence's row of adapters.
#include <array>

#include "engine/ops/op.h"

namespace ballast {
namespace {

BatchRule BatchOfLowRank(const Node& /*node*/) { return {Cut::kAnywhere, /*reads_tables=*/true}; }

// The rank is data. This one is within a factor of ten of nearly any.
Work CostOfLowRank(const Node& node, const BatchShape& shape) {
  constexpr double kRank = 32;
  return {.plain = kRank * (ValuesOf(node.inputs[0], shape) + ValuesOf(node.inputs[1], shape))};
}

kernels::Op BindLowRank(const Node& node, const Placement& place) {
  const View& x = node.inputs[0];
  const View& out = node.outputs[0];
  const bool by_token = out.rows().axis == Axis::kTokens;
  return kernels::LowRank{.x = place.in(x),
                          .y = place.in(node.inputs[1]),
                          .m = place.size(out.rows()),
                          .k = x.columns(),
                          .first_row = node.attributes.Whole("first_row"),
                          .n = out.columns(),
                          .adapters = place.tables.adapters + node.attributes.Whole("entry"),
                          .stride = place.tables.adapter_stride,
                          .sequences = place.shape.sequences,
                          .query_starts = by_token ? place.tables.query_starts : nullptr,
                          .token_sequences = by_token ? place.tables.token_sequences : nullptr,
                          .out = place.out(out)};
}

constexpr std::array kLowRankOps = {
    OpDef{"low_rank", NoStatement, BatchOfLowRank, CostOfLowRank, BindLowRank}};

}  // namespace

std::span<const OpDef> LowRankOps() { return kLowRankOps; }

}  // namespace ballast
