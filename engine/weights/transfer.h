// Moves weights' bytes to and from one device, in pieces, through buffers of the host pool.
// Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "engine/backends/backend.h"
#include "engine/backends/host_pool.h"
#include "engine/base/caller.h"
#include "engine/weights/options.h"
#include "engine/weights/spec.h"

namespace ballast {

// A weight to be read from its origin.
struct FillJob {
  WeightSpec* spec = nullptr;  // It gains a CRC, and its origin the stamp that was found.
  std::optional<kernels::Matrix> target;  // Without one, it is only read for its CRC.
  bool lost = false;  // Set if the error was that this origin has changed or is gone.
};

class WeightTransfer {
 public:
  WeightTransfer(Backend& backend, HostPool& host_pool)
      : backend_(backend), host_pool_(host_pool) {}

  // The size of every piece of such a weight but the last.
  int64_t PieceBytes(const TensorType& type) const;
  absl::StatusOr<HostBuffer> AcquirePiece(const TensorType& type);

  absl::Status Write(const kernels::Matrix& weight, int64_t offset,
                     std::span<const std::byte> piece);
  absl::Status Read(const kernels::Matrix& weight, int64_t offset, std::span<std::byte> piece);

  // Reads on several threads, this one among them. `progress`, which is optional, is told on this
  // thread how many bytes are done. After an error the targets hold garbage.
  absl::Status Fill(std::span<FillJob> jobs, const Caller& caller,
                    const std::function<void(int64_t)>& progress = {});

  void CountLoads(int64_t weights, Seconds time);

  // With the counts of loads and of bytes.
  CacheStats stats() const;

 private:
  Backend& backend_;
  HostPool& host_pool_;
  std::atomic<int64_t> loads_ = 0;
  std::atomic<double> load_seconds_ = 0;
  std::atomic<int64_t> bytes_to_device_ = 0;
  std::atomic<int64_t> bytes_from_device_ = 0;
};

}  // namespace ballast
