#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/ops/packet.cuh"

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

// For rows of whole 16-byte packets that keep their type. A thread moves one.
__global__ void __launch_bounds__(kGatherThreads)
    GatherPackets(const Gather op, const int64_t packets, const Divisor by_row) {
  AwaitPredecessor();
  const int64_t index = int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  const auto [i, packet] = by_row.Divide(index);
  if (i >= op.count) return;
  const int64_t row = GatheredRow(op, i);
  static_cast<uint4*>(op.out.data)[index] =
      row < 0 ? uint4{} : static_cast<const uint4*>(op.table.data)[row * packets + packet];
}

}  // namespace

template <>
cudaError_t Launch(const Gather& op, Context& context, Scratch /*scratch*/) {
  const Matrix& table = op.table;
  if (const int64_t bytes = ByteSize(op.out.dtype, table.columns);
      table.dtype == op.out.dtype && bytes > 0 && bytes % sizeof(uint4) == 0) {
    const int64_t packets = bytes / sizeof(uint4);
    return LaunchKernel(GatherPackets,
                        {Blocks(CeilDiv(op.count * packets, kGatherThreads)), kGatherThreads},
                        context, op, packets, Divisor(packets));
  }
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
