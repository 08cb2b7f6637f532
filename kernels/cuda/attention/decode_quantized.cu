// decode.cu for a Q8_0 cache.
//
// A warp's ring holds codes and scales. Half the bytes leave half the time for instructions, so:
//  - A key's code is multiplied as it is, and the zero and the scale are applied to the sums.
//  - Both products are transposed, so that 8 rows of queries cost half of what 16 do.
//
// ldmatrix moves codes in pairs. A product does not care in which order a head's values stand, so
// of each 16 of them:
//
//   lane (g, t)   has, of tokens               values
//   keys          g, g + 8                     4t to 4t + 3
//   values        2t, 2t + 1, 2t + 8, 2t + 9   2g, 2g + 1
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/split.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kPageWarps = 4;
constexpr int kKeys = kPageTokens / kPageWarps;  // That a warp takes at a time.
constexpr float kBias = 1024 + q8::kZero;        // Of the F16s that Biased() makes.

// A turn's keys, or its values.
template <int kSize>
struct Codes {
  static constexpr int kBlocks = kSize / q8::kBlock;

  // In `codes`, with a swizzle by which any 8 tokens' chunks touch every bank once.
  static BALLAST_DEVICE unsigned ChunkAt(unsigned token, unsigned chunk) {
    const unsigned plain = token * kSize + chunk * kChunkBytes;
    return plain ^ (plain / std::max(kSize, 128) % 8 * kChunkBytes);
  }

  // For ldmatrix: tokens 0 to 7 and 8 to 15 of a block's first 16 codes, then of its others.
  BALLAST_DEVICE uint32_t MatrixRow(int block) const {
    return ptx::SharedAddress(codes) + ChunkAt(Lane() % kKeys, 2 * block + Lane() / kKeys);
  }

  // Of tokens 2t and 2t + 1 of the first eight, or of the second.
  BALLAST_DEVICE uint32_t ScalePair(int block, int eight) const {
    return reinterpret_cast<const uint32_t*>(scales[block])[4 * eight + Lane() % 4];
  }

  BALLAST_DEVICE float Scale(int block, int token) const { return float{scales[block][token]}; }

  alignas(kChunkBytes) uint8_t codes[kKeys * kSize];
  Half scales[kBlocks][kKeys];
};

template <int kSize, int kWarps>
struct Shared {
  static constexpr int kTurns = kSize == 256 ? 2 : 384 / kSize;  // Of a ring.
  struct Turn {
    Codes<kSize> keys;
    Codes<kSize> values;
  };

  uint8_t queries[TileBytes(kWarpRows, kSize)];
  union {
    Turn ring[kTurns];
    float sums[kWarpRows][kSize + 4];  // Once the ring is done with.
  } warps[kWarps];
  float2 statistics[kWarps][kWarpRows];
};

// A lane's share of copying Codes from a head of `size`, past which they become zeros.
template <int kSize>
class LaneCopies {
  static constexpr int kRowChunks = kSize / kChunkBytes;
  static constexpr int kPassTokens = kWarpSize / kRowChunks;

 public:
  // Each chunk of a row also stands for 8 tokens' scales of its block.
  BALLAST_DEVICE LaneCopies(int size, int first_slot)
      : valid_(Chunk() * kChunkBytes < size), pass_bytes_(kPassTokens * size) {
    const int column = valid_ ? Chunk() * kChunkBytes : 0;
    codes_ = q8::CodeAt(size, first_slot + Lane() / kRowChunks, column);
    scales_ = q8::ScaleAt(size, first_slot + Chunk() % 2 * 8, column);
    asm volatile("" : "+r"(codes_), "+r"(scales_));  // Or they would be worked out at each use.
  }

  BALLAST_DEVICE void Copy(const uint8_t* head, Codes<kSize>& target) const {
    const uint8_t* source = head + codes_;
#pragma unroll
    for (int token = 0; token < kKeys; token += kPassTokens, source += pass_bytes_) {
      const unsigned at = target.ChunkAt(token + Lane() / kRowChunks, Chunk());
      ptx::CopyAsync(ptx::SharedAddress(target.codes) + at, source, valid_);
    }
    if (Lane() >= kRowChunks) return;
    ptx::CopyAsyncAhead(ptx::SharedAddress(target.scales) + Lane() * kChunkBytes, head + scales_,
                        valid_);
  }

