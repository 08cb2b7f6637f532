// A layer's whole attention for sequences that each have one new token, on Hopper: the norms, RoPE,
// the append to the cache, and attention itself.
//
// With few sequences, the time is that of one warp's instructions, from the moment that the kernel
// before ends. So the older keys are brought, and the angles worked out, before that moment.
//
// A cluster takes one KV head of one sequence. Its warps take turns of 16 keys, from the newest
// back. So the new key belongs to the first turn of the first warp, and is put straight into that
// warp's tile. The warps' results are merged within each block, and then in one block of the
// cluster for each row.
#pragma once

#include "kernels/cuda/attention/new_heads.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace ballast::kernels::cuda::attention::step {

inline constexpr int kRows = 8;   // The most heads that may share a KV head.
inline constexpr int kKeys = 16;  // Of a turn.
inline constexpr int kMostWarps = 12;
inline constexpr int kMostBlocks = 8;  // Of a cluster, which has a power of two.

struct Operands {
  Attention op;
  NewHeads heads;
  int rows;
  int window;
  float exponent_scale;  // A key's weight is 2^(exponent_scale * score).
  float scale_over_cap;
};

// One row's attention over some of the keys.
template <int kSize>
struct Part {
  float4 sums[kSize / 4];  // Of weighted values.
  float4 statistics;       // The score to which weights are relative, and their total.
};

template <int kSize>
union alignas(kAtomBytes) WarpMemory {
  uint8_t tiles[2][TileBytes(kKeys, kSize)];  // A turn's keys, and its values.
  Part<kSize> parts[kRows];                   // Once those are done with.
};

// A WarpMemory for each warp follows it, and then the Parts that the cluster sends to this block.
template <int kSize>
struct alignas(kAtomBytes) Shared {
  uint8_t queries[TileBytes(kRows, kSize)];
  Turn turns[kSize];
  uint64_t landed[kMostWarps][2];
  uint64_t received;
};

#ifdef BALLAST_HAS_BULK_COPY

// A warp's keys and values, on their way into its tiles. Turn t has keys 16t to 16t + 15.
template <int kSize>
class Stream {
  static constexpr int kTileBytes = TileBytes(kKeys, kSize);
  static constexpr int kPageTurns = kPageTokens / kKeys;

 public:
  enum Side { kOfKeys, kOfValues };

  BALLAST_DEVICE Stream(const PagedCache& cache, KeyRange keys, int warp, WarpMemory<kSize>& memory,
                        uint64_t (&landed)[2])
      : cache_(cache),
        pages_(cache.pages + blockIdx.z * cache.pages_per_sequence),
        stride_(gridDim.x * blockDim.x / kWarpSize),
        oldest_(keys.begin / kKeys),
        turn_((keys.end - 1) / kKeys - static_cast<int>(warp * gridDim.x + blockIdx.x)),
        tiles_(ptx::SharedAddress(memory.tiles)),
        landed_(ptx::SharedAddress(landed)) {}

  BALLAST_DEVICE bool done() const { return turn_ < oldest_; }
  BALLAST_DEVICE int first_key() const { return turn_ * kKeys; }

  // The turn's tile in its page, or null if the warp has no such turn.
  BALLAST_DEVICE uint8_t* Find(int turn) const {
    if (turn < oldest_) return nullptr;
    return static_cast<uint8_t*>(pages_[static_cast<unsigned>(turn) / kPageTurns]) +
           (blockIdx.y * kPageTurns + static_cast<unsigned>(turn) % kPageTurns) * kTileBytes;
  }

  BALLAST_DEVICE int64_t Offset(int side) const {
    return side == kOfKeys ? cache_.key_offset : cache_.value_offset;
  }

  // If the first turn has the new key, `new_row` is its place, and otherwise negative.
  BALLAST_DEVICE void Start(int new_row) {
    const uint8_t* first = Find(turn_);
    next_ = Find(turn_ - stride_);
    if (new_row >= 0) {
      CopyOlderRows(first, new_row);
    } else {
      Request(kOfKeys, first);
      Request(kOfValues, first);
    }
    if (next_ != nullptr && Lane() < 2) ptx::PrefetchBulk(next_ + Offset(Lane()), kTileBytes);
  }

