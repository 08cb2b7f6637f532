// Linear with a few rows of floats, such as a router's, where cuBLAS would spend most of its time
// on starting or leave most multiprocessors idle. Both kernels keep F32's digits.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/float_run.cuh"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/tf32_terms.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTokens = 4;

// A block takes one row and a few tokens.
template <class W, class X>
__global__ void __launch_bounds__(kThreads) MultiplyFewRows(const Linear op) {
  __shared__ float of_warps[kTokens][kWarps];
  const int thread = static_cast<int>(threadIdx.x);
  const int runs = static_cast<int>(op.weight.columns / kRun);
  const auto* row =
      static_cast<const FloatRun<W>*>(op.weight.data) + (op.first_row + blockIdx.x) * runs;
  constexpr int kLineRuns = ptx::kLineBytes / sizeof(FloatRun<W>);
  if (blockIdx.y == 0 && thread * kLineRuns < runs) ptx::PrefetchLine(row + thread * kLineRuns);
  AwaitPredecessor();

  const int first = static_cast<int>(blockIdx.y) * kTokens;
  const int tokens = min(static_cast<int>(op.m) - first, kTokens);
  const auto* x = static_cast<const FloatRun<X>*>(op.x.data) + first * runs;
  float sums[kTokens] = {};
#pragma unroll 2
  for (int i = thread; i < runs; i += kThreads) {
    const FloatRun<W> weights = row[i];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      sums[token] += weights.Dot(x[min(token, tokens - 1) * runs + i]);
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

// sums[i][j] += rows 16i to 16i + 15 times tokens 8j to 8j + 7, over 16 columns. Lane (g, t) has
// the t-th run of rows g, g + 8 and so on, and likewise of tokens.
template <class W, int kSize>
BALLAST_DEVICE void MultiplyTerms(const FloatRun<W> (&w)[2 * kSize],
                                  const FloatRun<float> (&x)[kSize],
                                  float (&sums)[kSize][kSize][4]) {
#pragma unroll
  for (int column = 0; column < kRun; column += 2) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const Tf32Terms<4> a(
          {w[2 * i][column], w[2 * i + 1][column], w[2 * i][column + 1], w[2 * i + 1][column + 1]});
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        MmaTerms</*kExactA=*/!std::is_same_v<W, float>>(
            sums[i][j], a, Tf32Terms<2>({x[j][column], x[j][column + 1]}));
      }
    }
  }
}

// Every fourth run of every eighth row, from those given. Runs past a row's end are zeros.
template <class T, int kSteps, int kRows>
BALLAST_DEVICE void LoadRuns(const FloatRun<T>* array, int rows, int runs, int row, int run,
                             FloatRun<T> (&out)[kSteps][kRows]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step, run += 4) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      out[step][i] = run < runs ? array[min(row + 8 * i, rows - 1) * runs + run] : FloatRun<T>{};
    }
  }
}

// The smallest tiles are too few to fill the GPU, so their time is one warp's.
constexpr int TileThreads(int size) { return size == 1 ? 2 * kThreads : kThreads; }

