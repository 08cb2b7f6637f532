// What the server and the C++ client both do to move bytes through gRPC quickly.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ballast/framing.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/slice.h"

namespace ballast::framing {

// Changes two defaults that slow gRPC down, for the whole process.
inline void TuneProcess() {
  // glibc returns each large message's memory to the kernel, and faulting it back in halves gRPC's
  // throughput.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // The distributions build Abseil to look for deadlocks, so all of gRPC's mutexes share one lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

// The message that is `prefix` and then `data`. If `owner` keeps `data` alive, large data is not
// copied, and gRPC holds `owner` until it has been sent.
inline grpc::ByteBuffer ToByteBuffer(std::string_view prefix, std::span<const Bytes> data,
                                     const std::shared_ptr<const void>& owner) {
  constexpr int64_t kLargestCopied = 8 << 10;
  if (const int64_t size = SizeOf(data); owner == nullptr || size <= kLargestCopied) {
    const grpc::Slice whole(prefix.size() + size);
    auto* end = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(whole.begin()));
    end = std::ranges::copy(std::as_bytes(std::span(prefix)), end).out;
    for (const Bytes piece : data) end = std::ranges::copy(piece, end).out;
    return {&whole, 1};
  }
  using Owner = std::shared_ptr<const void>;
  std::vector<grpc::Slice> slices = {grpc::Slice(prefix.data(), prefix.size())};
  for (const Bytes piece : data) {
    slices.emplace_back(
        const_cast<std::byte*>(piece.data()), piece.size(),
        [](void* held) { delete static_cast<Owner*>(held); }, new Owner(owner));
  }
  return {slices.data(), slices.size()};
}

}  // namespace ballast::framing
