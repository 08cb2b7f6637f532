// The ops of ops.h on an NVIDIA GPU, sm_80 or newer.
//
// Launch() only enqueues on the context's stream. It allocates nothing, waits for nothing and
// touches no host memory afterwards, so it may be captured into a graph. The context's device must
// be the calling thread's current one.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/fused_ops.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

// Device memory that an op may overwrite. It starts as garbage, and the next op reuses it.
struct Scratch {
  void* data = nullptr;
  int64_t bytes = 0;
};

// The scratch that Launch() needs; it does not depend on the op's addresses. An op that can trade
// speed for memory stays within context.scratch_allowance(), or else takes the least that it can.
int64_t ScratchBytes(const Linear& op, const Context& context);
int64_t ScratchBytes(const RoutedLinear& op, const Context& context);
int64_t ScratchBytes(const BatchNormalize& op, const Context& context);
int64_t ScratchBytes(const Reduce& op, const Context& context);
int64_t ScratchBytes(const Product& op, const Context& context);
int64_t ScratchBytes(const Convolution& op, const Context& context);
int64_t ScratchBytes(const TopK& op, const Context& context);
int64_t ScratchBytes(const Sample& op, const Context& context);
int64_t ScratchBytes(const Attention& op, const Context& context);
int64_t ScratchBytes(const LowRank& op, const Context& context);
int64_t ScratchBytes(const FusedLinears& op, const Context& context);
int64_t ScratchBytes(const AdaptedLinears& op, const Context& context);
int64_t ScratchBytes(const RoutedFeedForward& op, const Context& context);
int64_t ScratchBytes(const TopKAndSoftmax& op, const Context& context);
int64_t ScratchBytes(const Router& op, const Context& context);
int64_t ScratchBytes(const AppendAndAttend& op, const Context& context);
template <class OtherOp>
int64_t ScratchBytes(const OtherOp& /*op*/, const Context& /*context*/) {
  return 0;
}

// Each alternative of Op specializes it, in that op's own file.
template <class AnyOp>
cudaError_t Launch(const AnyOp& op, Context& context, Scratch scratch);

// A fused op, as its members one by one.
template <class Fused>
cudaError_t LaunchMembers(const Fused& op, Context& context, Scratch scratch) {
  cudaError_t error = cudaSuccess;
  op.ForEachMember([&](const auto& member) {
    if (error == cudaSuccess) error = Launch(member, context, scratch);
  });
  return error;
}

}  // namespace ballast::kernels::cuda
