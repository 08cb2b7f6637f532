// Attention for many queries by wgmma. The schedule is that of FlashAttention-3 (Shah et al.,
// 2024).
//
// One warpgroup copies keys and values into two rings. Two others take 64 rows each through them.
// Exponentials cost half as much as the products, so they are hidden twice over: a warpgroup weighs
// step j while its own product of step j - 1's values runs, and the two take turns to issue:
//
//   tensor cores   | A: QK(j) PV(j-1) | B: QK(j) PV(j-1) | A: QK(j+1) PV(j) | B: ...
//   warpgroup A              | softmax(j)       |                   | softmax(j+1)
//   warpgroup B                                 | softmax(j)       |
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 4 * kWarpRows;
constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
constexpr int kRows = kConsumers * kGroupRows;

// As many as the registers hold scores for, beside the sums.
template <int kSize>
constexpr int kKeys = kSize <= 128 ? 2 * kPageTokens : kPageTokens;

template <int kSize>
constexpr int kStages = kSize <= 128 ? 3 : 2;

template <int kSize>
struct Shared {
  struct Barriers {
    uint64_t filled[kStages<kSize>];
    uint64_t drained[kStages<kSize>];
  };

  uint8_t queries[kConsumers][TileBytes(kGroupRows, kSize)];
  uint8_t keys[kStages<kSize>][TileBytes(kKeys<kSize>, kSize)];
  uint8_t values[kStages<kSize>][TileBytes(kKeys<kSize>, kSize)];
  Barriers key_barriers;
  Barriers value_barriers;
};

#ifdef BALLAST_HAS_WGMMA

constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;

// Named barriers, one of each for each consumer.
constexpr int kTurnBarrier = 1;
constexpr int kQueryBarrier = kTurnBarrier + kConsumers;

// The stages through which keys, or values, pass. Step j uses stage j % kStages.
template <int kSize>
class Ring {
 public:
  static constexpr int kPages = kKeys<kSize> / kPageTokens;

  // The first `bulk_steps` steps are whole pages that are tiles already, and go by bulk copy.
  BALLAST_DEVICE Ring(const void* tiles, const typename Shared<kSize>::Barriers& barriers,
                      unsigned bulk_steps)
      : tiles_(ptx::SharedAddress(tiles)),
        filled_(ptx::SharedAddress(barriers.filled)),
        drained_(ptx::SharedAddress(barriers.drained)),
        bulk_steps_(bulk_steps) {}

  BALLAST_DEVICE void Initialize() const {
    for (int step = 0; step < kStages<kSize>; ++step) {
      ptx::InitBarrier(Barrier(filled_, step), kGroupThreads);
      ptx::InitBarrier(Barrier(drained_, step), kConsumers * kGroupThreads / kWarpSize);
    }
  }

  // Called by the whole producer.
  template <class Stored>
  BALLAST_DEVICE void Fill(const Work& work, unsigned step, const KeyRun (&runs)[kPages],
                           const uint8_t* KeyRun::* part, int size) const {
    constexpr int kPageBytes = TileBytes(kPageTokens, kSize);
    const uint32_t filled = Barrier(filled_, step);
    ptx::AwaitPhase(Barrier(drained_, step), Parity(step) ^ 1);
    if (kIsQuantized<Stored> || step >= bulk_steps_) {
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        CopyRows<Stored, kSize, kPageTokens, kGroupThreads>(
            work, runs[i].*part, size, runs[i].count, Tile(step) + i * kPageBytes);
      }
      if constexpr (kIsQuantized<Stored>) {
        ptx::FenceAsyncProxy();
        ptx::Arrive(filled);
      } else {
        ptx::ArriveAfterCopies(filled);
      }
    } else if (threadIdx.x == 0) {
      ptx::ArriveExpecting(filled, kPages * kPageBytes);
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        ptx::CopyBulk(Tile(step) + i * kPageBytes, runs[i].*part, kPageBytes, filled);
      }
    } else {
      ptx::Arrive(filled);
    }
  }

  // Waits for a step's tile, and returns its address.
  BALLAST_DEVICE uint32_t Acquire(unsigned step) const {
    ptx::AwaitPhase(Barrier(filled_, step), Parity(step));
    // CopyRows() does not write through the proxy that wgmma reads by.
    if (step >= bulk_steps_) ptx::FenceAsyncProxy();
    return Tile(step);
  }

  BALLAST_DEVICE void Release(unsigned step) const {
    if (Lane() == 0) ptx::Arrive(Barrier(drained_, step));
  }

 private:
  static BALLAST_DEVICE uint32_t Parity(unsigned step) { return step / kStages<kSize> % 2; }

  static BALLAST_DEVICE uint32_t Barrier(uint32_t first, unsigned step) {
    return first + step % kStages<kSize> * sizeof(uint64_t);
  }

  BALLAST_DEVICE uint32_t Tile(unsigned step) const {
    return tiles_ + step % kStages<kSize> * TileBytes(kKeys<kSize>, kSize);
  }

  uint32_t tiles_;
  uint32_t filled_;
  uint32_t drained_;
  unsigned bulk_steps_;
};

