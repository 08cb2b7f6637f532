#include "server/rpc/shared_areas.h"

#include <algorithm>
#include <bit>

#include "engine/base/log.h"

namespace ballast::server {
namespace {

constexpr int64_t kSmallestArea = int64_t{1} << 20;
// Pinning holds up the other calls of the GPU's driver, for longer the more it pins.
constexpr int64_t kLargestArea = int64_t{256} << 20;
// Tensors tend to take a power of two, and their header should not double the area.
constexpr int64_t kAreaMargin = int64_t{64} << 10;

int64_t AreaSizeFor(int64_t bytes) {
  const auto tensors = static_cast<uint64_t>(std::max(bytes - kAreaMargin, kSmallestArea));
  return static_cast<int64_t>(std::bit_ceil(tensors)) + kAreaMargin;
}

}  // namespace

SharedAreas::Area SharedAreas::Make(int64_t bytes, uint64_t client,
                                    shared::Descriptor& descriptor) {
  if (bytes > kLargestArea + kAreaMargin) return nullptr;
  const int64_t size = AreaSizeFor(bytes);
  auto memory = std::make_unique<shared::Memory>();
  if (!Charge(size, client)) return nullptr;
  *memory = shared::Memory::Create(size, descriptor);
  if (memory->bytes().empty()) {
    Charge(-size, client);
    return nullptr;
  }
  const absl::Status pinned = pool_.Pin(memory->bytes());
  if (!pinned.ok()) {
    std::call_once(warned_, [&] {
      Log(Level::kWarning, "shared memory will be slower: ", std::string(pinned.message()));
    });
  }
  return {memory.release(), [this, size, client, unpin = pinned.ok()](shared::Memory* area) {
            if (unpin) pool_.Unpin(area->bytes());
            delete area;
            Charge(-size, client);
          }};
}

int64_t SharedAreas::bytes_in_use() const {
  const std::scoped_lock lock(mutex_);
  return bytes_in_use_;
}

bool SharedAreas::Charge(int64_t bytes, uint64_t client) {
  const std::scoped_lock lock(mutex_);
  const int64_t own = by_client_.Of(client);
  if (bytes > 0 && own + bytes > share_.Of(limit_bytes_, bytes_in_use_ - own)) return false;
  bytes_in_use_ += bytes;
  by_client_.Add(client, bytes);
  return true;
}

}  // namespace ballast::server