 private:
  static BALLAST_DEVICE int Chunk() { return Lane() % kRowChunks; }

  bool valid_;
  unsigned pass_bytes_;
  unsigned codes_;
  unsigned scales_;
};

// A warp's keys and values, on their way through its ring.
template <int kSize, int kWarps>
class Stream {
  using Turn = typename Shared<kSize, kWarps>::Turn;
  static constexpr int kTurns = Shared<kSize, kWarps>::kTurns;

 public:
  // May run before AwaitPredecessor(), since a prefetch cannot go stale.
  BALLAST_DEVICE Stream(const Attention& op, const RowTile& tile, const Split& split,
                        Shared<kSize, kWarps>& shared, int warp)
      : tile_(tile),
        ring_(shared.warps[warp].ring),
        first_key_(split.first_key() + warp / kPageWarps * split.stride() +
                   warp % kPageWarps * kKeys),
        stride_(kWarps / kPageWarps * split.stride()),
        end_key_(split.end_key()),
        keys_(op.head_size, warp % kPageWarps * kKeys),
        values_(op.value_size, warp % kPageWarps * kKeys) {
    LookUp(0);
#ifdef BALLAST_HAS_BULK_COPY
    if (Lane() < 2 && run_.count > 0) {
      const int key_bytes = q8::HeadBytes(op.head_size) / kPageWarps;
      const int value_bytes = q8::HeadBytes(op.value_size) / kPageWarps;
      ptx::PrefetchBulk(run_.k + warp % kPageWarps * key_bytes, key_bytes);
      ptx::PrefetchBulk(run_.v + warp % kPageWarps * value_bytes, value_bytes);
    }
#endif
  }

  BALLAST_DEVICE int Key(unsigned turn) const { return first_key_ + turn * stride_; }
  BALLAST_DEVICE int Count(unsigned turn) const { return end_key_ - Key(turn); }

  BALLAST_DEVICE void Start() {
#pragma unroll 1
    for (unsigned turn = 0; turn < kTurns; ++turn) Request(turn, ring_[turn]);
  }

  BALLAST_DEVICE const Turn& Acquire() const {
    ptx::AwaitCopies<kTurns - 1>();
    __syncwarp();
    return ring_[slot_];
  }

  BALLAST_DEVICE void Release(unsigned turn) {
    __syncwarp();
    if ((turn + kTurns) % kWarpSize == 0) LookUp(turn + kTurns);
    Request(turn + kTurns, ring_[slot_]);
    slot_ = slot_ + 1 < kTurns ? slot_ + 1 : 0;
  }

 private:
  // Each lane finds one turn's page, so that few turns wait for the page table.
  BALLAST_DEVICE void LookUp(unsigned turn) {
    run_ = tile_.KeysFrom<Quantized>(Key(turn + Lane()), end_key_);
  }

  // Commits a group even if it is empty, which keeps the count of groups regular.
  BALLAST_DEVICE void Request(unsigned turn, Turn& target) const {
    const auto head = [&](const uint8_t* own) {
      return reinterpret_cast<const uint8_t*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), turn % kWarpSize));
    };
    if (Count(turn) > 0) {
      keys_.Copy(head(run_.k), target.keys);
      values_.Copy(head(run_.v), target.values);
    }
    ptx::CommitCopies();
  }

  const RowTile& tile_;
  Turn* ring_;
  int first_key_;
  int stride_;
  int end_key_;
  LaneCopies<kSize> keys_;
  LaneCopies<kSize> values_;
  int slot_ = 0;
  KeyRun run_;  // Of the turn that this lane looked up.
};

BALLAST_DEVICE __half2 HalvesOf(uint32_t bits) { return reinterpret_cast<const __half2&>(bits); }
BALLAST_DEVICE uint32_t BitsOf(__half2 pair) { return reinterpret_cast<const uint32_t&>(pair); }

// Two of a word's codes as F16s, each kBias too large.
template <int kFirst, int kSecond>
BALLAST_DEVICE uint32_t Biased(uint32_t codes) {
  return ptx::Permute(codes, 0x64646464, 0x4040 | kFirst | kSecond << 8);
}

