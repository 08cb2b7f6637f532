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

struct ShrinkStage {
  uint4 pieces[2][2];  // By row, and then along it.
};

struct ShrinkShared {
  float of_warps[kShrinkWarps][kRunRows][kShrinkRanks];
  Adapter adapters[kMaxUpdates];
};

// Goes through a block's tiles, of one update after another, and through its share of k in each.
class ShrinkWalk {
 public:
  BALLAST_DEVICE ShrinkWalk(const ShrinkOperands& op, const Run& run, const Adapter* adapters)
      : op_(op),
        adapters_(adapters),
        ways_(static_cast<int>(gridDim.z) * run.members),
        tile_(static_cast<int>(blockIdx.z) * run.members + run.member) {
    BeginTile();
  }

  BALLAST_DEVICE bool done() const { return update_ == op_.tables.updates; }
  BALLAST_DEVICE int update() const { return update_; }
  BALLAST_DEVICE int first_rank() const { return tile_ * kShrinkRanks; }

  // Where the lane's piece is in a row of a.
  BALLAST_DEVICE int Offset(int piece) const {
    const auto thread = static_cast<int>(threadIdx.x);
    return offset_ + thread / kWarpSize * ptx::kLineBytes + (piece * 4 + thread % 4) * kPieceBytes;
  }

  // Returns whether that ended a tile.
  BALLAST_DEVICE bool Advance() {
    offset_ += op_.shrunk.splits * kShrinkRowBytes;
    if (offset_ < Pitch()) return false;
    tile_ += ways_;
    BeginTile();
    return true;
  }

  BALLAST_DEVICE ShrinkStage Fetch() const {
    ShrinkStage stage = {};
    if (done()) return stage;
    const Adapter& adapter = adapters_[update_];
    const int pitch = Pitch();
    Unrolled<4>([&](int i) {
      const int rank = first_rank() + static_cast<int>(threadIdx.x) % kWarpSize / 4 + i / 2 * 8;
      if (rank >= adapter.rank || Offset(i % 2) >= pitch) return;
      const auto* row = static_cast<const uint8_t*>(adapter.a) + int64_t{rank} * pitch;
      stage.pieces[i / 2][i % 2] = __ldg(reinterpret_cast<const uint4*>(row + Offset(i % 2)));
    });
    return stage;
  }

  // Asks L2 for the stage, half a line a thread, and goes on to the next.
  BALLAST_DEVICE void Prefetch() {
    if (done()) return;
    const Adapter& adapter = adapters_[update_];
    const auto thread = static_cast<int>(threadIdx.x);
    const int rank = first_rank() + thread / (2 * kShrinkWarps);
    const int offset = offset_ + thread % (2 * kShrinkWarps) * (ptx::kLineBytes / 2);
    if (rank < adapter.rank && offset < Pitch()) {
      ptx::PrefetchLine(static_cast<const uint8_t*>(adapter.a) + int64_t{rank} * Pitch() + offset);
    }
    Advance();
  }

 private:
  BALLAST_DEVICE int Pitch() const { return op_.k * ValueBytes(adapters_[update_]); }

  BALLAST_DEVICE void BeginTile() {
    for (; !done() && first_rank() >= adapters_[update_].rank; ++update_) {
      tile_ -= CeilDiv(int{adapters_[update_].rank}, kShrinkRanks);
    }
    offset_ = static_cast<int>(blockIdx.y) * kShrinkRowBytes;
  }

  const ShrinkOperands& op_;
  const Adapter* adapters_;
  int ways_;
  int tile_;
  int update_ = 0;
  int offset_ = 0;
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

// Multiplies `stage`, whose pieces have kCount values of `dtype`, and replaces it by the next. `x`
// is the lane's row, which has `k` columns or none. Returns whether that ended a tile.
template <int kCount>
BALLAST_DEVICE bool AddStage(float (&sums)[4], ShrinkStage& stage, ShrinkWalk& walk, DType dtype,
                             In x, int k) {
  Packet<kCount> own[2] = {};
  Unrolled<2>([&](int piece) {
    const int column = walk.Offset(piece) / kPieceBytes * kCount;
    if (column < k) own[piece].Fetch(x, column);
  });
  const bool ends_tile = walk.Advance();
  const ShrinkStage next = walk.Fetch();
  Unrolled<2>([&](int piece) {
    AddPiece(sums, Packet<kCount>::Load({&stage.pieces[0][piece], dtype}, 0),
             Packet<kCount>::Load({&stage.pieces[1][piece], dtype}, 0), own[piece].Widen(x.dtype));
  });
  stage = next;
  return ends_tile;
}

BALLAST_DEVICE void StoreTile(const float (&sums)[4], ShrinkShared& shared, const Run& run,
                              const Shrunk& shrunk, int update, int first_rank) {
  const auto thread = static_cast<int>(threadIdx.x);
  Unrolled<4>([&](int i) {
    shared
        .of_warps[thread / kWarpSize][thread % 4 * 2 + i % 2][thread % kWarpSize / 4 + i / 2 * 8] =
        sums[i];
  });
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
  ShrinkWalk walk(op, run, shared.adapters);
  if (walk.done()) return;
  ShrinkStage stage = walk.Fetch();
  ShrinkWalk ahead = walk;
#pragma unroll 1
  for (int i = 0; i < op.stages_ahead; ++i) ahead.Prefetch();
  if (op.overtakes) {
    __threadfence();  // This drops stale lines of L1.
  } else {
    AwaitPredecessor();
  }

  const int g = static_cast<int>(threadIdx.x) % kWarpSize / 4;
  const In x = {static_cast<const X*>(op.x) + int64_t{run.first + g} * op.k, x_dtype};
  const int k = g < run.rows ? op.k : 0;
  while (!walk.done()) {
    const int update = walk.update();
    const int first_rank = walk.first_rank();
    const DType dtype = shared.adapters[update].dtype;
    float sums[4] = {};
    for (bool ends_tile = false; !ends_tile;) {
      if (op.stages_ahead > 0) ahead.Prefetch();
      ends_tile = dtype == DType::kF32   ? AddStage<4>(sums, stage, walk, DType::kF32, x, k)
                  : dtype == DType::kF16 ? AddStage<8>(sums, stage, walk, DType::kF16, x, k)
                                         : AddStage<8>(sums, stage, walk, DType::kBF16, x, k);
    }
    StoreTile(sums, shared, run, op.shrunk, update, first_rank);
  }
}

// The grid is slots, by splits of k, by shares of the tiles.
template <class X, DType kDType>
__global__ void __maxnreg__(kShrinkRegisters) Shrink(const __grid_constant__ ShrinkOperands op) {
  if (op.overtakes) StartSuccessor();
  const Run run = op.tables.RunOf(blockIdx.x);
  if (run.rows > 0) ShrinkRun<X>(op, run, kDType);
  // One block is enough to make the kernel after wait for those before.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) AwaitEarlierWrites();
}

}  // namespace ballast::kernels::cuda