  // Waits for a tile of this turn, and returns its address.
  BALLAST_DEVICE uint32_t Acquire(Side side) const {
    ptx::AwaitPhase(landed_ + side * sizeof(uint64_t), parity_);
    return tiles_ + side * kTileBytes;
  }

  // Releasing the values ends the turn.
  BALLAST_DEVICE void Release(Side side) {
    __syncwarp();
    Request(side, next_);
    if (side == kOfKeys) return;
    turn_ -= stride_;
    parity_ ^= 1;
    next_ = Find(turn_ - stride_);
  }

 private:
  BALLAST_DEVICE void Request(Side side, const uint8_t* tile) const {
    if (tile == nullptr || !ptx::ElectOne()) return;
    const uint32_t barrier = landed_ + side * sizeof(uint64_t);
    ptx::ArriveExpecting(barrier, kTileBytes);
    ptx::CopyBulkOnce(tiles_ + side * kTileBytes, tile + Offset(side), kTileBytes, barrier);
  }

  // Later rows become zeros: they may hold NaN, which a weight of zero would not hide. The block
  // awaits these copies before it meets.
  BALLAST_DEVICE void CopyOlderRows(const uint8_t* tile, int new_row) const {
#pragma unroll 1
    for (unsigned at = Lane() * kChunkBytes; at < kTileBytes; at += kWarpSize * kChunkBytes) {
      const int row = RowAt(kSize, at);
      if (row == new_row) continue;
      ptx::CopyAsync(tiles_ + at, tile + Offset(kOfKeys) + at, row < new_row);
      ptx::CopyAsync(tiles_ + kTileBytes + at, tile + Offset(kOfValues) + at, row < new_row);
    }
    ptx::CommitCopies();
    if (Lane() < 2) ptx::Arrive(landed_ + Lane() * sizeof(uint64_t));
  }

  const PagedCache& cache_;
  void* const* pages_;
  int stride_;
  int oldest_;
  int turn_;
  uint32_t tiles_;
  uint32_t landed_;
  uint32_t parity_ = 0;
  const uint8_t* next_ = nullptr;
};

// A warp's online softmax. Lane (g, t) has row g's scores of keys 2t, 2t + 1, 2t + 8 and 2t + 9.
// The second product is transposed, so that it wastes nothing on rows past the eighth. Of its sums,
// the lane has columns g + 8i of rows 2t and 2t + 1.
template <class T, int kSize>
class Attender {
  static constexpr int kSteps = kSize / kStep;

 public:
  // A row past the last stands for the last.
  BALLAST_DEVICE Attender(const Operands& operands, const uint8_t* queries)
      : operands_(operands),
        place_(TileOffset(kSize, Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2)),
        queries_(ptx::SharedAddress(queries) + TileOffset(kSize, min(Lane() % 8, operands.rows - 1),
                                                          Lane() / 16 + Lane() / 8 % 2 * 2)) {
    asm volatile("" : "+r"(place_), "+r"(queries_));  // Or they would be worked out at first use.
  }

