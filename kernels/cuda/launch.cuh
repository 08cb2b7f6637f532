// The one way that an op's kernels are launched.
//
// From Hopper on, a kernel may start while its predecessor still runs (programmatic dependent
// launch). So every kernel calls AwaitPredecessor() in every thread before it writes global memory,
// reads anything but weights, or returns. The exceptions are Products::overtakes, and routed
// products, which read their routes early if the kernel before has waited for those.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/context.h"

namespace ballast::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// The two halves of AwaitPredecessor(), for a kernel that times its successor's start itself.
__device__ __forceinline__ void AwaitEarlierWrites() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ __forceinline__ void StartSuccessor() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Waits until earlier kernels' writes are visible, then lets the next kernel start its prologue.
__device__ __forceinline__ void AwaitPredecessor() {
  AwaitEarlierWrites();
  StartSuccessor();
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // Gives up L1 for shared memory even if this kernel needs none. A multiprocessor changes that
  // split only when idle, so only then can a successor that needs much start beside this kernel.
  bool most_shared = false;
  int cluster = 1;  // Neighbouring blocks that run together. More than 1 only from Hopper on.
};

// A grid's extents, from counts that are known to fit.
inline dim3 Blocks(int64_t x, int64_t y = 1) {
  return {static_cast<unsigned>(x), static_cast<unsigned>(y)};
}

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
cudaError_t LaunchKernel(void (*kernel)(Parameters...), const Grid& grid, Context& context,
                         const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return cudaSuccess;
  context.set_latest_shared_bytes(grid.shared_bytes);
  if (grid.shared_bytes > 32 << 10) {
    BALLAST_CUDA_TRY(context.AllowAllSharedMemory(reinterpret_cast<const void*>(kernel)));
  }
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {
      grid.blocks,      grid.threads, static_cast<size_t>(grid.shared_bytes),
      context.stream(), attributes,   0};
  if (context.architecture() >= 90) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.most_shared) {
    cudaLaunchAttribute& carveout = attributes[config.numAttrs++];
    carveout.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    carveout.val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace ballast::kernels::cuda
