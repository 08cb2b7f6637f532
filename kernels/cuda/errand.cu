#include "kernels/cuda/errand.h"
#include "kernels/cuda/launch.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kCarriers = 1024;
constexpr int kLoadsEach = kMostErrandBytes / sizeof(uint4) / kCarriers;

__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
  return now | 1;
}

// All loads go out before the first store, since each may take a round trip to the host.
template <bool kOut>
__global__ void __launch_bounds__(kCarriers)
    Carry(uint4* target, const uint4* source, int count, volatile ErrandTimes* times) {
  AwaitEarlierWrites();  // The next kernel must not start early: it may read its inputs at once.
  const uint64_t began = Nanoseconds();
  uint4 held[kLoadsEach];
#pragma unroll
  for (int i = 0; i < kLoadsEach; ++i) {
    const int at = i * kCarriers + threadIdx.x;
    if (at < count) held[i] = source[at];
  }
#pragma unroll
  for (int i = 0; i < kLoadsEach; ++i) {
    const int at = i * kCarriers + threadIdx.x;
    if (at < count) target[at] = held[i];
  }
  if constexpr (!kOut) __threadfence();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if constexpr (kOut) {
    __threadfence_system();
    times->end = began;
  } else {
    times->start = Nanoseconds();
  }
}

template <bool kOut>
cudaError_t LaunchCarry(std::byte* target, const std::byte* source, int64_t bytes,
                        ErrandTimes* times, Context& context) {
  return LaunchKernel(Carry<kOut>, {.blocks = 1, .threads = kCarriers, .most_shared = true},
                      context, reinterpret_cast<uint4*>(target),
                      reinterpret_cast<const uint4*>(source),
                      static_cast<int>(bytes / sizeof(uint4)), times);
}

}  // namespace

cudaError_t CarryIn(std::byte* target, const std::byte* source, int64_t bytes, ErrandTimes* times,
                    Context& context) {
  return LaunchCarry<false>(target, source, bytes, times, context);
}

cudaError_t CarryOut(std::byte* target, const std::byte* source, int64_t bytes, ErrandTimes* times,
                     Context& context) {
  return LaunchCarry<true>(target, source, bytes, times, context);
}

}  // namespace ballast::kernels::cuda
