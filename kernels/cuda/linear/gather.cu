#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kFloatColumns = 8 * kGatherThreads;  // Of one block.

__global__ void __launch_bounds__(kGatherThreads)
    GatherFloats(const Gather op, const unsigned row_blocks) {
  AwaitPredecessor();
  const int64_t columns = op.table.columns;
  const int64_t i = blockIdx.x / row_blocks;
  const int64_t start = int64_t{blockIdx.x % row_blocks} * kFloatColumns;
  const int64_t row = GatheredRow(op, i);
  for (int64_t column = start + threadIdx.x; column < min(start + kFloatColumns, columns);
       column += kGatherThreads) {
    const float value =
        row < 0 ? 0 : LoadFloat(op.table.data, op.table.dtype, row * columns + column);
    StoreFloat(op.out.data, op.out.dtype, i * columns + column, value);
  }
}

}  // namespace

template <>
cudaError_t Launch(const Gather& op, Context& context, Scratch /*scratch*/) {
  const Matrix& table = op.table;
  // Indices are checked even if rows are empty.
  if (IsFloat(table.dtype) || table.columns == 0) {
    const int64_t row_blocks = std::max<int64_t>(1, CeilDiv(table.columns, kFloatColumns));
    return LaunchKernel(GatherFloats, {Blocks(op.count * row_blocks), kGatherThreads}, context, op,
                        static_cast<unsigned>(row_blocks));
  }
  const int64_t groups = op.count * (table.columns / kSlabColumns);
  const Grid grid = {Blocks(CeilDiv(groups, kGatherThreads)), kGatherThreads};
  const FormatKernels& kernels = KernelsOf(table.dtype);
  if (!IsTiled(table)) return LaunchKernel(kernels.file.gather, grid, context, op, table);
  return LaunchKernel(kernels.tiles.gather, grid, context, op, TilesOf(table, 0, table.rows));
}

}  // namespace ballast::kernels::cuda
