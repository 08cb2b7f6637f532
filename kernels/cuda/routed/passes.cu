// The passes before and after a routed product: sorting the slots, and mixing their results.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kSortThreads = kMaxRoutedMatrices;  // One for each.

// The sum of the values of the threads before this one.
BALLAST_DEVICE unsigned SumBefore(unsigned value) {
  __shared__ unsigned of_warps[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  unsigned sum = value;
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const unsigned other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += other;
  }
  if (lane == kWarpSize - 1) of_warps[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(kAllLanes, lane < warp ? of_warps[lane] : 0);
}

// A counting sort in one block. The slots of one matrix come out in any order.
__global__ void __launch_bounds__(kSortThreads)
    CountAndPlace(const Routes routes, const SortedSlots out) {
  static_assert(kMostSortedSlots < 1 << 16, "rows and groups are counted in one word");
  __shared__ int counts[kSortThreads];
  __shared__ Place firsts[kSortThreads];
  const int thread = static_cast<int>(threadIdx.x);
  counts[thread] = 0;
  __syncthreads();
  AwaitPredecessor();
#pragma unroll 4
  for (int slot = thread; slot < routes.slots; slot += kSortThreads) {
    atomicAdd(&counts[routes.MatrixOf(slot, /*checks=*/true)], 1);
  }
  __syncthreads();

  const int rows = counts[thread];
  const int groups = CeilDiv(rows, out.group_size);
  const unsigned before = SumBefore(groups << 16 | rows);
  const auto first_row = static_cast<int>(before & 0xffff);
  const auto first_group = static_cast<int>(before >> 16);
  for (int i = 0; i < groups; ++i) {
    const int first = first_row + i * out.group_size;
    out.groups.at[first_group + i] = {thread, first, min(first + out.group_size, first_row + rows)};
  }
  if (thread == kSortThreads - 1) *out.groups.count = first_group + groups;
  firsts[thread] = {first_row, first_group * out.group_size};
  counts[thread] = 0;
  __syncthreads();

#pragma unroll 4
  for (int slot = thread; slot < routes.slots; slot += kSortThreads) {
    const int matrix = routes.MatrixOf(slot);
    const int rank = atomicAdd(&counts[matrix], 1);
    const Place first = firsts[matrix];
    out.places[slot] = {first.row + rank, first.padded_row + rank};
    out.groups.slots[first.row + rank] = slot;
  }
}

constexpr int kMixThreads = 128;
// A thread takes so many of each at once, so that their loads overlap.
constexpr int kMixColumns = 4;
constexpr int kMixChoices = 4;

__global__ void __launch_bounds__(kMixThreads) MixTokens(const Mixture op) {
  AwaitPredecessor();
  const int token = static_cast<int>(blockIdx.y);
  const int64_t first_column = int64_t{blockIdx.x} * kMixThreads * kMixColumns + threadIdx.x;
  const int end = (token + 1) * op.choices;
  float sums[kMixColumns] = {};
#pragma unroll 1
  for (int first = token * op.choices; first < end; first += kMixChoices) {
    float values[kMixChoices][kMixColumns];
    float scales[kMixChoices];
#pragma unroll
    for (int i = 0; i < kMixChoices; ++i) {
      const int slot = min(first + i, end - 1);
      const float* row = op.rows + (op.places != nullptr ? op.places[slot].row : slot) * op.n;
#pragma unroll
      for (int j = 0; j < kMixColumns; ++j) {
        const int64_t column = first_column + j * kMixThreads;
        values[i][j] = first + i < end && column < op.n ? row[column] : 0;
      }
      scales[i] = 1;
    }
    if (op.scales.data != nullptr) {
      WithFloatType(op.scales.dtype, [&]<class S>(S) {
#pragma unroll
        for (int i = 0; i < kMixChoices; ++i) {
          const S scale = static_cast<const S*>(op.scales.data)[min(first + i, end - 1)];
          scales[i] = first + i < end ? static_cast<float>(scale) : 0;
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kMixChoices; ++i) {
#pragma unroll
      for (int j = 0; j < kMixColumns; ++j) sums[j] += scales[i] * values[i][j];
    }
  }
#pragma unroll
  for (int j = 0; j < kMixColumns; ++j) {
    const int64_t column = first_column + j * kMixThreads;
    if (column < op.n) StoreFloat(op.y.data, op.y.dtype, token * op.n + column, sums[j]);
  }
}

}  // namespace

cudaError_t Sort(const Routes& routes, const SortedSlots& sorted, Context& context) {
  const Grid grid = {.blocks = 1, .threads = kSortThreads, .most_shared = true};
  return LaunchKernel(CountAndPlace, grid, context, routes, sorted);
}

cudaError_t Mix(const Mixture& mixture, int tokens, Context& context) {
  const Grid grid = {.blocks = Blocks(CeilDiv(mixture.n, kMixThreads * kMixColumns), tokens),
                     .threads = kMixThreads,
                     .most_shared = true};
  return LaunchKernel(MixTokens, grid, context, mixture);
}

}  // namespace ballast::kernels::cuda
