#include "engine/backends/pageable.h"

#include <sys/mman.h>

#include <new>

#include "kernels/ops.h"

namespace ballast {
namespace {

constexpr int64_t kMappedBytes = int64_t{256} << 10;
constexpr std::align_val_t kAlignment{kernels::kAlignment};

}  // namespace

std::byte* AllocatePageable(int64_t bytes) {
  if (bytes < kMappedBytes) {
    return static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow));
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

void FreePageable(std::byte* data, int64_t bytes) {
  if (bytes < kMappedBytes) {
    ::operator delete(data, kAlignment);
  } else {
    munmap(data, bytes);
  }
}

}  // namespace ballast
