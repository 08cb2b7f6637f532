// Plans launches of wgmma_kernel.cuh, and those that prepare their activations.
#include <algorithm>
#include <span>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int64_t kMaxPanelTokens = 4096;  // More would not stay in L2 between blocks.
constexpr int64_t kLongRow = 4096;         // A longer one is prepared sooner in parts.

struct WgmmaPlan {
  int size;  // An index into kWgmmaTokens.
  int splits;
  int token_blocks;
  int row_blocks;  // Of all the launches that divide the GPU.
  int factor_parts;
  int64_t factors_at;  // In scratch, after the activations.
  int64_t scratch_bytes;

  int Tokens() const { return kWgmmaTokens[size]; }
  int64_t Pieces(int of_row_blocks) const { return int64_t{token_blocks} * of_row_blocks * splits; }
  int64_t Pieces() const { return Pieces(row_blocks); }
};

int64_t TokenBytes(const Products& op) {
  return ByteSize(DType::kF16, RoundUp(op.k(), kTileColumns));
}

// Of the first so many shares.
int RowBlocks(const Products& op, int shares) {
  const int rows = WgmmaBlock{}.RowTiles(op.paired()) * kTileRows;
  int64_t blocks = 0;
  for (const Linear& linear : std::span(op.linears).first(shares)) {
    blocks += CeilDiv(linear.first_row % kTileRows + linear.n, rows);
  }
  return static_cast<int>(blocks);
}

WgmmaPlan MakePlan(const Products& op, int size, int splits) {
  WgmmaPlan plan = {size, splits};
  plan.token_blocks = static_cast<int>(CeilDiv(op.m(), plan.Tokens()));
  plan.row_blocks = op.blocks_before + RowBlocks(op, op.shares()) + op.blocks_after;
  ScratchLayout layout;
  layout.Add(RoundUp(op.m(), plan.Tokens()) * TokenBytes(op));
  plan.factor_parts = op.k() > kLongRow && op.norm.weight == nullptr ? splits : 1;
  plan.factors_at = layout.Add(ByteSize(DType::kF32, op.m() * plan.factor_parts));
  plan.scratch_bytes = layout.bytes();
  return plan;
}

// In clock cycles, fitted to an H200. It only has to rank plans.
int64_t PieceCost(int64_t tokens, int64_t k, int splits) {
  // A narrow block is bound by decoding, and a wide one by the tensor cores.
  const int64_t tile = std::max(930 + 21 * tokens / 2, 19 * tokens);
  const int64_t k_tiles = CeilDiv(CeilDiv(k, kTileColumns), splits);
  const int64_t adding =
      splits > 1 ? 1300 * CeilDiv(splits - 1, kSplitsTogether) + 60 * tokens * (splits - 1) / splits
                 : 0;
  const int64_t starting_and_storing = 1500 + 16 * tokens;
  return k_tiles * tile + adding + starting_and_storing;
}

int64_t Cost(const Products& op, const WgmmaPlan& plan, const Context& context) {
  return CeilDiv(plan.Pieces(), context.multiprocessors()) *
         PieceCost(plan.Tokens(), op.k(), plan.splits);
}

// Each split takes a block of its own, and they are quick only if they all run at once.
bool SplitsCanMeet(int tokens, int64_t pieces, const Context& context) {
  return tokens <= kMostSplitTokens && pieces <= context.multiprocessors() &&
         pieces * WgmmaMailSlots(tokens) <= Context::kMailSlots;
}

int64_t MostSplits(const Products& op) {
  return std::min<int64_t>(op.paired() ? 1 : kMostMembers, CeilDiv(op.k(), kTileColumns));
}