  // The first product's left operand has one step of the rows, and below them the next step. So it
  // serves two products, of which each has a half that counts.
  BALLAST_DEVICE void Weigh(uint32_t tile, int first_key, KeyRange visible) {
    float products[2][2][4] = {};  // By step, and by eight of the keys.
    uint32_t queries[4];
    Unrolled<kSteps>([&](int step) {
      if (step % 2 == 0) ptx::LoadMatrices(queries, AtStep(queries_, step));
      uint32_t keys[4];
      ptx::LoadMatrices(keys, AtStep(tile + place_, step));
      ptx::Mma<T>(products[step % 2][0], queries, keys[0], keys[1]);
      ptx::Mma<T>(products[step % 2][1], queries, keys[2], keys[3]);
    });
    float scores[4];
    Unrolled<4>(
        [&](int i) { scores[i] = products[0][i / 2][i % 2] + products[1][i / 2][2 + i % 2]; });
    if (const float cap = operands_.op.soft_cap; __builtin_expect(cap > 0, false)) {
      for (float& score : scores) score = cap * tanhf(score * operands_.scale_over_cap);
    }
    const unsigned key = first_key + LaneColumn() - visible.begin;
    const unsigned count = visible.end - visible.begin;
    float largest = largest_;
    Unrolled<4>([&](int i) {
      if (key + i / 2 * 8 + i % 2 >= count) scores[i] = -INFINITY;
      largest = fmaxf(largest, scores[i]);
    });
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    if (__any_sync(kAllLanes, largest > largest_ && largest_ != -INFINITY)) Devalue(largest);
    largest_ = largest;
    for (float& score : scores) {
      score = ptx::Exp2(fmaf(score - Pivot(largest), operands_.exponent_scale, kHeadroomOf<T>));
      total_ += score;
    }
    Unrolled<2>([&](int i) { weights_[i] = ptx::RoundPair<T>(scores[2 * i], scores[2 * i + 1]); });
  }

  BALLAST_DEVICE void Add(uint32_t tile) {
    Unrolled<kSteps>([&](int step) {
      uint32_t values[4];
      ptx::LoadMatrices</*kTranspose=*/true>(values, AtStep(tile + place_, step));
      ptx::Mma<T>(sums_[step], values, weights_[0], weights_[1]);
    });
  }

  BALLAST_DEVICE void Store(Part<kSize> (&parts)[kRows]) const {
    float total = total_ + __shfl_xor_sync(kAllLanes, total_, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (LaneColumn() == 0) parts[LaneRow()].statistics = {largest_, total};
    if (LaneColumn() >= operands_.rows) return;
    Unrolled<4 * kSteps>([&](int i) {
      auto* row = reinterpret_cast<float*>(parts[LaneColumn() + i % 2].sums);
      row[i / 2 * 8 + LaneRow()] = sums_[i / 4][i % 4];
    });
  }

 private:
  // Makes what has been added so far relative to a larger score.
  BALLAST_DEVICE void Devalue(float largest) {
    const float decay = ptx::Exp2((largest_ - Pivot(largest)) * operands_.exponent_scale);
    total_ *= decay;
    const float of_rows[] = {__shfl_sync(kAllLanes, decay, 4 * LaneColumn()),
                             __shfl_sync(kAllLanes, decay, 4 * LaneColumn() + 4)};
    Unrolled<4 * kSteps>([&](int i) { sums_[i / 4][i % 4] *= of_rows[i % 2]; });
  }

  const Operands& operands_;
  // The rows that this lane names to ldmatrix: within a tile, and of the queries.
  uint32_t place_;
  uint32_t queries_;
  uint32_t weights_[2];
  float sums_[kSteps][4] = {};
  float largest_ = -INFINITY;
  float total_ = 0;  // This lane's share.
};

// One row's Parts as one, by a whole warp. Lane l has fours l and l + 32 of the sums.
template <int kSize>
class Merged {
  static constexpr int kFours = CeilDiv(kSize / 4, kWarpSize);

 public:
  // There are at most 32, `stride` bytes apart.
  BALLAST_DEVICE Merged(const Part<kSize>* first, int stride, int count, float exponent_scale) {
    const auto part = [&](int i) {
      return reinterpret_cast<const Part<kSize>*>(reinterpret_cast<const uint8_t*>(first) +
                                                  i * stride);
    };
    const float own = Lane() < count ? part(Lane())->statistics.x : -INFINITY;
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    largest_ = __int_as_float(ordered(__reduce_max_sync(kAllLanes, ordered(__float_as_int(own)))));
    const float weights = ptx::Exp2((own - Pivot(largest_)) * exponent_scale);
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const float weight = __shfl_sync(kAllLanes, weights, i);
      total_ += weight * part(i)->statistics.y;
      Unrolled<kFours>([&](int j) {
        const float4 four = part(i)->sums[Four(j) % (kSize / 4)];
        sums_[j] = {sums_[j].x + weight * four.x, sums_[j].y + weight * four.y,
                    sums_[j].z + weight * four.z, sums_[j].w + weight * four.w};
      });
    }
  }

