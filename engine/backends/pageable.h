// Ordinary host memory, aligned to kernels::kAlignment. Freeing a large block returns it to the
// system.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ballast {

// Null if the host has none.
std::byte* AllocatePageable(int64_t bytes);
void FreePageable(std::byte* data, int64_t bytes);

}  // namespace ballast
