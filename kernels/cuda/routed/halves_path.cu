// A routed product of F16 or BF16 matrices, which are row-major. It multiplies in TF32, which holds
// both exactly, and gives activations F16's digits without its need for scaling.
//
// A warp takes 32 rows for one group, straight from memory into fragments: lane (g, t) loads the
// t-th eight of each 32 columns, of both operands. A block's warps divide k, or if it is short,
// rows.
#include <algorithm>
#include <bit>

#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpRows = 32;
constexpr int kLaneRows = kWarpRows / 8;
constexpr int kStepColumns = 32;

template <class T>
struct alignas(16) Eight {
  T values[8];

  // With zeros from `end` on. Rows of other lengths than multiples of 8 are not aligned.
  static BALLAST_DEVICE Eight Load(const T* row, int64_t column, int64_t end, bool aligned) {
    Eight eight = {};
    if (aligned) {
      if (column < end) eight = *reinterpret_cast<const Eight*>(row + column);
      return eight;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < end) eight.values[i] = row[column + i];
    }
    return eight;
  }

  BALLAST_DEVICE float operator[](int i) const { return static_cast<float>(values[i]); }
};

// sums[i / 2][octet] has row g + 8i of tokens 8 octet + 2t and the next, at 2 (i % 2) and the next.
template <class W, class X, int kOctets>
BALLAST_DEVICE void MultiplyRows(const RowTask& task, int64_t first_row, int k_way, int k_ways,
                                 float (&sums)[kLaneRows / 2][kOctets][4]) {
  const int g = LaneIndex() / 4;
  const int64_t k = task.weight.columns;
  const W* rows[kLaneRows];
  const X* tokens[kOctets];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const int64_t row = task.first_row + min(first_row + g + 8 * i, task.rows - 1);
    rows[i] = static_cast<const W*>(task.weight.data) + row * k;
  }
#pragma unroll
  for (int i = 0; i < kOctets; ++i) tokens[i] = task.RowOfX<X>(min(8 * i + g, task.Tokens() - 1));

#pragma unroll 1
  for (int64_t start = k_way * kStepColumns; start < k; start += k_ways * kStepColumns) {
    const int64_t column = start + LaneIndex() % 4 * 8;
    Eight<W> w[kLaneRows];
    Eight<X> x[kOctets];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) w[i] = Eight<W>::Load(rows[i], column, k, k % 8 == 0);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      x[i] = Eight<X>::Load(tokens[i], column, 8 * i < task.Tokens() ? k : 0, /*aligned=*/true);
    }
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
#pragma unroll
      for (int i = 0; i < kLaneRows; i += 2) {
        const uint32_t a[4] = {__float_as_uint(w[i][j]), __float_as_uint(w[i + 1][j]),
                               __float_as_uint(w[i][j + 1]), __float_as_uint(w[i + 1][j + 1])};
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          ptx::MmaTf32(sums[i / 2][octet], a, ptx::RoundToTf32(x[octet][j]),
                       ptx::RoundToTf32(x[octet][j + 1]));
        }
      }
    }
  }
}

template <class W, class X, int kTokens>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    MultiplyHalves(const __grid_constant__ DotOperands op, const int k_ways) {
  __shared__ float of_warps[kWarps][kTokens]
                           [kWarpRows + 4];  // Padded, so that lanes differ in bank.
  AwaitPredecessor();
  if (!RowTask::Exists(op)) return;
  const RowTask task(op);
  const int warp = WarpIndex();
  const int k_way = warp % k_ways;
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + warp) / k_ways * kWarpRows;
  float sums[kLaneRows / 2][kTokens / 8][4] = {};
  if (first_row < task.rows) MultiplyRows<W, X>(task, first_row, k_way, k_ways, sums);
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
    for (int j = 0; j < kTokens / 4; ++j) {
      of_warps[warp][j / 2 * 8 + LaneIndex() % 4 * 2 + j % 2][LaneIndex() / 4 + 8 * i] =
          sums[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
  __syncthreads();

  // The warps that divided k now divide the tokens.
  const int64_t row = first_row + LaneIndex();
  if (row >= op.epilogue.n) return;
#pragma unroll 1
  for (int token = k_way; token < task.Tokens(); token += k_ways) {
    float sum = 0;
    for (int way = 0; way < k_ways; ++way) sum += of_warps[warp - k_way + way][token][LaneIndex()];
    task.Store(token, row, row < task.rows ? sum : 0);
  }
}

}  // namespace

cudaError_t HalvesRouted(const DotOperands& op, const SortedSlots& sorted, Context& context) {
  constexpr int64_t kLeastWarpColumns = 4 * kStepColumns;
  const auto kernel = WithFloatType(op.x.dtype, [&]<class X>(X) {
    const auto of_size = [&]<class W>(W) {
      return sorted.group_size == kHalvesGroups[0] ? MultiplyHalves<W, X, kHalvesGroups[0]>
                                                   : MultiplyHalves<W, X, kHalvesGroups[1]>;
    };
    return op.weight.dtype == DType::kF16 ? of_size(Half{}) : of_size(BFloat16{});
  });
  const auto ways = std::clamp<int64_t>(op.weight.columns / kLeastWarpColumns, 1, kWarps);
  const auto k_ways = static_cast<int>(std::bit_floor(static_cast<unsigned>(ways)));
  const int64_t blocks = CeilDiv(op.epilogue.n, kWarps / k_ways * kWarpRows);
  return LaunchKernel(kernel, {Blocks(blocks, sorted.most_groups), kWarps * kWarpSize}, context, op,
                      k_ways);
}

}  // namespace ballast::kernels::cuda
