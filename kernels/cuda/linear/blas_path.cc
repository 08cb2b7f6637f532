// Linear by cuBLASLt, in panels of tokens and rows that fit in scratch. Around each product there
// is only what its types call for:
//
//   [prepare x]  ->  [decode rows]  ->  product  ->  [finish: factors, bias, y's type]
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/blas_product.h"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int64_t kMaxPanelTokens = 16384;
constexpr int64_t kMaxPanelRows = int64_t{1} << 20;
constexpr int64_t kMaxExtent = int64_t{1} << 30;  // cuBLAS and the passes count in 32 bits.
constexpr int64_t kLeastWorkspaceBytes = int64_t{1} << 20;
constexpr int64_t kMaxWorkspaceBytes = int64_t{32} << 20;
constexpr int64_t kWorkspaceParts = 16;  // cuBLAS's workspace is for the parts of a split k.
constexpr int64_t kLeastPanel = 16;      // Smaller ones would be slower than doing without cuBLAS.

// Which steps an op needs.
struct Steps {
  explicit Steps(const Linear& op)
      : decodes(IsQuantized(op.weight.dtype)),
        type(decodes ? DType::kF16 : op.weight.dtype),
        prepares(op.x.dtype != type),
        scales_tokens(prepares && type == DType::kF16),
        terms(prepares && type == DType::kBF16 ? 2 : 1),
        adjusts(decodes || scales_tokens || terms > 1 || op.bias.data != nullptr),
        writes_y(op.y.dtype == DType::kF32 ? terms == 1 : op.y.dtype == type && !adjusts) {}

  bool decodes;
  DType type;  // Of both operands of the product.
  bool prepares;
  bool scales_tokens;
  int terms;
  bool adjusts;   // The product's sums are not yet the result.
  bool writes_y;  // The product does, rather than scratch.
};

struct BlasPlan {
  Steps steps;
  int64_t tokens = 0;  // Of a panel.
  int64_t rows = 0;
  int64_t workspace_bytes = 0;  // At the start of scratch.
  int64_t x_at = 0;
  int64_t token_factors_at = 0;
  int64_t weights_at = 0;
  int64_t row_factors_at = 0;
  int64_t sums_at = 0;
  int64_t scratch_bytes = 0;
};

// The most of `count` that fits in `bytes`, as equal panels of a round size.
int64_t PanelSize(int64_t count, int64_t most, int64_t bytes, int64_t bytes_each) {
  const int64_t fitting = bytes_each == 0 ? most : std::min(most, bytes / bytes_each);
  if (fitting >= count) return count;
  if (fitting < kLeastPanel) return 0;
  const int64_t round = fitting >= 1024 ? 256 : kLeastPanel;
  return RoundUp(CeilDiv(count, CeilDiv(count, fitting / round * round)), round);
}

std::optional<BlasPlan> MakePlan(const Linear& op, const Context& context) {
  const int64_t k = op.weight.columns;
  if (k == 0 || k > kMaxExtent || op.n > kMaxExtent) return std::nullopt;
  BlasPlan plan = {Steps(op)};
  const Steps& steps = plan.steps;
  const int64_t float_bytes = ByteSize(DType::kF32, 1);
  const int64_t x_bytes = steps.prepares ? ByteSize(steps.type, steps.terms * RowPitch(k)) : 0;
  const int64_t weight_bytes = steps.decodes ? ByteSize(steps.type, k) : 0;
  const int64_t sum_bytes = steps.writes_y ? 0 : steps.terms * float_bytes;

  // Tokens get up to half of what the workspace leaves, and rows the rest.
  const int64_t allowance = context.scratch_allowance();
  const int64_t useful = kWorkspaceParts * float_bytes * std::min(op.m, kMaxPanelTokens) * op.n;
  plan.workspace_bytes =
      std::min({allowance / 8, kMaxWorkspaceBytes, kLeastWorkspaceBytes + useful}) / kAlignment *
      kAlignment;
  int64_t room = allowance - plan.workspace_bytes - 5 * kAlignment;
  plan.tokens =
      PanelSize(op.m, kMaxPanelTokens, room / 2, x_bytes + float_bytes + kLeastPanel * sum_bytes);
  room -= plan.tokens * (x_bytes + float_bytes);
  plan.rows =
      PanelSize(op.n, kMaxPanelRows, room, weight_bytes + float_bytes + plan.tokens * sum_bytes);
  if (plan.tokens == 0 || plan.rows == 0) return std::nullopt;

  ScratchLayout layout;
  layout.Add(plan.workspace_bytes);
  plan.x_at = layout.Add(plan.tokens * x_bytes);
  plan.token_factors_at = layout.Add(plan.tokens * float_bytes);
  plan.weights_at = layout.Add(plan.rows * weight_bytes);
  plan.row_factors_at = layout.Add(plan.rows * float_bytes);
  plan.sums_at = layout.Add(plan.tokens * plan.rows * sum_bytes);
  plan.scratch_bytes = layout.bytes();
  return plan;
}

