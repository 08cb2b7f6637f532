// A lease keeps a weight on its device, unchanged: it cannot be evicted, and deleting or replacing
// it frees the memory only when the last lease ends. Ending a lease takes no lock of the cache.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "engine/backends/device_memory.h"
#include "engine/base/caller.h"
#include "engine/base/tensor.h"
#include "kernels/ops.h"

namespace ballast {

// One copy of a weight in device memory.
struct ResidentWeight {
  TensorType type;
  DeviceBuffer buffer;
  kernels::Matrix matrix;
  uint64_t generation = 0;
  uint64_t residency = 0;
  std::string version;
  TokenId owner = kNoToken;
};

// Move-only. The device must be done with the weight when it is destroyed.
class WeightLease {
 public:
  explicit WeightLease(std::shared_ptr<const ResidentWeight> weight) : weight_(std::move(weight)) {}
  WeightLease(WeightLease&&) = default;
  WeightLease& operator=(WeightLease&&) = default;

  const TensorType& type() const { return weight_->type; }
  const kernels::Matrix& matrix() const { return weight_->matrix; }

  // Names the type and the bytes: the same in every process, however they got here.
  const std::string& version() const { return weight_->version; }

  // Changes on replacement only. Never zero, nor reused in this process.
  uint64_t generation() const { return weight_->generation; }

  // Names the allocation: it changes on restoring too. Never zero, nor reused in this process.
  uint64_t residency() const { return weight_->residency; }

  // The token whose private weight it is. Under another token, its name means another weight.
  TokenId owner() const { return weight_->owner; }

 private:
  std::shared_ptr<const ResidentWeight> weight_;
};

}  // namespace ballast
