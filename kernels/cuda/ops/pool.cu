#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/reduce_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kMostWarps = 16;

// A block has 32 columns of one sequence, and each of its warps every blockDim.y-th row.
__global__ void PoolRows(Pool op, Divisor column_tiles) {
  __shared__ double totals[kMostWarps][kWarpSize];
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

}  // namespace

template <>
cudaError_t Launch(const Pool& op, Context& context, Scratch /*scratch*/) {
  if (op.columns == 0) return cudaSuccess;
  const int64_t tiles = CeilDiv(op.columns, kWarpSize);
  const bool one_row = op.pooling == Pooling::kFirst || op.pooling == Pooling::kLast;
  const unsigned warps = one_row ? 1 : kMostWarps;
  return LaunchKernel(PoolRows, {static_cast<unsigned>(op.sequences * tiles), {kWarpSize, warps}},
                      context, op, Divisor(tiles));
}

}  // namespace ballast::kernels::cuda
