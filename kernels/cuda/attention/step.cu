// Plans an AppendAndAttend as one launch of step_kernel.cuh, where that suits it.
#include <algorithm>
#include <bit>
#include <optional>
#include <variant>

#include "kernels/cuda/attention/step_kernel.cuh"
#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {
namespace attention::step {
namespace {

struct Plan {
  void (*kernel)(Operands);
  Grid grid;
};

template <class T, int kSize>
std::optional<Plan> PlanOf(const Operands& operands, const Context& context) {
  constexpr int kMostGridSequences = 65535;
  constexpr int kMostBlockKeys = 4096;  // Of a long sequence, lest it end long after the others.
  const Attention& op = operands.op;
  const int64_t clusters = op.sequences * op.kv_heads;
  const int64_t keys = std::min<int64_t>(op.keys, operands.window);
  const int processors = context.multiprocessors();

  // A wide block fits beside the product before it. Four narrow ones fill a multiprocessor, and
  // take turns at starting and ending.
  constexpr int kWide = kSize <= 128 ? kMostWarps : kMostWarps / 2;
  const int head_threads = (operands.rows + 2) << operands.heads.lane_bits;
  const int least_warps = CeilDiv(std::max(head_threads, kSize / 2), kWarpSize);
  const int warps = std::max(clusters <= 2 * processors ? kWide : kWide / 2, least_warps);

  const uint64_t to_fill = std::min(processors / clusters, CeilDiv(keys, warps * kKeys));
  const uint64_t needed = CeilDiv(keys, kMostBlockKeys);
  const auto blocks = static_cast<int>(
      std::min<uint64_t>(std::max(std::bit_floor(to_fill), std::bit_ceil(needed)), kMostBlocks));
  // Half of the multiprocessors can keep memory busy. Fewer are enough only for fewer keys.
  const int64_t most_keys =
      kMostBlockKeys *
      std::min<int64_t>(blocks, CeilDiv(clusters * blocks * kMostBlocks * 2, processors));
  if (op.sequences > kMostGridSequences || warps > kWide || keys > most_keys) return std::nullopt;

  const int inbox = blocks > 1 ? RoundUp(operands.rows, blocks) : 0;
  const size_t bytes =
      sizeof(Shared<kSize>) + warps * sizeof(WarpMemory<kSize>) + inbox * sizeof(Part<kSize>);
  return Plan{Step<T, kSize>,
              {.blocks = dim3(blocks, op.kv_heads, op.sequences),
               .threads = Blocks(warps * kWarpSize),
               .shared_bytes = static_cast<int>(bytes),
               .most_shared = true,
               .cluster = blocks}};
}

template <class T>
std::optional<Plan> PlanOf(const Operands& operands, const Context& context) {
  if (operands.op.head_size == 64) return PlanOf<T, 64>(operands, context);
  if (operands.op.head_size == 128) return PlanOf<T, 128>(operands, context);
  return PlanOf<T, 256>(operands, context);
}

std::optional<Operands> OperandsOf(const AppendAndAttend& fused) {
  const Attention& op = fused.attention;
  std::optional<NewHeads> heads =
      std::visit([](const auto& append) { return NewHeads::Of(append); }, fused.append);
  const bool has_queries = heads && heads->of[NewHeads::kQueries].heads > 0;
  if (!heads || (!has_queries && heads->rope.rotary_size > 0) || op.sequences == 0 ||
      op.queries != 1 || op.heads / op.kv_heads > kRows || op.mask.data != nullptr ||
      !(op.scale > 0) || !PagesAreTiles(op.cache.dtype, op.head_size, op.value_size)) {
    return std::nullopt;
  }
  if (!has_queries) heads->of[NewHeads::kQueries] = {op.q, op.heads, op.head_size};
  return Operands{.op = op,
                  .heads = *heads,
                  .rows = op.heads / op.kv_heads,
                  .window = static_cast<int>(op.window > 0 ? std::min(op.window, kMaxSequenceRows)
                                                           : kMaxSequenceRows),
                  .exponent_scale = op.soft_cap > 0 ? kLog2E : kLog2E * op.scale,
                  .scale_over_cap = op.scale / op.soft_cap};
}

// The tensor cores' kernels would round rotated queries as they read them. That may as well be done
// as they are written, in half the bytes.
AppendAndAttend WithNarrowQueries(AppendAndAttend fused) {
  Attention& op = fused.attention;
  auto* rotation = std::get_if<RotateAndAppend>(&fused.append);
  if (rotation != nullptr && rotation->queries && op.q.dtype == DType::kF32 &&
      TileSize(op.cache.dtype, op.head_size, op.value_size) > 0) {
    rotation->queries->out.dtype = op.q.dtype =
        op.cache.dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
  }
  return fused;
}

}  // namespace
}  // namespace attention::step

int64_t ScratchBytes(const AppendAndAttend& op, const Context& context) {
  return ScratchBytes(op.attention, context);
}

template <>
cudaError_t Launch(const AppendAndAttend& op, Context& context, Scratch scratch) {
  using namespace attention::step;
  auto operands = context.architecture() >= 90 ? OperandsOf(op) : std::nullopt;
  if (!operands) return LaunchMembers(WithNarrowQueries(op), context, scratch);
  const std::optional<Plan> plan = op.attention.cache.dtype == DType::kF16
                                       ? PlanOf<Half>(*operands, context)
                                       : PlanOf<BFloat16>(*operands, context);
  if (!plan) return LaunchMembers(WithNarrowQueries(op), context, scratch);
  return LaunchKernel(plan->kernel, plan->grid, context, *operands);
}

}  // namespace ballast::kernels::cuda
