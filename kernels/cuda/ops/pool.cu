#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kMeanWarps = 16;

// A block has 32 columns of one sequence, and each of its warps every blockDim.y-th row.
__global__ void PoolRows(Pool op, Divisor column_tiles) {
  __shared__ double sums[kMeanWarps][kWarpSize];
  const auto [sequence, tile] = column_tiles.Divide(blockIdx.x);
  const int64_t column = tile * kWarpSize + threadIdx.x;
  AwaitPredecessor();

  const RowRange rows = PooledRows(op, sequence);
  double sum = 0;
  if (column < op.columns) {
    WithConstantDType(op.x.dtype, [&](DType dtype) {
      for (int64_t row = rows.begin + threadIdx.y; row < rows.end; row += blockDim.y) {
        sum += LoadFloat(op.x.data, dtype, row * op.columns + column);
      }
    });
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= op.columns) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) sum += sums[warp][threadIdx.x];
  StoreFloat(op.out.data, op.out.dtype, sequence * op.columns + column, rows.Mean(sum));
}

}  // namespace

template <>
cudaError_t Launch(const Pool& op, Context& context, Scratch /*scratch*/) {
  if (op.columns == 0) return cudaSuccess;
  const int64_t tiles = CeilDiv(op.columns, kWarpSize);
  const unsigned warps = op.pooling == Pooling::kMean ? kMeanWarps : 1;
  return LaunchKernel(PoolRows, {static_cast<unsigned>(op.sequences * tiles), {kWarpSize, warps}},
                      context, op, Divisor(tiles));
}

}  // namespace ballast::kernels::cuda
