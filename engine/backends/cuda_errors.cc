#include "engine/backends/cuda_errors.h"

#include <algorithm>
#include <array>

namespace ballast {
namespace {

// After these, CUDA needs a new process. The last two mean that memory can no longer be trusted.
constexpr std::array kFatalErrors = {cudaErrorContained,          cudaErrorIllegalAddress,
                                     cudaErrorLaunchTimeout,      cudaErrorAssert,
                                     cudaErrorHardwareStackError, cudaErrorIllegalInstruction,
                                     cudaErrorMisalignedAddress,  cudaErrorInvalidAddressSpace,
                                     cudaErrorInvalidPc,          cudaErrorLaunchFailure,
                                     cudaErrorTensorMemoryLeak,   cudaErrorMpsClientTerminated,
                                     cudaErrorExternalDevice,     cudaErrorECCUncorrectable,
                                     cudaErrorNvlinkUncorrectable};

}  // namespace

absl::Status CudaErrors::fatal() const {
  const std::scoped_lock lock(mutex_);
  return fatal_;
}

absl::Status CudaErrors::Translate(cudaError_t error, std::string_view doing) {
  cudaGetLastError();  // Or a later call on this thread would report it again.
  const std::string message = Cat(device_, " failed while ", doing, ": ", cudaGetErrorString(error),
                                  " (CUDA error ", static_cast<int>(error), ")");
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(kFatalErrors, error) != kFatalErrors.end()) {
    fatal_.Update(Error(Reason::kDeviceFailed, device_, message));
  }
  if (!fatal_.ok()) return fatal_;
  if (error == cudaErrorMemoryAllocation) return Error(Reason::kOverBudget, device_, message);
  return absl::InternalError(message);
}

}  // namespace ballast
