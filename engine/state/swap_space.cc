#include "engine/state/swap_space.h"

#include <utility>

#include "engine/backends/pageable.h"

namespace ballast {
namespace {

constexpr Seconds kSparesLast{30};

}  // namespace

void SwapSpace::Release::operator()(std::byte* data) const {
  const std::scoped_lock lock(space->mutex_);
  space->used_bytes_ -= bytes;
  space->spare_bytes_ += bytes;
  space->spares_.emplace(bytes, data);
}

SwapSpace::~SwapSpace() { Free(spares_); }

absl::StatusOr<SwapSpace::Block> SwapSpace::Store(const DeviceBuffer& page) {
  BALLAST_ASSIGN_OR_RETURN(Block block, Acquire(page.bytes()));
  BALLAST_RETURN_IF_ERROR(backend_.CopyAside(block.get(), page.data(), page.bytes()));
  bytes_stored_ += page.bytes();
  return block;
}

absl::Status SwapSpace::Load(const Block& block, const DeviceBuffer& page) {
  BALLAST_RETURN_IF_ERROR(backend_.CopyAside(page.data(), block.get(), page.bytes()));
  bytes_loaded_ += page.bytes();
  return absl::OkStatus();
}

absl::StatusOr<SwapSpace::Block> SwapSpace::Acquire(int64_t bytes) {
  Spares surplus;
  {
    const std::scoped_lock lock(mutex_);
    if (used_bytes_ + bytes > limit_bytes_) {
      return Error(Reason::kOverloaded, backend_.info().name, "--max_swap_bytes is reached");
    }
    used_bytes_ += bytes;
    last_needed_ = Clock::now();
    if (const auto spare = spares_.extract(bytes)) {
      spare_bytes_ -= bytes;
      return Block(spare.mapped(), {this, bytes});
    }
    while (used_bytes_ + spare_bytes_ > limit_bytes_) {
      spare_bytes_ -= surplus.insert(spares_.extract(spares_.begin()))->first;
    }
  }
  Free(surplus);
  if (std::byte* data = AllocatePageable(bytes)) return Block(data, {this, bytes});
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= bytes;
  return absl::ResourceExhaustedError(Cat("the host has no memory for ", ByteCount(bytes)));
}

void SwapSpace::Trim() {
  Spares surplus;
  {
    const std::scoped_lock lock(mutex_);
    if (Clock::now() - last_needed_ < kSparesLast) return;
    surplus = std::exchange(spares_, {});
    spare_bytes_ = 0;
  }
  Free(surplus);
}

void SwapSpace::Free(const Spares& blocks) {
  for (const auto& [bytes, data] : blocks) FreePageable(data, bytes);
}

void SwapSpace::Report(PageStats& stats) const {
  stats.max_swap_bytes = limit_bytes_;
  stats.bytes_to_device = bytes_loaded_;
  stats.bytes_from_device = bytes_stored_;
  const std::scoped_lock lock(mutex_);
  stats.swapped_bytes = used_bytes_;
}

}  // namespace ballast
