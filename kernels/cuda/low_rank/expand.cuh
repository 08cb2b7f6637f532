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
};

using RunFactors = float[kRunRows][kMaxAdapterRank];

// A warp's view of some stages of shared memory, which a `source` keeps full of b. Loads
// into registers would each hold a whole line of L1, however little of it they wanted.
template <int kStages, int kStageBytes>
class CopyRing {
 public:
  static constexpr int kBytes = kStages * kStageBytes;

  template <class Source>
  BALLAST_DEVICE CopyRing(const uint8_t* stages, Source& source) : stages_(stages) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) Replace(source);
  }

  BALLAST_DEVICE const uint8_t* Front() const {
    ptx::AwaitCopies<kStages - 1>();
    __syncwarp();
    return stages_ + stage_ * kStageBytes;
  }

  template <class Source>
  BALLAST_DEVICE void Replace(Source& source) {
    __syncwarp();
    source.CopyNext(ptx::SharedAddress(stages_) + stage_ * kStageBytes);
    ptx::CommitCopies();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  const uint8_t* stages_;
  int stage_ = 0;
};

// A stage has two pieces of each of a chunk's rows of b, which is the least that memory delivers.
inline constexpr int kStagedRowBytes = 2 * kPieceBytes;
using ExpandRing = CopyRing<3, kExpandChunk * kStagedRowBytes>;

struct ExpandShared {
  alignas(kPieceBytes) uint8_t stages[ExpandRing::kBytes];
  RunFactors factors[2];
  Adapter adapters[2];
};

// Eight adjacent rows have each piece in different banks.
BALLAST_DEVICE int PlaceInStage(int row, int piece) {
  return row * kStagedRowBytes + (piece ^ row / 4 % 2) * kPieceBytes;
}

// Of a row of b. None if rows are not whole pieces.
BALLAST_DEVICE int StagedBytes(const Adapter& adapter) {
  const int bytes = adapter.rank * ValueBytes(adapter);
  return bytes % kPieceBytes == 0 ? bytes : 0;
}

// Goes through a block's chunks, the sides of each, and the ranks of each side.
struct ExpandSource {
  const ExpandOperands::Update* updates;
  const Adapter* adapters;
  int sides;
  int chunk;
  int stride;
  int side = 0;
  int offset = 0;

