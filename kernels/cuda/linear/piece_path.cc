// Plans launches of mma_kernel.cuh and float_pieces.cu, each after one that prepares its
// activations, if they need it.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/piece_operands.h"
#include "kernels/cuda/linear/stored.h"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kSizes = std::size(kPieceTokens);
constexpr int kLargestBlock = kPieceTokens[kSizes - 1];
constexpr int64_t kMaxPanelTokens = 1024;

// How a product takes its activations.
struct Intake {
  explicit Intake(const Products& op)
      : dtype(op.linears.front().weight.dtype),
        tiled(IsQuantized(dtype)),
        prepares(op.x().dtype != dtype),
        terms(prepares && dtype == DType::kBF16 ? 2 : 1),
        token_bytes(ByteSize(DType::kF16, tiled ? RoundUp(op.k(), kTileColumns) : terms * op.k())) {
  }

  ActivationForm Form() const {
    if (tiled) return ActivationForm::kSwizzled;
    return dtype == DType::kF16 ? ActivationForm::kHalf : ActivationForm::kBFloat16;
  }

  DType dtype;  // Of the weights.
  bool tiled;
  bool prepares;
  int terms;
  int64_t token_bytes;
};

struct PiecePlan {
  int size;  // An index into kPieceTokens.
  int splits;
  int token_blocks;
  int row_blocks;

  int Tokens() const { return kPieceTokens[size]; }
  int64_t Pieces() const { return int64_t{token_blocks} * row_blocks * splits; }
};

int RowBlocks(const TiledProducts& products, int product) {
  return CeilDiv(products.at[product].weight.row_tiles, kPieceRowTiles >> products.paired);
}

// In nanoseconds, fitted to an H200. It only has to rank plans.
int64_t Cost(const Products& op, const Intake& intake, const PiecePlan& plan,
             const Context& context) {
  const int64_t tokens = plan.Tokens();
  // Decoding and mma.sync do not overlap. Floats wait for memory.
  const int64_t tile = intake.tiled ? 600 + 15 * tokens : 1000 + 2 * tokens * intake.terms;
  const int64_t k_tiles = CeilDiv(CeilDiv(op.k(), kTileColumns), plan.splits);
  const int64_t starting_and_storing = 1500 + 25 * tokens;
  const int64_t adding =
      plan.splits > 1 ? 1200 + 1000 * CeilDiv(plan.splits, kSplitsTogether) + 10 * tokens : 0;
  return CeilDiv(plan.Pieces(), context.multiprocessors()) *
             (k_tiles * tile + starting_and_storing) +
         adding;
}

// Each split takes a block of its own, and they are quick only if they all run at once.
bool SplitsCanMeet(const PiecePlan& plan, const Context& context) {
  return plan.Pieces() <= context.multiprocessors() &&
         plan.Pieces() * PieceMailSlots(plan.Tokens()) <= Context::kMailSlots;
}

// In scratch, prepared tokens are followed by their factors.
int64_t FactorsAt(const Intake& intake, int64_t tokens) {
  return RoundUp(tokens * intake.token_bytes, kAlignment);
}

// How many tokens a launch may take: whole blocks, and perhaps none.
int64_t PanelTokens(const Intake& intake, const Context& context) {
  if (!intake.prepares) return kMaxPanelTokens;
  const int64_t fitting =
      (context.scratch_allowance() - kAlignment) / (intake.token_bytes + ByteSize(DType::kF32, 1));
  int64_t tokens = 0;
  for (const int block : kPieceTokens) {
    if (fitting >= block) tokens = fitting / block * block;
  }
  return std::min(tokens, kMaxPanelTokens);
}

PiecePlan BestPlan(const Products& op, const Intake& intake, int row_blocks,
                   const Context& context) {
  const auto make = [&](int size, int splits) {
    return PiecePlan{size, splits, static_cast<int>(CeilDiv(op.m(), kPieceTokens[size])),
                     row_blocks};
  };
  PiecePlan best = make(0, 1);
  const int64_t most_splits = std::min<int64_t>(kMostMembers, CeilDiv(op.k(), kTileColumns));
  for (int size = 0; size < kSizes; ++size) {
    if (kPieceTokens[size] >
        std::min<int64_t>(kLargestBlock / intake.terms, PanelTokens(intake, context)))
      break;
    for (int splits = 1; splits <= most_splits; ++splits) {
      const PiecePlan plan = make(size, splits);
      if (splits > 1 && !SplitsCanMeet(plan, context)) break;
      if (Cost(op, intake, plan, context) < Cost(op, intake, best, context)) best = plan;
    }
  }
  return best;
}

