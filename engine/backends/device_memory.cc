#include "engine/backends/device_memory.h"

#include <algorithm>

#include "kernels/common.h"

namespace ballast {
namespace {

// A GPU's pool hands out multiples of this.
constexpr int64_t kGranule = 512;
// By a client that is alone: several thousand tokens of a large model's KV cache.
constexpr int64_t kMostLeftForOthers = int64_t{1} << 30;

int64_t& BytesOf(MemoryUsage& usage, MemoryKind kind) {
  if (kind == MemoryKind::kWeights) return usage.weight_bytes;
  return kind == MemoryKind::kWorkspaces ? usage.workspace_bytes : usage.scratch_bytes;
}

}  // namespace

void DeviceBuffer::Release::operator()(std::byte* data) const {
  memory->backend_.Free(data, bytes);
  memory->Refund(kind, bytes, client);
}

int64_t DeviceMemory::Charge(int64_t bytes) {
  return RoundUp(std::max<int64_t>(bytes, 1), kGranule);
}

absl::StatusOr<DeviceBuffer> DeviceMemory::Allocate(MemoryKind kind, int64_t bytes,
                                                    uint64_t client) {
  bytes = Charge(bytes);
  while (true) {
    const Shortfall lacking = TryCharge(kind, bytes, client);
    if (lacking.of_share > 0) {
      BALLAST_RETURN_IF_ERROR(CheckShare(client, bytes));
      sharing_.delete_one_abandoned();
      continue;
    }
    if (lacking.of_budget > 0) {
      if (!Reclaim(lacking.of_budget)) return NoRoom(bytes);
      continue;
    }
    const absl::StatusOr<std::byte*> data = backend_.Allocate(bytes);
    if (data.ok()) return DeviceBuffer(*data, {this, kind, bytes, client});
    Refund(kind, bytes, client);
    // The budget had room and the pool had none: its slack is in the way, or another process.
    if (ReasonOf(data.status()) != Reason::kOverBudget || !Reclaim(bytes)) return data.status();
  }
}

// Returns whether to try again. No workspace is lost for what could not fit anyway.
bool DeviceMemory::Reclaim(int64_t bytes) {
  const bool could_fit = bytes <= sharing_.abandoned_bytes() + usage().weight_bytes;
  return (could_fit && sharing_.delete_one_abandoned()) || (reclaimer_ && reclaimer_(bytes));
}

absl::Status DeviceMemory::CheckShare(uint64_t client, int64_t bytes) const {
  if (client == 0) return absl::OkStatus();
  const int64_t weights = sharing_.needed_by_weights(client);
  const int64_t abandoned = sharing_.abandoned_bytes();
  const std::scoped_lock lock(mutex_);
  const int64_t own = by_client_.Of(client);
  const int64_t share = ShareOf(client, weights, abandoned);
  if (own + bytes <= share) return absl::OkStatus();
  const DeviceInfo& info = backend_.info();
  return Error(
      Reason::kOverBudget, info.name,
      Cat(info.name, " has no room for ", ByteCount(bytes), ": this client's workspaces take ",
          ByteCount(own), ", and its --client_share is ", ByteCount(share), ". Of the budget of ",
          ByteCount(info.budget_bytes), ", weights need ", ByteCount(weights),
          ", others' workspaces take ", ByteCount(usage_.workspace_bytes - own), " and scratch ",
          ByteCount(info.scratch_allowance())));
}

int64_t DeviceMemory::ShareOf(uint64_t client, int64_t needed_by_weights, int64_t abandoned) const {
  const int64_t others = usage_.workspace_bytes - by_client_.Of(client) - abandoned;
  const int64_t share = sharing_.share.Of(capacity() - needed_by_weights, others);
  if (others > 0 || !sharing_.share.lenient) return share;
  const int64_t free = capacity() - std::max(usage_.weight_bytes, needed_by_weights);
  return std::max(share, free - std::min(free / 8, kMostLeftForOthers));
}

int64_t DeviceMemory::capacity() const {
  return backend_.info().budget_bytes - backend_.info().scratch_allowance();
}

int64_t DeviceMemory::room() const {
  const int64_t abandoned = sharing_.abandoned_bytes();
  return capacity() - std::max<int64_t>(usage().workspace_bytes - abandoned, 0);
}

MemoryUsage DeviceMemory::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

DeviceMemory::Shortfall DeviceMemory::TryCharge(MemoryKind kind, int64_t bytes, uint64_t client) {
  const int64_t weights = client == 0 ? 0 : sharing_.needed_by_weights(client);
  const std::scoped_lock lock(mutex_);
  MemoryUsage next = usage_;
  BytesOf(next, kind) += bytes;
  const Shortfall lacking = {
      .of_share = client == 0 ? 0 : by_client_.Of(client) + bytes - ShareOf(client, weights, 0),
      .of_budget = next.weight_bytes + next.workspace_bytes +
                   std::max(next.scratch_bytes, backend_.info().scratch_allowance()) -
                   backend_.info().budget_bytes};
  if (lacking.of_share <= 0 && lacking.of_budget <= 0) {
    by_client_.Add(client, bytes);
    usage_ = next;
  }
  return lacking;
}

void DeviceMemory::Refund(MemoryKind kind, int64_t bytes, uint64_t client) {
  const std::scoped_lock lock(mutex_);
  BytesOf(usage_, kind) -= bytes;
  by_client_.Add(client, -bytes);
}

absl::Status DeviceMemory::NoRoom(int64_t bytes) const {
  const DeviceInfo& info = backend_.info();
  const MemoryUsage now = usage();
  return Error(Reason::kOverBudget, info.name,
               Cat(info.name, " has no room for ", ByteCount(bytes), ": of its budget of ",
                   ByteCount(info.budget_bytes), ", weights take ", ByteCount(now.weight_bytes),
                   ", workspaces ", ByteCount(now.workspace_bytes), " and scratch ",
                   ByteCount(std::max(now.scratch_bytes, info.scratch_allowance())),
                   ", and too little of that can be evicted"));
}

}  // namespace ballast
