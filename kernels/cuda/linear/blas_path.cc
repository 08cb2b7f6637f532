// Linear by cuBLASLt, in panels of tokens and rows that fit in scratch. Around each product there
// is only what its types call for:
//
//   [prepare x]  ->  [decode or split rows]  ->  product  ->  [finish: factors, bias, y's type]
//
// Linears that share x prepare it once. Where all the types agree, the product adds the bias and a
// residual itself, and is the only launch.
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

// Whether F32 weights are worth splitting into terms for the tensor cores. That moves four times
// their bytes, and takes two more launches.
bool SuitsSplitting(const Products& op) {
  constexpr int64_t kLeastSide = 128;
  constexpr double kLeastProducts = 1 << 28;
  return op.x().dtype == DType::kF32 && op.m() >= kLeastSide && op.k() % 8 == 0 &&
         std::ranges::all_of(op.linears, [&](const Linear& linear) {
           return linear.weight.dtype == DType::kF32 && linear.y.dtype == DType::kF32 &&
                  linear.n >= kLeastSide &&
                  static_cast<double>(op.m() * linear.n) * static_cast<double>(op.k()) >=
                      kLeastProducts;
         });
}

// The steps before the products.
struct Steps {
  Steps(const Products& op, bool splits)
      : splits(splits),
        decodes(IsQuantized(op.linears.front().weight.dtype)),
        type(decodes  ? DType::kF16
             : splits ? DType::kBF16
                      : op.linears.front().weight.dtype),
        prepares(op.x().dtype != type),
        scales_tokens(prepares && type == DType::kF16),
        terms(prepares && !splits && type == DType::kBF16 ? 2 : 1),
        pitch(splits     ? kSplitTerms * op.k()
              : prepares ? RowPitch(op.k())
                         : op.k()) {}

  bool splits;
  bool decodes;
  DType type;  // Of both operands of the product.
  bool prepares;
  bool scales_tokens;
  int terms;      // Of x, each in rows of its own.
  int64_t pitch;  // Of x, as it is multiplied.
};

// The steps after one of them.
struct Ending {
  Ending(const Products& op, const Linear& linear, const Steps& steps)
      : y(op.join ? op.join->out : linear.y) {
    const bool scales = steps.decodes || steps.scales_tokens || steps.terms > 1;
    const bool has_type = y.dtype == DType::kF32 || y.dtype == steps.type;
    adds_bias = linear.bias.data != nullptr && linear.bias.dtype == y.dtype && has_type &&
                !scales && linear.n % 8 == 0 && op.k() % 8 == 0;
    finishes = scales || !has_type || (linear.bias.data != nullptr && !adds_bias);
    writes_y = y.dtype == DType::kF32 ? steps.terms == 1 : !finishes;
  }

