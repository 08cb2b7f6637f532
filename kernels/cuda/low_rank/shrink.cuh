// The first half of a low-rank update: x a^T, for a run and a share of k.
//
// It multiplies in TF32, which holds F16 and BF16 exactly. With F32 matrices both operands are
// split in two terms. Lane (g, t) loads the t-th eight of each 32 columns: of rows g and g + 8 of
// a, and of row g of the run.
#pragma once

#include "kernels/cuda/low_rank/runs.cuh"
#include "kernels/cuda/ops/packet.cuh"

namespace ballast::kernels::cuda {

inline constexpr int kShrinkWarps = 4;
inline constexpr int kShrinkRanks = 16;     // That a block works on at once.
inline constexpr int kShrinkColumns = 128;  // Of a warp's turn.

struct ShrinkOperands {
  AdapterTables tables;
  Shrunk shrunk;
  const void* x;
  int k;
  // The kernel before only reads x, and has waited for it. So this one runs beside it.
  bool overtakes;
  struct {
    int64_t first;
    int count;
  } rows_of_b[kMaxUpdates];
  int prefetched_bytes;  // Of each b.
};

BALLAST_DEVICE void AddEight(float (&sums)[4], const Values<8>& upper, const Values<8>& lower,
                             const Values<8>& x, bool splits_terms) {
  const auto high = [](float value) { return ptx::RoundToTf32(value); };
  const auto low = [&](float value) { return high(value - __uint_as_float(high(value))); };
  const auto exact = [](float value) { return __float_as_uint(value); };
  const auto add = [&](float (&to)[4], auto of_a, auto of_x) {
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const uint32_t a[4] = {of_a(upper.at[j]), of_a(lower.at[j]), of_a(upper.at[j + 1]),
                             of_a(lower.at[j + 1])};
      ptx::MmaTf32(to, a, of_x(x.at[j]), of_x(x.at[j + 1]));
    }
  };
  if (!splits_terms) return add(sums, exact, high);
  float part[4] = {};  // The tensor cores truncate, which a long sum would show.
  add(part, low, high);
  add(part, high, low);
  add(part, high, high);
  Unrolled<4>([&](int i) { sums[i] += part[i]; });
}

// `a` and `x` start at the lane's rows, and at the indices that follow them.
BALLAST_DEVICE void ShrinkColumns(float (&sums)[4], In a, int64_t upper, int64_t lower, In x,
                                  int64_t row, int first, int stride, int k) {
  constexpr int kSteps = kShrinkColumns / 32;
  const bool wide = a.dtype == DType::kF32;
  const int together = wide ? kSteps / 2 : kSteps;  // As many as there are registers for.
#pragma unroll 1
  for (int turn = first; turn < k; turn += stride) {
#pragma unroll 1
    for (int start = 0; start < kSteps; start += together) {
      Packet<8> packets[kSteps][3] = {};
      Unrolled<kSteps>([&](int i) {
        const int column = turn + (start + i) * 32 + static_cast<int>(threadIdx.x % 4) * 8;
        if (i >= together || column >= k) return;
        packets[i][0].Fetch(a, upper + column);
        packets[i][1].Fetch(a, lower + column);
        if (row >= 0) packets[i][2].Fetch(x, row + column);
      });
      Unrolled<kSteps>([&](int i) {
        if (i >= together) return;
        AddEight(sums, packets[i][0].Widen(a.dtype), packets[i][1].Widen(a.dtype),
                 packets[i][2].Widen(x.dtype), wide);
      });
    }
  }
}

template <DType kX>
BALLAST_DEVICE void ShrinkRun(const ShrinkOperands& op, const Run& run, const Adapter& adapter) {
  __shared__ float of_warps[kShrinkWarps][kRunRows][kShrinkRanks];
  const int splits = op.shrunk.splits;
  const int split = static_cast<int>(blockIdx.y) % splits;
  const int way = static_cast<int>(blockIdx.y) / splits * run.members + run.member;
  const int ways = static_cast<int>(gridDim.y) / splits * run.members;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarpSize;
  const int g = thread % kWarpSize / 4;
  const int64_t k = op.k;
#pragma unroll 1
  for (int first = way * kShrinkRanks; first < adapter.rank; first += ways * kShrinkRanks) {
    float sums[4] = {};
    WithConstantDType(adapter.dtype, [&](DType dtype) {
      ShrinkColumns(sums, {adapter.a, dtype}, min(first + g, adapter.rank - 1) * k,
                    min(first + g + 8, adapter.rank - 1) * k, {op.x, kX},
                    g < run.rows ? (run.first + g) * k : -1,
                    (split * kShrinkWarps + warp) * kShrinkColumns,
                    splits * kShrinkWarps * kShrinkColumns, op.k);
    });
    Unrolled<4>([&](int i) { of_warps[warp][thread % 4 * 2 + i % 2][g + i / 2 * 8] = sums[i]; });
    __syncthreads();
    static_assert(kShrinkWarps * kWarpSize == kRunRows * kShrinkRanks);
    const int row = thread / kShrinkRanks;
    const int rank = thread % kShrinkRanks;
    float sum = 0;
    Unrolled<kShrinkWarps>([&](int i) { sum += of_warps[i][row][rank]; });
    if (row < run.rows) op.shrunk.Row(blockIdx.z, run.first + row, split)[first + rank] = sum;
    __syncthreads();
  }
}

// The grid is slots by (shares of the ranks by splits of k) by updates.
template <DType kX>
__global__ void __launch_bounds__(kShrinkWarps* kWarpSize, 4)
    Shrink(const __grid_constant__ ShrinkOperands op) {
  if (op.overtakes) {
    StartSuccessor();
    __threadfence();  // This drops stale lines of L1.
  }
  const Run run = op.tables.RunOf(blockIdx.x);
  const Adapter adapter = run.rows > 0 ? op.tables.Of(blockIdx.z, run.sequence) : Adapter{};
  if (!op.overtakes) AwaitPredecessor();
  ShrinkRun<kX>(op, run, adapter);

  // A full run is most likely one of many that read the same b.
  if (blockIdx.y == 0 && threadIdx.x < kWarpSize && run.member == 0 && run.rows < kRunRows) {
    const auto [first, count] = op.rows_of_b[blockIdx.z];
    PrefetchRows(adapter, first, count, op.prefetched_bytes);
  }
  // The kernel after waits for this one alone.
  if (op.overtakes && blockIdx.x + blockIdx.y + blockIdx.z == 0) AwaitEarlierWrites();
}

}  // namespace ballast::kernels::cuda
