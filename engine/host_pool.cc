#include "engine/host_pool.h"

#include <bit>
#include <new>

namespace ballast {
namespace {

// Smaller buffers are cheap from the heap, and larger ones too rare to keep pinned.
constexpr int64_t kSmallestPooled = int64_t{128} << 10;
constexpr int64_t kLargestPooled = int64_t{64} << 20;
constexpr int64_t kMaxIdleBytes = int64_t{256} << 20;

bool IsPooled(int64_t bytes) { return bytes >= kSmallestPooled && bytes <= kLargestPooled; }

int64_t CapacityFor(int64_t bytes) {
  return IsPooled(bytes) ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)))
                         : bytes;
}

}  // namespace

void HostBuffer::Release::operator()(std::byte* data) const {
  pool->Return(data, CapacityFor(size));
}

HostPool::~HostPool() {
  for (const auto& [capacity, data] : idle_) backend_.FreeHost(data, capacity);
}

absl::StatusOr<HostBuffer> HostPool::Acquire(int64_t bytes) {
  const int64_t capacity = CapacityFor(bytes);
  if (capacity > limit_bytes_) {
    return absl::ResourceExhaustedError(Cat("a tensor needs ", ByteCount(capacity),
                                            " of host memory, and --max_inflight_bytes is ",
                                            ByteCount(limit_bytes_)));
  }
  {
    const std::scoped_lock lock(mutex_);
    if (bytes_in_use_ + capacity > limit_bytes_) {
      return Error(Reason::kOverloaded, "",
                   Cat("no host memory for ", ByteCount(capacity), ": ", ByteCount(bytes_in_use_),
                       " are in flight, and --max_inflight_bytes is ", ByteCount(limit_bytes_)));
    }
    bytes_in_use_ += capacity;
    if (const auto idle = idle_.find(capacity); idle != idle_.end()) {
      idle_bytes_ -= capacity;
      return HostBuffer(idle_.extract(idle).mapped(), {this, bytes});
    }
  }
  const absl::StatusOr<std::byte*> data = Obtain(capacity);
  if (data.ok()) return HostBuffer(*data, {this, bytes});
  const std::scoped_lock lock(mutex_);
  bytes_in_use_ -= capacity;
  return data.status();
}

int64_t HostPool::bytes_in_use() const {
  const std::scoped_lock lock(mutex_);
  return bytes_in_use_;
}

absl::StatusOr<std::byte*> HostPool::Obtain(int64_t bytes) {
  if (IsPooled(bytes)) return backend_.AllocateHost(bytes);
  if (auto* data = new (std::nothrow) std::byte[bytes]) return data;
  return absl::ResourceExhaustedError(Cat("the host has no memory for ", ByteCount(bytes)));
}

void HostPool::Return(std::byte* data, int64_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    bytes_in_use_ -= bytes;
    if (IsPooled(bytes) && idle_bytes_ + bytes <= kMaxIdleBytes) {
      idle_bytes_ += bytes;
      idle_.emplace(bytes, data);
      return;
    }
  }
  if (IsPooled(bytes)) {
    backend_.FreeHost(data, bytes);
  } else {
    delete[] data;
  }
}

}  // namespace ballast
