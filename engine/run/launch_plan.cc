#include "engine/run/launch_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ballast {
namespace {

using Launches = std::vector<kernels::Op>;

// By rows, at which both x and y stay aligned.
Launches Divide(const kernels::Linear& whole, int count) {
  constexpr int64_t kLeastRows = 16;  // Each part decodes all of the weight.
  const int64_t x_pitch = ByteSize(whole.x.dtype, whole.weight.columns);
  const int64_t y_pitch = ByteSize(whole.y.dtype, whole.n);
  const int64_t granule =
      kernels::kAlignment / std::gcd(std::gcd(x_pitch, y_pitch), kernels::kAlignment);
  const int64_t rows = RoundUp(CeilDiv(whole.m, count), std::max(granule, kLeastRows));
  Launches parts;
  for (int64_t first = 0; first < whole.m; first += rows) {
    kernels::Linear part = whole;
    part.m = std::min(rows, whole.m - first);
    part.x.data = static_cast<const std::byte*>(whole.x.data) + first * x_pitch;
    part.y.data = static_cast<std::byte*>(whole.y.data) + first * y_pitch;
    parts.emplace_back(part);
  }
  return parts;
}

// The kernels that can do far more work than they have memory take a `part`.
template <class Kernel>
Launches Divide(Kernel op, int count) {
  Launches parts;
  if constexpr (requires { op.part; }) {
    for (op.part = {0, count}; op.part.index < count; ++op.part.index) parts.emplace_back(op);
  } else {
    parts.emplace_back(op);
  }
  return parts;
}

bool HasWork(const Node& node, const Placement& place) {
  return place.size((node.outputs.empty() ? node.inputs : node.outputs).front().elements()) > 0;
}

void AddLaunches(const Node& node, const Placement& place, const LaunchPlan::Target& target,
                 LaunchPlan& plan) {
  constexpr double kMostParts = 4096;
  if (!HasWork(node, place)) return;
  const double seconds = SecondsFor(node, place.shape, target.device);
  const int count =
      static_cast<int>(std::clamp(std::ceil(seconds / target.longest_launch), 1.0, kMostParts));
  if (count > 1 && !node.members.empty()) {
    for (const Node& member : node.members) AddLaunches(member, place, target, plan);
    return;
  }
  Launches parts =
      std::visit([count](const auto& op) { return Divide(op, count); }, node.op->bind(node, place));
  for (kernels::Op& part : parts) {
    plan.ops.push_back(std::move(part));
    plan.sources.push_back({&node, seconds / static_cast<double>(parts.size())});
  }
}

}  // namespace

LaunchPlan LaunchPlan::Make(const std::shared_ptr<const Routine>& routine, ArenaLayout layout,
                            const Target& target) {
  const Graph& graph = routine->graph;
  LaunchPlan plan = {.routine = routine, .layout = std::move(layout), .arena = target.arena};
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    const Buffer& buffer = graph.buffers[i];
    plan.buffers.push_back(buffer.kind == Buffer::Kind::kWeight
                               ? static_cast<std::byte*>(routine->weights[buffer.weight].data)
                               : plan.arena + plan.layout.place(i).offset);
  }
  plan.ops.reserve(graph.nodes.size() - graph.folded);
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const Node& node = graph.nodes[i];
    const std::optional<BatchShape>& shape = plan.layout.shape(node.parties);
    if (!shape) continue;
    const Placement place = {
        .graph = graph,
        .shape = *shape,
        .buffers = plan.buffers,
        .weights = routine->weights,
        .tables = plan.layout.Tables(node.parties, plan.arena + plan.layout.constants_end()),
        .fault = target.fault};
    if (i >= graph.folded) {
      AddLaunches(node, place, target, plan);
    } else if (HasWork(node, place)) {
      plan.folded.push_back(node.op->bind(node, place));
    }
  }
  return plan;
}

int64_t LaunchPlan::bytes() const {
  constexpr size_t kRecordedBytes = 4096;  // What CUDA's driver keeps for a kernel in a graph.
  return static_cast<int64_t>((folded.capacity() + ops.capacity()) * sizeof(kernels::Op) +
                              ops.size() * kRecordedBytes +
                              buffers.size() * (sizeof(std::byte*) + sizeof(ArenaLayout::Place)));
}

}  // namespace ballast
