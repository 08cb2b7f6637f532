// The second half of a low-rank update: y + scale * shrunk b^T for a run, and then the join.
//
// Moving y and b takes longer than the arithmetic, which is therefore plain F32. A thread has a
// few columns of every row of the run, and a block takes one chunk of columns after another.
#pragma once

#include "kernels/cuda/low_rank/runs.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {

inline constexpr int kExpandThreads = 128;
inline constexpr int kExpandColumns = 4;  // Of a thread.
inline constexpr int kExpandChunk = kExpandThreads * kExpandColumns;

struct ExpandOperands {
  struct Update {
    In y;
    Out out;
    int64_t first_row;
    int n;
    int first_block;  // Along the grid's y.
    int blocks;
  };
  AdapterTables tables;
  Shrunk shrunk;
  Update updates[kMaxUpdates];
  // With a join, the last update's out takes function(other, sums). Of a pair, `other` is the
  // first update's sums, and a block does both.
  bool joins;
  bool paired;
  Function function;
  In other;
  int chunks_ahead;
};

using RunFactors = float[kRunRows][kMaxAdapterRank];

// A thread's values of one chunk.
class RunColumns {
 public:
  BALLAST_DEVICE RunColumns(const Run& run, int chunk, int n)
      : rows_(run.rows),
        n_(n),
        column_(chunk * kExpandChunk + static_cast<int>(threadIdx.x)),
        start_(int64_t{run.first} * n + column_) {}

  using Sums = float[kRunRows][kExpandColumns];

  BALLAST_DEVICE void Load(In array, Sums& sums) const {
    WithFloatType(array.dtype, [&]<class T>(T) {
      ForEach(static_cast<const T*>(array.data),
              [&](int row, int j, const T& at) { sums[row][j] = static_cast<float>(at); });
    });
  }

  BALLAST_DEVICE void Store(Out array, const Sums& sums) const {
    WithFloatType(array.dtype, [&]<class T>(T) {
      ForEach(static_cast<T*>(array.data), [&](int row, int j, T& at) { at = T(sums[row][j]); });
    });
  }

  BALLAST_DEVICE void Add(const Adapter& adapter, int64_t first_row, const RunFactors& factors,
                          Sums& sums) const {
    int64_t starts[kExpandColumns];
    Unrolled<kExpandColumns>([&](int j) {
      starts[j] = (first_row + min(column_ + j * kExpandThreads, n_ - 1)) * adapter.rank;
    });
    const In b = {adapter.b, adapter.dtype};
    if (adapter.rank % 8 != 0) return AddRanks<1, 1>(b, starts, adapter.rank, factors, sums);
    // 32 bytes of a row at once, which is the least that memory delivers.
    if (b.dtype == DType::kF32) {
      AddRanks<8, 1>({b.data, DType::kF32}, starts, adapter.rank, factors, sums);
    } else if (b.dtype == DType::kF16) {
      AddRanks<8, 2>({b.data, DType::kF16}, starts, adapter.rank, factors, sums);
    } else {
      AddRanks<8, 2>({b.data, DType::kBF16}, starts, adapter.rank, factors, sums);
    }
  }

  BALLAST_DEVICE void Join(Function function, const Sums& others, Sums& sums) const {
    const auto apply = [&]<Function kFunction>() {
      ForEachRow([&](int row) {
        Unrolled<kExpandColumns>(
            [&](int j) { sums[row][j] = Apply<kFunction>(others[row][j], sums[row][j]); });
      });
    };
    if (function == Function::kAdd) return apply.template operator()<Function::kAdd>();
    if (function == Function::kSwiGlu) return apply.template operator()<Function::kSwiGlu>();
    if (function == Function::kGeGlu) return apply.template operator()<Function::kGeGlu>();
    apply.template operator()<Function::kGeGluTanh>();
  }

 private:
  template <class Body>
  BALLAST_DEVICE void ForEachRow(Body body) const {
#pragma unroll
    for (int row = 0; row < kRunRows; ++row) {
      if (row >= rows_) break;
      body(row);
    }
  }

  template <class T, class Visit>
  BALLAST_DEVICE void ForEach(T* array, Visit visit) const {
    array += start_;
    ForEachRow([&](int row) {
      Unrolled<kExpandColumns>([&](int j) {
        if (column_ + j * kExpandThreads < n_) visit(row, j, array[j * kExpandThreads]);
      });
      array += n_;
    });
  }

