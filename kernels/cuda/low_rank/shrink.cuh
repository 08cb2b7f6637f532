// The first half of low-rank updates: x a^T, for a run and a share of k.
//
// It multiplies in TF32, which holds F16 and BF16 exactly. With F32 matrices both operands are
// split in two terms. A stage has a line of each of 16 rows of a for each warp. Lane (g, t) takes
// pieces t and t + 4 of rows g and g + 8, and those columns of row g of the run.
//
// The Linear beside it leaves few registers and may leave no shared memory, so L2 holds the stages
// that are under way.
#pragma once

#include "kernels/cuda/low_rank/runs.cuh"
#include "kernels/cuda/ops/packet.cuh"

namespace ballast::kernels::cuda {

inline constexpr int kShrinkWarps = 8;
inline constexpr int kShrinkThreads = kShrinkWarps * kWarpSize;
inline constexpr int kShrinkRegisters = 80;  // A narrow block of wgmma leaves that many.
inline constexpr int kShrinkRanks = 16;      // Of a tile.
inline constexpr int kShrinkRowBytes = kShrinkWarps * ptx::kLineBytes;  // Of a stage.

struct ShrinkOperands {
  AdapterTables tables;
  Shrunk shrunk;
  const void* x;
  int k;
  // The kernel before only reads x, and has waited for it. So this one runs beside it.
  bool overtakes;
  int stages_ahead;  // Of a, in L2.
};

struct ShrinkShared {
  float of_warps[kShrinkWarps][kRunRows][kShrinkRanks];
  Adapter adapters[kMaxUpdates];
};

// Up to kShrinkRanks rows of one update's a. A block takes one after another.
struct ShrinkTile {
  const uint8_t* rows = nullptr;
  int count = 0;  // 0 past the last tile.
  int pitch = 0;
  int update = 0;
  int first_rank = 0;

  // Of all the updates' tiles.
  static BALLAST_DEVICE ShrinkTile At(const ShrinkOperands& op, const Adapter* adapters,
                                      int index) {
    for (int update = 0; update < op.tables.updates; ++update) {
      const Adapter& adapter = adapters[update];
      const int first = index * kShrinkRanks;
      const int pitch = op.k * ValueBytes(adapter);
      if (first < adapter.rank) {
        return {static_cast<const uint8_t*>(adapter.a) + int64_t{first} * pitch,
                min(adapter.rank - first, kShrinkRanks), pitch, update, first};
      }
      index -= CeilDiv(int{adapter.rank}, kShrinkRanks);
    }
    return {};
  }

  // Asks L2 for the block's stage of that number: a row at once, or else half a line a thread.
  BALLAST_DEVICE void Prefetch(int stage) const {
    constexpr int kRowThreads = kShrinkThreads / kShrinkRanks;
    const int row = threadIdx.x / kRowThreads;
    const int offset = (blockIdx.y + stage * gridDim.y) * kShrinkRowBytes +
                       threadIdx.x % kRowThreads * (kShrinkRowBytes / kRowThreads);
    if (row >= count || offset >= pitch) return;
    const uint8_t* first = rows + int64_t{row} * pitch + offset;
#ifdef BALLAST_HAS_BULK_COPY
    if (threadIdx.x % kRowThreads == 0) {
      ptx::PrefetchBulk(first, min(pitch - offset, kShrinkRowBytes));
    }
#else
    ptx::PrefetchLine(first);
#endif
  }

  BALLAST_DEVICE void PrefetchFirst(int stages) const {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) Prefetch(stage);
  }
};

template <int kCount>
BALLAST_DEVICE void AddPiece(float (&sums)[4], const Values<kCount>& upper,
                             const Values<kCount>& lower, const Values<kCount>& x) {
  const auto high = [](float value) { return ptx::RoundToTf32(value); };
  const auto low = [&](float value) { return high(value - __uint_as_float(high(value))); };
  const auto exact = [](float value) { return __float_as_uint(value); };
  float part[4] = {};  // The tensor cores truncate, which a long sum would show.
  const auto add = [&](auto of_a, auto of_x) {
#pragma unroll
    for (int j = 0; j < kCount; j += 2) {
      const uint32_t a[4] = {of_a(upper.at[j]), of_a(lower.at[j]), of_a(upper.at[j + 1]),
                             of_a(lower.at[j + 1])};
      ptx::MmaTf32(part, a, of_x(x.at[j]), of_x(x.at[j + 1]));
    }
  };
  if constexpr (kCount * sizeof(float) == kPieceBytes) {
    add(low, high);
    add(high, low);
    add(high, high);
  } else {
    add(exact, high);
  }
  Unrolled<4>([&](int i) { sums[i] += part[i]; });
}