  Out y;
  bool adds_bias;  // The product does.
  bool finishes;   // The product's sums are not yet the result.
  bool writes_y;   // The product does, rather than scratch.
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

std::optional<BlasPlan> MakePlan(const Products& op, const Steps& steps, const Context& context) {
  const int64_t k = op.k();
  const int64_t n = std::ranges::max(op.linears, {}, &Linear::n).n;
  if (k == 0 || steps.pitch > kMaxExtent || n > kMaxExtent) return std::nullopt;
  BlasPlan plan = {steps};
  const int64_t float_bytes = ByteSize(DType::kF32, 1);
  const int64_t x_bytes = steps.prepares ? ByteSize(steps.type, steps.terms * steps.pitch) : 0;
  const int64_t weight_bytes =
      steps.decodes || steps.splits ? ByteSize(steps.type, steps.pitch) : 0;
  const bool write_ys = std::ranges::all_of(
      op.linears, [&](const Linear& linear) { return Ending(op, linear, steps).writes_y; });
  const int64_t sum_bytes = write_ys ? 0 : steps.terms * float_bytes;

  // Tokens get up to half of what the workspace leaves, and rows the rest.
  const int64_t allowance = context.scratch_allowance();
  const int64_t useful = kWorkspaceParts * float_bytes * std::min(op.m(), kMaxPanelTokens) * n;
  plan.workspace_bytes =
      std::min({allowance / 8, kMaxWorkspaceBytes, kLeastWorkspaceBytes + useful}) / kAlignment *
      kAlignment;
  int64_t room = allowance - plan.workspace_bytes - 5 * kAlignment;
  plan.tokens =
      PanelSize(op.m(), kMaxPanelTokens, room / 2, x_bytes + float_bytes + kLeastPanel * sum_bytes);
  room -= plan.tokens * (x_bytes + float_bytes);
  plan.rows =
      PanelSize(n, kMaxPanelRows, room, weight_bytes + float_bytes + plan.tokens * sum_bytes);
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

std::optional<BlasPlan> BestPlan(const Products& op, const Context& context) {
  const auto split = SuitsSplitting(op) ? MakePlan(op, Steps(op, true), context) : std::nullopt;
  return split ? split : MakePlan(op, Steps(op, false), context);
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

// Makes rows [first, first + rows) of the weight an operand.
cudaError_t ReadyRows(const Linear& op, int64_t first, const Panel& panel, const Steps& steps,
                      Context& context, In& ready) {
  const int64_t k = op.weight.columns;
  ready = {panel.values, steps.type};
  if (steps.decodes) return Decode(op.weight, op.first_row + first, panel, context);
  const In stored = Advanced(In{op.weight.data, op.weight.dtype}, (op.first_row + first) * k);
  if (steps.splits) {
    return Split({static_cast<const float*>(stored.data), panel.rows, k, true, panel.values},
                 context);
  }
  ready = stored;
  return cudaSuccess;
}

cudaError_t ReadyTokens(const Products& op, const BlasPlan& plan, Context& context,
                        Scratch scratch) {
  void* out = At<void>(scratch, plan.x_at);
  if (plan.steps.splits) {
    return Split({static_cast<const float*>(op.x().data), op.m(), op.k(), false, out}, context);
  }
  if (!plan.steps.prepares) return cudaSuccess;
  return Prepare({.x = op.x(),
                  .m = static_cast<int>(op.m()),
                  .k = op.k(),
                  .form = FormOf(plan.steps.type),
                  .out = out,
                  .factors = At<float>(scratch, plan.token_factors_at)},
                 context);
}

// In runs of k, each of which adds to the one before.
cudaError_t MultiplyRuns(BlasProduct product, int64_t run, const Context& context,
                         Scratch workspace) {
  for (int64_t left = product.k; left > 0; left -= run) {
    product.k = std::min(left, run);
    BALLAST_CUDA_TRY(Multiply(product, context, workspace));
    product.weight = Advanced(product.weight, product.k);
    product.x = Advanced(product.x, product.k);
    product.bias = {};
    product.addend = {product.y.data, product.y.dtype};
  }
  return cudaSuccess;
}

// Columns [first, first + plan.rows) of one linear's y, from activations that are ready.
cudaError_t MultiplyRows(const Products& op, const Linear& linear, int64_t first,
                         const BlasPlan& plan, Context& context, Scratch scratch) {
  const Steps& steps = plan.steps;
  const Ending ending(op, linear, steps);
  const int64_t k = steps.splits ? steps.pitch : op.k();
  const int64_t rows = std::min(plan.rows, linear.n - first);
  const Panel panel = {At<Half>(scratch, plan.weights_at), At<float>(scratch, plan.row_factors_at),
                       static_cast<int>(rows)};
  const Epilogue epilogue = {Advanced(linear.bias, first), Advanced(ending.y, first), rows,
                             linear.n};
  BlasProduct product = {
      .weight_pitch = k,
      .x = steps.prepares ? In{At<void>(scratch, plan.x_at), steps.type} : op.x(),
      .x_pitch = steps.pitch,
      .y = ending.writes_y ? epilogue.y : Out{At<void>(scratch, plan.sums_at), DType::kF32},
      .y_pitch = ending.writes_y ? linear.n : rows,
      .m = steps.terms * op.m(),
      .n = rows,
      .k = k,
      .bias = ending.adds_bias ? epilogue.bias : In{},
      .addend = op.join ? Advanced(op.join->other, first) : In{}};
  BALLAST_CUDA_TRY(ReadyRows(linear, first, panel, steps, context, product.weight));
  BALLAST_CUDA_TRY(MultiplyRuns(product, steps.splits ? kSplitTerms * kSplitColumns : k, context,
                                {scratch.data, plan.workspace_bytes}));

  if (!ending.finishes) return cudaSuccess;
  return Finish(
      {.sums = static_cast<const float*>(product.y.data),
       .pitch = product.y_pitch,
       .parts = steps.terms,
       .m = static_cast<int>(op.m()),
       .token_factors = steps.scales_tokens ? At<float>(scratch, plan.token_factors_at) : nullptr,
       .row_factors = steps.decodes ? panel.factors : nullptr,
       .epilogue = epilogue},
      context);
}

}  // namespace

std::optional<int64_t> BlasScratch(const Products& op, const Context& context) {
  const std::optional<BlasPlan> plan = BestPlan(op, context);
  return plan ? std::optional(plan->scratch_bytes) : std::nullopt;
}

bool BlasCanJoin(const Products& op, const Context& context) {
  const std::optional<BlasPlan> plan = BestPlan(op, context);
  return plan && op.join && !op.paired() && op.join->function == Function::kAdd &&
         op.join->other.dtype == op.join->out.dtype &&
         !Ending(op, op.linears.front(), plan->steps).finishes;
}

cudaError_t LaunchBlas(const Products& op, Context& context, Scratch scratch) {
  const std::optional<BlasPlan> plan = BestPlan(op, context);
  if (!plan) return cudaErrorInvalidValue;
  return ForEachTokenPanel(op.m(), plan->tokens, [&](int64_t first_token, int64_t count) {
    const Products part = op.Tokens(first_token, count);
    BALLAST_CUDA_TRY(ReadyTokens(part, *plan, context, scratch));
    for (const Linear& linear : part.linears) {
      for (int64_t first = 0; first < linear.n; first += plan->rows) {
        BALLAST_CUDA_TRY(MultiplyRows(part, linear, first, *plan, context, scratch));
      }
    }
    return cudaSuccess;
  });
}

}  // namespace ballast::kernels::cuda
