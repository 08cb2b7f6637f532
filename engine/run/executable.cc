#include "engine/run/executable.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>

#include "engine/ops/routed.h"
#include "engine/ops/sample.h"
#include "engine/passes/passes.h"
#include "engine/run/arena.h"
#include "engine/weights/checksum.h"

namespace ballast {
namespace {

absl::Status CheckVersions(const Program& program, std::span<const WeightLease> leases) {
  for (size_t i = 0; i < leases.size(); ++i) {
    const std::string& name = program.weights()[i];
    const auto bound = program.weight_versions().find(name);
    if (bound == program.weight_versions().end() || bound->second == leases[i].version()) continue;
    return Error(Reason::kWeightReplaced, name,
                 Cat("weight ", Quote(name), " has been replaced: the program is bound to version ",
                     Quote(bound->second), ", and it is now ", Quote(leases[i].version())));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> DigestOf(std::span<const WeightLease> leases) {
  constexpr size_t kDigits = 16;
  if (leases.empty()) return "";
  Sha256 digest;
  for (const WeightLease& lease : leases) digest.Add(std::as_bytes(std::span(lease.version())));
  BALLAST_ASSIGN_OR_RETURN(const std::string digits, digest.Finish());
  return digits.substr(0, kDigits);
}

std::vector<kernels::Adapter> AdaptersOf(const Graph& graph,
                                         std::span<const PlacedWeight> weights) {
  std::vector<kernels::Adapter> adapters;
  for (const AdapterWeights& adapter : graph.adapters) {
    const kernels::Matrix& a = weights[adapter.a].matrix;
    adapters.push_back({.a = a.data,
                        .b = weights[adapter.b].matrix.data,
                        .scale = adapter.scale,
                        .rank = static_cast<int16_t>(a.rows),
                        .dtype = a.dtype});
  }
  return adapters;
}

std::span<const Node> MembersOrItself(const Node& node) {
  return node.members.empty() ? std::span(&node, 1) : node.members;
}

// Whether a node needs the final value of something that was pooled.
bool NeedsWholeSequences(const Graph& graph) {
  std::vector<bool> pooled(graph.buffers.size());
  const auto is_pooled = [&](const View& view) { return view.present() && pooled[view.buffer]; };
  for (const Node& fused : graph.nodes) {
    for (const Node& node : MembersOrItself(fused)) {
      const std::optional<int> input = node.op->batch(node).needs_final;
      if (input && is_pooled(node.inputs[*input])) return true;
      if (!node.Is("pool") && std::ranges::none_of(node.inputs, is_pooled)) continue;
      for (const View& output : node.outputs) pooled[output.buffer] = true;
    }
  }
  return false;
}

// The same for nodes that differ only in their buffers and their cache.
std::string FormOf(Node node) {
  std::string absent;  // Keys and values in a cache have shapes, but no buffers.
  for (View& input : node.inputs) {
    input.buffer = std::min(input.buffer, 0);
    if (!input.present()) absent += input.ToString();
  }
  if (node.attributes.Has("cache")) node.attributes.Set("cache", std::string());
  return node.ToString() + absent;
}

void ApplyBatchRules(Executable& made) {
  const Graph& graph = made.graph;
  const auto is_open = [](const View& view) { return view.elements().open(); };
  made.cut = std::ranges::any_of(graph.inputs, is_open) ? Cut::kAnywhere : Cut::kNowhere;
  std::set<std::string> forms;
  for (const Node& fused : graph.nodes) {
    made.cut = std::min(made.cut, fused.op->batch(fused).cut);
    for (const Node& node : MembersOrItself(fused)) {
      BatchRule::Admit* admit = node.op->batch(node).admit;
      if (admit != nullptr && forms.insert(FormOf(node)).second) {
        made.admitting.emplace_back(&node, admit);
      }
    }
  }
  if (NeedsWholeSequences(graph)) made.cut = std::min(made.cut, Cut::kBetweenSequences);
  made.mergeable = made.cut != Cut::kNowhere;
}

// How much the arena grows for each token or sequence, judged where alignment no longer matters.
absl::StatusOr<int64_t> BytesForEach(Axis axis, const Executable& made) {
  constexpr int64_t kMany = 256;
  const auto lay_out = [&](const BatchShape& shape) {
    return ArenaLayout::Make(made.graph, {shape}, made.routine->tabled);
  };
  const BatchShape shape = axis == Axis::kTokens ? BatchShape{.tokens = kMany, .sequences = 1}
                                                 : BatchShape{.sequences = kMany};
  BALLAST_ASSIGN_OR_RETURN(const ArenaLayout none, lay_out({}));
  BALLAST_ASSIGN_OR_RETURN(const ArenaLayout many, lay_out(shape));
  return std::max<int64_t>((many.bytes() - none.bytes()) / kMany, 1);
}

// Every node's cost is at most linear in each of these, so a few shapes give the coefficients.
Estimate EstimateOf(const Executable& made, const DeviceInfo& device) {
  const auto total = [&](const BatchShape& shape) {
    double seconds = 0;
    for (const Node& node : made.graph.nodes) seconds += SecondsFor(node, shape, device);
    return seconds;
  };
  Estimate estimate = {.fixed = total({})};
  const double one_token = total({.tokens = 1});
  estimate.per_token = one_token - estimate.fixed;
  estimate.per_sequence = total({.sequences = 1}) - estimate.fixed;
  estimate.per_score = total({.tokens = 1, .queries = 1, .keys = 1}) - one_token;
  for (const kernels::Matrix& weight : made.routine->weights) {
    estimate.for_weights +=
        static_cast<double>(weight.rows * weight.columns) / device.multiply_adds_per_second;
  }
  return estimate;
}

// A language model's batch should delay others' decoding only briefly. An encoder does so little
// for each token that it needs many more to fill a GPU.
int64_t MostTokens(const Executable& made, const RunOptions& options) {
  constexpr double kUsual = 512;
  constexpr double kMostForEncoder = 16384;
  constexpr double kEncoderSeconds = 0.05;
  if (options.max_batch_tokens > 0) return options.max_batch_tokens;
  const bool encodes = made.cut == Cut::kBetweenSequences && made.graph.cache.empty();
  const double per_token = std::max(made.estimate.per_token, kEncoderSeconds / kMostForEncoder);
  return std::llround(std::max(encodes ? kEncoderSeconds / per_token : 0, kUsual));
}

}  // namespace

double SecondsFor(const Node& node, const BatchShape& shape, const DeviceInfo& device) {
  const Work work = node.op->cost(node, shape);
  return (work.matrix + work.plain * device.plain_slowdown + work.split * device.split_slowdown) /
         device.multiply_adds_per_second;
}

double Estimate::Seconds(const BatchShape& shape) const {
  const auto keys = static_cast<double>(std::max(shape.queries, shape.keys));
  return fixed + static_cast<double>(shape.tokens) * (per_token + keys * per_score) +
         static_cast<double>(shape.sequences) * per_sequence;
}

absl::StatusOr<std::shared_ptr<const Executable>> Executable::Make(
    std::shared_ptr<const Program> program, std::span<const WeightLease> leases,
    const Arguments& arguments, const RunOptions& options, const DeviceInfo& device,
    Routines& routines) {
  BALLAST_RETURN_IF_ERROR(CheckVersions(*program, leases));
  std::vector<TensorType> types;
  std::vector<PlacedWeight> weights;
  std::vector<uint64_t> generations;
  for (const WeightLease& lease : leases) {
    types.push_back(lease.type());
    weights.push_back({lease.matrix(), lease.residency()});
    generations.push_back(lease.generation());
  }

  // Values get half of the scratch allowance: an eighth of that for constants, and three quarters
  // for what grows with the tokens or the sequences.
  const int64_t value_bytes = device.scratch_allowance() / 2;
  BALLAST_ASSIGN_OR_RETURN(Graph graph, Check(*program, {types, arguments.sizes, arguments.shape}));
  BALLAST_ASSIGN_OR_RETURN(CacheRecipe recipe, RecipeOf(graph, *program, generations));
  graph = Simplify(std::move(graph), options.fusion, value_bytes / 8);
  FillMatrixTables(weights, graph);
  std::vector<kernels::Adapter> adapters = AdaptersOf(graph, weights);
  BALLAST_ASSIGN_OR_RETURN(Outline outline, Outline::Make(*program, std::move(graph), weights));

  static std::atomic<uint64_t> serials = 0;
  std::shared_ptr<Executable> made(
      new Executable{.serial = ++serials, .routine = routines.For(std::move(outline))});
  WeightVersions versions;
  for (size_t i = 0; i < leases.size(); ++i) {
    versions[program->weights()[i]] = leases[i].version();
    made->residencies.push_back(leases[i].residency());
  }
  made->versions = std::make_shared<const WeightVersions>(std::move(versions));
  BALLAST_ASSIGN_OR_RETURN(made->weights_version, DigestOf(leases));
  made->recipe = std::move(recipe);
  made->adapters = std::move(adapters);
  ApplyBatchRules(*made);
  BALLAST_ASSIGN_OR_RETURN(const int64_t token_bytes, BytesForEach(Axis::kTokens, *made));
  BALLAST_ASSIGN_OR_RETURN(const int64_t sequence_bytes, BytesForEach(Axis::kSequences, *made));
  made->estimate = EstimateOf(*made, device);
  made->batch_tokens =
      std::clamp<int64_t>(value_bytes * 3 / 4 / token_bytes, 1, MostTokens(*made, options));
  made->batch_sequences =
      std::clamp<int64_t>(value_bytes * 3 / 4 / sequence_bytes, 1, made->batch_tokens);
  made->program = std::move(program);
  return made;
}

bool Executable::Matches(std::span<const WeightLease> leases) const {
  return std::ranges::equal(residencies, leases, {}, {}, &WeightLease::residency);
}

absl::Status Executable::Admit(const BatchShape& request) const {
  for (const auto& [node, admit] : admitting) {
    const absl::Status status = admit(*node, request);
    if (!status.ok()) return InContext(program->Label(node->origin), status);
  }
  return absl::OkStatus();
}

absl::Status Executable::DescribeFault(const kernels::IndexFault& fault) const {
  if (program->statements()[fault.tag].op == "sample") {
    return InvalidArgument(program->Label(fault.tag), ": ",
                           Explain(static_cast<kernels::SampleFault>(fault.index)));
  }
  const auto node = std::ranges::find_if(graph.nodes, [&](const Node& candidate) {
    return candidate.origin == fault.tag && candidate.attributes.Has("range");
  });
  return InvalidArgument(program->Label(fault.tag), ": index ", fault.index, " is outside ",
                         node != graph.nodes.end() ? node->attributes.Text("range") : "its table");
}

int64_t Executable::bytes() const {
  constexpr int64_t kBytesPerWeight = 256;
  return program->bytes() + std::ssize(*versions) * kBytesPerWeight;
}

}  // namespace ballast
