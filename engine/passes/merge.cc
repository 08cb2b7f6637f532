#include "engine/passes/merge.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "engine/ops/map.h"
#include "engine/passes/align.h"
#include "engine/passes/flow.h"

namespace ballast {
namespace {

using BufferKind = Buffer::Kind;

constexpr int kNoBuffer = -1;

bool AllSame(std::span<const int> buffers) {
  return std::ranges::count(buffers, buffers.front()) == std::ssize(buffers);
}

class Merger {
 public:
  Merger(std::span<const Outline* const> outlines, std::vector<int> order) {
    merged_.outlines = std::move(order);
    merged_.adapters.resize(outlines.size());
    graph_.party_sets.clear();
    for (const int index : merged_.outlines) {
      const Outline& outline = *outlines[index];
      const std::vector<int> none(outline.graph.buffers.size(), kNoBuffer);
      parties_.push_back({&outline, static_cast<int>(merged_.op_names.size()), none, none});
      merged_.op_names.insert(merged_.op_names.end(), outline.op_names.begin(),
                              outline.op_names.end());
    }
    AddInputs();
  }

  void Add(const JointStep& step) {
    PartySet parties;
    for (const JointStep::Part& part : step.parts) parties.push_back(part.party);
    parties.erase(std::unique(parties.begin(), parties.end()), parties.end());
    const int set = SetOf(parties);
    const Outline::Step& first = *step.parts.front().step;
    if (NodeOf(step.parts.front(), 0).Is("low_rank")) {
      AddLowRank(step, set);
    } else {
      for (int i = 0; i < first.end - first.first; ++i) AddNode(step, i, set);
    }
    if (first.kind == Outline::Step::Kind::kFolded) {
      graph_.folded = static_cast<int>(graph_.nodes.size());
    }
    for (size_t i = 0; i < NodeOf(step.parts.front(), 0).outputs.size(); ++i) Return(step, i);
  }

  MergedGraph Finish() && {
    for (int party = 0; party < std::ssize(parties_); ++party) {
      for (View output : parties_[party].outline->graph.outputs) {
        const int returned = parties_[party].returned[output.buffer];
        output.buffer =
            returned != kNoBuffer ? returned : Place(party, output.buffer, SetOf({party}));
        graph_.outputs.push_back(std::move(output));
      }
    }
    return std::move(merged_);
  }

 private:
  struct Party {
    const Outline* outline = nullptr;
    int first_origin = 0;
    // For each of its own buffers, the merged one that has its rows, and the one that returns them.
    std::vector<int> places;
    std::vector<int> returned;
  };

  const Node& NodeOf(const JointStep::Part& part, int index) const {
    return parties_[part.party].outline->NodesOf(*part.step)[index];
  }
  const Buffer& OwnBuffer(int party, int buffer) const {
    return parties_[party].outline->graph.buffers[buffer];
  }
  // By value, since more sets may be added.
  PartySet PartiesOf(int buffer) const { return graph_.party_sets[graph_.buffers[buffer].parties]; }

  int SetOf(const PartySet& parties) {
    const auto [known, is_new] = sets_.try_emplace(parties, graph_.party_sets.size());
    if (is_new) graph_.party_sets.push_back(parties);
    return known->second;
  }

  int AddBuffer(Buffer like, BufferKind kind, int set) {
    like.kind = kind;
    like.parties = set;
    graph_.buffers.push_back(std::move(like));
    return static_cast<int>(graph_.buffers.size()) - 1;
  }

