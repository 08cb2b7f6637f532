// Plans the two launches of low-rank updates that have one x.
#include <algorithm>
#include <bit>
#include <span>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/products.h"
#include "kernels/cuda/low_rank/expand.cuh"
#include "kernels/cuda/low_rank/shrink.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kResidentBlocks = 3;  // Of either kernel, on a multiprocessor.
constexpr int kStagesAhead = 2;     // They cover the latency of memory. More are slower.

using Updates = std::span<const LowRank>;

AdapterTables TablesOf(Updates updates) {
  const LowRank& first = updates.front();
  AdapterTables tables = {.query_starts = first.query_starts,
                          .token_sequences = first.token_sequences,
                          .stride = first.stride,
                          .updates = static_cast<int>(updates.size()),
                          .m = static_cast<int>(first.m),
                          .sequences = static_cast<int>(first.sequences)};
  std::ranges::transform(updates, tables.adapters, &LowRank::adapters);
  return tables;
}

// A tile holds at least one run, and so does a sequence.
int64_t BlocksOfRun(Updates updates, int resident, const Context& context) {
  const LowRank& first = updates.front();
  const int64_t runs = std::max({CeilDiv(first.m, kRunRows), first.sequences, int64_t{1}});
  return std::max<int64_t>(resident * context.multiprocessors() / runs, 1);
}

bool HasLongSequences(Updates updates) {
  return updates.front().m > kRunRows * updates.front().sequences;
}

// For each run. A Linear of few tokens leaves room for one block on each multiprocessor. One of
// many leaves none, and the blocks that follow it may as well fill the device.
int64_t ShrinkBlocks(Updates updates, const Context& context) {
  return BlocksOfRun(updates, HasLongSequences(updates) ? kResidentBlocks : 1, context);
}

// Each update has blocks of its own first. The multiprocessors that the Linear leaves idle take
// several blocks each, and would be the last to finish if those were long.
int SplitsOf(Updates updates, const Context& context) {
  const int64_t useful = std::min<int64_t>(
      {ShrinkBlocks(updates, context) / std::ssize(updates),
       ByteSize(DType::kF16, updates.front().k) / kShrinkRowBytes, kMostShrinkSplits});
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(useful, 1))));
}

int64_t ShrunkBytes(Updates updates, const Context& context) {
  const int64_t rows = std::ssize(updates) * updates.front().m * SplitsOf(updates, context);
  return ByteSize(DType::kF32, rows * kMaxAdapterRank);
}

cudaError_t LaunchShrink(Updates updates, const Shrunk& shrunk, bool overtakes, Context& context) {
  const LowRank& first = updates.front();
  ShrinkOperands op = {.tables = TablesOf(updates),
                       .shrunk = shrunk,
                       .x = first.x.data,
                       .k = static_cast<int>(first.k),
                       .overtakes = overtakes,
                       .stages_ahead = HasLongSequences(updates) ? 0 : kStagesAhead};
  dim3 blocks = Blocks(op.tables.Slots(), shrunk.splits);
  blocks.z = std::clamp<int64_t>(ShrinkBlocks(updates, context) / shrunk.splits,
                                 std::ssize(updates), kMaxAdapterRank / kShrinkRanks);
  const auto kernel = first.x.dtype == DType::kF32   ? Shrink<float, DType::kF32>
                      : first.x.dtype == DType::kF16 ? Shrink<Half, DType::kF16>
                                                     : Shrink<BFloat16, DType::kBF16>;
  const Grid grid = {blocks, kShrinkThreads, sizeof(ShrinkShared), /*most_shared=*/true};
  return LaunchKernel(kernel, grid, context, op);
}

cudaError_t LaunchExpand(Updates updates, const std::optional<Elementwise>& join,
                         const Shrunk& shrunk, Context& context) {
  ExpandOperands op = {.tables = TablesOf(updates),
                       .shrunk = shrunk,
                       .joins = join.has_value(),
                       .paired = join && updates.size() == 2};
  int64_t chunks = 0;
  for (const LowRank& update : updates.last(op.paired ? 1 : updates.size())) {
    chunks += CeilDiv(update.n, kExpandChunk);
  }
  const int64_t turns = CeilDiv(chunks, BlocksOfRun(updates, kResidentBlocks, context));
  int blocks = 0;
  for (size_t i = 0; i < updates.size(); ++i) {
    const LowRank& update = updates[i];
    const auto own =
        static_cast<int>(op.paired && i > 0 ? 0 : CeilDiv(update.n, turns * kExpandChunk));
    op.updates[i] = {update.y, update.out, update.first_row, static_cast<int>(update.n),
                     blocks,   own};
    blocks += own;
  }
  if (join) {
    op.function = join->function;
    op.other = join->a.array;
    op.updates[updates.size() - 1].out = join->out;
  }
  const Grid grid = {Blocks(op.tables.Slots(), blocks), kExpandThreads, sizeof(ExpandShared),
                     /*most_shared=*/true};
  return LaunchKernel(Expand, grid, context, op);
}

cudaError_t LaunchUpdates(Updates updates, const std::optional<Elementwise>& join, bool overtakes,
                          Context& context, Scratch scratch) {
  if (scratch.bytes < ShrunkBytes(updates, context)) return cudaErrorInvalidValue;
  const auto is_empty = [](const LowRank& update) { return update.m * update.n == 0; };
  if (std::ranges::all_of(updates, is_empty)) return cudaSuccess;
  const Shrunk shrunk = {static_cast<float*>(scratch.data), SplitsOf(updates, context),
                         static_cast<int>(updates.front().m)};
  BALLAST_CUDA_TRY(LaunchShrink(updates, shrunk, overtakes, context));
  return LaunchExpand(updates, join, shrunk, context);
}

}  // namespace

int64_t ScratchBytes(const LowRank& op, const Context& context) {
  return ShrunkBytes({&op, 1}, context);
}

template <>
cudaError_t Launch(const LowRank& op, Context& context, Scratch scratch) {
  return LaunchUpdates({&op, 1}, std::nullopt, /*overtakes=*/false, context, scratch);
}

// The Linears and the first kernel of the updates run at once, so each has scratch of its own.
int64_t ScratchBytes(const AdaptedLinears& op, const Context& context) {
  return ShrunkBytes(op.updates, context) + ScratchBytes(op.base, context);
}

template <>
cudaError_t Launch(const AdaptedLinears& op, Context& context, Scratch scratch) {
  static_assert(kMaxUpdates == AdaptedLinears::kMostUpdates);
  const int64_t own = ShrunkBytes(op.updates, context);
  if (scratch.bytes < own) return cudaErrorInvalidValue;
  const Scratch rest = {static_cast<uint8_t*>(scratch.data) + own, scratch.bytes - own};
  BALLAST_CUDA_TRY(Launch(op.base, context, rest));
  // The paths that multiply tiles start their successor only once they have x.
  const bool overtakes = MultipliesTiles(op.base.linears.back(), context);
  return LaunchUpdates(op.updates, op.join, overtakes, context, scratch);
}

}  // namespace ballast::kernels::cuda
