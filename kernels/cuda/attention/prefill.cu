// Attention for many queries by mma.sync, on any architecture and with any mask.
//
// A block's four warps take 16 rows each through the keys, a page at a time. The page's values
// arrive while its keys are multiplied, and the next page's keys while its values are.
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = kWarps * kWarpRows;
constexpr int kKeys = kPageTokens;

template <int kSize>
struct Shared {
  uint8_t queries[TileBytes(kRows, kSize)];
  uint8_t keys[TileBytes(kKeys, kSize)];
  uint8_t values[TileBytes(kKeys, kSize)];
};

// Afterwards the last copy has landed, and every warp is done with the other buffer.
BALLAST_DEVICE void SwapBuffers() {
  ptx::CommitCopies();
  ptx::AwaitCopies<0>();
  __syncthreads();
}

template <class Stored, int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 128 ? 3 : 2)
    Prefill(const __grid_constant__ Work work) {
  using T = Multiplied<Stored>;
  using Softmax = OnlineSoftmax<T, kSize, kKeys>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Attention& op = work.op;
  const RowTile tile(work, kRows);
  AwaitPredecessor();
  if (tile.rows() == 0) return;

  const int first_row = threadIdx.x / kWarpSize * kWarpRows;
  const uint32_t queries = ptx::SharedAddress(shared.queries) + TileBytes(first_row, kSize);
  const uint32_t keys = ptx::SharedAddress(shared.keys);
  const uint32_t values = ptx::SharedAddress(shared.values);
  const KeyRange range = tile.VisibleToAny();
  KeyRun run = tile.KeysFrom<Stored>(range.begin, range.end);
  if (run.count > 0)
    CopyRows<Stored, kSize, kKeys, kThreads>(work, run.k, op.head_size, run.count, keys);
  QueryLoader<T, kSize, kRows, kThreads>(op, tile, 0).Load(shared.queries);

  Softmax softmax(work, tile, first_row);
  typename Softmax::Sums sums = {};
  for (int key = range.begin; key < range.end; key += kKeys) {
    SwapBuffers();
    CopyRows<Stored, kSize, kKeys, kThreads>(work, run.v, op.value_size, run.count, values);
    run = tile.KeysFrom<Stored>(key + kKeys, range.end);
    typename Softmax::Scores scores;
    MultiplyKeys<T, kSize, kKeys>(queries, keys, scores);

    SwapBuffers();
    if (run.count > 0)
      CopyRows<Stored, kSize, kKeys, kThreads>(work, run.k, op.head_size, run.count, keys);
    typename Softmax::Weights weights;
    softmax.Adjust(scores, key);
    softmax.Weigh(scores, key);
    softmax.Rescale(sums);
    Softmax::Round(scores, weights);
    MultiplyValues<T, kSize, kKeys>(weights, values, sums);
  }
  softmax.Store(sums);
}

}  // namespace

Kernel PrefillKernel(const Attention& op) {
  return ForTileShape(op, []<class T, int kSize>(TileShape<T, kSize>) {
    return Kernel{.function = Prefill<T, kSize>,
                  .tile_rows = kRows,
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<kSize>)};
  });
}

}  // namespace ballast::kernels::cuda::attention
