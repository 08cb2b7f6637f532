#include "engine/backends/host_pool.h"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

namespace ballast {
namespace {

// Smaller buffers are cheap from the heap, and larger ones too rare to keep pinned.
constexpr int64_t kSmallestPooled = int64_t{128} << 10;
constexpr int64_t kLargestPooled = int64_t{64} << 20;
constexpr int64_t kMaxIdleBytes = int64_t{256} << 20;

int64_t CapacityFor(int64_t bytes) {
  return HostPool::IsPooled(bytes)
             ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)))
             : bytes;
}

}  // namespace

void HostBuffer::Release::operator()(std::byte* data) const {
  if (lent) return pool->Refund(CapacityFor(size), holder);
  pool->Return(data, CapacityFor(size), holder);
}

bool HostPool::IsPooled(int64_t bytes) {
  return bytes >= kSmallestPooled && bytes <= kLargestPooled;
}

HostPool::~HostPool() {
  for (const Idle& idle : idle_) backend_.FreeHost(idle.data, idle.capacity);
}

absl::StatusOr<HostBuffer> HostPool::Acquire(int64_t bytes, const Caller& caller) {
  std::span<std::byte> none;
  return Acquire(bytes, caller, none);
}

absl::StatusOr<HostBuffer> HostPool::Acquire(int64_t bytes, const Caller& caller,
                                             std::span<std::byte>& lent) {
  const Holder holder = {caller.client, caller.call};
  const int64_t capacity = CapacityFor(bytes);
  if (capacity > limit_bytes_) {
    return absl::ResourceExhaustedError(Cat("a tensor needs ", ByteCount(capacity),
                                            " of host memory, and --max_inflight_bytes is ",
                                            ByteCount(limit_bytes_)));
  }
  {
    const std::scoped_lock lock(mutex_);
    BALLAST_RETURN_IF_ERROR(CheckRoom(capacity, holder));
    Count(capacity, holder);
    if (bytes > 0 && bytes <= std::ssize(lent)) {
      return HostBuffer(std::exchange(lent, lent.subspan(bytes)).data(),
                        {this, bytes, holder, true});
    }
    const auto idle =
        IsPooled(capacity) ? std::ranges::find(idle_, capacity, &Idle::capacity) : idle_.end();
    if (idle != idle_.end()) {
      HostBuffer buffer(idle->data, {this, bytes, holder, false});
      idle_bytes_ -= capacity;
      idle_.erase(idle);
      return buffer;
    }
  }
  const absl::StatusOr<std::byte*> data = Obtain(capacity);
  if (data.ok()) return HostBuffer(*data, {this, bytes, holder, false});
  Refund(capacity, holder);
  return data.status();
}

void HostPool::Refund(int64_t bytes, Holder holder) {
  const std::scoped_lock lock(mutex_);
  Count(-bytes, holder);
}

absl::Status HostPool::CheckRoom(int64_t bytes, Holder holder) const {
  const auto refuse = [&](int64_t held, std::string_view whose, std::string_view bound) {
    return Error(
        Reason::kOverloaded, "",
        Cat("no host memory for ", ByteCount(bytes), ": ", ByteCount(held), " are in flight", whose,
            ", and --max_inflight_bytes is ", ByteCount(limit_bytes_), bound));
  };
  if (bytes_in_use_ + bytes > limit_bytes_) return refuse(bytes_in_use_, "", "");
  const int64_t own = by_client_.Of(holder.client);
  if (holder.client == 0 || own == by_call_.Of(holder.call)) return absl::OkStatus();
  const int64_t share = share_.Of(limit_bytes_, bytes_in_use_ - own);
  if (own + bytes <= share) return absl::OkStatus();
  return refuse(own, " for this client",
                Cat(", of which its --client_share is ", ByteCount(share)));
}

void HostPool::Count(int64_t bytes, Holder holder) {
  bytes_in_use_ += bytes;
  by_client_.Add(holder.client, bytes);
  by_call_.Add(holder.call, bytes);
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

void HostPool::Return(std::byte* data, int64_t bytes, Holder holder) {
  if (!IsPooled(bytes)) delete[] data;
  std::list<Idle> surplus;  // Freed after unlocking.
  {
    const std::scoped_lock lock(mutex_);
    Count(-bytes, holder);
    if (!IsPooled(bytes)) return;
    idle_.push_front({data, bytes});
    for (idle_bytes_ += bytes; idle_bytes_ > kMaxIdleBytes;
         idle_bytes_ -= surplus.front().capacity) {
      surplus.splice(surplus.begin(), idle_, std::prev(idle_.end()));
    }
  }
  for (const Idle& idle : surplus) backend_.FreeHost(idle.data, idle.capacity);
}

}  // namespace ballast
