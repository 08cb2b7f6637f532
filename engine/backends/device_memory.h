// One device's memory, under one hard budget. Thread-safe.
//
// Room is approved before anything is allocated, and a buffer owns its share of the budget, so work
// that fails half-way refunds itself. Weights and workspaces may not take the scratch allowance.
//
// When room lacks, prefixes that nobody holds go first, then abandoned workspaces, and then weights
// that can be evicted. Last, idle workspaces move to the host. A client's workspaces get a share of
// the room that the weights can do without, or while nobody else has any, all the free memory but a
// little for the next client.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "engine/backends/backend.h"
#include "engine/base/share.h"

namespace ballast {

enum class MemoryKind : uint8_t { kWeights, kWorkspaces, kPrefixes, kScratch };

struct MemoryUsage {
  int64_t weight_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t prefix_bytes = 0;  // KV pages that no workspace holds.
  int64_t scratch_bytes = 0;
};

class DeviceMemory;

// Move-only. The device must be done with it when it is destroyed.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return data_ ? data_.get_deleter().bytes : 0; }  // As charged.

  // Between kWorkspaces and kPrefixes.
  void Refile(MemoryKind kind);

 private:
  friend class DeviceMemory;
  struct Release {
    DeviceMemory* memory;
    MemoryKind kind;
    int64_t bytes;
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
    std::function<void(int64_t bytes)> drop_prefixes;
    std::function<int64_t()> abandoned_bytes = [] { return 0; };
    std::function<bool()> delete_one_abandoned = [] { return false; };
    // What idle workspaces could move to the host, and a call to move up to `bytes` of that.
    std::function<int64_t()> spare_bytes = [] { return 0; };
    std::function<bool(int64_t bytes)> give_up_spare = [](int64_t) { return false; };
  };

  explicit DeviceMemory(Backend& backend) : backend_(backend) {}

  // Set before any allocation.
  void set_reclaimer(Reclaimer reclaimer) { reclaimer_ = std::move(reclaimer); }
  void set_sharing(Sharing sharing) { sharing_ = std::move(sharing); }

  // What Allocate() charges for `bytes`. Never zero, so that even empty tensors are bounded.
  static int64_t Charge(int64_t bytes);

  // Reason::kOverBudget, with the numbers, if there is no room and none can be reclaimed.
  absl::StatusOr<DeviceBuffer> Allocate(MemoryKind kind, int64_t bytes);

  // The most that `client`'s workspaces may take beside `others` bytes of the other clients'. It is
  // for the caller to hold them to that. Unlike the three after it, it calls nothing of Sharing's.
  int64_t AllowanceOf(uint64_t client, int64_t needed_by_weights, int64_t others) const;
  int64_t NeededByWeights(uint64_t client) const { return sharing_.needed_by_weights(client); }
  int64_t AbandonedBytes() const { return sharing_.abandoned_bytes(); }
  bool DeleteOneAbandoned() { return sharing_.delete_one_abandoned(); }

  // The most that weights and workspaces may take together.
  int64_t capacity() const;
  // What of that is left by the workspaces, once they have made way as far as they can.
  int64_t room() const;

  MemoryUsage usage() const;

 private:
  friend class DeviceBuffer;

  // Charges `bytes` if the budget allows, and returns what was in use before.
  std::pair<bool, MemoryUsage> TryCharge(MemoryKind kind, int64_t bytes);
  void Refund(MemoryKind kind, int64_t bytes);
  int64_t Lacking(MemoryUsage usage, MemoryKind kind, int64_t bytes) const;
  bool Reclaim(MemoryKind kind, int64_t bytes, const MemoryUsage& seen);
  absl::Status NoRoom(int64_t bytes) const;

  Backend& backend_;
  Reclaimer reclaimer_;
  Sharing sharing_;
  mutable std::mutex mutex_;
  MemoryUsage usage_;
};

}  // namespace ballast
