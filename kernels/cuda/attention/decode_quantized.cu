// decode.cu for a Q8_0 cache.
//
// Codes have to pass through registers to become F16, so they skip shared memory. Each lane loads
// just those that its part of the products needs, and loads the next turn's as soon as it has used
// them. A product does not care in which order a head's values stand, so a lane takes neighbours:
//
//   lane (g, t)   of tokens                    of each 64 values
//   keys          g, g + 8                     16 from 16t
//   values        2t, 2t + 1, 2t + 8, 2t + 9   8 from 8g
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/split.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = kPageTokens / kWarps;  // That a warp takes at a time.
constexpr int kPiece = 64;                   // Values of a head that a warp loads at a time.
constexpr unsigned kTurnsAhead = 2;          // Asked into L2, since registers hold only one.

template <int kSize>
struct Shared {
  uint8_t queries[TileBytes(kWarpRows, kSize)];
  struct {
    float sums[kWarpRows][kSize + 4];
  } warps[kWarps];
  float2 statistics[kWarps][kWarpRows];
};

// Finds a warp's pages. Each lane looks up one turn's, so that few turns wait for the page table.
class Turns {
 public:
  // May run before AwaitPredecessor(), since a prefetch cannot go stale.
  BALLAST_DEVICE Turns(const Attention& op, const RowTile& tile, const Split& split, int warp)
      : op_(op), tile_(tile), split_(split), warp_(warp) {
    MoveTo(0);
  }

  BALLAST_DEVICE int Key(unsigned turn) const {
    return split_.first_key() + warp_ * kKeys + turn * split_.stride();
  }
  BALLAST_DEVICE int Count(unsigned turn) const { return split_.end_key() - Key(turn); }

  BALLAST_DEVICE void MoveTo(unsigned turn) {
    const unsigned lane = turn % kWarpSize;
    if (lane == 0) run_ = tile_.KeysFrom<Quantized>(Key(turn + Lane()), split_.end_key());
#ifdef BALLAST_HAS_BULK_COPY
    if (run_.count > 0 && (lane == 0 ? Lane() <= kTurnsAhead : Lane() == lane + kTurnsAhead)) {
      const int key_bytes = q8::HeadBytes(op_.head_size) / kWarps;
      const int value_bytes = q8::HeadBytes(op_.value_size) / kWarps;
      ptx::PrefetchBulk(run_.k + warp_ * key_bytes, key_bytes);
      ptx::PrefetchBulk(run_.v + warp_ * value_bytes, value_bytes);
    }
#endif
  }

  // Of the turn that it has moved to: where the head starts in its page.
  BALLAST_DEVICE const uint8_t* Keys(unsigned turn) const { return From(turn, run_.k); }
  BALLAST_DEVICE const uint8_t* Values(unsigned turn) const { return From(turn, run_.v); }

 private:
  static BALLAST_DEVICE const uint8_t* From(unsigned turn, const uint8_t* head) {
    return reinterpret_cast<const uint8_t*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(head), turn % kWarpSize));
  }

  const Attention& op_;
  const RowTile& tile_;
  const Split& split_;
  int warp_;
  KeyRun run_;
};

template <class T>
BALLAST_DEVICE T LoadOnce(const uint8_t* address) {
  return __ldcs(reinterpret_cast<const T*>(address));
}

// Keys past a sequence's end hold garbage, which reaches only scores that are hidden.
template <int kSize>
class KeyCodes {
 public:
  BALLAST_DEVICE void Load(const uint8_t* head, int size, int first_slot) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = Column(piece);
      if (column >= size) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = first_slot + LaneRow() + 8 * half;
        codes_[piece][half] = LoadOnce<uint4>(head + q8::CodeAt(size, slot, column));
        scales_[piece][half] = LoadOnce<uint16_t>(head + q8::ScaleAt(size, slot, column));
      }
    }
  }

  BALLAST_DEVICE void Multiply(uint32_t queries, float (&scores)[kKeys / 2]) const {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int chunk = 0; chunk < 2 * kPieces; ++chunk) {
      const int piece = chunk / 2;
      const uint32_t row =
          queries + TileOffset(kSize, LaneRow(), Column(piece) / kChunkValues + chunk % 2);
      const uint4 upper = LoadSharedChunk(row);
      const uint4 lower = LoadSharedChunk(row + TileBytes(8, kSize));
      const uint32_t q[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& codes = codes_[piece][half];
        const uint4 keys = chunk % 2 == 0 ? ExpandChunk(codes.x, codes.y, scales_[piece][half])
                                          : ExpandChunk(codes.z, codes.w, scales_[piece][half]);
        ptx::Mma<Half>(Fragment(scores, half), q[0], keys.x, keys.y);
        ptx::Mma<Half>(Fragment(scores, half), q[1], keys.z, keys.w);
      }
    }
  }

 private:
  static constexpr int kPieces = kSize / kPiece;

  static BALLAST_DEVICE int Column(int piece) { return piece * kPiece + Lane() % 4 * 16; }

  // Volatile, or the queries would be kept in registers, which are short.
  static BALLAST_DEVICE uint4 LoadSharedChunk(uint32_t address) {
    uint4 chunk;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(address));
    return chunk;
  }

  uint4 codes_[kPieces][2] = {};
  uint16_t scales_[kPieces][2] = {};
};

