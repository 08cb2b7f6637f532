// Routed Linear by dot products, with a row of results for each slot: one choice of one token.
#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kMixThreads = 256;

// y[token] = the sum, in the order of its choices, of each slot's row times its scale.
__global__ void __launch_bounds__(kMixThreads) MixRows(const RoutedLinear op, const float* rows) {
  AwaitPredecessor();
  const int64_t column = int64_t{blockIdx.x} * kMixThreads + threadIdx.x;
  const int64_t token = blockIdx.y;
  if (column >= op.n) return;
  float sum = 0;
  for (int64_t slot = token * op.choices; slot < (token + 1) * op.choices; ++slot) {
    sum += LoadFloat(op.scales.data, op.scales.dtype, slot) * rows[slot * op.n + column];
  }
  StoreFloat(op.y.data, op.y.dtype, token * op.n + column, sum);
}

int64_t TokenBytes(const RoutedLinear& op) {
  return op.scales.data != nullptr ? ByteSize(DType::kF32, op.choices * op.n) : 0;
}

int64_t PanelTokens(const RoutedLinear& op, const Context& context) {
  const int64_t fitting = context.scratch_allowance() / std::max<int64_t>(TokenBytes(op), 1);
  return std::clamp<int64_t>(fitting, 1, kMaxGridRows / op.choices);
}

RoutedLinear TokensOf(RoutedLinear op, int64_t first, int64_t count) {
  const int64_t slot = first * op.choices;
  op.m = count;
  op.x = Advanced(op.x, (op.x_by_choice ? slot : first) * op.weight.columns);
  op.indices = Advanced(op.indices, slot);
  op.scales = Advanced(op.scales, slot);
  op.y = Advanced(op.y, (op.scales.data != nullptr ? first : slot) * op.n);
  return op;
}

cudaError_t LaunchPanel(const RoutedLinear& op, Context& context, Scratch scratch) {
  auto kernel = DotSlots<FloatRows>;
  if (IsQuantized(op.weight.dtype)) {
    const FormatKernels& kernels = KernelsOf(op.weight.dtype);
    kernel = IsTiled(op.weight) ? kernels.tiles.routed : kernels.file.routed;
  }
  const bool mixes = op.scales.data != nullptr;
  const Grid grid = {Blocks(CeilDiv(op.n, kDotRows), op.m * op.choices), kDotRows * kWarpSize};
  BALLAST_CUDA_TRY(LaunchKernel(kernel, grid, context, op, mixes ? Out{scratch.data} : op.y));
  if (!mixes) return cudaSuccess;
  return LaunchKernel(MixRows, {Blocks(CeilDiv(op.n, kMixThreads), op.m), kMixThreads}, context, op,
                      At<float>(scratch, 0));
}

template <class Fused>
int64_t ScratchOfMembers(const Fused& op, const Context& context) {
  int64_t bytes = 0;
  op.ForEachMember(
      [&](const auto& member) { bytes = std::max(bytes, ScratchBytes(member, context)); });
  return bytes;
}

template <class Fused>
cudaError_t LaunchMembers(const Fused& op, Context& context, Scratch scratch) {
  cudaError_t error = cudaSuccess;
  op.ForEachMember([&](const auto& member) {
    if (error == cudaSuccess) error = Launch(member, context, scratch);
  });
  return error;
}

}  // namespace

int64_t ScratchBytes(const RoutedLinear& op, const Context& context) {
  return std::min(op.m, PanelTokens(op, context)) * TokenBytes(op);
}

template <>
cudaError_t Launch(const RoutedLinear& op, Context& context, Scratch scratch) {
  const int64_t start = op.m * op.part.index / op.part.count;
  const int64_t end = op.m * (op.part.index + 1) / op.part.count;
  return ForEachTokenPanel(
      end - start, PanelTokens(op, context), [&](int64_t first, int64_t count) {
        return LaunchPanel(TokensOf(op, start + first, count), context, scratch);
      });
}

int64_t ScratchBytes(const RoutedFeedForward& op, const Context& context) {
  return ScratchOfMembers(op, context);
}

template <>
cudaError_t Launch(const RoutedFeedForward& op, Context& context, Scratch scratch) {
  return LaunchMembers(op, context, scratch);
}

int64_t ScratchBytes(const TopKAndSoftmax& op, const Context& context) {
  return ScratchOfMembers(op, context);
}

template <>
cudaError_t Launch(const TopKAndSoftmax& op, Context& context, Scratch scratch) {
  return LaunchMembers(op, context, scratch);
}

}  // namespace ballast::kernels::cuda
