// The host as a device. Its compute calls run at once, on a pool of threads.
#pragma once

#include <atomic>
#include <vector>

#include "engine/backends/backend.h"
#include "kernels/cpu/thread_pool.h"

namespace ballast {

class CpuBackend : public Backend {
 public:
  CpuBackend(DeviceInfo info, int threads) : info_(std::move(info)), pool_(threads) {}

  const DeviceInfo& info() const override { return info_; }
  absl::Status Health() override { return absl::OkStatus(); }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override;
  void Free(std::byte* data, int64_t bytes) override;
  absl::StatusOr<std::byte*> AllocateHost(int64_t bytes) override;
  void FreeHost(std::byte* data, int64_t bytes) override;
  PoolUsage pool_usage() override;
  absl::Status CopyAside(std::byte* target, const std::byte* source, int64_t bytes) override {
    return CpuBackend::Copy(target, source, bytes);
  }

  WeightLayout LayoutOf(const TensorType& type) const override;
  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override;
  absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                          std::span<std::byte> piece) override;

  int64_t ScratchBytes(const kernels::Op& /*op*/) const override { return 0; }
  absl::Status Copy(std::byte* target, const std::byte* source, int64_t bytes) override;
  absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) override;
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::span<const kernels::Op> ops,
                                                    std::span<std::byte> scratch) override;
  absl::Status Replay(const Recording& recording) override;
  absl::Status Mark() override;
  absl::StatusOr<std::vector<double>> Finish() override;
  absl::StatusOr<std::vector<double>> FinishMarks(size_t marks) override {
    decltype(marks_) later(marks_.begin() + static_cast<std::ptrdiff_t>(marks), marks_.end());
    marks_.resize(marks);
    absl::StatusOr<std::vector<double>> intervals = Finish();
    marks_ = std::move(later);
    return intervals;
  }
  absl::StatusOr<bool> Reaches(size_t /*marks*/, Clock::time_point /*until*/) override {
    return true;
  }

 private:
  DeviceInfo info_;
  kernels::cpu::ThreadPool pool_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::vector<Clock::time_point> marks_;
};

}  // namespace ballast
