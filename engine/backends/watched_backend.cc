#include "engine/backends/watched_backend.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

namespace ballast {
namespace {

class WatchedBackend final : public Backend {
 public:
  WatchedBackend(std::unique_ptr<Backend> real, Seconds timeout)
      : real_(std::move(real)), timeout_(timeout) {}

  const DeviceInfo& info() const override { return real_->info(); }
  absl::Status Health() override;

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override {
    const Watch watch(*this, "allocating memory");
    return real_->Allocate(bytes);
  }
  void Free(std::byte* data, int64_t bytes) override {
    const Watch watch(*this, "freeing memory");
    real_->Free(data, bytes);
  }
  absl::Status GrowAhead(Seconds spare) override {
    const Watch watch(*this, "allocating memory");
    return real_->GrowAhead(spare);
  }
  absl::StatusOr<std::byte*> AllocateHost(int64_t bytes) override {
    const Watch watch(*this, "pinning host memory");
    return real_->AllocateHost(bytes);
  }
  void FreeHost(std::byte* data, int64_t bytes) override {
    const Watch watch(*this, "freeing host memory");
    real_->FreeHost(data, bytes);
  }
  absl::Status CopyAside(std::byte* target, const std::byte* source, int64_t bytes) override {
    const Watch watch(*this, "copying a page");
    return real_->CopyAside(target, source, bytes);
  }
  absl::Status PinHost(std::span<std::byte> memory) override {
    const Watch watch(*this, "pinning host memory");
    return real_->PinHost(memory);
  }
  void UnpinHost(std::span<std::byte> memory) override {
    const Watch watch(*this, "unpinning host memory");
    real_->UnpinHost(memory);
  }
  absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                           std::span<const std::byte> piece) override {
    const Watch watch(*this, "writing a weight");
    return real_->WriteWeight(weight, offset, piece);
  }
  absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                          std::span<std::byte> piece) override {
    const Watch watch(*this, "reading a weight");
    return real_->ReadWeight(weight, offset, piece);
  }

  // Enqueuing blocks too, once a queue is full behind a kernel.
  absl::Status Copy(std::byte* target, const std::byte* source, int64_t bytes) override {
    const Watch watch(*this, "copying a tensor");
    return real_->Copy(target, source, bytes);
  }
  absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) override {
    const Watch watch(*this, "launching a kernel", !info().computes_on_host);
    return real_->Launch(op, scratch);
  }
  absl::Status Replay(const Recording& recording) override {
    const Watch watch(*this, "launching a graph", !info().computes_on_host);
    return real_->Replay(recording);
  }
  absl::Status Mark() override {
    const Watch watch(*this, "recording an event");
    return real_->Mark();
  }
  absl::StatusOr<std::vector<double>> Finish() override {
    const Watch watch(*this, "computing");
    return real_->Finish();
  }
  absl::StatusOr<std::vector<double>> FinishMarks(size_t marks) override {
    const Watch watch(*this, "computing");
    return real_->FinishMarks(marks);
  }
  absl::StatusOr<bool> Reaches(size_t marks, Clock::time_point until) override {
    const Watch watch(*this, "computing");
    return real_->Reaches(marks, until);
  }

  // These never wait for the device.
  PoolUsage pool_usage() override { return real_->pool_usage(); }
  WeightLayout LayoutOf(const TensorType& type) const override { return real_->LayoutOf(type); }
  int64_t ScratchBytes(const kernels::Op& op) const override { return real_->ScratchBytes(op); }
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::span<const kernels::Op> ops,
                                                    std::span<std::byte> scratch) override {
    return real_->Record(ops, scratch);
  }
  absl::StatusOr<std::unique_ptr<Recording>> RecordErrand(const Errand& errand,
                                                          std::span<std::byte> scratch) override {
    return real_->RecordErrand(errand, scratch);
  }
  void BeginRange(const std::string& name) override { real_->BeginRange(name); }
  void EndRange() override { real_->EndRange(); }

 private:
  struct Pending {
    const char* doing;
    bool counts;
    Clock::time_point last_seen = Clock::now();
    Seconds waited{};
  };

  class Watch {
   public:
    Watch(WatchedBackend& backend, const char* doing, bool counts = true) : backend_(backend) {
      const std::scoped_lock lock(backend_.mutex_);
      entry_ = backend_.pending_.insert(backend_.pending_.end(), {doing, counts});
    }
    ~Watch() {
      const std::scoped_lock lock(backend_.mutex_);
      backend_.pending_.erase(entry_);
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    WatchedBackend& backend_;
    std::list<Pending>::iterator entry_;
  };

  const std::unique_ptr<Backend> real_;
  const Seconds timeout_;

  std::mutex mutex_;
  std::list<Pending> pending_;
  absl::Status stuck_;
};

absl::Status WatchedBackend::Health() {
  constexpr Seconds kLongestStep{1};
  bool may_be_stuck = false;
  {
    const std::scoped_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (Pending& call : pending_) {
      if (!call.counts) continue;
      call.waited += std::min<Seconds>(now - std::exchange(call.last_seen, now), kLongestStep);
      may_be_stuck = may_be_stuck || call.waited >= kLongestStep;
      if (call.waited < timeout_) continue;
      stuck_.Update(Error(Reason::kDeviceFailed, info().name,
                          Cat(info().name, " has been ", call.doing, " for ", timeout_.count(),
                              " s, which is --device_timeout")));
    }
    BALLAST_RETURN_IF_ERROR(stuck_);
  }
  // Asking the driver might wait behind that call.
  return may_be_stuck ? absl::OkStatus() : real_->Health();
}

}  // namespace

std::unique_ptr<Backend> Watched(std::unique_ptr<Backend> backend, Seconds timeout) {
  return std::make_unique<WatchedBackend>(std::move(backend), timeout);
}

}  // namespace ballast
