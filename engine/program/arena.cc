#include "engine/program/arena.h"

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

}  // namespace

absl::StatusOr<ArenaLayout> ArenaLayout::Make(const CheckedProgram& program,
                                              const BatchShape& shape) {
  ArenaLayout layout;
  int64_t total = 0;
  for (const Slot& slot : program.slots) {
    BALLAST_ASSIGN_OR_RETURN(const TensorType type, Resolve(slot.type, shape));
    layout.places_.push_back({.bytes = type.bytes()});
    total += type.bytes();
    if (total > kMaxTotalBytes) {
      return InvalidArgument("the program's values take over ", ByteCount(kMaxTotalBytes));
    }
  }
  if (program.reads_tables) {
    const auto table = [&](int64_t count) { return layout.Append(ByteSize(DType::kI32, count)); };
    layout.query_starts_ = table(shape.sequences + 1);
    layout.key_starts_ = table(shape.sequences + 1);
    layout.positions_ = table(shape.tokens);
    layout.token_sequences_ = table(shape.tokens);
    layout.pages_ =
        layout.Append(shape.sequences * shape.pages_per_sequence() * int64_t{sizeof(void*)});
  }
  layout.header_end_ = layout.AppendSlots(program, Slot::Kind::kConstant);
  layout.inputs_end_ = layout.AppendSlots(program, Slot::Kind::kInput);
  layout.outputs_end_ = layout.AppendSlots(program, Slot::Kind::kOutput);
  layout.PlaceTemporaries(program);
  return layout;
}

SequenceTables ArenaLayout::Tables(std::byte* base) const {
  return {.query_starts = reinterpret_cast<int32_t*>(base + query_starts_),
          .key_starts = reinterpret_cast<int32_t*>(base + key_starts_),
          .positions = reinterpret_cast<int32_t*>(base + positions_),
          .token_sequences = reinterpret_cast<int32_t*>(base + token_sequences_),
          .pages = reinterpret_cast<void**>(base + pages_)};
}

int64_t ArenaLayout::Append(int64_t bytes) {
  const int64_t offset = bytes_;
  bytes_ += Padded(bytes);
  return offset;
}

int64_t ArenaLayout::AppendSlots(const CheckedProgram& program, Slot::Kind kind) {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (program.slots[i].kind == kind) places_[i].offset = Append(places_[i].bytes);
  }
  return bytes_;
}

// Slots are in the order of their first ops.
void ArenaLayout::PlaceTemporaries(const CheckedProgram& program) {
  Gaps gaps({outputs_end_, 2 * kMaxTotalBytes});
  std::multimap<int, Place> live;  // By last op.
  for (size_t i = 0; i < places_.size(); ++i) {
    const Slot& slot = program.slots[i];
    const int64_t bytes = Padded(places_[i].bytes);
    if (slot.kind != Slot::Kind::kTemporary || bytes == 0) continue;
    while (!live.empty() && live.begin()->first < slot.first_op) {
      gaps.Add(live.extract(live.begin()).mapped());
    }
    places_[i].offset = gaps.Take(bytes);
    live.emplace(slot.last_op, Place{places_[i].offset, bytes});
    bytes_ = std::max(bytes_, places_[i].offset + bytes);
  }
}

}  // namespace ballast
