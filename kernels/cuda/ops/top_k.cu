// Top-k is a tournament. In a round, each block keeps the best k of a chunk of its row's entrants;
// the round that has one chunk a row sorts them. Entrants are Rank()s, so no two are equal.
//
// A short row, such as a router's, needs only a warp: see pick.cuh.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/pick.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kDigitBits = 8;
constexpr int kThreads = 1 << kDigitBits;  // One for each value of a digit.
constexpr int kPerThread = 16;
constexpr int kChunk = kThreads * kPerThread;
constexpr int64_t kMaxGridRows = 65535;
static_assert(kChunk >= 2 * kMaxTopK, "every round must shrink the field");

using Ranks = uint64_t[kPerThread];

struct Round {
  int64_t first_row;
  int64_t entrants;        // In each row.
  const uint64_t* source;  // [rows, entrants]; null in the first round, which reads x.
  int64_t winners;
  uint64_t* target;  // [rows, winners]; null in the last round.
};

// Places past the last entrant get zero, which every entrant beats.
__device__ __forceinline__ void LoadRanks(const TopK& op, const Round& round, Ranks& ranks) {
  const auto column = [](int i) { return blockIdx.x * kChunk + i * kThreads + threadIdx.x; };
  if (round.source != nullptr) {
    const uint64_t* source = round.source + blockIdx.y * round.entrants;
    Unrolled<kPerThread>(
        [&](int i) { ranks[i] = column(i) < round.entrants ? source[column(i)] : 0; });
    return;
  }
  const int64_t start = (round.first_row + blockIdx.y) * op.columns;
  const auto last = static_cast<uint32_t>(op.columns - 1);
  float values[kPerThread];
  WithConstantDType(op.x.dtype, [&](DType dtype) {
    Unrolled<kPerThread>(
        [&](int i) { values[i] = LoadFloat(op.x.data, dtype, start + min(column(i), last)); });
  });
  Unrolled<kPerThread>(
      [&](int i) { ranks[i] = column(i) <= last ? Rank(values[i], column(i)) : 0; });
}

__device__ __forceinline__ uint64_t Best(const Ranks& ranks) {
  const auto better = [](uint64_t a, uint64_t b) { return max(a, b); };
  uint64_t best = 0;
  Unrolled<kPerThread>([&](int i) { best = better(best, ranks[i]); });
  return TeamReduce(best, uint64_t{0}, better);
}

// A threshold that exactly `wanted` of the block's ranks reach. It is found a digit at a time, from
// a histogram of the ranks that share the digits so far (radix select).
__device__ __forceinline__ uint64_t Threshold(const Ranks& ranks, int wanted) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int histogram[kThreads];
  __shared__ struct {
    int digit;
    int wanted;  // Of the ranks with this digit.
    int count;
  } boundary;

  const int digit = kThreads - 1 - threadIdx.x;
  histogram[digit] = 0;
  __syncthreads();
  uint64_t prefix = 0;
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
    Unrolled<kPerThread>([&](int i) {
      const uint64_t rest = (ranks[i] ^ prefix) >> shift;
      if (rest < kThreads) atomicAdd(&histogram[rest], 1);
    });
    __syncthreads();
    const int count = histogram[digit];
    histogram[digit] = 0;
    int above = 0;
    Scan(scan_storage).ExclusiveSum(count, above);
    if (above < wanted && wanted <= above + count) boundary = {digit, wanted - above, count};
    __syncthreads();
    prefix |= uint64_t(boundary.digit) << shift;
    wanted = boundary.wanted;
    if (wanted == boundary.count) return prefix;
  }
}

__global__ void __launch_bounds__(kThreads) PlayRound(TopK op, Round round) {
  __shared__ uint64_t winners[kMaxTopK];
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  AwaitPredecessor();

  Ranks ranks;
  LoadRanks(op, round, ranks);
  const int count = static_cast<int>(min(int64_t{op.k}, round.entrants - blockIdx.x * kChunk));
  if (count == 1) {
    const uint64_t best = Best(ranks);
    if (threadIdx.x == 0) winners[0] = best;
  } else {
    const uint64_t threshold = Threshold(ranks, count);
    Unrolled<kPerThread>([&](int i) {
      if (ranks[i] >= threshold) winners[atomicAdd(&found, 1)] = ranks[i];
    });
    __syncthreads();
  }

  for (int i = threadIdx.x; i < count; i += kThreads) {
    if (round.target != nullptr) {
      round.target[blockIdx.y * round.winners + blockIdx.x * op.k + i] = winners[i];
    } else {
      int place = 0;
      for (int other = 0; other < count; ++other) place += winners[other] > winners[i] ? 1 : 0;
      StoreRanked(op, round.first_row + blockIdx.y, place, winners[i]);
    }
  }
}