// For an op of at most PanelTokens(), which leaves room for the first plan tried.
WgmmaPlan BestPlan(const Products& op, const Context& context) {
  WgmmaPlan best = MakePlan(op, 0, 1);
  int64_t least = Cost(op, best, context);
  for (int size = 0; size < std::ssize(kWgmmaTokens); ++size) {
    for (int splits = 1; splits <= MostSplits(op); ++splits) {
      const WgmmaPlan plan = MakePlan(op, size, splits);
      if (plan.scratch_bytes > context.scratch_allowance()) break;
      if (splits > 1 && !SplitsCanMeet(plan.Tokens(), plan.Pieces(), context)) break;
      if (const int64_t cost = Cost(op, plan, context); cost < least) {
        least = cost;
        best = plan;
      }
    }
  }
  return best;
}

// The last of several launches starts late. It makes up for that with the blocks that are left.
int OwnSplits(const Products& op, const WgmmaPlan& plan, const Context& context) {
  if (op.blocks_before == 0 || op.blocks_after > 0 || plan.factor_parts > 1) return plan.splits;
  int best = plan.splits;
  for (WgmmaPlan more = plan; ++more.splits <= MostSplits(op);) {
    const int64_t pieces = plan.Pieces(op.blocks_before) + more.Pieces(RowBlocks(op, op.shares()));
    if (!SplitsCanMeet(plan.Tokens(), pieces, context)) break;
    if (PieceCost(plan.Tokens(), op.k(), more.splits) < PieceCost(plan.Tokens(), op.k(), best))
      best = more.splits;
  }
  return best;
}

// How many tokens' activations fit in scratch at once, in whole blocks. Perhaps none.
int64_t PanelTokens(const Products& op, const Context& context) {
  const int64_t fitting =
      (context.scratch_allowance() - kAlignment) / (TokenBytes(op) + ByteSize(DType::kF32, 1));
  int64_t tokens = 0;
  for (const int block : kWgmmaTokens) {
    if (fitting >= block) tokens = fitting / block * block;
  }
  return std::min(tokens, kMaxPanelTokens);
}

// Lays out a block's shared memory, and returns its size.
int PlanStages(const TileKernels& kernels, WgmmaBlock block, const Context& context,
               WgmmaOperands& op) {
  constexpr int kSignalBytes = sizeof(WgmmaSignals);
  constexpr int kSpareBytes = 4 << 10;  // For the blocks of the next launch to wait in.
  constexpr int kStaticAlignment = 1 << 10;
  const int bytes_in_flight = (block.routed ? 72 : 54) << 10;  // Enough to keep memory busy.
  const int stage_bytes = block.WeightStageBytes(kernels.live_bytes);
  const int room = context.max_shared_bytes() - kSpareBytes - kSignalBytes -
                   RoundUp(kernels.codebook_bytes, kStaticAlignment);
  const bool crowded = 4 * block.ActivationStageBytes() + 3 * stage_bytes > room;
  op.activation_stages = crowded && !block.routed ? 3 : 4;
  op.weights_at = op.activation_stages * block.ActivationStageBytes();
  op.weight_stages = std::min((room - op.weights_at) / stage_bytes, kMaxRingStages);
  op.in_flight = std::min(CeilDiv(bytes_in_flight, stage_bytes), op.weight_stages);
  op.signals_at = op.weights_at + op.weight_stages * stage_bytes;
  // Never two blocks on one multiprocessor, while another has none.
  return std::max(op.signals_at + kSignalBytes, context.max_shared_bytes() / 2 + kSpareBytes);
}

// `size` is an index into kWgmmaTokens.
cudaError_t LaunchPieces(DType format, int size, int64_t pieces, WgmmaOperands operands,
                         Context& context) {
  const TileKernels& kernels = KernelsOf(format).tiles;
  const WgmmaBlock block = {kWgmmaTokens[size], operands.routed.present()};
  const Grid grid = {.blocks = Blocks(std::min<int64_t>(pieces, context.multiprocessors())),
                     .threads = Blocks(block.Threads()),
                     .shared_bytes = PlanStages(kernels, block, context, operands),
                     .most_shared = true};
  const auto kernel = block.routed ? kernels.wgmma_routed[size] : kernels.wgmma[size];
  return LaunchKernel(kernel, grid, context, operands);
}