// A piece has kCount values of `dtype`. A lane whose row is past the tile's or the run's repeats
// another's, and its sums are not used.
template <int kCount>
BALLAST_DEVICE void AddTile(float (&sums)[4], const ShrinkOperands& op, const ShrinkTile& tile,
                            DType dtype, In x) {
  constexpr int kStageColumns = kShrinkRowBytes / kPieceBytes * kCount;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto row = [&](int first) {
    const int64_t index = min(first + thread % kWarpSize / 4, tile.count - 1);
    return In{tile.rows + index * tile.pitch, dtype};
  };
  const In upper = row(0);
  const In lower = row(8);
  const int in_warp = thread % 4 * kCount;
  int first = blockIdx.y * kStageColumns + thread / kWarpSize * (kStageColumns / kShrinkWarps);
#pragma unroll 1
  for (int stage = 0; first < op.k; ++stage, first += gridDim.y * kStageColumns) {
    Packet<kCount> packets[2][3] = {};
    Unrolled<2>([&](int piece) {
      const int column = first + in_warp + piece * 4 * kCount;
      if (column >= op.k) return;
      packets[piece][0].Fetch(upper, column);
      packets[piece][1].Fetch(lower, column);
      packets[piece][2].Fetch(x, column);
    });
    if (op.stages_ahead > 0) tile.Prefetch(stage + op.stages_ahead);
    Unrolled<2>([&](int piece) {
      AddPiece(sums, packets[piece][0].Widen(dtype), packets[piece][1].Widen(dtype),
               packets[piece][2].Widen(x.dtype));
    });
  }
}

BALLAST_DEVICE void StoreTile(const float (&sums)[4], ShrinkShared& shared, const Run& run,
                              const Shrunk& shrunk, int update, int first_rank) {
  const auto thread = static_cast<int>(threadIdx.x);
  auto& own = shared.of_warps[thread / kWarpSize];
  const int g = thread % kWarpSize / 4;
  Unrolled<4>([&](int i) { own[thread % 4 * 2 + i % 2][g + i / 2 * 8] = sums[i]; });
  __syncthreads();
  if (const int row = thread / kShrinkRanks; row < run.rows) {
    float sum = 0;
    Unrolled<kShrinkWarps>([&](int i) { sum += shared.of_warps[i][row][thread % kShrinkRanks]; });
    shrunk.Row(update, run.first + row, blockIdx.y)[first_rank + thread % kShrinkRanks] = sum;
  }
  __syncthreads();
}

template <class X>
BALLAST_DEVICE void ShrinkRun(const ShrinkOperands& op, const Run& run, DType x_dtype) {
  extern __shared__ __align__(kPieceBytes) uint8_t shrink_shared[];
  auto& shared = *reinterpret_cast<ShrinkShared*>(shrink_shared);
  if (threadIdx.x < op.tables.updates) {
    shared.adapters[threadIdx.x] = op.tables.Of(threadIdx.x, run.sequence);
  }
  __syncthreads();
  const int ways = static_cast<int>(gridDim.z) * run.members;
  int index = static_cast<int>(blockIdx.z) * run.members + run.member;
  ShrinkTile::At(op, shared.adapters, index).PrefetchFirst(op.stages_ahead);
  if (!op.overtakes) AwaitPredecessor();

  const int64_t row = run.first + min(static_cast<int>(threadIdx.x) % kWarpSize / 4, run.rows - 1);
  const In x = {static_cast<const X*>(op.x) + row * op.k, x_dtype};
  for (;; index += ways) {
    const ShrinkTile tile = ShrinkTile::At(op, shared.adapters, index);
    if (tile.count == 0) return;
    ShrinkTile::At(op, shared.adapters, index + ways).PrefetchFirst(op.stages_ahead);
    const DType dtype = shared.adapters[tile.update].dtype;
    float sums[4] = {};
    if (dtype == DType::kF32) {
      AddTile<4>(sums, op, tile, DType::kF32, x);
    } else if (dtype == DType::kF16) {
      AddTile<8>(sums, op, tile, DType::kF16, x);
    } else {
      AddTile<8>(sums, op, tile, DType::kBF16, x);
    }
    StoreTile(sums, shared, run, op.shrunk, tile.update, tile.first_rank);
  }
}

// The grid is slots, by splits of k, by shares of the tiles.
template <class X, DType kDType>
__global__ void __maxnreg__(kShrinkRegisters) Shrink(const __grid_constant__ ShrinkOperands op) {
  if (op.overtakes) {
    StartSuccessor();
    __threadfence();  // This drops stale lines of L1.
  }
  const Run run = op.tables.RunOf(blockIdx.x);
  if (run.rows > 0) ShrinkRun<X>(op, run, kDType);
  // One block is enough to make the kernel after wait for those before.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) AwaitEarlierWrites();
}

}  // namespace ballast::kernels::cuda
