#include "engine/run/arena.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/common.h"

namespace ballast {
namespace {

// Far beyond any device, and far from overflow.
constexpr int64_t kMaxTotalBytes = int64_t{1} << 56;

int64_t Padded(int64_t bytes) { return RoundUp(bytes, kernels::kAlignment); }

// The unused parts of an arena. The last is large enough for anything.
class Gaps {
 public:
  using Place = ArenaLayout::Place;

  explicit Gaps(Place all) { Add(all); }

  // From the front of the smallest gap that fits.
  int64_t Take(int64_t bytes) {
    const Place gap = Remove(by_size_.lower_bound({bytes, 0})->second);
    if (gap.bytes > bytes) Add({gap.offset + bytes, gap.bytes - bytes});
    return gap.offset;
  }

  // Joins it to its neighbours.
  void Add(Place gap) {
    if (const int64_t end = gap.offset + gap.bytes; sizes_.contains(end))
      gap.bytes += Remove(end).bytes;
    if (const auto next = sizes_.lower_bound(gap.offset); next != sizes_.begin()) {
      const auto [offset, bytes] = *std::prev(next);
      if (offset + bytes == gap.offset) gap = {offset, Remove(offset).bytes + gap.bytes};
    }
    sizes_.emplace(gap.offset, gap.bytes);
    by_size_.emplace(gap.bytes, gap.offset);
  }

 private:
  Place Remove(int64_t offset) {
    const int64_t bytes = sizes_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return {offset, bytes};
  }

  std::map<int64_t, int64_t> sizes_;  // By offset.
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

// For each buffer, the last node that names it, or -1. Inputs and outputs outlast them all.
std::vector<int> LastUses(const Graph& graph) {
  std::vector<int> last(graph.buffers.size(), -1);
  const auto note = [&](std::span<const View> views, size_t node) {
    for (const View& view : views) {
      if (!view.present()) continue;
      last[view.buffer] = last[graph.Storage(view.buffer)] = static_cast<int>(node);
    }
  };
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    note(graph.nodes[i].inputs, i);
    note(graph.nodes[i].outputs, i);
  }
  note(graph.inputs, graph.nodes.size());
  note(graph.outputs, graph.nodes.size());
  return last;
}

}  // namespace

absl::StatusOr<ArenaLayout> ArenaLayout::Make(const Graph& graph, const PartyShapes& shapes,
                                              std::span<const TableNeeds> tabled) {
  const std::vector<int> last_uses = LastUses(graph);
  ArenaLayout layout;
  for (const PartySet& set : graph.party_sets) layout.shapes_.push_back(Together(set, shapes));
  layout.tables_.resize(graph.party_sets.size());
  layout.places_.resize(graph.buffers.size());
  int64_t total = 0;
  for (size_t i = 0; i < graph.buffers.size(); ++i) {
    const Buffer& buffer = graph.buffers[i];
    if (last_uses[i] < 0 || buffer.kind == Buffer::Kind::kWeight) continue;
    const BatchShape shape = layout.shape(buffer.parties).value_or(BatchShape{});
    BALLAST_ASSIGN_OR_RETURN(
        const TensorType type,
        TensorType::Make(buffer.dtype, {shape.Size(buffer.elements.axis), buffer.elements.count}));
    layout.places_[i].bytes = type.bytes();
    total += type.bytes();
    if (total > kMaxTotalBytes) {
      return InvalidArgument("the program's values take over ", ByteCount(kMaxTotalBytes));
    }
  }
  layout.constants_end_ = layout.AppendBuffers(graph, Buffer::Kind::kConstant);
  for (const auto [set, adapters] : tabled) {
    const std::optional<BatchShape>& shape = layout.shape(set);
    if (shape) layout.tables_[set] = layout.AppendTables(*shape, adapters);
  }
  layout.tables_end_ = layout.bytes_;
  layout.inputs_end_ = layout.AppendBuffers(graph, Buffer::Kind::kInput);
  layout.outputs_end_ = layout.AppendBuffers(graph, Buffer::Kind::kOutput);
  layout.PlaceTemporaries(graph, last_uses);
  layout.PlaceWithinOthers(graph, shapes);
  return layout;
}

SequenceTables ArenaLayout::Tables(int set, std::byte* first) const {
  const TableOffsets& offsets = tables_[set];
  return {.query_starts = reinterpret_cast<int32_t*>(first + offsets.query_starts),
          .key_starts = reinterpret_cast<int32_t*>(first + offsets.key_starts),
          .positions = reinterpret_cast<int32_t*>(first + offsets.positions),
          .token_sequences = reinterpret_cast<int32_t*>(first + offsets.token_sequences),
          .pages = reinterpret_cast<void**>(first + offsets.pages),
          .adapters = reinterpret_cast<kernels::Adapter*>(first + offsets.adapters),
          .adapter_stride = offsets.adapter_stride};
}

int64_t ArenaLayout::Append(int64_t bytes) {
  const int64_t offset = bytes_;
  bytes_ += Padded(bytes);
  return offset;
}

int64_t ArenaLayout::AppendBuffers(const Graph& graph, Buffer::Kind kind) {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (graph.buffers[i].kind == kind) places_[i].offset = Append(places_[i].bytes);
  }
  return bytes_;
}

