#include "engine/program/arena.h"

#include <algorithm>
#include <map>

#include "kernels/common.h"

namespace ballast {
namespace {

// Far beyond any device, and far from overflow.
constexpr int64_t kMaxTotalBytes = int64_t{1} << 56;

int64_t Padded(int64_t bytes) { return RoundUp(bytes, kernels::kAlignment); }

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

// First fit. Slots are in the order of their first ops.
void ArenaLayout::PlaceTemporaries(const CheckedProgram& program) {
  struct Tenant {
    int64_t end;
    int last_op;
  };
  std::map<int64_t, Tenant> live;  // By offset.
  for (size_t i = 0; i < places_.size(); ++i) {
    const Slot& slot = program.slots[i];
    const int64_t bytes = Padded(places_[i].bytes);
    if (slot.kind != Slot::Kind::kTemporary || bytes == 0) continue;
    std::erase_if(live, [&](const auto& entry) { return entry.second.last_op < slot.first_op; });
    int64_t offset = outputs_end_;
    for (const auto& [start, tenant] : live) {
      if (start - offset >= bytes) break;
      offset = tenant.end;
    }
    live.emplace(offset, Tenant{offset + bytes, slot.last_op});
    places_[i].offset = offset;
    bytes_ = std::max(bytes_, offset + bytes);
  }
}

}  // namespace ballast
