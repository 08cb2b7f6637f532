// The only seam between the engine and a device.
//
// Memory and weight calls may come from any thread at any time, and have finished when they return.
// Compute calls come from one thread at a time and only enqueue: they run in order, and everything
// that they name, on the host or the device, must stay valid until Finish() returns.
//
// Running out of memory is Reason::kOverBudget and harms nothing. After Reason::kDeviceFailed,
// nothing works again, and Health() says so.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/status.h"
#include "engine/base/tensor.h"
#include "kernels/fused_ops.h"

namespace ballast {

struct DeviceInfo {
  std::string name;   // "cuda:0"
  std::string model;  // "NVIDIA H200"
  int64_t total_bytes = 0;
  int64_t budget_bytes = 0;
  double multiply_adds_per_second = 1e10;  // Roughly, at best.
  double plain_slowdown = 1;               // How many times as long they take off the tensor cores.
  double split_slowdown = 1;               // And on them, as several terms.
  bool computes_on_host = true;            // So compute calls take as long as their work.
  bool pads_batches = false;  // A few more tokens cost less than a graph for each batch size.

  // The part of the budget that weights and workspaces leave free, so that there is always room to
  // compute with them. Half is for a program's values, and half for its kernels.
  int64_t scratch_allowance() const { return std::min(budget_bytes / 16, int64_t{2} << 30); }
};

struct PoolUsage {
  int64_t used_bytes = 0;      // Allocated and not freed.
  int64_t reserved_bytes = 0;  // Taken from the system: used, or waiting to be reused.
  int64_t overhead_bytes = 0;  // Outside the pool: the driver's context, libraries, staging.
};

class Backend {
 public:
  // The most file bytes that one WriteWeight() or ReadWeight() moves.
  static constexpr int64_t kMaxPieceBytes = int64_t{8} << 20;

  struct WeightLayout {
    int64_t bytes = 0;    // To allocate.
    int64_t granule = 0;  // In file bytes: whole blocks, and from 1 to kMaxPieceBytes.
  };

  // Ops recorded for replay. They keep the addresses that they had.
  class Recording {
   public:
    virtual ~Recording() = default;
  };

  // The whole of a small batch: a Copy() from AllocateHost()'s memory, a Mark(), some ops, another
  // Mark(), and a Copy() back. The copies are aligned to kernels::kAlignment at both ends.
  struct Errand {
    struct Leg {
      std::byte* target;
      const std::byte* source;
      int64_t bytes;
    };

    Leg in;
    std::span<const kernels::Op> ops;
    Leg out;
  };

  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual absl::Status Health() = 0;

  // Memory. Use it through DeviceMemory and HostPool. It is aligned to kernels::kAlignment, holds
  // garbage, and must be idle when freed. The device can address host memory from here.
  virtual absl::StatusOr<std::byte*> Allocate(int64_t bytes) = 0;
  virtual void Free(std::byte* data, int64_t bytes) = 0;
  virtual absl::StatusOr<std::byte*> AllocateHost(int64_t bytes) = 0;
  virtual void FreeHost(std::byte* data, int64_t bytes) = 0;
  virtual PoolUsage pool_usage() = 0;
  // Beside any compute, which must not write to either end. Either may be on the host.
  virtual absl::Status CopyAside(std::byte* target, const std::byte* source, int64_t bytes) = 0;
  // For host memory from elsewhere, which Copy() then moves as fast.
  virtual absl::Status PinHost(std::span<std::byte> /*memory*/) { return absl::OkStatus(); }
  virtual void UnpinHost(std::span<std::byte> /*memory*/) {}

  // Weights, of any dtype. A piece is the file's bytes from `offset`. It starts at a multiple of
  // the granule, and ends at one or at the weight's end. Pieces may move in any order, several at
  // once.
  virtual WeightLayout LayoutOf(const TensorType& type) const = 0;
  virtual absl::Status WriteWeight(const kernels::Matrix& weight, int64_t offset,
                                   std::span<const std::byte> piece) = 0;
  virtual absl::Status ReadWeight(const kernels::Matrix& weight, int64_t offset,
                                  std::span<std::byte> piece) = 0;

  // Compute. Either end of a Copy() may be on the host.
  virtual int64_t ScratchBytes(const kernels::Op& op) const = 0;
  virtual absl::Status Copy(std::byte* target, const std::byte* source, int64_t bytes) = 0;
  virtual absl::Status Launch(const kernels::Op& op, std::span<std::byte> scratch) = 0;
  virtual absl::StatusOr<std::unique_ptr<Recording>> Record(std::span<const kernels::Op> ops,
                                                            std::span<std::byte> scratch) = 0;
  // Null if that would be no faster than the calls themselves. Only Finish() may follow its replay.
  virtual absl::StatusOr<std::unique_ptr<Recording>> RecordErrand(
      const Errand& /*errand*/, std::span<std::byte> /*scratch*/) {
    return nullptr;
  }
  virtual absl::Status Replay(const Recording& recording) = 0;

  // For a caller that is about to wait for the device, for `spare` or longer. It gets ready to
  // allocate as much again as it has lately.
  virtual absl::Status GrowAhead(Seconds /*spare*/) { return absl::OkStatus(); }

  // Notes the time at which the device gets here.
  virtual absl::Status Mark() = 0;

  // Names the calls up to the matching EndRange() for a profiler, if the device has one. They nest.
  virtual void BeginRange(const std::string& /*name*/) {}
  virtual void EndRange() {}

  // Waits for all that is enqueued, and gives the seconds from each Mark() to the next. It must
  // follow any compute call, even one that failed.
  virtual absl::StatusOr<std::vector<double>> Finish() = 0;
  // Likewise, but only for what lies before the last of the first `marks`, which are then
  // forgotten.
  virtual absl::StatusOr<std::vector<double>> FinishMarks(size_t marks) = 0;
  // Waits as that does, but at most `until` then. Returns whether the device got there.
  virtual absl::StatusOr<bool> Reaches(size_t marks, Clock::time_point until) = 0;
};

class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const std::string& name) : backend_(backend) {
    backend.BeginRange(name);
  }
  ~ProfilerRange() { backend_.EndRange(); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

 private:
  Backend& backend_;
};

}  // namespace ballast