// The first product, for kHalves times 8 rows.
template <int kSize, int kHalves>
class Queries {
  static constexpr int kBlocks = Codes<kSize>::kBlocks;

 public:
  BALLAST_DEVICE explicit Queries(const uint8_t* tile) {
    const uint32_t bias = BitsOf(__float2half2_rn(-kBias));
#pragma unroll
    for (int step = 0; step < kSize / kStep; ++step) {
      const unsigned column = step * kStep + 2 * LaneColumn();
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const uint8_t* chunk =
            tile + TileOffset(kSize, LaneRow() + 8 * half, column / kChunkValues);
        const uint2 four = reinterpret_cast<const uint2*>(chunk)[column % kChunkValues / 4];
        steps_[half][step] = four;
        ptx::Mma<Half>(starts_[half][step / 2], {bias, bias, bias, bias}, four.x, four.y);
      }
    }
  }

  // Keys past a sequence's end hold garbage, which reaches only scores that are hidden.
  BALLAST_DEVICE void Multiply(const Codes<kSize>& keys, float (&scores)[kKeys / 2]) const {
    float by_key[kHalves][4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t codes[4];
      ptx::LoadMatrices(codes, keys.MatrixRow(block));
      const float scales[] = {keys.Scale(block, LaneRow()), keys.Scale(block, LaneRow() + 8)};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float (&start)[4] = starts_[half][block];
        float sums[] = {start[0], start[1], start[2], start[3]};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t a[] = {Biased<0, 1>(codes[2 * i]), Biased<0, 1>(codes[2 * i + 1]),
                                Biased<2, 3>(codes[2 * i]), Biased<2, 3>(codes[2 * i + 1])};
          const uint2 four = steps_[half][2 * block + i];
          ptx::Mma<Half>(sums, a, four.x, four.y);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) by_key[half][i] += sums[i] * scales[i / 2];
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (HalfOf(i) >= kHalves) continue;
      const float* rows = &by_key[HalfOf(i)][i / 4 * 2];
      const int lane = 4 * (LaneColumn() + i % 2) + LaneRow() / 2;
      const float even = __shfl_sync(kAllLanes, rows[0], lane);
      const float odd = __shfl_sync(kAllLanes, rows[1], lane);
      scores[i] = LaneRow() % 2 == 0 ? even : odd;
    }
  }

 private:
  uint2 steps_[kHalves][kSize / kStep];
  float starts_[kHalves][kBlocks][4] = {};  // Of a block's sums: what cancels the bias.
};

// The second product. Fragment c of a half has values 16c + 2g and the next, of rows 2t and 2t + 1.
template <int kSize, int kHalves>
class WeightedValues {
 public:
  // `decay` is that of row g of the half.
  BALLAST_DEVICE void Rescale(float decay, int half) {
    if (__all_sync(kAllLanes, decay == 1)) return;
    const float even = __shfl_sync(kAllLanes, decay, 4 * LaneColumn());
    const float odd = __shfl_sync(kAllLanes, decay, 4 * LaneColumn() + 4);
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) sums_[half][i] *= i % 2 == 0 ? even : odd;
  }

  // Values from `count` on get a scale of zero: theirs may be NaN, which no weight would hide.
  BALLAST_DEVICE void Add(const uint32_t (&weights)[4], const Codes<kSize>& values, int count) {
    const auto expand = [](uint32_t biased, uint32_t scales) {
      return BitsOf(__hmul2(__hsub2(HalvesOf(biased), __float2half2_rn(kBias)), HalvesOf(scales)));
    };
    const auto mask = [](int left) { return left > 1 ? ~0U : left > 0 ? 0xffffU : 0; };
#pragma unroll
    for (int block = 0; block < values.kBlocks; ++block) {
      uint32_t codes[4];
      ptx::LoadMatrices</*kTranspose=*/true>(codes, values.MatrixRow(block));
      const uint32_t early = values.ScalePair(block, 0) & mask(count - LaneColumn());
      const uint32_t late = values.ScalePair(block, 1) & mask(count - LaneColumn() - 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t a[] = {expand(Biased<0, 2>(codes[2 * i]), early),
                              expand(Biased<1, 3>(codes[2 * i]), early),
                              expand(Biased<0, 2>(codes[2 * i + 1]), late),
                              expand(Biased<1, 3>(codes[2 * i + 1]), late)};
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::Mma<Half>(Fragment(sums_[half], 2 * block + i), a, weights[half], weights[half + 2]);
        }
      }
    }
  }

  BALLAST_DEVICE void Store(int rows, float (&out)[kWarpRows][kSize + 4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int row = i / 2 * 8 + LaneColumn() + i % 2;
      if (row >= rows) continue;
#pragma unroll
      for (int c = 0; c < kSize / kStep; ++c) {
        const float* pair = &sums_[i / 2][4 * c + i % 2];
        *reinterpret_cast<float2*>(&out[row][c * kStep + 2 * LaneRow()]) = {pair[0], pair[2]};
      }
    }
  }

 private:
  float sums_[kHalves][kSize / 4] = {};
};