  // Inputs of one type share a buffer, in the order in which their programs declare them.
  void AddInputs() {
    using Type = std::tuple<DType, int64_t, Axis>;
    std::map<std::pair<Type, int>, std::vector<std::pair<int, int>>> alike;
    int fixed = 0;
    for (int party = 0; party < std::ssize(parties_); ++party) {
      std::map<Type, int> declared;
      for (const View& input : parties_[party].outline->graph.inputs) {
        const Dim elements = input.elements();
        const Type type = {input.dtype, elements.count, elements.axis};
        alike[{type, elements.open() ? declared[type]++ : fixed++}].emplace_back(party,
                                                                                 input.buffer);
      }
    }
    for (const auto& [type, inputs] : alike) {
      PartySet parties;
      for (const auto& [party, own] : inputs) parties.push_back(party);
      const int buffer = AddBuffer(OwnBuffer(inputs[0].first, inputs[0].second), BufferKind::kInput,
                                   SetOf(parties));
      for (const auto& [party, own] : inputs) parties_[party].places[own] = buffer;
    }
    for (const Party& party : parties_) {
      for (View input : party.outline->graph.inputs) {
        input.buffer = party.places[input.buffer];
        graph_.inputs.push_back(std::move(input));
      }
    }
  }

  // Where each party's rows of one of a node's inputs are.
  std::vector<int> SourcesOf(const JointStep& step, int node, size_t input) const {
    std::vector<int> sources;
    sources.reserve(step.parts.size());
    for (const JointStep::Part& part : step.parts) {
      sources.push_back(parties_[part.party].places[NodeOf(part, node).inputs[input].buffer]);
    }
    return sources;
  }

  // An empty entry changes nothing. So an update runs for all that have the Linear which it
  // updates, and the two can still be fused.
  void AddLowRank(const JointStep& step, int set) {
    const Node& own = NodeOf(step.parts.front(), 0);
    const std::vector<int> x = SourcesOf(step, 0, 0);
    const std::vector<int> y = SourcesOf(step, 0, 1);
    const int wider = graph_.buffers[y.front()].parties;
    const bool widens = AllSame(x) && AllSame(y) && graph_.buffers[x.front()].parties == wider &&
                        graph_.buffers[y.front()].kind != BufferKind::kInput &&
                        own.inputs[1].dtype == own.outputs[0].dtype;
    const PartySet adapted = graph_.party_sets[set];
    AddNode(step, 0, widens ? wider : set);

    Node& node = graph_.nodes.back();
    node.attributes.Set("entry", int64_t{adapter_entries_});
    for (const JointStep::Part& part : step.parts) {
      merged_.adapters[part.party][adapter_entries_] =
          static_cast<int>(NodeOf(part, 0).attributes.Whole("entry"));
    }
    ++adapter_entries_;
    for (const int party : graph_.party_sets[node.parties]) {
      if (std::ranges::binary_search(adapted, party)) continue;
      std::ranges::replace(parties_[party].places, y.front(), node.outputs[0].buffer);
    }
  }

  void AddNode(const JointStep& step, int index, int set) {
    const int lead = step.parts.front().party;
    Node node = NodeOf(step.parts.front(), index);
    node.parties = set;
    origin_ = node.origin += parties_[lead].first_origin;
    if (node.attributes.Has("cache")) {
      const auto& cache =
          parties_[lead].outline->graph.cache.layers.at(node.attributes.Text("cache"));
      node.attributes.Set("cache", PlaceName(cache));
      graph_.cache.layers[PlaceName(cache)] = cache;
    }

    for (size_t i = 0; i < node.inputs.size(); ++i) {
      int& buffer = node.inputs[i].buffer;
      if (!node.inputs[i].present()) continue;
      const Buffer& own = OwnBuffer(lead, buffer);
      if (!own.elements.open() || own.kind == BufferKind::kPositions) {
        buffer = Place(lead, buffer, set);
        continue;
      }
      buffer = Gathered(set, SourcesOf(step, index, i));
    }

    for (size_t i = 0; i < node.outputs.size(); ++i) {
      int& buffer = node.outputs[i].buffer;
      const int known = parties_[lead].places[buffer];
      buffer = known != kNoBuffer ? known
                                  : AddBuffer(OwnBuffer(lead, buffer), BufferKind::kTemporary, set);
      for (const JointStep::Part& part : step.parts) {
        const int own = NodeOf(part, index).outputs[i].buffer;
        parties_[part.party].places[own] = buffer;
        if (OwnBuffer(part.party, own).kind == BufferKind::kConstant) {
          graph_.buffers[buffer].kind = BufferKind::kConstant;
        }
      }
    }
    graph_.nodes.push_back(std::move(node));
  }

