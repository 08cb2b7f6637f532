#include "kernels/cuda/cuda.h"
#include "kernels/cuda/ops/rope.cuh"

namespace ballast::kernels::cuda {
namespace {

using PlainRotator = Rotator<kManyHeads, /*kMayNormalize=*/false>;

__global__ void Rotate(const __grid_constant__ PlainRotator rotator) { rotator.Run(blockIdx.x); }

}  // namespace

template <>
cudaError_t Launch(const Rope& op, Context& context, Scratch /*scratch*/) {
  const PlainRotator rotator(op);
  return LaunchKernel(Rotate, {Blocks(rotator.blocks()), kRotatorThreads}, context, rotator);
}

}  // namespace ballast::kernels::cuda