// The room that a panel's prepared tokens take, in any size of block.
int64_t PaddedTokens(const Products& op, const Intake& intake, const Context& context) {
  return std::min(RoundUp(op.m(), kLargestBlock), PanelTokens(intake, context));
}

cudaError_t LaunchBlocks(DType dtype, const PiecePlan& plan, int terms, PieceOperands operands,
                         Context& context) {
  operands.row_blocks = plan.row_blocks;
  operands.token_blocks = plan.token_blocks;
  operands.splits = plan.splits;
  operands.mailbox = context.mailbox();
  operands.rolls = context.counters();
  if (IsFloat(dtype)) return LaunchFloatPieces(operands, dtype, plan.Tokens(), terms, context);
  const Grid grid = {
      .blocks = Blocks(plan.Pieces()),
      .threads = kPieceThreads,
      .shared_bytes = std::max(2 * MmaStageBytes(plan.Tokens()), PieceSumBytes(plan.Tokens()))};
  return LaunchKernel(KernelsOf(dtype).tiles.mma[plan.size], grid, context, operands);
}

cudaError_t LaunchPanel(const Products& op, const Intake& intake, Context& context,
                        Scratch scratch) {
  PieceOperands operands = {.products = op.Tiled(),
                            .x = static_cast<const uint8_t*>(op.x().data),
                            .m = static_cast<int>(op.m()),
                            .k = static_cast<int>(op.k())};
  if (op.join) {
    operands.join = op.join->function;
    if (!op.paired()) operands.other = op.join->other;
  }
  int row_blocks = 0;
  for (int i = 0; i < op.shares(); ++i) {
    operands.products.at[i].first_block = row_blocks;
    row_blocks += RowBlocks(operands.products, i);
  }
  const PiecePlan plan = BestPlan(op, intake, row_blocks, context);
  if (intake.prepares) {
    float* factors = intake.terms == 1
                         ? At<float>(scratch, FactorsAt(intake, PaddedTokens(op, intake, context)))
                         : nullptr;
    BALLAST_CUDA_TRY(Prepare({.x = op.x(),
                              .m = operands.m,
                              .k = op.k(),
                              .form = intake.Form(),
                              .block_tokens = plan.Tokens(),
                              .out = scratch.data,
                              .factors = factors,
                              .norm = op.norm},
                             context));
    operands.x = At<uint8_t>(scratch, 0);
    operands.token_factors = factors;
  }
  return LaunchBlocks(intake.dtype, plan, intake.terms, operands, context);
}

}  // namespace

// While one block takes all the tokens, it reads each weight once, as fast as memory gives it.
bool FloatsSuitPieces(const Products& op, const Context& context) {
  constexpr int64_t kMostTokens = 64;  // For more, cuBLAS is faster.
  constexpr int64_t kMostExtent = int64_t{1} << 30;
  const Intake intake(op);
  return context.has_wgmma() && (intake.dtype == DType::kF16 || intake.dtype == DType::kBF16) &&
         op.m() <= kMostTokens && op.k() > 0 && op.k() % 8 == 0 &&
         std::max(op.k(), op.linears.front().n) <= kMostExtent;
}

std::optional<int64_t> PieceScratch(const Products& op, const Context& context) {
  const Intake intake(op);
  if (!intake.prepares) return 0;
  const int64_t tokens = PaddedTokens(op, intake, context);
  if (tokens == 0) return std::nullopt;
  return FactorsAt(intake, tokens) + ByteSize(DType::kF32, tokens);
}

cudaError_t LaunchPieces(const Products& op, Context& context, Scratch scratch) {
  const Intake intake(op);
  return ForEachTokenPanel(op.m(), PanelTokens(intake, context), [&](int64_t first, int64_t count) {
    return LaunchPanel(op.Tokens(first, count), intake, context, scratch);
  });
}

cudaError_t MmaRouted(const RoutedProducts& op, const SortedSlots& sorted,
                      const uint8_t* activations, const float* factors, Context& context) {
  const auto size =
      static_cast<int>(std::ranges::find(kPieceTokens, sorted.group_size) - kPieceTokens);
  const int row_blocks = CeilDiv(op.RowTiles(), op.join ? kPieceRowTiles / 2 : kPieceRowTiles);
  const PiecePlan plan = {size, 1, sorted.most_groups, row_blocks * op.Shares()};
  return LaunchBlocks(op.first().weight.dtype, plan, 1,
                      {.products = op.Tiled(row_blocks),
                       .join = op.join.value_or(Function::kCast),
                       .x = activations,
                       .token_factors = factors,
                       .k = static_cast<int>(op.k()),
                       .routed = sorted.groups},
                      context);
}

}  // namespace ballast::kernels::cuda
