#include "engine/backends/device_memory.h"

#include <algorithm>

#include "kernels/common.h"

namespace ballast {
namespace {

// A GPU's pool hands out multiples of this.
constexpr int64_t kGranule = 512;

int64_t& BytesOf(MemoryUsage& usage, MemoryKind kind) {
  if (kind == MemoryKind::kWeights) return usage.weight_bytes;
  return kind == MemoryKind::kWorkspaces ? usage.workspace_bytes : usage.scratch_bytes;
}

}  // namespace

void DeviceBuffer::Release::operator()(std::byte* data) const {
  memory->backend_.Free(data, bytes);
  memory->Refund(kind, bytes);
}

int64_t DeviceMemory::Charge(int64_t bytes) {
  return RoundUp(std::max<int64_t>(bytes, 1), kGranule);
}

absl::StatusOr<DeviceBuffer> DeviceMemory::Allocate(MemoryKind kind, int64_t bytes) {
  bytes = Charge(bytes);
  while (true) {
    if (const int64_t lacking = TryCharge(kind, bytes); lacking > 0) {
      if (!reclaimer_ || !reclaimer_(lacking)) return NoRoom(bytes);
      continue;
    }
    const absl::StatusOr<std::byte*> data = backend_.Allocate(bytes);
    if (data.ok()) return DeviceBuffer(*data, {this, kind, bytes});
    Refund(kind, bytes);
    // The budget had room and the pool had none: its slack is in the way, or another process.
    const bool full = ReasonOf(data.status()) == Reason::kOverBudget;
    if (!full || !reclaimer_ || !reclaimer_(bytes)) return data.status();
  }
}

int64_t DeviceMemory::capacity() const {
  return backend_.info().budget_bytes - backend_.info().scratch_allowance();
}

MemoryUsage DeviceMemory::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

int64_t DeviceMemory::TryCharge(MemoryKind kind, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  MemoryUsage next = usage_;
  BytesOf(next, kind) += bytes;
  const int64_t lacking = next.weight_bytes + next.workspace_bytes +
                          std::max(next.scratch_bytes, backend_.info().scratch_allowance()) -
                          backend_.info().budget_bytes;
  if (lacking > 0) return lacking;
  usage_ = next;
  return 0;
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
