// The one way that an op's kernels are launched.
//
// From Hopper on, a kernel may start while its predecessor still runs (programmatic dependent
// launch). So every kernel calls AwaitPredecessor() in every thread before it writes global memory,
// reads anything but weights, or returns.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/context.h"

namespace ballast::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// Waits until earlier kernels' writes are visible, then lets the next kernel start its prologue.
__device__ __forceinline__ void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};  // Hopper and later.
};

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
cudaError_t LaunchKernel(void (*kernel)(Parameters...), const Grid& grid, const Context& context,
                         const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return cudaSuccess;
  if (grid.shared_bytes > 32 << 10) {
    BALLAST_CUDA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          grid.shared_bytes));
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {
      grid.blocks,      grid.threads, static_cast<size_t>(grid.shared_bytes),
      context.stream(), attributes,   0};
  if (context.architecture() >= 90) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster.x * grid.cluster.y * grid.cluster.z > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {grid.cluster.x, grid.cluster.y, grid.cluster.z};
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace ballast::kernels::cuda