constexpr int kPickingWarps = 4;

// The softmax is optional.
template <int kPerLane>
__global__ void __launch_bounds__(kPickingWarps* kWarpSize)
    PickFromShortRows(const __grid_constant__ TopKAndSoftmax op) {
  AwaitPredecessor();
  const TopK& top = op.top;
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int64_t row = int64_t{blockIdx.x} * kPickingWarps + threadIdx.x / kWarpSize;
  if (row >= top.rows) return;
  const int last = static_cast<int>(top.columns) - 1;
  const In& x = op.softmax_first ? op.softmax.x : top.x;
  LaneValues<kPerLane> own;
  WithConstantDType(x.dtype, [&](DType dtype) {
    Unrolled<kPerLane>([&](int i) {
      own.columns[i] = i * kWarpSize + lane;
      own.values[i] = LoadFloat(x.data, dtype, row * top.columns + min(own.columns[i], last));
    });
  });
  if (op.softmax.columns > 0) return own.Choose(op, row);
  const uint64_t rank = own.Pick(top);
  if (lane < top.k) StoreRanked(top, row, lane, rank);
}

cudaError_t LaunchShort(const TopKAndSoftmax& op, Context& context) {
  const auto kernel = op.top.columns <= kFewPerLane * kWarpSize ? PickFromShortRows<kFewPerLane>
                                                                : PickFromShortRows<kMostPerLane>;
  const Grid grid = {.blocks = Blocks(CeilDiv(op.top.rows, kPickingWarps)),
                     .threads = kPickingWarps * kWarpSize,
                     .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

// Zero after the last round.
int64_t Winners(int64_t entrants, int64_t k) {
  return entrants <= kChunk ? 0 : entrants / kChunk * k + std::min(entrants % kChunk, k);
}

// For the winners of every round but the last.
int64_t BytesPerRow(const TopK& op) {
  int64_t ranks = 0;
  for (int64_t n = Winners(op.columns, op.k); n > 0; n = Winners(n, op.k)) ranks += n;
  return ranks * int64_t{sizeof(uint64_t)};
}

int64_t RowsAtOnce(const TopK& op, const Context& context) {
  const int64_t bytes = BytesPerRow(op);
  const int64_t affordable = bytes == 0 ? kMaxGridRows : context.scratch_allowance() / bytes;
  return std::min(op.rows, std::clamp<int64_t>(affordable, 1, kMaxGridRows));
}

}  // namespace

int64_t ScratchBytes(const TopK& op, const Context& context) {
  return RowsAtOnce(op, context) * BytesPerRow(op);
}

template <>
cudaError_t Launch(const TopK& op, Context& context, Scratch scratch) {
  if (op.k == 0) return cudaSuccess;
  if (IsShort(op)) return LaunchShort({.top = op}, context);
  const int64_t at_once = RowsAtOnce(op, context);
  for (int64_t first_row = 0; first_row < op.rows; first_row += at_once) {
    const int64_t rows = std::min(at_once, op.rows - first_row);
    auto* unused = static_cast<uint64_t*>(scratch.data);
    for (Round round = {first_row, op.columns}; round.entrants > 0;) {
      round.winners = Winners(round.entrants, op.k);
      round.target = round.winners > 0 ? unused : nullptr;
      const dim3 blocks(CeilDiv(round.entrants, kChunk), rows);
      BALLAST_CUDA_TRY(LaunchKernel(PlayRound, {blocks, kThreads}, context, op, round));
      unused += rows * round.winners;
      round = {first_row, round.winners, round.target};
    }
  }
  return cudaSuccess;
}

int64_t ScratchBytes(const TopKAndSoftmax& op, const Context& context) {
  return ScratchBytes(op.top, context);
}

template <>
cudaError_t Launch(const TopKAndSoftmax& op, Context& context, Scratch scratch) {
  return IsShort(op.top) ? LaunchShort(op, context) : LaunchMembers(op, context, scratch);
}

}  // namespace ballast::kernels::cuda
