#include "kernels/cuda/cuda.h"
#include "kernels/cuda/ops/rope.cuh"

namespace ballast::kernels::cuda {
namespace {

__global__ void Rotate(const __grid_constant__ Rotator rotator) {
  rotator.Run</*kNormalizes=*/false>(blockIdx.x);
}

}  // namespace

template <>
cudaError_t Launch(const Rope& op, Context& context, Scratch /*scratch*/) {
  const Rotator rotator(op);
  return LaunchKernel(Rotate, {Blocks(rotator.blocks()), Rotator::kThreads}, context, rotator);
}

}  // namespace ballast::kernels::cuda
