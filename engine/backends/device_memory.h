// One device's memory, under one hard budget. Thread-safe.
//
// Room is approved before anything is allocated, and a buffer owns its share of the budget, so work
// that fails half-way refunds itself. Weights and workspaces may not take the scratch allowance.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "engine/backends/backend.h"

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

  explicit DeviceMemory(Backend& backend) : backend_(backend) {}

  // Set before any allocation.
  void set_reclaimer(Reclaimer reclaimer) { reclaimer_ = std::move(reclaimer); }

  // What Allocate() charges for `bytes`. Never zero, so that even empty tensors are bounded.
  static int64_t Charge(int64_t bytes);

  // Reason::kOverBudget, with the numbers, if there is no room and none can be reclaimed.
  absl::StatusOr<DeviceBuffer> Allocate(MemoryKind kind, int64_t bytes);

  // The most that weights and workspaces may take together.
  int64_t capacity() const;

  MemoryUsage usage() const;

 private:
  friend class DeviceBuffer;

  // Charges `bytes` and returns 0, or returns how many are lacking.
  int64_t TryCharge(MemoryKind kind, int64_t bytes);
  void Refund(MemoryKind kind, int64_t bytes);
  absl::Status NoRoom(int64_t bytes) const;

  Backend& backend_;
  Reclaimer reclaimer_;
  mutable std::mutex mutex_;
  MemoryUsage usage_;
};

}  // namespace ballast
