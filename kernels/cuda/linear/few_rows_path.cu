// Linear with a few rows of floats, where cuBLAS would spend most of its time on starting. A block
// takes one row and a few tokens, in F32 throughout.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTokens = 4;
constexpr int kRun = 4;  // Columns that a thread loads at once.

template <class T>
struct alignas(kRun * sizeof(T)) Run {
  T values[kRun];
};

template <class W, class X>
__global__ void __launch_bounds__(kThreads) MultiplyFewRows(const Linear op) {
  __shared__ float of_warps[kTokens][kWarps];
  const int thread = static_cast<int>(threadIdx.x);
  const int runs = static_cast<int>(op.weight.columns / kRun);
  const auto* row = static_cast<const Run<W>*>(op.weight.data) + (op.first_row + blockIdx.x) * runs;
  constexpr int kLineRuns = ptx::kLineBytes / sizeof(Run<W>);
  if (blockIdx.y == 0 && thread * kLineRuns < runs) ptx::PrefetchLine(row + thread * kLineRuns);
  AwaitPredecessor();

  const int first = static_cast<int>(blockIdx.y) * kTokens;
  const int tokens = min(static_cast<int>(op.m) - first, kTokens);
  const auto* x = static_cast<const Run<X>*>(op.x.data) + first * runs;
  float sums[kTokens] = {};
#pragma unroll 2
  for (int i = thread; i < runs; i += kThreads) {
    const Run<W> weights = row[i];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const Run<X> inputs = x[min(token, tokens - 1) * runs + i];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        sums[token] += static_cast<float>(weights.values[j]) * static_cast<float>(inputs.values[j]);
      }
    }
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    const float sum = WarpSum(sums[token]);
    if (thread % kWarpSize == 0) of_warps[token][thread / kWarpSize] = sum;
  }
  __syncthreads();
  if (thread >= tokens) return;
  float sum = 0;
#pragma unroll
  for (const float part : of_warps[thread]) sum += part;
  Epilogue{op.bias, op.y, op.n, op.n}.Store(first + thread, blockIdx.x, sum);
}

}  // namespace

// Every block reads its own copy of the tokens, so the work must be small. It may be larger for
// F32, where cuBLAS has no tensor cores either.
bool HasFewRows(const Linear& op) {
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kLeastColumns = 1024;
  const int64_t most_products = op.weight.dtype == DType::kF32 ? 1 << 25 : 1 << 22;
  const int64_t k = op.weight.columns;
  return IsFloat(op.weight.dtype) && op.n <= kMostRows && k >= kLeastColumns && k % kRun == 0 &&
         op.m * op.n <= most_products / k;
}

cudaError_t LaunchFewRows(const Linear& op, Context& context) {
  const auto kernel = WithFloatType(op.weight.dtype, [&]<class W>(W) {
    return WithFloatType(op.x.dtype, []<class X>(X) { return &MultiplyFewRows<W, X>; });
  });
  const Grid grid = {
      .blocks = Blocks(op.n, CeilDiv(op.m, kTokens)), .threads = kThreads, .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

}  // namespace ballast::kernels::cuda
