#include "engine/run/routine.h"

#include <algorithm>
#include <atomic>

#include "engine/ops/op.h"
#include "engine/passes/merge.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

// Programs are merged while the device waits, and the largest models have a third of this.
constexpr size_t kMostNodesToMix = size_t{1} << 14;

std::shared_ptr<Routine> NewRoutine(Graph graph, bool fuse) {
  static std::atomic<uint64_t> serials = 0;
  auto made = std::make_shared<Routine>();
  made->serial = ++serials;
  std::map<int, int64_t> tabled;  // From a set of parties to the width of its table of adapters.
  for (const Buffer& buffer : graph.buffers) {
    if (buffer.kind == Buffer::Kind::kPositions) tabled.try_emplace(buffer.parties);
    made->counts_sequences = made->counts_sequences || buffer.elements.axis == Axis::kSequences;
  }
  for (const Node& node : graph.nodes) {
    if (!node.op->batch(node).reads_tables) continue;
    int64_t& width = tabled[node.parties];
    if (node.Is("low_rank")) width = std::max(width, node.attributes.Whole("entry") + 1);
  }
  for (const auto& [set, width] : tabled) made->tabled.push_back({set, width});
  made->counts_sequences = made->counts_sequences || !tabled.empty();
  made->graph = fuse ? Fuse(std::move(graph)) : std::move(graph);
  return made;
}

}  // namespace

Backbone::Backbone(const Outline& outline) {
  std::map<uint64_t, int64_t> read;
  for (const Node& node : outline.graph.nodes) {
    for (const View& input : node.inputs) {
      if (!input.present()) continue;
      const Buffer& buffer = outline.graph.buffers[input.buffer];
      if (buffer.kind != Buffer::Kind::kWeight) continue;
      read[outline.weights[buffer.weight].residency] = buffer.elements.count;
    }
  }
  constexpr int64_t kNegligible = 1024;  // Times smaller than the largest.
  constexpr uint64_t kHashFactor = 0x9E3779B97F4A7C15;
  int64_t largest = 0;
  for (const auto& [residency, values] : read) largest = std::max(largest, values);
  for (const auto& [residency, values] : read) {
    if (values < largest / kNegligible) continue;
    weights_.emplace_back(residency, values);
    values_ += values;
    fingerprint_ = (fingerprint_ + residency) * kHashFactor;
  }
}

int64_t Backbone::ValuesSharedWith(const Backbone& other) const {
  if (fingerprint_ == other.fingerprint_) return values_;
  int64_t shared = 0;
  auto theirs = other.weights_.begin();
  for (const auto& [residency, values] : weights_) {
    while (theirs != other.weights_.end() && theirs->first < residency) ++theirs;
    if (theirs != other.weights_.end() && theirs->first == residency) shared += values;
  }
  return shared;
}

std::shared_ptr<const Routine> Routine::Make(Outline outline, bool fuse) {
  const Graph& plain = outline.graph;
  std::shared_ptr<Routine> made = NewRoutine(plain, fuse);
  for (const PlacedWeight& weight : outline.weights) made->weights.push_back(weight.matrix);
  made->op_names = outline.op_names;
  Party& only = made->parties.emplace_back();
  for (int i = 0; i < std::ssize(plain.adapters); ++i) only.adapters.emplace_back(i, i);
  made->backbone = Backbone(outline);
  const auto is_open = [](const View& view) { return view.elements().open(); };
  made->has_fixed_inputs = !std::ranges::all_of(plain.inputs, is_open);
  if (made->backbone.values() > 0 && std::ranges::any_of(plain.inputs, is_open) &&
      plain.nodes.size() <= kMostNodesToMix) {
    made->outline = std::move(outline);
  }
  return made;
}

std::shared_ptr<const Routine> Routine::Mix(std::span<const Routine* const> routines, bool fuse,
                                            std::vector<int>& order) {
  std::vector<const Outline*> outlines;
  for (const Routine* routine : routines) outlines.push_back(&routine->outline.value());
  MergedGraph merged = Merge(outlines);
  std::shared_ptr<Routine> made = NewRoutine(std::move(merged.graph), fuse);
  made->graph = ChangeInPlace(std::move(made->graph));
  made->weights = std::move(merged.weights);
  made->op_names = std::move(merged.op_names);
  order = std::move(merged.outlines);
  Party next;
  for (const int index : order) {
    const std::map<int, int>& adapters = merged.adapters[made->parties.size()];
    next.adapters.assign(adapters.begin(), adapters.end());
    made->parties.push_back(next);
    next.first_input += routines[index]->graph.inputs.size();
    next.first_output += routines[index]->graph.outputs.size();
  }
  return made;
}

bool Routine::MixesWith(const Routine& other) const {
  return outline && other.outline &&
         2 * backbone.ValuesSharedWith(other.backbone) >=
             std::min(backbone.values(), other.backbone.values());
}

int64_t Routine::bytes() const {
  return graph.bytes() + (outline ? outline->bytes() : 0) +
         static_cast<int64_t>(weights.size() * sizeof(kernels::Matrix) +
                              op_names.size() * sizeof(std::string_view));
}

std::shared_ptr<const Routine> Routines::For(Outline outline) {
  const std::string digest = outline.digest;
  std::unique_lock lock(mutex_);
  if (auto known = by_digest_[digest].routine.lock()) return known;
  lock.unlock();

  std::shared_ptr<const Routine> made = Routine::Make(std::move(outline), fuse_);
  const int64_t bytes = made->bytes();
  lock.lock();
  std::erase_if(by_digest_, [](const auto& item) { return item.second.routine.expired(); });
  Entry& entry = by_digest_[digest];
  if (auto known = entry.routine.lock()) return known;
  entry = {made, bytes};
  return made;
}

int64_t Routines::bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = 0;
  for (const auto& [digest, entry] : by_digest_) total += entry.routine.expired() ? 0 : entry.bytes;
  return total;
}

}  // namespace ballast