// Whichever way wgmma reads a tile, atoms are this far apart along a row, and then between rows.
template <int kSize>
BALLAST_DEVICE uint64_t Describe(uint32_t tile) {
  return ptx::MatrixDescriptor(tile, kAtomBytes, TileBytes(kAtomRows, kSize),
                               ptx::Swizzle::k128Bytes);
}

template <class T, int kSize>
BALLAST_DEVICE void StartScores(uint32_t queries, uint32_t keys,
                                float (&scores)[kKeys<kSize> / 2]) {
  const uint64_t a = Describe<kSize>(queries);
  const uint64_t b = Describe<kSize>(keys);
  ptx::WgmmaFence();
#pragma unroll
  for (int step = 0; step < kSize / kStep; ++step) {
    const uint32_t chunks = AtStep(0, step) / kChunkBytes;
    ptx::Wgmma<T>(scores, a + chunks, b + chunks, /*accumulate=*/step > 0);
  }
  ptx::CommitWgmma();
}

template <class T, int kSize>
BALLAST_DEVICE void StartSums(const uint32_t (&weights)[kKeys<kSize> / kStep][4], uint32_t values,
                              float (&sums)[kSize / 2]) {
  const uint64_t b = Describe<kSize>(values);
  ptx::PinRegisters(sums);
  ptx::WgmmaFence();
#pragma unroll
  for (int step = 0; step < kKeys<kSize> / kStep; ++step) {
    ptx::Wgmma<T, /*kTransposeB=*/true>(sums, weights[step],
                                        b + TileBytes(kStep * step, kSize) / kChunkBytes);
  }
  ptx::CommitWgmma();
}

// Waits for the product that writes `results`, after which kLater others were started.
template <int kLater, int kCount>
BALLAST_DEVICE void AwaitProduct(float (&results)[kCount]) {
  ptx::AwaitWgmma<kLater>();
  ptx::PinRegisters(results);
}

template <class T, int kSize>
BALLAST_DEVICE void Produce(const Work& work, const RowTile& tile, const Ring<kSize>& keys,
                            const Ring<kSize>& values) {
  const KeyRange range = tile.VisibleToAny();
  unsigned step = 0;
  for (int key = range.begin; key < range.end; key += kKeys<kSize>, ++step) {
    KeyRun runs[Ring<kSize>::kPages];
#pragma unroll
    for (int i = 0; i < Ring<kSize>::kPages; ++i) {
      runs[i] = tile.KeysFrom<T>(key + i * kPageTokens, range.end);
    }
    keys.template Fill<T>(work, step, runs, &KeyRun::k, work.op.head_size);
    values.template Fill<T>(work, step, runs, &KeyRun::v, work.op.value_size);
  }
  ptx::CommitCopies();
  ptx::AwaitCopies<0>();
}

