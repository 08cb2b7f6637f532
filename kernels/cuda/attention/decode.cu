// Attention for a few queries over many keys, where the time goes into reading the keys once.
//
// A block's four warps share 16 rows and take a quarter of each page apiece. A warp streams its
// keys through a ring of its own, refilling each slot as soon as it has read it, so warps meet only
// at the end, to merge.
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/split.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = kPageTokens / kWarps;  // That a warp takes at a time.
constexpr int kRingBytes = 16 << 10;

// More than a block uses, so that a multiprocessor holds two and not three. Blocks that start early
// take places as they fall free, and spare places let them crowd onto part of the device.
constexpr int kSharedBytes = 80 << 10;

// Of a ring, each for a turn's keys or its values.
template <int kSize>
constexpr int kSlots = kRingBytes / TileBytes(kKeys, kSize);

template <int kSize>
struct Shared {
  union alignas(kAtomBytes) {
    uint8_t ring[kRingBytes];
    float sums[kWarpRows][kSize + 8];  // Once the ring is done with. Padded against bank conflicts.
  } warps[kWarps];
  uint8_t queries[TileBytes(kWarpRows, kSize)];
  float2 statistics[kWarps][kWarpRows];
  uint64_t barriers[kWarps][kSlots<kSize>];
};

// A warp's keys and values, on their way through its ring. Item 2i is the keys of the warp's turn
// i, and item 2i + 1 their values. Whole tiles go by bulk copy, where the architecture has it.
template <class T, int kSize>
class Stream {
 public:
  // May run before AwaitPredecessor().
  BALLAST_DEVICE Stream(const Work& work, const RowTile& tile, const Split& split,
                        Shared<kSize>& shared, int warp)
      : work_(work),
        tile_(tile),
        split_(split),
        first_key_(split.first_key() + warp * kKeys),
        ring_(ptx::SharedAddress(shared.warps[warp].ring)),
        barriers_(ptx::SharedAddress(shared.barriers[warp])) {
    LookUp(0);
#ifdef BALLAST_HAS_BULK_COPY
    // The kernel before may still be appending to these keys, but a prefetch cannot go stale.
    if (work_.op.layout == Layout::kPaged && Lane() < kSlots<kSize> / 2 && run_.count > 0) {
      ptx::PrefetchBulk(run_.k, TileBytes(kKeys, work_.op.head_size));
      ptx::PrefetchBulk(run_.v, TileBytes(kKeys, work_.op.value_size));
    }
    if (Lane() < kSlots<kSize>) ptx::InitBarrier(Barrier(Lane()), 1);
    ptx::FenceAsyncProxy();
    __syncwarp();
#endif
  }

  BALLAST_DEVICE int Key(unsigned turn) const { return first_key_ + turn * split_.stride(); }
  BALLAST_DEVICE int Count(unsigned turn) const { return split_.end_key() - Key(turn); }

  BALLAST_DEVICE void Start() {
#pragma unroll
    for (unsigned item = 0; item < kSlots<kSize>; ++item) Request(item);
  }

  // Waits for an item, and returns its address.
  BALLAST_DEVICE uint32_t Acquire(unsigned item) const {
#ifdef BALLAST_HAS_BULK_COPY
    if (InBulk(item)) ptx::AwaitPhase(Barrier(item), item / kSlots<kSize> % 2);
#endif
    ptx::AwaitCopies<kSlots<kSize> - 1>();
    __syncwarp();
    return Slot(item);
  }

  BALLAST_DEVICE void Release(unsigned item) {
    __syncwarp();
    Request(item + kSlots<kSize>);
  }

 private:
  BALLAST_DEVICE uint32_t Slot(unsigned item) const {
    return ring_ + item % kSlots<kSize> * TileBytes(kKeys, kSize);
  }

  BALLAST_DEVICE uint32_t Barrier(unsigned item) const {
    return barriers_ + item % kSlots<kSize> * sizeof(uint64_t);
  }

  BALLAST_DEVICE bool InBulk(unsigned item) const {
    return work_.reads_tiles && Count(item / 2) >= kKeys;
  }

  // Each lane finds one turn's page, so that few turns wait for the page table.
  BALLAST_DEVICE void LookUp(unsigned turn) {
    run_ = tile_.KeysFrom<T>(Key(turn + Lane()), split_.end_key());
  }

