// One device's memory, under one hard budget. Thread-safe.
//
// Room is approved before anything is allocated, and a buffer owns its share of the budget, so work
// that fails half-way refunds itself. Weights and workspaces may not take the scratch allowance.
//
// When room lacks, abandoned workspaces go first, and then weights that can be evicted. A client's
// workspaces get a share of the room that the weights can do without, or while nobody else has any,
// all the free memory but a little for the next client.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "engine/backends/backend.h"
#include "engine/base/share.h"
#include "engine/base/tally.h"

namespace ballast {

enum class MemoryKind : uint8_t { kWeights, kWorkspaces, kScratch };

struct MemoryUsage {
  int64_t weight_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t scratch_bytes = 0;
};

class DeviceMemory;

// Move-only. The device must be done with it when it is destroyed.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return data_ ? data_.get_deleter().bytes : 0; }  // As charged.

 private:
  friend class DeviceMemory;
  struct Release {
    DeviceMemory* memory;
    MemoryKind kind;
    int64_t bytes;
    uint64_t client;
    void operator()(std::byte* data) const;
  };

  DeviceBuffer(std::byte* data, Release release) : data_(data, release) {}

  std::unique_ptr<std::byte, Release> data_;
};

class DeviceMemory {
 public:
  // Frees at least `bytes` and returns true, or, if it cannot, frees nothing. It is called with no
  // lock of this class held.
  using Reclaimer = std::function<bool(int64_t bytes)>;

  // Its functions are called with no lock of this class held.
  struct Sharing {
    Share share;
    std::function<int64_t(uint64_t client)> needed_by_weights = [](uint64_t) { return 0; };
    std::function<int64_t()> abandoned_bytes = [] { return 0; };
    std::function<bool()> delete_one_abandoned = [] { return false; };
  };

  explicit DeviceMemory(Backend& backend) : backend_(backend) {}

  // Set before any allocation.
  void set_reclaimer(Reclaimer reclaimer) { reclaimer_ = std::move(reclaimer); }
  void set_sharing(Sharing sharing) { sharing_ = std::move(sharing); }

  // What Allocate() charges for `bytes`. Never zero, so that even empty tensors are bounded.
  static int64_t Charge(int64_t bytes);

  // Reason::kOverBudget, with the numbers, if there is no room and none can be reclaimed.
  // A `client` is for workspaces, and is held to its share.
  absl::StatusOr<DeviceBuffer> Allocate(MemoryKind kind, int64_t bytes, uint64_t client = 0);

  // Whether `client`'s share has room for `bytes` more, once abandoned workspaces are gone.
  absl::Status CheckShare(uint64_t client, int64_t bytes) const;

  // The most that weights and workspaces may take together.
  int64_t capacity() const;
  // What of that is left by the workspaces that are not abandoned.
  int64_t room() const;

  MemoryUsage usage() const;

 private:
  friend class DeviceBuffer;

  struct Shortfall {
    int64_t of_share = 0;
    int64_t of_budget = 0;
  };

  // Charges `bytes` if nothing is lacking.
  Shortfall TryCharge(MemoryKind kind, int64_t bytes, uint64_t client);
  void Refund(MemoryKind kind, int64_t bytes, uint64_t client);
  bool Reclaim(int64_t bytes);
  // Needs the lock. As it would be without `abandoned` bytes of the others' workspaces.
  int64_t ShareOf(uint64_t client, int64_t needed_by_weights, int64_t abandoned) const;
  absl::Status NoRoom(int64_t bytes) const;

  Backend& backend_;
  Reclaimer reclaimer_;
  Sharing sharing_;
  mutable std::mutex mutex_;
  MemoryUsage usage_;
  Tally by_client_;
};

}  // namespace ballast