cudaError_t LaunchPanel(const Products& op, Context& context, Scratch scratch) {
  WgmmaPlan plan = BestPlan(op, context);
  const int m = static_cast<int>(op.m());
  auto* factors = At<float>(scratch, plan.factors_at);
  TiledProducts products = op.Tiled();
  if (op.blocks_before == 0) {
    BALLAST_CUDA_TRY(Prepare({.x = op.x(),
                              .m = m,
                              .k = op.k(),
                              .form = ActivationForm::kSwizzled,
                              .block_tokens = plan.Tokens(),
                              .out = scratch.data,
                              .factors = factors,
                              .norm = op.norm,
                              .parts = plan.factor_parts},
                             context));
  }

  for (int i = 0; i < op.shares(); ++i) products.at[i].first_block = RowBlocks(op, i);
  const int row_blocks = RowBlocks(op, op.shares());
  // Launches that run side by side have their own parts of the mailbox.
  const int64_t pieces_before = plan.Pieces(op.blocks_before);
  plan.splits = OwnSplits(op, plan, context);
  const int64_t mail_before = plan.splits > 1 ? pieces_before : 0;
  const WgmmaOperands operands = {
      .products = products,
      .x = At<uint8_t>(scratch, 0),
      .token_factors = factors,
      .factor_pitch = plan.factor_parts > 1 ? m : 0,
      .m = m,
      .row_blocks = row_blocks,
      .token_blocks = plan.token_blocks,
      .splits = plan.splits,
      .overtakes = op.blocks_before > 0,
      .mailbox = context.mailbox() + mail_before * WgmmaMailSlots(plan.Tokens()),
      .rolls = context.counters() + mail_before};
  return LaunchPieces(op.linears.front().weight.dtype, plan.size, plan.Pieces(row_blocks), operands,
                      context);
}

}  // namespace

// Room for most matrices' slots in one group, even if they are not quite evenly used. A group that
// is part full costs little more than a smaller one would.
int WgmmaGroupSize(const RoutedProducts& op) {
  const int slots = CeilDiv(op.Slots(), op.first().matrices);
  return slots <= 8 ? 16 : slots <= 20 ? 32 : slots <= 48 ? 64 : 128;
}

cudaError_t WgmmaRouted(const RoutedProducts& op, const SortedSlots& sorted,
                        const uint8_t* activations, const float* factors, Context& context) {
  const int row_blocks =
      CeilDiv(op.RowTiles(), WgmmaBlock{sorted.group_size, true}.RowTiles(op.join.has_value()));
  const WgmmaOperands operands = {.products = op.Tiled(row_blocks),
                                  .x = activations,
                                  .token_factors = factors,
                                  .row_blocks = row_blocks * op.Shares(),
                                  .splits = 1,
                                  .routed = sorted.groups};
  const auto size = std::ranges::find(kWgmmaTokens, sorted.group_size) - kWgmmaTokens;
  return LaunchPieces(op.first().weight.dtype, static_cast<int>(size),
                      int64_t{sorted.most_groups} * operands.row_blocks, operands, context);
}

std::optional<int64_t> WgmmaScratch(const Products& op, const Context& context) {
  const int64_t tokens = PanelTokens(op, context);
  if (tokens == 0) return std::nullopt;
  int64_t bytes = 0;
  for (const int64_t m : {std::min(op.m(), tokens), op.m() % tokens}) {
    bytes = std::max(bytes, BestPlan(op.Tokens(0, m), context).scratch_bytes);
  }
  return bytes;
}

int RowBlocksOfOnePanel(const Products& op, const Context& context) {
  return op.m() <= PanelTokens(op, context) ? RowBlocks(op, op.shares()) : 0;
}

cudaError_t LaunchWgmma(const Products& op, Context& context, Scratch scratch) {
  return ForEachTokenPanel(op.m(), PanelTokens(op, context), [&](int64_t first, int64_t count) {
    return LaunchPanel(op.Tokens(first, count), context, scratch);
  });
}

}  // namespace ballast::kernels::cuda
