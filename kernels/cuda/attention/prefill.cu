// Attention for many queries by mma.sync, on any architecture and with any mask.
//
// A block's four warps take 16 rows each through the keys, a page at a time. Keys and values take
// turns in a ring of tiles, so that the next ones arrive while one is multiplied. Several blocks
// share a multiprocessor and hide each other's start, which is most of a short text's time.
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = kWarps * kWarpRows;
constexpr int kKeys = kPageTokens;

template <int kSize>
constexpr int kRingPages = kSize == 64 ? 2 : 1;

template <int kSize>
struct Shared {
  uint8_t queries[TileBytes(kRows, kSize)];
  uint8_t keys[kRingPages<kSize>][TileBytes(kKeys, kSize)];
  uint8_t values[kRingPages<kSize>][TileBytes(kKeys, kSize)];
};

// Only the first kUsed values of a tile's rows are multiplied.
template <class Stored, int kSize, int kUsed = kSize>
BALLAST_DEVICE void Attend(const Work& work) {
  using T = Multiplied<Stored>;
  using Softmax = OnlineSoftmax<T, kUsed, kKeys>;
  constexpr int kPages = kRingPages<kSize>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Attention& op = work.op;
  const RowTile tile(work, kRows);
  AwaitPredecessor();
  if (tile.rows() == 0) return;

  const int first_row = threadIdx.x / kWarpSize * kWarpRows;
  const bool has_rows = first_row < tile.rows();
  const uint32_t queries = ptx::SharedAddress(shared.queries) + TileBytes(first_row, kSize);
  const auto place = [](const auto& tiles, unsigned key) {
    return ptx::SharedAddress(tiles[key / kKeys % kPages]);
  };
  const KeyRange range = tile.VisibleToAny();
  int coming = range.begin - kKeys;  // The last page whose keys are on their way.
  KeyRun run;
  const auto copy_next_keys = [&] {
    coming += kKeys;
    run = tile.KeysFrom<Stored>(coming, range.end);
    if (run.count == 0) return;
    CopyRows<Stored, kSize, kKeys, kThreads>(work, run.k, op.head_size, run.count,
                                             place(shared.keys, coming));
  };
  const auto copy_their_values = [&] {
    if (run.count == 0) return;
    CopyRows<Stored, kSize, kKeys, kThreads>(work, run.v, op.value_size, run.count,
                                             place(shared.values, coming));
  };
  copy_next_keys();
  for (int page = 1; page < kPages; ++page) {
    ptx::CommitCopies();
    copy_their_values();
    ptx::CommitCopies();
    copy_next_keys();
  }
  QueryLoader<T, kSize, kRows, kThreads>(op, tile, 0).Load(shared.queries);

  Softmax softmax(work, tile, first_row);
  typename Softmax::Sums sums = {};
  for (int key = range.begin; key < range.end; key += kKeys) {
    TurnRing<2 * kPages>();
    copy_their_values();
    typename Softmax::Scores scores;
    if (has_rows) MultiplyKeys<T, kSize, kKeys, kUsed>(queries, place(shared.keys, key), scores);

    TurnRing<2 * kPages>();
    copy_next_keys();
    if (!has_rows) continue;
    typename Softmax::Weights weights;
    softmax.Adjust(scores, key);
    softmax.Weigh(scores, key);
    softmax.Rescale(sums);
    Softmax::Round(scores, weights);
    MultiplyValues<T, kSize, kKeys, kUsed>(weights, place(shared.values, key), sums);
  }
  if (has_rows) softmax.Store(sums);
}

template <class Stored, int kSize>
__global__ void __launch_bounds__(kThreads, kSize == 64    ? 4
                                            : kSize == 128 ? 3
                                                           : 2)
    Prefill(const __grid_constant__ Work work) {
  Attend<Stored, kSize>(work);
}

// The attention of most encoders.
bool IsPlain(const Attention& op) {
  return op.layout != Layout::kPaged && op.heads == op.kv_heads && !AdjustsScores(op) &&
         op.sinks.data == nullptr && op.out.dtype == op.q.dtype && op.head_size == op.value_size &&
         (op.head_size == 32 || op.head_size == 64);
}

// For a short text, finding the operands would take as many instructions as using them. Most of
// those go once the compiler is told what IsPlain() means.
template <class T, int kUsed>
__global__ void __launch_bounds__(kThreads, kUsed == 32 ? 5 : 4)
    PrefillPlain(const __grid_constant__ Work given) {
  Work work = given;
  Attention& op = work.op;
  op.layout = op.layout == Layout::kDense ? Layout::kDense : Layout::kPacked;
  op.kv_heads = op.heads;
  op.sinks = {};
  op.q.dtype = op.out.dtype = std::is_same_v<T, Half> ? DType::kF16 : DType::kBF16;
  op.head_size = op.value_size = kUsed;
  work.group = 1;
  work.reads_tiles = work.adjusts_scores = false;
  Attend<T, 64, kUsed>(work);
}

}  // namespace

Kernel PrefillKernel(const Attention& op) {
  return ForTileShape(op, [&]<class T, int kSize>(TileShape<T, kSize>) {
    Kernel kernel = {.function = Prefill<T, kSize>,
                     .tile_rows = kRows,
                     .threads = kThreads,
                     .shared_bytes = sizeof(Shared<kSize>)};
    if constexpr (kSize == 64 && !kIsQuantized<T>) {
      if (IsPlain(op))
        kernel.function = op.head_size == 32 ? PrefillPlain<T, 32> : PrefillPlain<T, 64>;
    }
    return kernel;
  });
}

}  // namespace ballast::kernels::cuda::attention