  template <int kWidth, int kPackets>
  BALLAST_DEVICE void AddRanks(In b, const int64_t (&starts)[kExpandColumns], int rank,
                               const RunFactors& factors, Sums& sums) const {
    constexpr int kTogether = kWidth < 4 ? kWidth : 4;
#pragma unroll 1
    for (int first = 0; first < rank; first += kPackets * kWidth) {
      Packet<kWidth> packets[kPackets][kExpandColumns];
      Unrolled<kPackets * kExpandColumns>([&](int i) {
        const int at = min(first + i % kPackets * kWidth, rank - kWidth);
        packets[i % kPackets][i / kPackets].Fetch(b, starts[i / kPackets] + at);
      });
      Unrolled<kPackets * kWidth / kTogether>([&](int step) {
        const int offset = step * kTogether;
        if (first + offset >= rank) return;
        Values<kWidth> weights[kExpandColumns];
        Unrolled<kExpandColumns>(
            [&](int j) { weights[j] = packets[offset / kWidth][j].Widen(b.dtype); });
        ForEachRow([&](int row) {
          const auto own = Packet<kTogether>::Load({factors[row], DType::kF32}, first + offset);
          Unrolled<kTogether * kExpandColumns>([&](int i) {
            sums[row][i % kExpandColumns] +=
                own.at[i / kExpandColumns] *
                weights[i % kExpandColumns].at[offset % kWidth + i / kExpandColumns];
          });
        });
      });
    }
  }

  int rows_;
  int n_;
  int column_;
  int64_t start_;
};

// Adds up the splits, in their order.
BALLAST_DEVICE void GatherFactors(const Shrunk& shrunk, int update, const Run& run,
                                  const Adapter& adapter, RunFactors& factors) {
  constexpr int kRowThreads = kExpandThreads / kRunRows;
  const int row = static_cast<int>(threadIdx.x) / kRowThreads;
  if (row >= run.rows) return;
  const float* sums = shrunk.Row(update, run.first + row, 0);
#pragma unroll 2
  for (int rank = threadIdx.x % kRowThreads; rank < adapter.rank; rank += kRowThreads) {
    float sum = 0;
    Unrolled<kMostShrinkSplits>([&](int split) {
      sum += split < shrunk.splits ? sums[split * kMaxAdapterRank + rank] : 0;
    });
    factors[row][rank] = sum * adapter.scale;
  }
}

// The grid is slots by the updates' blocks.
__global__ void __launch_bounds__(kExpandThreads, 4)
    Expand(const __grid_constant__ ExpandOperands op) {
  constexpr int kMostPrefetchedBytes = 64 << 10;
  __shared__ __align__(16) RunFactors factors[2];
  __shared__ alignas(Adapter) uint8_t adapter_bytes[2 * sizeof(Adapter)];
  auto* adapters = reinterpret_cast<Adapter*>(adapter_bytes);
  const Run run = op.tables.RunOf(blockIdx.x);
  int first = 0;
  while (static_cast<int>(blockIdx.y) >= op.updates[first].first_block + op.updates[first].blocks) {
    ++first;
  }
  const int sides = op.paired ? 2 : 1;
  const int n = op.updates[first].n;
  const int way = (blockIdx.y - op.updates[first].first_block) * run.members + run.member;
  const int ways = op.updates[first].blocks * run.members;
  if (run.rows == 0 || way * kExpandChunk >= n) return AwaitPredecessor();

  if (threadIdx.x < sides) adapters[threadIdx.x] = op.tables.Of(first + threadIdx.x, run.sequence);
  __syncthreads();
  const auto prefetch = [&](int chunk) {
    const int side = static_cast<int>(threadIdx.x) / kWarpSize;
    const int column = chunk * kExpandChunk;
    if (side >= sides || column >= n || run.rows == kRunRows) return;
    PrefetchRows(adapters[side], op.updates[first + side].first_row + column,
                 min(n - column, kExpandChunk), kMostPrefetchedBytes);
  };
  for (int i = 0; i < op.chunks_ahead; ++i) prefetch(way + i * ways);
  AwaitPredecessor();
  for (int side = 0; side < sides; ++side) {
    GatherFactors(op.shrunk, first + side, run, adapters[side], factors[side]);
  }
  __syncthreads();

#pragma unroll 1
  for (int chunk = way; chunk * kExpandChunk < n; chunk += ways) {
    prefetch(chunk + op.chunks_ahead * ways);
    const RunColumns columns(run, chunk, n);
    RunColumns::Sums sums = {};
    RunColumns::Sums others;
    if (op.joins && !op.paired) columns.Load(op.other, sums);
#pragma unroll 1
    for (int side = 0; side < sides; ++side) {
      memcpy(others, sums, sizeof(sums));
      const ExpandOperands::Update& update = op.updates[first + side];
      columns.Load(update.y, sums);
      columns.Add(adapters[side], update.first_row, factors[side], sums);
    }
    if (op.joins) columns.Join(op.function, others, sums);
    columns.Store(op.updates[first + sides - 1].out, sums);
  }
}

}  // namespace ballast::kernels::cuda