// Where registers allow, a block takes two pages at a time.
constexpr int WarpsFor(int size, int halves) {
  return kPageWarps * (size <= 128 && halves == 1 ? 2 : 1);
}

template <int kSize, int kHalves, int kWarps = WarpsFor(kSize, kHalves)>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    DecodeQuantized(const __grid_constant__ Work work) {
  using Softmax = OnlineSoftmax<Half, kSize, kKeys>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize, kWarps>*>(memory);
  const RowTile tile(work, kSplitTileRows);
  const Split split(work, tile);
  if (!split.needed()) return AwaitPredecessor();

  // The shuffle tells the compiler that a warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  Stream<kSize, kWarps> stream(work.op, tile, split, shared, warp);
  const QueryLoader<Half, kSize, kWarpRows, kPageWarps * kWarpSize> loader(work.op, tile, 0);
  Softmax softmax(work, tile, 0);
  AwaitPredecessor();
  stream.Start();
  if (warp < kPageWarps) loader.Load(shared.queries);
  __syncthreads();

  const Queries<kSize, kHalves> queries(shared.queries);
  WeightedValues<kSize, kHalves> sums;
  for (unsigned turn = 0; stream.Count(turn) > 0; ++turn) {
    const auto& [keys, values] = stream.Acquire();
    typename Softmax::Scores scores = {};
    queries.Multiply(keys, scores);

    typename Softmax::Weights weights;
    softmax.Adjust(scores, stream.Key(turn));
    softmax.Weigh(scores, stream.Key(turn));
    typename Softmax::Sums decays = {1, 1, 1};  // Row g's is at 0, and row g + 8's at 2.
    softmax.Rescale(decays);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) sums.Rescale(decays[2 * half], half);
    Softmax::Round(scores, weights);
    sums.Add(weights[0], values, stream.Count(turn));
    stream.Release(turn);
  }

#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const float2 statistics = {softmax.Largest(half), softmax.Total(half)};
    if (LaneColumn() == 0) shared.statistics[warp][LaneRow() + 8 * half] = statistics;
  }
  sums.Store(tile.rows(), shared.warps[warp].sums);
  split.FinishWarps<kWarps>(Softmax::kHeadroom, shared);
}

template <int kSize, int kHalves>
Kernel Describe() {
  constexpr int kWarps = WarpsFor(kSize, kHalves);
  constexpr int kLeastShared = 80 << 10;  // As in decode.cu, lest blocks crowd together.
  return {.function = DecodeQuantized<kSize, kHalves>,
          .tile_rows = kSplitTileRows,
          .threads = kWarps * kWarpSize,
          .shared_bytes = std::max(int{sizeof(Shared<kSize, kWarps>)}, int{kLeastShared}),
          .splits_keys = true,
          .most_shared = true};
}

}  // namespace

Kernel QuantizedDecodeKernel(const Attention& op) {
  const bool few_rows = op.queries * (op.heads / op.kv_heads) <= kWarpRows / 2;
  return ForTileSize<Quantized>(op, [&]<int kSize>(TileShape<Quantized, kSize>) {
    return few_rows ? Describe<kSize, 1>() : Describe<kSize, 2>();
  });
}

}  // namespace ballast::kernels::cuda::attention
