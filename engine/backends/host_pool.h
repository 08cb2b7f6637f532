// Host memory for tensors in flight, under one limit. Thread-safe.
//
// Buffers of the sizes that matter are the backend's (pinned, for a GPU) and are reused, so that a
// warm request pays for neither pinning nor page faults. They hold garbage.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "engine/backends/backend.h"
#include "engine/base/brief_mutex.h"
#include "engine/base/caller.h"
#include "engine/base/share.h"
#include "engine/base/tally.h"

namespace ballast {

class HostPool;

// Move-only.
class HostBuffer {
 public:
  HostBuffer() = default;

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }
  std::span<std::byte> span() const { return {data(), static_cast<size_t>(size())}; }

 private:
  friend class HostPool;
  struct Holder {
    uint64_t client;
    uint64_t call;
  };
  struct Release {
    HostPool* pool;
    int64_t size;
    Holder holder;
    bool lent;
    void operator()(std::byte* data) const;
  };

  HostBuffer(std::byte* data, Release release) : data_(data, release) {}

  std::unique_ptr<std::byte, Release> data_;
};

class HostPool {
 public:
  HostPool(Backend& backend, int64_t limit_bytes, Share share = {})
      : backend_(backend), limit_bytes_(limit_bytes), share_(share) {}
  ~HostPool();
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;

  // Never waits. RESOURCE_EXHAUSTED over the limit, with Reason::kOverloaded if it could fit later.
  // The caller's client is held to its share, unless this call is its only one with any memory.
  absl::StatusOr<HostBuffer> Acquire(int64_t bytes, const Caller& caller = {});

  // As Acquire(), but if `lent` is long enough, the buffer is its front, which is taken off it.
  absl::StatusOr<HostBuffer> Acquire(int64_t bytes, const Caller& caller,
                                     std::span<std::byte>& lent);

  // Makes other memory as quick for the devices as the pool's own.
  absl::Status Pin(std::span<std::byte> memory) { return backend_.PinHost(memory); }
  void Unpin(std::span<std::byte> memory) { backend_.UnpinHost(memory); }

  static bool IsPooled(int64_t bytes);  // Other buffers are from the heap.
  int64_t limit_bytes() const { return limit_bytes_; }
  int64_t bytes_in_use() const;

 private:
  friend class HostBuffer;

  struct Idle {
    std::byte* data;
    int64_t capacity;
  };

  using Holder = HostBuffer::Holder;

  // These need the lock.
  absl::Status CheckRoom(int64_t bytes, Holder holder) const;
  void Count(int64_t bytes, Holder holder);

  absl::StatusOr<std::byte*> Obtain(int64_t bytes);
  void Return(std::byte* data, int64_t bytes, Holder holder);
  void Refund(int64_t bytes, Holder holder);

  Backend& backend_;
  const int64_t limit_bytes_;
  const Share share_;
  mutable BriefMutex mutex_;
  int64_t bytes_in_use_ = 0;
  Tally by_client_;
  Tally by_call_;
  int64_t idle_bytes_ = 0;
  std::list<Idle> idle_;  // Most recently returned first.
};

}  // namespace ballast