ArenaLayout::TableOffsets ArenaLayout::AppendTables(const BatchShape& shape, int64_t adapters) {
  const auto table = [&](DType dtype, int64_t count) {
    return Append(ByteSize(dtype, count)) - constants_end_;
  };
  return {.query_starts = table(DType::kI32, shape.sequences + 1),
          .key_starts = table(DType::kI32, shape.sequences + 1),
          .positions = table(DType::kI32, shape.tokens),
          .token_sequences = table(DType::kI32, shape.tokens),
          .pages = table(DType::kI64, shape.sequences * PagesPerSequence(shape)),
          .adapters = Append(shape.sequences * adapters * int64_t{sizeof(kernels::Adapter)}) -
                      constants_end_,
          .adapter_stride = adapters};
}

void ArenaLayout::PlaceTemporaries(const Graph& graph, std::span<const int> last_uses) {
  Gaps gaps({outputs_end_, 2 * kMaxTotalBytes});
  std::multimap<int, Place> live;  // By last use.
  std::vector<bool> placed(places_.size());
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    while (!live.empty() && live.begin()->first < node)
      gaps.Add(live.extract(live.begin()).mapped());
    for (const View& output : graph.nodes[node].outputs) {
      const int buffer = graph.Storage(output.buffer);
      const int64_t bytes = Padded(places_[buffer].bytes);
      if (graph.buffers[buffer].kind != Buffer::Kind::kTemporary || bytes == 0 || placed[buffer])
        continue;
      placed[buffer] = true;
      places_[buffer].offset = gaps.Take(bytes);
      live.emplace(last_uses[buffer], Place{places_[buffer].offset, bytes});
      bytes_ = std::max(bytes_, places_[buffer].offset + bytes);
    }
  }
}

void ArenaLayout::PlaceWithinOthers(const Graph& graph, const PartyShapes& shapes) {
  for (size_t i = 0; i < places_.size(); ++i) {
    const Buffer& buffer = graph.buffers[i];
    if (buffer.kind == Buffer::Kind::kPositions) {
      places_[i].offset = constants_end_ + tables_[buffer.parties].positions;
    } else if (buffer.kind == Buffer::Kind::kWindow) {
      const int64_t rows =
          RowsBefore(graph.party_sets[graph.buffers[buffer.whole].parties],
                     graph.party_sets[buffer.parties].front(), buffer.elements.axis, shapes);
      places_[i].offset =
          places_[buffer.whole].offset + ByteSize(buffer.dtype, rows * buffer.elements.count);
    }
  }
}

}  // namespace ballast