  // The merged buffer for one of a party's own. One that no node writes is made when first needed.
  int Place(int party, int buffer, int set) {
    const Buffer& own = OwnBuffer(party, buffer);
    const auto once = [&](auto& known, const auto& key) {
      const auto [entry, is_new] = known.try_emplace(key);
      if (is_new) entry->second = AddBuffer(own, own.kind, set);
      return std::pair(entry->second, is_new);
    };
    if (own.kind == BufferKind::kPositions) return once(positions_, set).first;
    int& place = parties_[party].places[buffer];
    if (place != kNoBuffer) return place;
    if (own.kind != BufferKind::kWeight) {
      const std::tuple key(own.dtype, own.elements.count, std::string_view(own.literal));
      return place = once(literals_, key).first;
    }
    const PlacedWeight& weight = parties_[party].outline->weights[own.weight];
    const auto [merged, is_new] = once(weights_, weight.residency);
    if (is_new) {
      graph_.buffers[merged].weight = static_cast<int>(merged_.weights.size());
      merged_.weights.push_back(weight.matrix);
    }
    return place = merged;
  }

  // A buffer of `set`, with the rows that each of its parties has in its own source.
  int Gathered(int set, std::vector<int> sources) {
    const int first = sources.front();
    const bool has_one_source = AllSame(sources);
    if (has_one_source && graph_.buffers[first].parties == set) return first;
    const auto [known, is_new] = gathered_.try_emplace({set, sources});
    if (!is_new) return known->second;
    if (has_one_source && IsAlignedPart(graph_.party_sets[set], first)) {
      return known->second = Window(first, set);
    }
    known->second = AddBuffer(graph_.buffers[first], BufferKind::kTemporary, set);
    CopyRows(sources, known->second);
    return known->second;
  }

  // Whether these parties' rows lie side by side in `buffer`, at an address that any kernel takes.
  bool IsAlignedPart(const PartySet& parties, int buffer) const {
    const Buffer& whole = graph_.buffers[buffer];
    const PartySet& all = graph_.party_sets[whole.parties];
    const auto first = std::ranges::lower_bound(all, parties.front());
    return std::equal(parties.begin(), parties.end(), first) &&
           (first == all.begin() ||
            ByteSize(whole.dtype, whole.elements.count) % kernels::kAlignment == 0);
  }

  int Window(int whole, int set) {
    if (graph_.buffers[whole].parties == set) return whole;
    const int window = AddBuffer(graph_.buffers[whole], BufferKind::kWindow, set);
    graph_.buffers[window].whole = whole;
    return window;
  }

  // A source with all of the target's parties is copied whole, and the rest over it. Those go in
  // runs of parties that are neighbours on both sides.
  void CopyRows(std::span<const int> sources, int target) {
    const int set = graph_.buffers[target].parties;
    const PartySet parties = PartiesOf(target);
    const auto has_all = [&](int source) { return graph_.buffers[source].parties == set; };
    const auto whole = std::ranges::find_if(sources, has_all);
    if (whole != sources.end()) AddCopy(*whole, target, set);

    for (size_t first = 0, end = 0; first < sources.size(); first = end) {
      const int source = sources[first];
      const PartySet offered = PartiesOf(source);
      auto next = std::ranges::lower_bound(offered, parties[first]);
      PartySet run;
      for (; end < sources.size() && sources[end] == source && *next == parties[end]; ++next) {
        run.push_back(parties[end++]);
      }
      if (whole == sources.end() || source != *whole) AddCopy(source, target, SetOf(run));
    }
  }

  void AddCopy(int source, int target, int set) {
    const auto rows_of = [&](int buffer) {
      const int window = Window(buffer, set);
      const Buffer& rows = graph_.buffers[window];
      return View::Dense(window, rows.dtype, {{1, rows.elements.axis}, {rows.elements.count}});
    };
    Node copy = CopyNode(rows_of(source), rows_of(target));
    copy.origin = origin_;
    copy.parties = set;
    graph_.nodes.push_back(std::move(copy));
  }

