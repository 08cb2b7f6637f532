// Weights on two CPU devices, with a root, and a backend whose faults a test chooses.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/backends/cpu_backend.h"
#include "engine/weights/cache.h"
#include "engine/weights/weights.h"
#include "tests/engine/io/sample_files.h"
#include "tests/engine/matchers.h"

namespace ballast::weights_test {

using absl::StatusCode;
using samples::Gguf;
using samples::RandomBytes;
using Names = std::vector<std::string>;

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = kKiB * kKiB;

// Like a GPU's, it takes pieces in coarse granules, and it checks that it is given those.
class StrictBackend : public CpuBackend {
 public:
  StrictBackend(const std::string& name, int64_t budget, int granule_blocks)
      : CpuBackend({.name = name, .budget_bytes = budget}, 1), granule_blocks_(granule_blocks) {}

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override;
  WeightLayout LayoutOf(const TensorType& type) const override;
  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override;
  absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                          std::span<std::byte> piece) override;

  std::atomic<bool> out_of_memory = false;
  std::function<absl::Status()> before_write;

 private:
  void CheckPiece(const kernels::Matrix& weight, int64_t offset, int64_t bytes) const;

  int granule_blocks_;
};

class WeightsFixture : public ::testing::Test {
 protected:
  // By default a device has room for three weights of kUnit bytes, and not four.
  static constexpr int64_t kUnit = 16 * kKiB;

  void SetUp() override;
  void TearDown() override { Stop(); }

  // A new server, with the settings below. Stop() checks that all memory came back.
  absl::Status Restart();
  void Stop();

  static TensorType Type(DType dtype, Shape shape) {
    return TensorType::Make(dtype, std::move(shape)).value();
  }
  static TensorType Bytes(int64_t count) { return Type(DType::kI8, {count}); }

  // kUnit bytes that depend on `name`.
  static std::string DataOf(const std::string& name);

  // Writes a file with the DataOf() each name, and returns its path under the root.
  std::string WriteModel(const std::string& file, const Names& names) const;

  absl::StatusOr<std::vector<WeightInfo>> Upload(const UploadHeader& header, std::string_view data);
  absl::Status Upload(const std::string& name, std::string_view data, bool pin = false);
  absl::StatusOr<LoadResult> Load(const LoadRequest& request) {
    return weights_->Load(request, {});
  }
  absl::Status LoadEach(const Names& names);  // From a file each, in order.
  absl::StatusOr<std::string> Read(const std::string& name, const std::string& device = "",
                                   bool decode = false);
  absl::StatusOr<std::vector<WeightLease>> Lease(const Names& names, const Caller& caller = {}) {
    return cache().Lease(names, caller);
  }
  static std::string_view DataIn(const WeightLease& lease);

  // Whether `name` reads back as `data`, without printing either.
  ::testing::AssertionResult Holds(const std::string& name, const std::string& data,
                                   const std::string& device = "");

  WeightInfo Get(const std::string& name) const { return weights_->Get(name, "").value(); }

  // Such as "a b! (c) d@cpu:1": b is pinned, and c evicted.
  std::string Listing() const;

  StrictBackend& backend() { return backends_.front(); }
  WeightCache& cache() { return caches_.front(); }
  int64_t weight_bytes() const { return memories_.front().usage().weight_bytes; }

  samples::Folder folder_;
  int devices_ = 2;
  int64_t budget_ = 4 * kUnit;
  int64_t host_limit_ = 1024 * kMiB;
  WeightsOptions options_;

  std::deque<StrictBackend> backends_;
  std::deque<DeviceMemory> memories_;
  std::unique_ptr<HostPool> host_pool_;
  std::deque<WeightCache> caches_;
  std::unique_ptr<Weights> weights_;
};

}  // namespace ballast::weights_test
