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

template <int kSize>
struct alignas(kAtomBytes) Shared {
  static constexpr int kStages = kRingBytes / (2 * TileBytes(kKeys, kSize));

  struct Stage {
    uint8_t keys[TileBytes(kKeys, kSize)];
    uint8_t values[TileBytes(kKeys, kSize)];
  };

  union {
    Stage ring[kStages];
    float sums[kWarpRows][kSize];  // Once the ring is done with.
  } warps[kWarps];
  uint8_t queries[TileBytes(kWarpRows, kSize)];
  float2 statistics[kWarps][kWarpRows];

  // Swizzled, so that the rows of a fragment fall in different banks.
  BALLAST_DEVICE float* Sum(int warp, int row, int column) {
    return &warps[warp].sums[row][column ^ (row % 8 * 8)];
  }
};

// Commits a group even when there is nothing to copy, which keeps the count of groups regular.
template <int kSize>
BALLAST_DEVICE void Refill(const Attention& op, const uint8_t* source, int size, int count,
                           uint8_t* slot) {
  if (count > 0)
    CopyRows<kSize, kKeys, kWarpSize>(op, source, size, count, ptx::SharedAddress(slot));
  ptx::CommitCopies();
}

// The kernel before may still be appending to these keys, but a prefetch to L2 cannot go stale.
BALLAST_DEVICE void Prefetch([[maybe_unused]] const Attention& op,
                             [[maybe_unused]] const KeyRun& run) {
#ifdef BALLAST_HAS_BULK_COPY
  if (op.layout == Layout::kPaged && run.count > 0 && threadIdx.x % kWarpSize == 0) {
    ptx::PrefetchBulk(run.k, TileBytes(kKeys, op.head_size));
    ptx::PrefetchBulk(run.v, TileBytes(kKeys, op.value_size));
  }
#endif
}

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
      float* pair = shared.Sum(warp, row, ColumnOf(i) + LaneColumn());
      *reinterpret_cast<float2*>(pair) = {sums[i], sums[i + 1]};
    }
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 128 ? 3 : 2)
    Decode(const __grid_constant__ Work work) {
  using Softmax = OnlineSoftmax<T, kSize, kKeys>;
  constexpr int kStages = Shared<kSize>::kStages;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Attention& op = work.op;
  const RowTile tile(work, kSplitTileRows);
  const Split split(work, tile);
  if (!split.needed()) return AwaitPredecessor();

  const int warp = threadIdx.x / kWarpSize;
  const int first_key = split.first_key() + warp * kKeys;
  KeyRun first_runs[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    first_runs[i] = tile.KeysFrom<T>(first_key + i * split.stride(), split.end_key());
    Prefetch(op, first_runs[i]);
  }
  Softmax softmax(work, tile, 0);
  AwaitPredecessor();

  auto& ring = shared.warps[warp].ring;
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    Refill<kSize>(op, first_runs[i].k, op.head_size, first_runs[i].count, ring[i].keys);
    Refill<kSize>(op, first_runs[i].v, op.value_size, first_runs[i].count, ring[i].values);
  }
  LoadQueries<T, kSize, kWarpRows, kThreads>(op, tile, 0, shared.queries);
  __syncthreads();

  typename Softmax::Sums sums = {};
  unsigned turn = 0;
  for (int key = first_key; key < split.end_key(); key += split.stride(), ++turn) {
    auto& stage = ring[turn % kStages];
    const KeyRun next = tile.KeysFrom<T>(key + kStages * split.stride(), split.end_key());

    typename Softmax::Scores scores;
    ptx::AwaitCopies<2 * kStages - 1>();
    __syncwarp();
    MultiplyKeys<T, kSize, kKeys>(ptx::SharedAddress(shared.queries),
                                  ptx::SharedAddress(stage.keys), scores);
    __syncwarp();
    Refill<kSize>(op, next.k, op.head_size, next.count, stage.keys);

    typename Softmax::Weights weights;
    softmax.Adjust(scores, key);
    softmax.Weigh(scores, key);
    softmax.Rescale(sums);
    Softmax::Round(scores, weights);

    ptx::AwaitCopies<2 * kStages - 1>();
    __syncwarp();
    MultiplyValues<T, kSize, kKeys>(weights, ptx::SharedAddress(stage.values), sums);
    __syncwarp();
    Refill<kSize>(op, next.v, op.value_size, next.count, stage.values);
  }

  ShareWithBlock(softmax, sums, tile.rows(), shared);
  __syncthreads();
  split.Finish([&](int row, int column) {
    Partial parts[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float2 statistics = shared.statistics[i][row];
      parts[i] = {*reinterpret_cast<float4*>(shared.Sum(i, row, column)), statistics.x,
                  statistics.y};
    }
    return Merge(parts, work.exponent_scale);
  });
}

}  // namespace

Kernel DecodeKernel(const Attention& op) {
  return ForTileShape(op, []<class T, int kSize>(TileShape<T, kSize>) {
    return Kernel{.function = Decode<T, kSize>,
                  .tile_rows = kSplitTileRows,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kSize>),
                  .splits_keys = true};
  });
}

}  // namespace ballast::kernels::cuda::attention