template <int kSize>
class ValueCodes {
 public:
  // Which of a head's values a lane's sum `index` is.
  static BALLAST_DEVICE int ColumnOfSum(int index) {
    return index / 32 * kPiece + (LaneColumn() + index % 2) * 8 + index / 4 % 8;
  }

  BALLAST_DEVICE void Load(const uint8_t* head, int size, int first_slot) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = piece * kPiece + LaneRow() * 8;
      if (column >= size) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = first_slot + LaneColumn() + 8 * half;
        codes_[piece][half][0] = LoadOnce<uint2>(head + q8::CodeAt(size, slot, column));
        codes_[piece][half][1] = LoadOnce<uint2>(head + q8::CodeAt(size, slot + 1, column));
        scales_[piece][half] = LoadOnce<uint32_t>(head + q8::ScaleAt(size, slot, column));
      }
    }
  }

  // Values from `count` on get a scale of zero: theirs may be NaN, which no weight would hide.
  BALLAST_DEVICE void Multiply(const uint32_t (&weights)[4], int count,
                               float (&sums)[kSize / 2]) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      uint32_t values[2][8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int left = count - LaneColumn() - 8 * half;
        const uint32_t scales = scales_[piece][half] & (left > 1 ? ~0U : left > 0 ? 0xffffU : 0);
        const auto& [even, odd] = codes_[piece][half];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t pairs = ptx::Permute(i < 2 ? even.x : even.y, i < 2 ? odd.x : odd.y,
                                              i % 2 == 0 ? 0x5140 : 0x7362);
          values[half][2 * i] = ExpandPair<0>(pairs, scales);
          values[half][2 * i + 1] = ExpandPair<1>(pairs, scales);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        ptx::Mma<Half>(Fragment(sums, 8 * piece + i), weights, values[0][i], values[1][i]);
      }
    }
  }

 private:
  static constexpr int kPieces = kSize / kPiece;

  uint2 codes_[kPieces][2][2] = {};
  uint32_t scales_[kPieces][2] = {};
};

template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 64    ? 4
                                            : kSize <= 128 ? 3
                                                           : 2)
    DecodeQuantized(const __grid_constant__ Work work) {
  using Softmax = OnlineSoftmax<Half, kSize, kKeys>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Attention& op = work.op;
  const RowTile tile(work, kSplitTileRows);
  const Split split(work, tile);
  if (!split.needed()) return AwaitPredecessor();

  // The shuffle tells the compiler that a warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  Turns turns(op, tile, split, warp);
  const QueryLoader<Half, kSize, kWarpRows, kThreads> queries(op, tile, 0);
  Softmax softmax(work, tile, 0);
  KeyCodes<kSize> keys;
  ValueCodes<kSize> values;
  AwaitPredecessor();
  if (turns.Count(0) > 0) {
    keys.Load(turns.Keys(0), op.head_size, warp * kKeys);
    values.Load(turns.Values(0), op.value_size, warp * kKeys);
  }
  queries.Load(shared.queries);
  __syncthreads();

  typename Softmax::Sums sums = {};
  for (unsigned turn = 0; turns.Count(turn) > 0; ++turn) {
    typename Softmax::Scores scores;
    keys.Multiply(ptx::SharedAddress(shared.queries), scores);
    const bool more = turns.Count(turn + 1) > 0;
    if (more) {
      turns.MoveTo(turn + 1);
      keys.Load(turns.Keys(turn + 1), op.head_size, warp * kKeys);
    }

    typename Softmax::Weights weights;
    softmax.Adjust(scores, turns.Key(turn));
    softmax.Weigh(scores, turns.Key(turn));
    softmax.Rescale(sums);
    Softmax::Round(scores, weights);
    values.Multiply(weights[0], turns.Count(turn), sums);
    if (more) values.Load(turns.Values(turn + 1), op.value_size, warp * kKeys);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = LaneRow() + 8 * half;
    const float total = softmax.Total(half);
    if (row >= tile.rows()) continue;
    if (LaneColumn() == 0) shared.statistics[warp][row] = {softmax.Largest(half), total};
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      if (HalfOf(i) == half) shared.warps[warp].sums[row][values.ColumnOfSum(i)] = sums[i];
    }
  }
  split.FinishWarps<kWarps>(Softmax::kHeadroom, shared);
}

}  // namespace

Kernel QuantizedDecodeKernel(const Attention& op) {
  return ForTileSize<Quantized>(op, []<int kSize>(TileShape<Quantized, kSize>) {
    return Kernel{.function = DecodeQuantized<kSize>,
                  .tile_rows = kSplitTileRows,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kSize>),
                  .splits_keys = true,
                  .most_shared = true};
  });
}

}  // namespace ballast::kernels::cuda::attention