  BALLAST_DEVICE void SendTo(int rank, const Part<kSize>& target, uint32_t barrier) const {
    ForEachFour([&](int four, float4 sums) {
      ptx::SendTo(rank, ptx::SharedAddress(&target.sums[four]), sums, barrier);
    });
    if (Lane() != 0) return;
    ptx::SendTo(rank, ptx::SharedAddress(&target.statistics), {largest_, total_}, barrier);
  }

  // The largest score has the weight 2^headroom.
  BALLAST_DEVICE void Store(const Operands& operands, int64_t token, int head,
                            float headroom) const {
    const Attention& op = operands.op;
    float total = total_;
    if (op.sinks.data != nullptr && total != 0) {
      total += ptx::Exp2(LoadFloat(op.sinks.data, op.sinks.dtype, head) * kLog2E -
                         largest_ * operands.exponent_scale + headroom);
    }
    const float factor = total == 0 ? 0 : __fdividef(1, total);
    ForEachFour([&](int four, float4 sums) {
      Packet<4>::Store(op.out, (token * op.heads + head) * kSize + 4 * four,
                       {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
    });
  }

 private:
  static BALLAST_DEVICE unsigned Four(int index) { return Lane() + index * kWarpSize; }

  template <class Visit>
  BALLAST_DEVICE void ForEachFour(Visit visit) const {
    Unrolled<kFours>([&](int j) {
      if (Four(j) < kSize / 4) visit(Four(j), sums_[j]);
    });
  }

  float4 sums_[kFours] = {};
  float largest_;
  float total_ = 0;
};

// A thread's chunk of the token's heads: the rows', and in a cluster's first block, the key's and
// the value's after them.
template <class T, int kSize>
class TokenChunk {
 public:
  BALLAST_DEVICE TokenChunk(const Operands& operands, int64_t token)
      : head_(threadIdx.x / kChunks),
        side_(min(head_ - operands.rows, 1)),
        own_(operands.heads, NewHeads::Kind(max(side_ + 1, 0)),
             side_ < 0 ? token * operands.op.heads + blockIdx.y * operands.rows + head_
                       : token * operands.op.kv_heads + blockIdx.y,
             threadIdx.x % kChunks, head_ < operands.rows + (blockIdx.x == 0 ? 2 : 0)) {
    own_.FetchWeight();
  }

  // Finds where it goes.
  BALLAST_DEVICE void Aim(const Stream<kSize>& stream, int key, uint8_t* queries,
                          WarpMemory<kSize>& of_first_warp) {
    const uint32_t at = TileOffset(kSize, side_ < 0 ? head_ : key % kKeys, threadIdx.x % kChunks);
    in_shared_ = reinterpret_cast<uint4*>((side_ < 0 ? queries : of_first_warp.tiles[side_]) + at);
    if (side_ < 0 || !own_.present()) return;
    in_page_ = reinterpret_cast<uint4*>(stream.Find(key / kKeys) + stream.Offset(side_) + at);
  }

  // By whole warps, once the kernel before has ended.
  BALLAST_DEVICE void Deliver(const Turn* turns) {
    own_.Fetch();
    const Chunk values = own_.Finish(turns);
    const auto pair = [&](int i) { return ptx::RoundPair<T>(values.at[i], values.at[i + 1]); };
    const uint4 rounded = {pair(0), pair(2), pair(4), pair(6)};
    if (own_.present()) *in_shared_ = rounded;
    if (in_page_ != nullptr) __stcg(in_page_, rounded);
  }

 private:
  static constexpr int kChunks = kSize / kChunkValues;

  int head_;
  int side_;  // A Stream's, or for a query, negative.
  HeadChunk own_;
  uint4* in_shared_ = nullptr;
  uint4* in_page_ = nullptr;
};

// Row r ends in block r % blocks, where that block's Part is the b-th of those for its row.
template <int kSize>
BALLAST_DEVICE void MergeAndStore(const Operands& operands, int64_t token, float headroom, int warp,
                                  const WarpMemory<kSize>* of_warps, uint32_t received) {
  const int warps = blockDim.x / kWarpSize;
  const int blocks = gridDim.x;
  const auto* inbox = reinterpret_cast<const Part<kSize>*>(of_warps + warps);
  const auto store = [&](int row, const Merged<kSize>& whole) {
    whole.Store(operands, token, blockIdx.y * operands.rows + row, headroom);
  };
#pragma unroll 1
  for (int row = warp; row < operands.rows; row += warps) {
    const Merged<kSize> own(&of_warps->parts[row], sizeof(*of_warps), warps,
                            operands.exponent_scale);
    if (blocks == 1) {
      store(row, own);
    } else {
      own.SendTo(row & blocks - 1, inbox[(row & -blocks) + blockIdx.x], received);
    }
  }
#pragma unroll 1
  for (int row = blockIdx.x + warp * blocks; blocks > 1 && row < operands.rows;
       row += warps * blocks) {
    ptx::AwaitPhase(received, 0);
    store(row, {&inbox[row & -blocks], sizeof(*inbox), blocks, operands.exponent_scale});
  }
}

#endif  // BALLAST_HAS_BULK_COPY

// The grid is the blocks of a cluster, by KV heads, by sequences.
template <class T, int kSize>
__global__ void __maxnreg__(kSize <= 128 ? 80 : 168)
    Step([[maybe_unused]] const __grid_constant__ Operands operands) {
#ifdef BALLAST_HAS_BULK_COPY
  extern __shared__ __align__(kAtomBytes) uint8_t step_memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(step_memory);
  auto* of_warps = reinterpret_cast<WarpMemory<kSize>*>(&shared + 1);
  const Attention& op = operands.op;
  const int token = op.query_starts[blockIdx.z];
  const bool is_padding = op.query_starts[blockIdx.z + 1] == token;
  // The totals may wrap.
  const auto keys = static_cast<int>(static_cast<uint32_t>(op.key_starts[blockIdx.z + 1]) -
                                     op.key_starts[blockIdx.z]);

  // The shuffle tells the compiler that a warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const uint32_t received = ptx::SharedAddress(&shared.received);
  if (Lane() < 2) ptx::InitBarrier(ptx::SharedAddress(&shared.landed[warp][Lane()]), 1);
  if (threadIdx.x == 0) {
    const int own_rows = (operands.rows - blockIdx.x + gridDim.x - 1) >> __ffs(gridDim.x) - 1;
    ptx::InitBarrier(received, 1);
    ptx::ArriveExpecting(received, own_rows * gridDim.x * sizeof(Part<kSize>));
  }
  ptx::FenceAsyncProxy();
  __syncwarp();
  // The last warps have the fewest turns, and as a rule no head.
  const PairAngle angle(operands.heads, blockDim.x - 1 - threadIdx.x);
  if (is_padding) return AwaitPredecessor();
  ptx::ArriveInCluster();

  const KeyRange visible = {max(keys - operands.window, 0), keys};
  Stream<kSize> stream(op.cache, visible, warp, of_warps[warp], shared.landed[warp]);
  TokenChunk<T, kSize> chunk(operands, token);
  stream.Start(blockIdx.x == 0 && warp == 0 ? (keys - 1) % kKeys : -1);
  chunk.Aim(stream, keys - 1, shared.queries, of_warps[0]);
  angle.Write(token, shared.turns);
  Attender<T, kSize> attender(operands, shared.queries);
  ptx::AwaitCluster();
  __syncthreads();
  AwaitPredecessor();

  chunk.Deliver(shared.turns);
  ptx::AwaitCopies<0>();
  __syncthreads();
#pragma unroll 1
  while (!stream.done()) {
    attender.Weigh(stream.Acquire(stream.kOfKeys), stream.first_key(), visible);
    stream.Release(stream.kOfKeys);
    attender.Add(stream.Acquire(stream.kOfValues));
    stream.Release(stream.kOfValues);
  }
  attender.Store(of_warps[warp].parts);
  __syncthreads();
  MergeAndStore(operands, token, kHeadroomOf<T>, warp, of_warps, received);
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace ballast::kernels::cuda::attention::step
