// The pinned memory through which clients on this machine pass large tensors, under one limit.
// Thread-safe. A stream that gets none still works, with one more copy each way.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "ballast/shared_stream.h"
#include "engine/backends/host_pool.h"

namespace ballast::server {

class SharedAreas {
 public:
  using Area = std::shared_ptr<const shared::Memory>;

  SharedAreas(HostPool& pool, int64_t limit_bytes, Share share)
      : pool_(pool), limit_bytes_(limit_bytes), share_(share) {}

  // One of at least `bytes`, or null if `client` can have none. `descriptor` is for the client.
  Area Make(int64_t bytes, uint64_t client, shared::Descriptor& descriptor);

  int64_t bytes_in_use() const;

 private:
  bool Charge(int64_t bytes, uint64_t client);  // A refund is negative.

  HostPool& pool_;
  const int64_t limit_bytes_;
  const Share share_;
  std::once_flag warned_;
  mutable std::mutex mutex_;
  int64_t bytes_in_use_ = 0;
  Tally by_client_;
};

}  // namespace ballast::server
