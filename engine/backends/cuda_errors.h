// Turns one GPU's CUDA errors into statuses, and remembers the first that it cannot recover from.
// Thread-safe.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>
#include <string_view>

#include "engine/base/status.h"

namespace ballast {

class CudaErrors {
 public:
  explicit CudaErrors(std::string device) : device_(std::move(device)) {}

  // `doing` completes "failed while ...".
  absl::Status Check(cudaError_t error, std::string_view doing) {
    return error == cudaSuccess ? absl::OkStatus() : Translate(error, doing);
  }

  absl::Status fatal() const;

 private:
  absl::Status Translate(cudaError_t error, std::string_view doing);

  const std::string device_;
  mutable std::mutex mutex_;
  absl::Status fatal_;
};

}  // namespace ballast
