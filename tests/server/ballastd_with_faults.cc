// ballastd on CPU devices that misbehave for as long as a file exists in the folder
// $BALLAST_FAULTS:
//
//   hold_compute  batches do not finish      dead       the device has failed for good
//   hold_load     weights are not written    idle       kernels do nothing
//   hold_free     memory is not freed        no_memory  allocations fail
//
// While it holds something, it makes the file `holding`.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "engine/backends/cpu_backend.h"
#include "server/daemon.h"

namespace ballast {
namespace {

class FaultyBackend : public CpuBackend {
 public:
  FaultyBackend(DeviceInfo info, std::filesystem::path folder)
      : CpuBackend(std::move(info), 1), folder_(std::move(folder)) {}

  absl::Status Health() override {
    if (!Has("dead")) return absl::OkStatus();
    return Error(Reason::kDeviceFailed, info().name, "an illegal address was injected");
  }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override {
    if (Has("no_memory")) return Error(Reason::kOverBudget, info().name, "out of memory");
    return CpuBackend::Allocate(bytes);
  }

  void Free(std::byte* data, int64_t bytes) override {
    Hold("hold_free");
    CpuBackend::Free(data, bytes);
  }

  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override {
    Hold("hold_load");
    return CpuBackend::WriteWeight(weight, offset, piece);
  }

  absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) override {
    return Has("idle") ? absl::OkStatus() : CpuBackend::Launch(op, scratch);
  }

  absl::StatusOr<std::vector<double>> Finish() override {
    Hold("hold_compute");
    BALLAST_RETURN_IF_ERROR(Health());
    return CpuBackend::Finish();
  }

 private:
  bool Has(const char* fault) const { return std::filesystem::exists(folder_ / fault); }

  void Hold(const char* fault) const {
    if (!Has(fault)) return;
    std::ofstream(folder_ / "holding").put('\n');
    while (Has(fault) && !Has("dead")) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  const std::filesystem::path folder_;
};

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  const char* folder = std::getenv("BALLAST_FAULTS");
  return ballast::server::Main(argc, argv, [&](std::unique_ptr<ballast::Backend> backend) {
    return std::make_unique<ballast::FaultyBackend>(backend->info(), folder ? folder : ".");
  });
}
