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
  if (kind == MemoryKind::kPrefixes) return usage.prefix_bytes;
  return kind == MemoryKind::kWorkspaces ? usage.workspace_bytes : usage.scratch_bytes;
}

}  // namespace

void DeviceBuffer::Release::operator()(std::byte* data) const {
  memory->backend_.Free(data, bytes);
  memory->Refund(kind, bytes);
}

void DeviceBuffer::Refile(MemoryKind kind) {
  Release& charge = data_.get_deleter();
  const std::scoped_lock lock(charge.memory->mutex_);
  BytesOf(charge.memory->usage_, std::exchange(charge.kind, kind)) -= charge.bytes;
  BytesOf(charge.memory->usage_, kind) += charge.bytes;
}

int64_t DeviceMemory::Charge(int64_t bytes) {
  return RoundUp(std::max<int64_t>(bytes, 1), kGranule);
}

absl::StatusOr<DeviceBuffer> DeviceMemory::Allocate(MemoryKind kind, int64_t bytes) {
  bytes = Charge(bytes);
  while (true) {
    const auto [charged, before] = TryCharge(kind, bytes);
    if (!charged) {
      if (!Reclaim(kind, Lacking(before, kind, bytes), before)) return NoRoom(bytes);
      continue;
    }
    const absl::StatusOr<std::byte*> data = backend_.Allocate(bytes);
    if (data.ok()) return DeviceBuffer(*data, {this, kind, bytes});
    Refund(kind, bytes);
    // The budget had room and the pool had none: its slack is in the way, or another process.
    if (ReasonOf(data.status()) != Reason::kOverBudget || !Reclaim(kind, bytes, before)) {
      return data.status();
    }
  }
}

// Returns whether to try again. Nothing is lost for what could not fit anyway.
bool DeviceMemory::Reclaim(MemoryKind kind, int64_t bytes, const MemoryUsage& seen) {
  // If there are none by now, another call is freeing them.
  if (seen.prefix_bytes > 0 && bytes <= capacity()) {
    sharing_.drop_prefixes(bytes);
    return true;
  }
  const int64_t weights = usage().weight_bytes;
  if (bytes <= sharing_.abandoned_bytes() + weights && sharing_.delete_one_abandoned()) return true;
  if (reclaimer_ && reclaimer_(bytes)) return true;
  // Workspaces move each other by rules of their own.
  return kind != MemoryKind::kWorkspaces && bytes <= sharing_.spare_bytes() + weights &&
         sharing_.give_up_spare(bytes);
}

int64_t DeviceMemory::AllowanceOf(uint64_t client, int64_t needed_by_weights,
                                  int64_t others) const {
  if (client == 0) return capacity() - needed_by_weights - others;
  const int64_t share = sharing_.share.Of(capacity() - needed_by_weights, others);
  if (others > 0 || !sharing_.share.lenient) return share;
  const int64_t free = capacity() - std::max(usage().weight_bytes, needed_by_weights);
  return std::max(share, free - std::min(free / 8, kMostLeftForOthers));
}

int64_t DeviceMemory::capacity() const {
  return backend_.info().budget_bytes - backend_.info().scratch_allowance();
}

int64_t DeviceMemory::room() const {
  const int64_t yielded = std::max(sharing_.abandoned_bytes(), sharing_.spare_bytes());
  return capacity() - std::max<int64_t>(usage().workspace_bytes - yielded, 0);
}

MemoryUsage DeviceMemory::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

int64_t DeviceMemory::Lacking(MemoryUsage usage, MemoryKind kind, int64_t bytes) const {
  BytesOf(usage, kind) += bytes;
  return usage.weight_bytes + usage.workspace_bytes + usage.prefix_bytes +
         std::max(usage.scratch_bytes, backend_.info().scratch_allowance()) -
         backend_.info().budget_bytes;
}

std::pair<bool, MemoryUsage> DeviceMemory::TryCharge(MemoryKind kind, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const MemoryUsage before = usage_;
  const bool fits = Lacking(before, kind, bytes) <= 0;
  if (fits) BytesOf(usage_, kind) += bytes;
  return {fits, before};
}

void DeviceMemory::Refund(MemoryKind kind, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  BytesOf(usage_, kind) -= bytes;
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
