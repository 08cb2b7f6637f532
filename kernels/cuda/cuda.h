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
int64_t ScratchBytes(const BatchNormalize& op, const Context& context);
int64_t ScratchBytes(const TopK& op, const Context& context);
int64_t ScratchBytes(const Attention& op, const Context& context);
int64_t ScratchBytes(const FusedLinears& op, const Context& context);
template <class OtherOp>
int64_t ScratchBytes(const OtherOp& /*op*/, const Context& /*context*/) {
  return 0;
}

cudaError_t Launch(const Linear& op, Context& context, Scratch scratch);
cudaError_t Launch(const Gather& op, Context& context, Scratch scratch);
cudaError_t Launch(const Elementwise& op, Context& context, Scratch scratch);
cudaError_t Launch(const Copy& op, Context& context, Scratch scratch);
cudaError_t Launch(const Normalize& op, Context& context, Scratch scratch);
cudaError_t Launch(const BatchNormalize& op, Context& context, Scratch scratch);
cudaError_t Launch(const Softmax& op, Context& context, Scratch scratch);
cudaError_t Launch(const Rope& op, Context& context, Scratch scratch);
cudaError_t Launch(const Pool& op, Context& context, Scratch scratch);
cudaError_t Launch(const TopK& op, Context& context, Scratch scratch);
cudaError_t Launch(const AppendToCache& op, Context& context, Scratch scratch);
cudaError_t Launch(const Attention& op, Context& context, Scratch scratch);
cudaError_t Launch(const FusedLinears& op, Context& context, Scratch scratch);
cudaError_t Launch(const RotateAndAppend& op, Context& context, Scratch scratch);

}  // namespace ballast::kernels::cuda
