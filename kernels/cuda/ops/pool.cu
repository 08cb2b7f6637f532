#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/reduce_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kPoolWarps = 16;

// A block has 32 columns of one sequence, and each of its warps every blockDim.y-th row.
__global__ void PoolRows(Pool op, Divisor column_tiles) {
  __shared__ double totals[kPoolWarps][kWarpSize];
  const auto [sequence, tile] = column_tiles.Divide(blockIdx.x);
  const int64_t column = tile * kWarpSize + threadIdx.x;
  AwaitPredecessor();

  const PooledRows rows(op, sequence);
  double total = rows.reducer.Identity();
  if (column < op.columns) {
    WithConstantDType(op.x.dtype, [&](DType dtype) {
      for (int64_t row = rows.begin + threadIdx.y; row < rows.end; row += blockDim.y) {
        total = rows.reducer(total, LoadFloat(op.x.data, dtype, row * op.columns + column));
      }
    });
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= op.columns) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) {
    total = rows.reducer(total, totals[warp][threadIdx.x]);
  }
  StoreFloat(op.out.data, op.out.dtype, sequence * op.columns + column, rows.Finish(total));
}

constexpr int kPickThreads = 256;
constexpr int kPickColumns = 4;  // Of a thread.

// For the first row or the last.
__global__ void __launch_bounds__(kPickThreads) PickRows(Pool op, Divisor column_tiles) {
  const auto [sequence, tile] = column_tiles.Divide(blockIdx.x);
  const int64_t first = tile * kPickThreads * kPickColumns + threadIdx.x;
  AwaitPredecessor();

  const PooledRows rows(op, sequence);
  float values[kPickColumns] = {};
  WithConstantDType(op.x.dtype, [&](DType dtype) {
    Unrolled<kPickColumns>([&](int i) {
      const int64_t column = first + i * kPickThreads;
      if (rows.begin == rows.end || column >= op.columns) return;
      values[i] = LoadFloat(op.x.data, dtype, rows.begin * op.columns + column);
    });
  });
  Unrolled<kPickColumns>([&](int i) {
    const int64_t column = first + i * kPickThreads;
    if (column >= op.columns) return;
    StoreFloat(op.out.data, op.out.dtype, sequence * op.columns + column, values[i]);
  });
}

}  // namespace

template <>
cudaError_t Launch(const Pool& op, Context& context, Scratch /*scratch*/) {
  if (op.columns == 0) return cudaSuccess;
  if (op.pooling == Pooling::kFirst || op.pooling == Pooling::kLast) {
    const int64_t tiles = CeilDiv(op.columns, kPickThreads * kPickColumns);
    const Grid grid = {
        .blocks = Blocks(op.sequences * tiles), .threads = kPickThreads, .most_shared = true};
    return LaunchKernel(PickRows, grid, context, op, Divisor(tiles));
  }
  const int64_t tiles = CeilDiv(op.columns, kWarpSize);
  return LaunchKernel(PoolRows, {Blocks(op.sequences * tiles), {kWarpSize, kPoolWarps}}, context,
                      op, Divisor(tiles));
}

}  // namespace ballast::kernels::cuda