  // Commits a group even if it is empty, which keeps the count of groups regular.
  BALLAST_DEVICE void Request(unsigned item) {
    if (Count(item / 2) > 0) Copy(item);
    ptx::CommitCopies();
  }

  BALLAST_DEVICE void Copy(unsigned item) {
    const unsigned turn = item / 2;
    const bool keys = item % 2 == 0;
    if (keys && turn > 0 && turn % kWarpSize == 0) LookUp(turn);
    const uint8_t* source = keys ? run_.k : run_.v;
#ifdef BALLAST_HAS_BULK_COPY
    if (InBulk(item)) {
      if (Lane() == turn % kWarpSize) {
        ptx::ArriveExpecting(Barrier(item), TileBytes(kKeys, kSize));
        ptx::CopyBulkOnce(Slot(item), source, TileBytes(kKeys, kSize), Barrier(item));
      }
      return;
    }
#endif
    source = reinterpret_cast<const uint8_t*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(source), turn % kWarpSize));
    CopyRows<T, kSize, kKeys, kWarpSize>(
        work_, source, keys ? work_.op.head_size : work_.op.value_size, Count(turn), Slot(item));
  }

  const Work& work_;
  const RowTile& tile_;
  const Split& split_;
  int first_key_;
  uint32_t ring_;
  uint32_t barriers_;
  KeyRun run_;  // Of the turn that this lane looked up.
};

template <class T, int kSize>
BALLAST_DEVICE void ShareWithBlock(const OnlineSoftmax<T, kSize, kKeys>& softmax,
                                   const float (&sums)[kSize / 2], int rows,
                                   Shared<kSize>& shared) {
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = LaneRow() + 8 * half;
    const float total = softmax.Total(half);
    if (row >= rows) continue;
    if (LaneColumn() == 0) shared.statistics[warp][row] = {softmax.Largest(half), total};
#pragma unroll
    for (int i = 2 * half; i < kSize / 2; i += 4) {
      float* pair = &shared.warps[warp].sums[row][ColumnOf(i) + LaneColumn()];
      *reinterpret_cast<float2*>(pair) = {sums[i], sums[i + 1]};
    }
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) Decode(const __grid_constant__ Work work) {
  using Softmax = OnlineSoftmax<T, kSize, kKeys>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const RowTile tile(work, kSplitTileRows);
  const Split split(work, tile);
  if (!split.needed()) return AwaitPredecessor();

  // The shuffle tells the compiler that a warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  Stream<T, kSize> stream(work, tile, split, shared, warp);
  const QueryLoader<T, kSize, kWarpRows, kThreads> queries(work.op, tile, 0);
  Softmax softmax(work, tile, 0);
  AwaitPredecessor();
  stream.Start();
  queries.Load(shared.queries);
  __syncthreads();

  typename Softmax::Sums sums = {};
  for (unsigned turn = 0; stream.Count(turn) > 0; ++turn) {
    typename Softmax::Scores scores;
    MultiplyKeys<T, kSize, kKeys>(ptx::SharedAddress(shared.queries), stream.Acquire(2 * turn),
                                  scores);
    stream.Release(2 * turn);

    typename Softmax::Weights weights;
    softmax.Adjust(scores, stream.Key(turn));
    softmax.Weigh(scores, stream.Key(turn));
    softmax.Rescale(sums);
    Softmax::Round(scores, weights);
    MultiplyValues<T, kSize, kKeys>(weights, stream.Acquire(2 * turn + 1), sums);
    stream.Release(2 * turn + 1);
  }

  ShareWithBlock(softmax, sums, tile.rows(), shared);
  split.FinishWarps<kWarps>(Softmax::kHeadroom, shared);
}

}  // namespace

Kernel DecodeKernel(const Attention& op) {
  if (KeyType(op) == DType::kQ8_0) return QuantizedDecodeKernel(op);
  return ForFloatTileShape(op, []<class T, int kSize>(TileShape<T, kSize>) {
    static_assert(sizeof(Shared<kSize>) <= kSharedBytes);
    return Kernel{.function = Decode<T, kSize>,
                  .tile_rows = kSplitTileRows,
                  .threads = kThreads,
                  .shared_bytes = kSharedBytes,
                  .splits_keys = true,
                  .most_shared = true};
  });
}

}  // namespace ballast::kernels::cuda::attention
