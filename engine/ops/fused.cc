// The ops of kernels/fused_ops.h. Passes make their nodes, whose rules follow from their members'.
#include <algorithm>
#include <array>

#include "engine/ops/op.h"

namespace ballast {
namespace {

BatchRule BatchOfMembers(const Node& node) {
  BatchRule all = RowByRow(node);
  for (const Node& member : node.members) {
    const BatchRule own = member.op->batch(member);
    all = {std::min(all.cut, own.cut), all.reads_tables || own.reads_tables};
  }
  return all;
}

Work CostOfMembers(const Node& node, const BatchShape& shape) {
  Work all;
  for (const Node& member : node.members) {
    const Work own = member.op->cost(member, shape);
    all = {all.matrix + own.matrix, all.plain + own.plain, all.split + own.split};
  }
  return all;
}

template <class Kernel>
Kernel KernelOf(const Node& member, const Placement& place) {
  return std::get<Kernel>(member.op->bind(member, place));
}

kernels::Op BindFusedLinears(const Node& node, const Placement& place) {
  kernels::FusedLinears fused;
  for (const Node& member : node.members) {
    if (member.Is("normalize")) {
      (fused.join ? fused.last_norm : fused.norm) = KernelOf<kernels::Normalize>(member, place);
    } else if (member.Is("linear")) {
      fused.linears.push_back(KernelOf<kernels::Linear>(member, place));
    } else {
      fused.join = KernelOf<kernels::Elementwise>(member, place);
    }
  }
  return fused;
}

// Its members are gate [up] activation down [add].
kernels::Op BindRoutedFeedForward(const Node& node, const Placement& place) {
  auto member = node.members.begin();
  kernels::RoutedFeedForward fused = {.gate = KernelOf<kernels::RoutedLinear>(*member++, place),
                                      .joins = node.attributes.Whole("joins") != 0};
  if (member->Is("routed_linear")) fused.up = KernelOf<kernels::RoutedLinear>(*member++, place);
  const kernels::Op activation = member->op->bind(*member, place);
  if (const auto* tuned = std::get_if<kernels::Elementwise>(&activation)) {
    fused.activation = *tuned;
  } else {
    fused.activation = std::get<kernels::Map>(activation);
  }
  fused.down = KernelOf<kernels::RoutedLinear>(*++member, place);
  if (++member != node.members.end()) fused.add = KernelOf<kernels::Elementwise>(*member, place);
  return fused;
}

// Of its last two members.
kernels::TopKAndSoftmax ChoiceOf(const Node& node, const Placement& place) {
  const bool softmax_first = node.members.back().Is("top_k");
  return {KernelOf<kernels::TopK>(node.members.end()[softmax_first ? -1 : -2], place),
          KernelOf<kernels::Softmax>(node.members.end()[softmax_first ? -2 : -1], place),
          softmax_first};
}

kernels::Op BindTopKAndSoftmax(const Node& node, const Placement& place) {
  return ChoiceOf(node, place);
}

kernels::Op BindRouter(const Node& node, const Placement& place) {
  kernels::Router fused = {.scores = KernelOf<kernels::Linear>(node.members.end()[-3], place),
                           .choice = ChoiceOf(node, place)};
  const Node& first = node.members.front();
  if (first.Is("normalize")) fused.norm = KernelOf<kernels::Normalize>(first, place);
  return fused;
}

// Of [[norm] rope] [norm] rope append: the queries' first, then the keys'.
kernels::RotateAndAppend RotationsOf(std::span<const Node> members, const Placement& place) {
  const auto take_last = [&]<class Kernel>(std::string_view op, std::optional<Kernel>& kernel) {
    if (members.empty() || !members.back().Is(op)) return;
    kernel = KernelOf<Kernel>(members.back(), place);
    members = members.first(members.size() - 1);
  };
  kernels::RotateAndAppend fused;
  fused.append = KernelOf<kernels::AppendToCache>(members.end()[-1], place);
  fused.keys = KernelOf<kernels::Rope>(members.end()[-2], place);
  members = members.first(members.size() - 2);
  take_last("normalize", fused.key_norm);
  take_last("rope", fused.queries);
  take_last("normalize", fused.query_norm);
  return fused;
}

kernels::Op BindRotateAndAppend(const Node& node, const Placement& place) {
  return RotationsOf(node.members, place);
}

// Its members are those, or an append alone, and then the attention.
kernels::Op BindAppendAndAttend(const Node& node, const Placement& place) {
  const auto before = std::span(node.members).first(node.members.size() - 1);
  kernels::AppendAndAttend fused = {.attention =
                                        KernelOf<kernels::Attention>(node.members.back(), place)};
  if (before.size() == 1) {
    fused.append = KernelOf<kernels::AppendToCache>(before.front(), place);
  } else {
    fused.append = RotationsOf(before, place);
  }
  return fused;
}

kernels::Op BindAdaptedLinears(const Node& node, const Placement& place) {
  kernels::AdaptedLinears fused;
  for (const Node& member : node.members) {
    if (member.Is("linear")) {
      fused.base.linears.push_back(KernelOf<kernels::Linear>(member, place));
    } else if (member.Is("low_rank")) {
      fused.updates.push_back(KernelOf<kernels::LowRank>(member, place));
    } else {
      fused.join = KernelOf<kernels::Elementwise>(member, place);
    }
  }
  return fused;
}

constexpr std::array kFusedOps = {
    OpDef{"adapted_linears", NoStatement, BatchOfMembers, CostOfMembers, BindAdaptedLinears},
    OpDef{"fused_linears", NoStatement, BatchOfMembers, CostOfMembers, BindFusedLinears},
    OpDef{"routed_feed_forward", NoStatement, BatchOfMembers, CostOfMembers, BindRoutedFeedForward},
    OpDef{"top_k_and_softmax", NoStatement, BatchOfMembers, CostOfMembers, BindTopKAndSoftmax},
    OpDef{"router", NoStatement, BatchOfMembers, CostOfMembers, BindRouter},
    OpDef{"rotate_and_append", NoStatement, BatchOfMembers, CostOfMembers, BindRotateAndAppend},
    OpDef{"append_and_attend", NoStatement, BatchOfMembers, CostOfMembers, BindAppendAndAttend}};

}  // namespace

std::span<const OpDef> FusedOps() { return kFusedOps; }

}  // namespace ballast
