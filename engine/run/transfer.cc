#include "engine/run/transfer.h"

#include <algorithm>

namespace ballast {
namespace {

// Copying a piece of this size on the host takes about as long as starting a copy to the device.
constexpr int64_t kLargePieceBytes = int64_t{128} << 10;

int64_t HostBytes(const std::vector<Batch::Piece>& pieces) {
  int64_t bytes = 0;
  for (const Batch::Piece& piece : pieces) bytes += piece.on_host ? piece.bytes : 0;
  return bytes;
}

}  // namespace

Transfer::Transfer(const Batch& batch, const LaunchPlan& plan, Backend& backend,
                   std::span<std::byte> mirror, HostPool& host_pool)
    : batch_(batch),
      plan_(plan),
      backend_(backend),
      mirror_(mirror),
      host_pool_(host_pool),
      inputs_(batch.Inputs()),
      outputs_(batch.Outputs()) {
  const int64_t pieces = std::ssize(inputs_) + std::ssize(outputs_);
  gathered_ = MirrorOffset(plan.layout.outputs_end()) <=
              std::min(std::ssize(mirror), pieces * kLargePieceBytes);
}

absl::Status Transfer::SendLiterals() {
  const std::vector<Buffer>& buffers = batch_.routine()->graph.buffers;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (buffers[i].literal.empty()) continue;
    const auto* bytes = reinterpret_cast<const std::byte*>(buffers[i].literal.data());
    BALLAST_RETURN_IF_ERROR(backend_.Copy(plan_.buffers[i], bytes, plan_.layout.place(i).bytes));
  }
  return absl::OkStatus();
}

absl::Status Transfer::Send(int ahead) {
  const int64_t tables_bytes = MirrorOffset(plan_.layout.tables_end());
  std::byte* front = mirror_.data();
  if (tables_bytes > std::ssize(mirror_)) {
    BALLAST_ASSIGN_OR_RETURN(long_tables_, host_pool_.Acquire(tables_bytes));
    front = long_tables_.data();
  }
  Stage(front, ahead);
  const Backend::Errand::Leg in = LegIn(front);
  BALLAST_RETURN_IF_ERROR(backend_.Copy(in.target, in.source, in.bytes));

  for (const Batch::Piece& piece : inputs_) {
    if (Mirrored(piece)) continue;
    BALLAST_RETURN_IF_ERROR(backend_.Copy(OnDevice(piece), piece.outside, piece.bytes));
  }
  return absl::OkStatus();
}

absl::Status Transfer::Fetch() {
  if (std::ranges::any_of(outputs_,
                          [this](const Batch::Piece& piece) { return Mirrored(piece); })) {
    const Backend::Errand::Leg out = LegOut();
    BALLAST_RETURN_IF_ERROR(backend_.Copy(out.target, out.source, out.bytes));
  }
  for (const Batch::Piece& piece : outputs_) {
    if (Mirrored(piece)) continue;
    BALLAST_RETURN_IF_ERROR(backend_.Copy(piece.outside, OnDevice(piece), piece.bytes));
  }
  return absl::OkStatus();
}

std::optional<Backend::Errand> Transfer::AsErrand() const {
  if (!IsAllMirrored()) return std::nullopt;
  return Backend::Errand{LegIn(mirror_.data()), plan_.ops, LegOut()};
}

void Transfer::Deliver() const {
  for (const Batch::Piece& piece : outputs_) {
    if (Mirrored(piece)) std::copy_n(InMirror(piece), piece.bytes, piece.outside);
  }
}

bool Transfer::FetchesToTheHeap() const {
  return std::ranges::any_of(outputs_, [this](const Batch::Piece& piece) {
    return piece.on_host && !Mirrored(piece) && !HostPool::IsPooled(piece.bytes);
  });
}

bool Transfer::IsAllMirrored() const {
  const auto mirrored = [this](const Batch::Piece& piece) { return Mirrored(piece); };
  return gathered_ && std::ranges::all_of(inputs_, mirrored) &&
         std::ranges::all_of(outputs_, mirrored);
}

std::unordered_map<const std::byte*, std::byte*> Transfer::DeviceAddresses() const {
  std::unordered_map<const std::byte*, std::byte*> addresses;
  for (const std::vector<Batch::Piece>* pieces : {&inputs_, &outputs_}) {
    for (const Batch::Piece& piece : *pieces) addresses.emplace(piece.outside, OnDevice(piece));
  }
  return addresses;
}

int64_t Transfer::bytes_sent() const {
  return MirrorOffset(plan_.layout.tables_end()) + HostBytes(inputs_);
}

int64_t Transfer::bytes_fetched() const { return HostBytes(outputs_); }

void Transfer::Stage(std::byte* front, int ahead) const {
  const ArenaLayout& layout = plan_.layout;
  for (const auto [set, adapters] : batch_.routine()->tabled) {
    if (const auto& shape = layout.shape(set)) {
      batch_.WriteTables(set, *shape, layout.Tables(set, front), ahead);
    }
  }
  if (batch_.padded()) {  // Padding should look like valid indices.
    std::fill(front + MirrorOffset(layout.tables_end()), front + LegIn(front).bytes, std::byte{0});
  }
  for (const Batch::Piece& piece : inputs_) {
    if (Mirrored(piece)) std::copy_n(piece.outside, piece.bytes, InMirror(piece));
  }
}

Backend::Errand::Leg Transfer::LegIn(const std::byte* front) const {
  const ArenaLayout& layout = plan_.layout;
  return {plan_.arena + layout.constants_end(), front,
          MirrorOffset(gathered_ ? layout.inputs_end() : layout.tables_end())};
}

Backend::Errand::Leg Transfer::LegOut() const {
  const ArenaLayout& layout = plan_.layout;
  return {mirror_.data() + MirrorOffset(layout.inputs_end()), plan_.arena + layout.inputs_end(),
          layout.outputs_end() - layout.inputs_end()};
}

bool Transfer::Mirrored(const Batch::Piece& piece) const {
  return gathered_ && piece.on_host && piece.in_own_region;
}

std::byte* Transfer::OnDevice(const Batch::Piece& piece) const {
  return plan_.buffers[piece.buffer] + piece.offset;
}

std::byte* Transfer::InMirror(const Batch::Piece& piece) const {
  return mirror_.data() + MirrorOffset(plan_.layout.place(piece.buffer).offset) + piece.offset;
}

}  // namespace ballast