  // If only some parties return a result, theirs is copied, so that the others' is not fetched.
  void Return(const JointStep& step, size_t output) {
    PartySet parties;
    std::vector<int> owns;
    for (const JointStep::Part& part : step.parts) {
      const int own = NodeOf(part, 0).outputs[output].buffer;
      if (OwnBuffer(part.party, own).kind != BufferKind::kOutput) continue;
      parties.push_back(part.party);
      owns.push_back(own);
    }
    if (parties.empty()) return;
    const int result = parties_[parties[0]].places[owns[0]];
    int returned = result;
    if (parties != PartiesOf(result)) {
      returned = AddBuffer(graph_.buffers[result], BufferKind::kOutput, SetOf(parties));
      CopyRows(std::vector(parties.size(), result), returned);
    }
    graph_.buffers[returned].kind = BufferKind::kOutput;
    for (size_t i = 0; i < parties.size(); ++i) parties_[parties[i]].returned[owns[i]] = returned;
  }

  MergedGraph merged_;
  Graph& graph_ = merged_.graph;
  std::vector<Party> parties_;
  int adapter_entries_ = 0;
  int origin_ = 0;  // Of the latest node, under which the copies around it are filed.

  std::map<PartySet, int> sets_;
  // Merged buffers, by what they hold.
  std::map<uint64_t, int> weights_;
  std::map<std::tuple<DType, int64_t, std::string_view>, int> literals_;
  std::map<int, int> positions_;
  std::map<std::pair<int, std::vector<int>>, int> gathered_;
};

// Whether a map reads `source` only where it writes `target`, element by element.
bool ReadsWhereItWrites(const Graph& graph, const Node& node, int source, int target) {
  if (!node.Is("elementwise") || graph.Storage(node.outputs[0].buffer) != target) return false;
  return std::ranges::all_of(node.inputs, [&](View input) {
    if (graph.Storage(input.buffer) != source) return true;
    input.buffer = node.outputs[0].buffer;
    return input == node.outputs[0];
  });
}

// Whether the node at `index` copies a whole value that then has no other use.
bool IsNeedlessCopy(const Graph& graph, const Flow& flow, int index) {
  const Node& copy = graph.nodes[index];
  const auto is_whole_temporary = [&](const View& view) {
    return graph.buffers[view.buffer].kind == BufferKind::kTemporary && view.elements().open() &&
           view.dtype == copy.outputs[0].dtype && graph.IsWhole(view);
  };
  return SoleFunction(copy) == kernels::Function::kCast && is_whole_temporary(copy.inputs[0]) &&
         is_whole_temporary(copy.outputs[0]) &&
         std::ranges::all_of(flow.Readers(copy.inputs[0]), [&](int reader) {
           return reader <= index ||
                  ReadsWhereItWrites(graph, graph.nodes[reader], copy.inputs[0].buffer,
                                     copy.outputs[0].buffer);
         });
}

}  // namespace

MergedGraph Merge(std::span<const Outline* const> outlines) {
  Alignment alignment = Align(outlines);
  Merger merger(outlines, std::move(alignment.outlines));
  for (const JointStep& step : alignment.steps) merger.Add(step);
  return std::move(merger).Finish();
}

Graph ChangeInPlace(Graph graph) {
  const Flow flow(graph);
  std::vector<int> needless;
  for (int i = graph.folded; i < std::ssize(graph.nodes); ++i) {
    if (IsNeedlessCopy(graph, flow, i)) needless.push_back(i);
  }
  for (const int index : needless) {
    const Node copy = std::exchange(graph.nodes[index], {});
    Buffer& target = graph.buffers[copy.outputs[0].buffer];
    target.whole = graph.Storage(copy.inputs[0].buffer);
    target.kind = BufferKind::kWindow;
  }
  for (Buffer& buffer : graph.buffers) {
    if (buffer.kind == BufferKind::kWindow) buffer.whole = graph.Storage(buffer.whole);
  }
  return CloseHoles(std::move(graph));
}

}  // namespace ballast