template <class T, int kSize>
BALLAST_DEVICE void Consume(const Work& work, const RowTile& tile, int consumer,
                            uint8_t* query_tile, const Ring<kSize>& keys,
                            const Ring<kSize>& values) {
  using Softmax = OnlineSoftmax<T, kSize, kKeys<kSize>>;
  const auto await_turn = [&] { ptx::SyncNamed(kTurnBarrier + consumer, 2 * kGroupThreads); };
  const auto pass_turn = [&] { ptx::ArriveNamed(kTurnBarrier + 1 - consumer, 2 * kGroupThreads); };
  if (consumer == 1) pass_turn();

  const int first_row = consumer * kGroupRows;
  QueryLoader<T, kSize, kGroupRows, kGroupThreads>(work.op, tile, first_row).Load(query_tile);
  ptx::FenceAsyncProxy();
  ptx::SyncNamed(kQueryBarrier + consumer, kGroupThreads);
  const uint32_t queries = ptx::SharedAddress(query_tile);

  Softmax softmax(work, tile, first_row + threadIdx.x % kGroupThreads / kWarpSize * kWarpRows);
  typename Softmax::Sums sums = {};
  const KeyRange range = tile.VisibleToAny();
  if (range.begin < range.end) {
    typename Softmax::Scores scores;
    typename Softmax::Weights weights;
    StartScores<T, kSize>(queries, keys.Acquire(0), scores);
    AwaitProduct<0>(scores);
    keys.Release(0);
    softmax.Weigh(scores, range.begin);
    Softmax::Round(scores, weights);
    uint32_t value_tile = values.Acquire(0);

    unsigned step = 1;
    for (int key = range.begin + kKeys<kSize>; key < range.end; key += kKeys<kSize>, ++step) {
      const uint32_t key_tile = keys.Acquire(step);
      await_turn();
      StartScores<T, kSize>(queries, key_tile, scores);
      StartSums<T, kSize>(weights, value_tile, sums);
      pass_turn();
      AwaitProduct<1>(scores);
      keys.Release(step);
      softmax.Weigh(scores, key);
      // Acquiring branches, which keeps the assembler from moving the wait above the softmax.
      ptx::PinRegisters(scores);
      value_tile = values.Acquire(step);
      AwaitProduct<0>(sums);
      values.Release(step - 1);
      softmax.Rescale(sums);
      Softmax::Round(scores, weights);
    }
    StartSums<T, kSize>(weights, value_tile, sums);
    AwaitProduct<0>(sums);
  }
  softmax.Store(sums);
  if (consumer == 0) await_turn();  // Leaves no barrier half arrived at.
}

#endif  // BALLAST_HAS_WGMMA

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 1) HopperPrefill(const __grid_constant__ Work work) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const RowTile tile(work, kRows);
  if (tile.rows() == 0) return AwaitPredecessor();

  const KeyRange range = tile.VisibleToAny();
  const int bulk_steps = work.reads_tiles ? max(0, range.end - range.begin) / kKeys<kSize> : 0;
  const Ring<kSize> keys(shared.keys, shared.key_barriers, bulk_steps);
  const Ring<kSize> values(shared.values, shared.value_barriers, bulk_steps);
  if (threadIdx.x == 0) {
    keys.Initialize();
    values.Initialize();
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  AwaitPredecessor();

  // The shuffle tells the compiler that a warp agrees.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  if (warpgroup == 0) {
    ptx::ShrinkRegisters<kProducerRegisters>();
    Produce<T>(work, tile, keys, values);
  } else {
    ptx::GrowRegisters<kConsumerRegisters>();
    Consume<Multiplied<T>>(work, tile, warpgroup - 1, shared.queries[warpgroup - 1], keys, values);
  }
#else
  __trap();
#endif
}

}  // namespace

Kernel HopperPrefillKernel(const Attention& op) {
  return ForTileShape(op, []<class T, int kSize>(TileShape<T, kSize>) {
    return Kernel{.function = HopperPrefill<T, kSize>,
                  .tile_rows = kRows,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kSize>)};
  });
}

}  // namespace ballast::kernels::cuda::attention