ActivationForm FormOf(DType type) {
  if (type == DType::kF16) return ActivationForm::kHalf;
  return type == DType::kBF16 ? ActivationForm::kBFloat16 : ActivationForm::kFloat;
}

cudaError_t Decode(const Matrix& matrix, int64_t first_row, const Panel& panel, Context& context) {
  const FormatKernels& kernels = KernelsOf(matrix.dtype);
  if (!IsTiled(matrix)) {
    return LaunchKernel(kernels.file.decode, {Blocks(panel.rows), kDecodeThreads}, context, matrix,
                        first_row, panel);
  }
  const TileRange range = TilesOf(matrix, first_row, panel.rows);
  const int64_t blocks =
      CeilDiv(int64_t{range.row_tiles} * range.KTiles(), kDecodeThreads / kWarpSize);
  return LaunchKernel(kernels.tiles.decode, {Blocks(blocks), kDecodeThreads}, context, range,
                      panel);
}

// Columns [first, first + plan.rows) of y, from activations that are ready.
cudaError_t MultiplyRows(const Linear& op, int64_t first, const BlasPlan& plan, Context& context,
                         Scratch scratch) {
  const Steps& steps = plan.steps;
  const int64_t k = op.weight.columns;
  const int64_t rows = std::min(plan.rows, op.n - first);
  const Panel panel = {At<Half>(scratch, plan.weights_at), At<float>(scratch, plan.row_factors_at),
                       static_cast<int>(rows)};
  if (steps.decodes) BALLAST_CUDA_TRY(Decode(op.weight, op.first_row + first, panel, context));

  const Epilogue epilogue = {Advanced(op.bias, first), Advanced(op.y, first), rows, op.n};
  const BlasProduct product = {
      .weight = steps.decodes
                    ? In{panel.values, steps.type}
                    : Advanced(In{op.weight.data, steps.type}, (op.first_row + first) * k),
      .x = steps.prepares ? In{At<void>(scratch, plan.x_at), steps.type} : op.x,
      .x_pitch = steps.prepares ? RowPitch(k) : k,
      .y = steps.writes_y ? epilogue.y : Out{At<void>(scratch, plan.sums_at), DType::kF32},
      .y_pitch = steps.writes_y ? op.n : rows,
      .m = steps.terms * op.m,
      .n = rows,
      .k = k};
  BALLAST_CUDA_TRY(Multiply(product, context, {scratch.data, plan.workspace_bytes}));

  if (steps.writes_y && !steps.adjusts) return cudaSuccess;
  return Finish(
      {.sums = static_cast<const float*>(product.y.data),
       .pitch = product.y_pitch,
       .parts = steps.terms,
       .m = static_cast<int>(op.m),
       .token_factors = steps.scales_tokens ? At<float>(scratch, plan.token_factors_at) : nullptr,
       .row_factors = steps.decodes ? panel.factors : nullptr,
       .epilogue = epilogue},
      context);
}

}  // namespace

std::optional<int64_t> BlasScratch(const Linear& op, const Context& context) {
  const std::optional<BlasPlan> plan = MakePlan(op, context);
  return plan ? std::optional(plan->scratch_bytes) : std::nullopt;
}

cudaError_t LaunchBlas(const Linear& op, Context& context, Scratch scratch) {
  const std::optional<BlasPlan> plan = MakePlan(op, context);
  if (!plan) return cudaErrorInvalidValue;
  return ForEachTokenPanel(op.m, plan->tokens, [&](int64_t first_token, int64_t count) {
    const Linear part = TokensOf(op, first_token, count);
    if (plan->steps.prepares) {
      BALLAST_CUDA_TRY(Prepare({.x = part.x,
                                .m = static_cast<int>(part.m),
                                .k = part.weight.columns,
                                .form = FormOf(plan->steps.type),
                                .out = At<void>(scratch, plan->x_at),
                                .factors = At<float>(scratch, plan->token_factors_at)},
                               context));
    }
    for (int64_t first = 0; first < part.n; first += plan->rows) {
      BALLAST_CUDA_TRY(MultiplyRows(part, first, *plan, context, scratch));
    }
    return cudaSuccess;
  });
}

}  // namespace ballast::kernels::cuda
