// Plans an Attention op as one or two launches.
#include <algorithm>
#include <array>
#include <limits>

#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/split.cuh"
#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {
namespace attention {
namespace {

constexpr int kMostDecodeRows = 64;
constexpr int64_t kFewKeys = 2 * kPageTokens;
constexpr int kMostSplits = 32;
constexpr int kBlocksToFillMultiprocessor = 2;

// A kernel, and the sequences that it takes, by their number of queries.
struct Share {
  Kernel kernel;
  int64_t least_queries = 1;
  int64_t most_queries = 0;
};

// Hopper's kernel has a multiprocessor to itself, so nothing hides its start. It needs enough keys
// to repay that.
bool SuitsHopper(const Attention& op, int size, const Context& context) {
  const int64_t least_keys = size == 64 ? 512 : 128;
  return context.has_wgmma() && size > 0 && !AdjustsScores(op) && op.keys > least_keys;
}

// A batch may mix decoding sequences with prefills, and then each kind gets its own kernel.
std::array<Share, 2> ChooseKernels(const Attention& op, const Context& context) {
  const int size = TileSize(KeyType(op), op.head_size, op.value_size);
  const Kernel decode = size > 0 ? DecodeKernel(op) : GeneralKernel(op);
  const std::optional<Kernel> prefill = size > 0 ? PrefillKernel(op) : FloatPrefillKernel(op);
  const int few = std::max(1, kMostDecodeRows / (op.heads / op.kv_heads));
  // As in an encoder, whose short texts have few keys too.
  const bool none_decodes =
      op.layout != Layout::kPaged && op.queries > 1 && op.keys <= std::max(op.queries, kFewKeys);
  if (!prefill || (op.queries <= few && !none_decodes)) return {Share{decode, 1, op.queries}};

  const bool hopper = op.queries > few && SuitsHopper(op, size, context);
  const Kernel longer = hopper ? HopperPrefillKernel(op) : *prefill;
  if (op.layout == Layout::kDense || op.sequences == 1 || (none_decodes && !hopper))
    return {Share{longer, 1, op.queries}};
  return {Share{longer, few + 1, op.queries}, Share{none_decodes ? *prefill : decode, 1, few}};
}

int64_t BytesPerSplit(const Work& work, const Splitting& splitting) {
  return work.Blocks() * splitting.block_records * int64_t{sizeof(SplitRecord)};
}

int64_t ScratchBytes(const Work& work) {
  return work.splitting.most > 1 ? work.splitting.most * BytesPerSplit(work, work.splitting) : 0;
}

Splitting PlanSplitting(const Work& work, const Context& context) {
  const Attention& op = work.op;
  Splitting splitting;
  if (work.Blocks() > Context::kCounters) return splitting;
  splitting.block_records = std::min(work.most_queries * work.group, kSplitTileRows) *
                            CeilDiv(op.value_size, SplitRecord::kColumns);
  // Beside a prefill, most sequences have one query and so one tile.
  const int64_t busy_blocks =
      work.most_queries < op.queries ? op.sequences * op.kv_heads : work.Blocks();
  splitting.to_fill_device =
      static_cast<int>(kBlocksToFillMultiprocessor * context.multiprocessors() / busy_blocks);
  const int64_t affordable = context.scratch_allowance() / BytesPerSplit(work, splitting);
  splitting.most = static_cast<int>(std::min<int64_t>(affordable, kMostSplits));
  splitting.most = CountSplits(splitting, static_cast<int>(op.keys));
  return splitting;
}

Work PlanWork(const Attention& op, const Share& share, const Context& context) {
  Work work = {.op = op,
               .least_queries = static_cast<int>(share.least_queries),
               .most_queries = static_cast<int>(share.most_queries),
               .group = op.heads / op.kv_heads,
               .reads_tiles = op.layout == Layout::kPaged &&
                              PagesAreTiles(op.cache.dtype, op.head_size, op.value_size),
               .adjusts_scores = AdjustsScores(op)};
  work.exponent_scale = work.adjusts_scores ? kLog2E : kLog2E * op.scale;

  const int rows = share.kernel.tile_rows;
  work.tiles_per_sequence = CeilDiv(work.most_queries * work.group, rows);
  work.tiles = op.sequences * work.tiles_per_sequence;
  const int64_t ragged_tiles = FirstTileSlot(op.sequences, op.tokens, work.group, rows);
  if (op.layout != Layout::kDense && ragged_tiles < work.tiles) {
    work.tiles = ragged_tiles;
    work.tiles_per_sequence = 0;
  }
  if (share.kernel.splits_keys) work.splitting = PlanSplitting(work, context);
  return work;
}

// Calls `visit(kernel, work)` for each launch of the op, until one fails.
template <class Visit>
cudaError_t ForEachLaunch(const Attention& op, const Context& context, Visit visit) {
  if (op.sequences == 0 || op.queries == 0 || op.heads == 0 || op.value_size == 0) {
    return cudaSuccess;
  }
  for (const Share& share : ChooseKernels(op, context)) {
    if (share.kernel.function == nullptr) continue;
    const Work work = PlanWork(op, share, context);
    if (work.Blocks() > std::numeric_limits<int>::max()) return cudaErrorInvalidValue;
    BALLAST_CUDA_TRY(visit(share.kernel, work));
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace attention

int64_t ScratchBytes(const Attention& op, const Context& context) {
  using namespace attention;
  int64_t bytes = 0;
  ForEachLaunch(op, context, [&](const Kernel&, const Work& work) {
    bytes = std::max(bytes, ScratchBytes(work));
    return cudaSuccess;
  });
  return bytes;
}

template <>
cudaError_t Launch(const Attention& op, Context& context, Scratch scratch) {
  using namespace attention;
  return ForEachLaunch(op, context, [&](const Kernel& kernel, Work work) {
    if (ScratchBytes(work) > scratch.bytes) return cudaErrorInvalidValue;
    Splitting& splitting = work.splitting;
    splitting.records = static_cast<SplitRecord*>(scratch.data);
    splitting.counters = context.counters();
    const Grid grid = {.blocks = Blocks(BlocksOfPart(work.Blocks(), op.part), splitting.most),
                       .threads = Blocks(kernel.threads),
                       .shared_bytes = kernel.shared_bytes,
                       .most_shared = kernel.most_shared};
    return LaunchKernel(kernel.function, grid, context, work);
  });
}

}  // namespace ballast::kernels::cuda
