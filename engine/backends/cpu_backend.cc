#include "engine/backends/cpu_backend.h"

#include <algorithm>

#include "engine/backends/pageable.h"
#include "kernels/cpu/cpu.h"

namespace ballast {
namespace {

struct RecordedOps : Backend::Recording {
  std::vector<kernels::Op> ops;
};

}  // namespace

absl::StatusOr<std::byte*> CpuBackend::Allocate(int64_t bytes) {
  BALLAST_ASSIGN_OR_RETURN(std::byte * data, CpuBackend::AllocateHost(bytes));
  used_bytes_ += bytes;
  return data;
}

void CpuBackend::Free(std::byte* data, int64_t bytes) {
  CpuBackend::FreeHost(data, bytes);
  used_bytes_ -= bytes;
}

absl::StatusOr<std::byte*> CpuBackend::AllocateHost(int64_t bytes) {
  if (std::byte* data = AllocatePageable(bytes)) return data;
  return Error(Reason::kOverBudget, info_.name,
               Cat("the host has no memory for ", ByteCount(bytes)));
}

void CpuBackend::FreeHost(std::byte* data, int64_t bytes) { FreePageable(data, bytes); }

PoolUsage CpuBackend::pool_usage() {
  const int64_t used = used_bytes_;
  return {.used_bytes = used, .reserved_bytes = used};
}

Backend::WeightLayout CpuBackend::LayoutOf(const TensorType& type) const {
  return {.bytes = type.bytes(), .granule = Info(type.dtype()).block_bytes};
}

absl::Status CpuBackend::WriteWeight(const kernels::Matrix& weight, int64_t offset,
                                     std::span<const std::byte> piece) {
  std::ranges::copy(piece, static_cast<std::byte*>(weight.data) + offset);
  return absl::OkStatus();
}

absl::Status CpuBackend::ReadWeight(const kernels::Matrix& weight, int64_t offset,
                                    std::span<std::byte> piece) {
  std::copy_n(static_cast<const std::byte*>(weight.data) + offset, piece.size(), piece.data());
  return absl::OkStatus();
}

absl::Status CpuBackend::Copy(std::byte* target, const std::byte* source, int64_t bytes) {
  std::copy_n(source, bytes, target);
  return absl::OkStatus();
}

absl::Status CpuBackend::Launch(const kernels::Op& op, std::span<std::byte> /*scratch*/) {
  std::visit([this](const auto& kind) { kernels::cpu::Run(kind, pool_); }, op);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Backend::Recording>> CpuBackend::Record(
    std::span<const kernels::Op> ops, std::span<std::byte> /*scratch*/) {
  auto graph = std::make_unique<RecordedOps>();
  graph->ops.assign(ops.begin(), ops.end());
  return graph;
}

absl::Status CpuBackend::Replay(const Recording& recording) {
  for (const kernels::Op& op : static_cast<const RecordedOps&>(recording).ops) {
    BALLAST_RETURN_IF_ERROR(Launch(op, {}));
  }
  return absl::OkStatus();
}

absl::Status CpuBackend::Mark() {
  marks_.push_back(Clock::now());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<double>> CpuBackend::Finish() {
  std::vector<double> intervals;
  for (size_t i = 1; i < marks_.size(); ++i) {
    intervals.push_back(Seconds(marks_[i] - marks_[i - 1]).count());
  }
  marks_.clear();
  return intervals;
}

}  // namespace ballast
