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

// A counting sort. Every block counts all the slots, and places a run of them, one for each thread.
// Within a run, the slots of one matrix come out in any order.
__global__ void __launch_bounds__(kSortThreads)
    CountAndPlace(const Routes routes, const SortedSlots out) {
  static_assert(kMostSortedSlots < 1 << 16, "two counts share a word");
  constexpr int kTogether = 8;                  // Runs whose loads overlap.
  __shared__ unsigned of_others[kSortThreads];  // Of earlier runs, and above those of later ones.
  __shared__ int of_own[kSortThreads];
  __shared__ Place firsts[kSortThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int own = static_cast<int>(blockIdx.x) * kSortThreads + thread;
  of_others[thread] = 0;
  of_own[thread] = 0;
  __syncthreads();
  AwaitPredecessor();
  const int matrix = own < routes.slots ? routes.MatrixOf(own, /*checks=*/true) : 0;
  const int rank = own < routes.slots ? atomicAdd(&of_own[matrix], 1) : 0;
#pragma unroll 1
  for (int first = thread; gridDim.x > 1 && first < routes.slots;
       first += kTogether * kSortThreads) {
    int matrices[kTogether];
    const auto load = [&](DType dtype) {
      Routes typed = routes;
      typed.indices.dtype = dtype;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        matrices[i] = typed.MatrixOf(min(first + i * kSortThreads, routes.slots - 1));
      }
    };
    routes.indices.dtype == DType::kI32 ? load(DType::kI32) : load(DType::kI64);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int slot = first + i * kSortThreads;
      if (slot != own && slot < routes.slots) {
        atomicAdd(&of_others[matrices[i]], slot < own ? 1 : 1 << 16);
      }
    }
  }
  __syncthreads();

  const auto earlier = static_cast<int>(of_others[thread] & 0xffff);
  const int rows = earlier + of_own[thread] + static_cast<int>(of_others[thread] >> 16);
  const int groups = CeilDiv(rows, out.group_size);
  const unsigned before = SumBefore(groups << 16 | rows);
  const auto first_row = static_cast<int>(before & 0xffff);
  const auto first_group = static_cast<int>(before >> 16);
  for (int i = static_cast<int>(blockIdx.x); i < groups; i += static_cast<int>(gridDim.x)) {
    const int first = first_row + i * out.group_size;
    out.groups.at[first_group + i] = {thread, first, min(first + out.group_size, first_row + rows)};
  }
  if (own == kSortThreads - 1) *out.groups.count = first_group + groups;
  firsts[thread] = {first_row + earlier, first_group * out.group_size + earlier};
  __syncthreads();

  if (own >= routes.slots) return;
  const Place first = firsts[matrix];
  out.places[own] = {first.row + rank, first.padded_row + rank};
  out.groups.slots[first.row + rank] = own;
}

constexpr int kMixThreads = 128;
// A thread takes so many of each at once, so that their loads overlap.
constexpr int kMixColumns = 4;
constexpr int kMixChoices = 8;

__global__ void __launch_bounds__(kMixThreads) MixTokens(const Mixture op) {
  AwaitPredecessor();
  const int token = static_cast<int>(blockIdx.y);
  const int64_t first_column = int64_t{blockIdx.x} * kMixThreads * kMixColumns + threadIdx.x;
  const int end = (token + 1) * op.choices;
  float residuals[kMixColumns] = {};
#pragma unroll
  for (int j = 0; j < kMixColumns; ++j) {
    const int64_t column = first_column + j * kMixThreads;
    if (op.residual != nullptr && column < op.n) residuals[j] = op.residual[token * op.n + column];
  }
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
    if (column < op.n)
      StoreFloat(op.y.data, op.y.dtype, token * op.n + column, residuals[j] + sums[j]);
  }
}

}  // namespace

cudaError_t Sort(const Routes& routes, const SortedSlots& sorted, Context& context) {
  const Grid grid = {.blocks = Blocks(CeilDiv(routes.slots, kSortThreads)),
                     .threads = kSortThreads,
                     .most_shared = true};
  return LaunchKernel(CountAndPlace, grid, context, routes, sorted);
}

cudaError_t Mix(const Mixture& mixture, int tokens, Context& context) {
  const Grid grid = {.blocks = Blocks(CeilDiv(mixture.n, kMixThreads * kMixColumns), tokens),
                     .threads = kMixThreads,
                     .most_shared = true};
  return LaunchKernel(MixTokens, grid, context, mixture);
}

}  // namespace ballast::kernels::cuda