// A block takes 16 kSize rows and 8 kSize tokens of F32, on the tensor cores. Its warps divide k.
template <class W, int kSize, int kThreads = TileThreads(kSize)>
__global__ void __launch_bounds__(kThreads) MultiplyFewRowTiles(const Linear op) {
  constexpr int kWarps = kThreads / kWarpSize;
  constexpr int kSteps = 8 / kSize;                      // Whose loads overlap.
  __shared__ float of_warps[kWarps][8 * kSize][16 + 4];  // Padded, so that lanes differ in bank.
  const int thread = static_cast<int>(threadIdx.x);
  const int g = thread % kWarpSize / 4;
  const int t = thread % 4;
  const int runs = static_cast<int>(op.weight.columns / kRun);
  const int first_row = static_cast<int>(blockIdx.x) * 16 * kSize;
  const int first_token = static_cast<int>(blockIdx.y) * 8 * kSize;
  const auto* weights = static_cast<const FloatRun<W>*>(op.weight.data) + op.first_row * runs;
  const auto* tokens = static_cast<const FloatRun<float>*>(op.x.data);
  const int n = static_cast<int>(op.n);
  const int m = static_cast<int>(op.m);
  constexpr int kLineRuns = ptx::kLineBytes / sizeof(FloatRun<W>);
  const int block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  for (int run = (block * kThreads + thread) * kLineRuns; run < n * runs;
       run += static_cast<int>(gridDim.x * gridDim.y) * kThreads * kLineRuns) {
    ptx::PrefetchLine(weights + run);
  }

  const int first_run = thread / kWarpSize * 4 * kSteps;
  FloatRun<W> w[kSteps][2 * kSize];
  LoadRuns(weights, n, runs, first_row + g, first_run + t, w);
  AwaitPredecessor();

  float sums[kSize][kSize][4] = {};
#pragma unroll 1
  for (int start = first_run; start < runs; start += kWarps * 4 * kSteps) {
    FloatRun<float> x[kSteps][kSize];
    if (start > first_run) LoadRuns(weights, n, runs, first_row + g, start + t, w);
    LoadRuns(tokens, m, runs, first_token + g, start + t, x);
    __syncwarp();  // Or the compiler saves registers by loading each step only when it is needed.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) MultiplyTerms(w[step], x[step], sums);
  }

#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i > 0) __syncthreads();
#pragma unroll
    for (int j = 0; j < 4 * kSize; ++j) {
      of_warps[thread / kWarpSize][j / 4 * 8 + 2 * t + j % 2][g + j / 2 % 2 * 8] =
          sums[i][j / 4][j % 4];
    }
    __syncthreads();
    const int row = first_row + 16 * i + thread % 16;
    for (int token = thread / 16; token < min(8 * kSize, m - first_token) && row < n;
         token += kThreads / 16) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][token][thread % 16];
      Epilogue{op.bias, op.y, op.n, op.n}.Store(first_token + token, row, sum);
    }
  }
}

// Larger tiles read less, but must leave a block for most multiprocessors.
cudaError_t LaunchRowTiles(const Linear& op, Context& context) {
  const auto blocks = [&](int size) {
    return Blocks(CeilDiv(op.n, 16 * size), CeilDiv(op.m, 8 * size));
  };
  int size = 4;
  while (size > 1 && (op.n <= 8 * size ||
                      4 * blocks(size).x * blocks(size).y < 3U * context.multiprocessors())) {
    size /= 2;
  }
  const auto kernel = WithFloatType(op.weight.dtype, [&]<class W>(W) {
    return size == 4   ? MultiplyFewRowTiles<W, 4>
           : size == 2 ? MultiplyFewRowTiles<W, 2>
                       : MultiplyFewRowTiles<W, 1>;
  });
  const Grid grid = {
      .blocks = blocks(size), .threads = Blocks(TileThreads(size)), .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

bool TakesRowTiles(const Linear& op) {
  constexpr int64_t kMostSingleRows = 512;
  constexpr int64_t kMostColumns = 8192;  // Tensor cores truncate their sums, which adds up.
  return op.x.dtype == DType::kF32 && op.weight.columns <= kMostColumns &&
         op.n * CeilDiv(op.m, kTokens) > kMostSingleRows;
}

}  // namespace

// Blocks read their own copies of the operands, so the work must be small. It may be larger for F32
// weights, where cuBLAS has no tensor cores.
bool HasFewRows(const Linear& op) {
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kLeastColumns = 1024;
  const int64_t most_products = (op.weight.dtype == DType::kF32 ? int64_t{1} << 25 : 1 << 22)
                                << (TakesRowTiles(op) ? 5 : 0);
  const int64_t k = op.weight.columns;
  return IsFloat(op.weight.dtype) && op.n <= kMostRows && k >= kLeastColumns && k % kRun == 0 &&
         op.m <= kMaxGridRows && op.m * op.n <= most_products / k;
}

cudaError_t LaunchFewRows(const Linear& op, Context& context) {
  if (TakesRowTiles(op)) return LaunchRowTiles(op, context);
  const auto kernel = WithFloatType(op.weight.dtype, [&]<class W>(W) {
    return WithFloatType(op.x.dtype, []<class X>(X) { return &MultiplyFewRows<W, X>; });
  });
  const Grid grid = {
      .blocks = Blocks(op.n, CeilDiv(op.m, kTokens)), .threads = kThreads, .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

}  // namespace ballast::kernels::cuda