  BALLAST_DEVICE void CopyNext(uint32_t stage) {
    const int n = updates[0].n;
    for (; chunk * kExpandChunk < n && offset >= StagedBytes(adapters[side]); offset = 0) {
      side = side + 1 == sides ? 0 : side + 1;
      chunk += side == 0 ? stride : 0;
    }
    if (chunk * kExpandChunk >= n) return;
    const int thread = static_cast<int>(threadIdx.x);
    const int pitch = StagedBytes(adapters[side]);
    const int piece = thread % 2;
    const int first = thread / kWarpSize * kWarpSize + thread % kWarpSize / 2;
    const int column = chunk * kExpandChunk + first;
    const int rows = offset + piece * kPieceBytes < pitch ? n - column : 0;
    const auto* source = static_cast<const uint8_t*>(adapters[side].b) +
                         (updates[side].first_row + column) * pitch + offset + piece * kPieceBytes;
    Unrolled<2 * kExpandColumns>([&](int i) {
      const int row = i / 2 * kExpandThreads + i % 2 * kWarpSize / 2;
      if (row >= rows) return;
      ptx::CopyAsync(stage + PlaceInStage(first, piece) + row * kStagedRowBytes,
                     source + row * pitch);
    });
    offset += kStagedRowBytes;
  }
};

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

  // The ranks that a stage has, from byte `offset` of b's rows on.
  BALLAST_DEVICE void AddStaged(const uint8_t* stage, const Adapter& adapter, int offset,
                                const RunFactors& factors, Sums& sums) const {
    const int pieces = min(StagedBytes(adapter) - offset, kStagedRowBytes) / kPieceBytes;
    const DType dtype = adapter.dtype;
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      const uint8_t* own = stage + PlaceInStage(threadIdx.x, piece);
      const auto add = [&]<int kRanks>(DType known) {
        AddRanks<kRanks>(factors, (offset / kPieceBytes + piece) * kRanks, sums, [&](int j) {
          return Packet<kRanks>::Load({own + j * kExpandThreads * kStagedRowBytes, known}, 0);
        });
      };
      if (dtype == DType::kF32) {
        add.template operator()<4>(DType::kF32);
      } else if (dtype == DType::kF16) {
        add.template operator()<8>(DType::kF16);
      } else {
        add.template operator()<8>(DType::kBF16);
      }
    }
  }

  BALLAST_DEVICE void AddUnstaged(const Adapter& adapter, int64_t first_row,
                                  const RunFactors& factors, Sums& sums) const {
#pragma unroll 1
    for (int rank = 0; rank < adapter.rank; ++rank) {
      AddRanks<1>(factors, rank, sums, [&](int j) {
        const int64_t row = first_row + min(column_ + j * kExpandThreads, n_ - 1);
        return Packet<1>::Load({adapter.b, adapter.dtype}, row * adapter.rank + rank);
      });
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

  template <int kRanks, class OfColumn>
  BALLAST_DEVICE void AddRanks(const RunFactors& factors, int first, Sums& sums,
                               OfColumn of_column) const {
    Values<kRanks> b[kExpandColumns];
    Unrolled<kExpandColumns>([&](int j) { b[j] = of_column(j); });
    ForEachRow([&](int row) {
      const Values<kRanks> own = Packet<kRanks>::Load({factors[row], DType::kF32}, first);
      Unrolled<kRanks>([&](int i) {
        Unrolled<kExpandColumns>([&](int j) { sums[row][j] += own.at[i] * b[j].at[i]; });
      });
    });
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
__global__ void __launch_bounds__(kExpandThreads, 3)
    Expand(const __grid_constant__ ExpandOperands op) {
  extern __shared__ __align__(kPieceBytes) uint8_t expand_shared[];
  auto& [stages, factors, adapters] = *reinterpret_cast<ExpandShared*>(expand_shared);
  const Run run = op.tables.RunOf(blockIdx.x);
  int first = 0;
  while (static_cast<int>(blockIdx.y) >= op.updates[first].first_block + op.updates[first].blocks) {
    ++first;
  }
  const ExpandOperands::Update* updates = op.updates + first;
  const int sides = op.paired ? 2 : 1;
  const int n = updates->n;
  const int way = (blockIdx.y - updates->first_block) * run.members + run.member;
  const int ways = updates->blocks * run.members;
  // The first block is enough to make the kernel after wait for those before.
  if (run.rows == 0 || way * kExpandChunk >= n) {
    return blockIdx.x + blockIdx.y == 0 ? AwaitPredecessor() : void();
  }

  if (threadIdx.x < sides) adapters[threadIdx.x] = op.tables.Of(first + threadIdx.x, run.sequence);
  __syncthreads();
  ExpandSource source = {updates, adapters, sides, way, ways};
  ExpandRing ring(stages, source);
  AwaitPredecessor();
  for (int side = 0; side < sides; ++side) {
    GatherFactors(op.shrunk, first + side, run, adapters[side], factors[side]);
  }
  __syncthreads();

#pragma unroll 1
  for (int chunk = way; chunk * kExpandChunk < n; chunk += ways) {
    const RunColumns columns(run, chunk, n);
    RunColumns::Sums sums = {};
    RunColumns::Sums others;
    if (op.joins && !op.paired) columns.Load(op.other, sums);
#pragma unroll 1
    for (int side = 0; side < sides; ++side) {
      memcpy(others, sums, sizeof(sums));
      columns.Load(updates[side].y, sums);
      const Adapter& adapter = adapters[side];
      const int staged = StagedBytes(adapter);
      if (staged == 0) columns.AddUnstaged(adapter, updates[side].first_row, factors[side], sums);
#pragma unroll 1
      for (int offset = 0; offset < staged; offset += kStagedRowBytes) {
        columns.AddStaged(ring.Front(), adapter, offset, factors[side], sums);
        ring.Replace(source);
      }
    }
    if (op.joins) columns.Join(op.function, others, sums);
    columns.Store(updates[sides - 1].out, sums);
  }
}

}  // namespace ballast::kernels::cuda
