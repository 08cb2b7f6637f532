// A router for a few tokens in one launch, since each of its three steps takes less time than a
// launch does. A block normalizes one token for itself, and posts its scores for four experts. The
// token's last block to start collects them all and picks: it waits only for blocks that are
// running.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/float_run.cuh"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/rms.cuh"
#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/ops/pick.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kBlockExperts = 4;  // A slot of the mailbox.
constexpr int kHeldRuns = 4;      // Of each row, by a thread, before the token exists.

struct RouterOperands {
  Linear scores;  // Its x is F32, and with a norm, is the norm's.
  RmsNorm norm;   // Optional.
  float* normalized;
  TopKAndSoftmax choice;
  MailSlot* mailbox;
  uint32_t* starts;  // A counter for each token.
};

// A thread's columns of the block's rows.
template <class W>
class RouterRows {
 public:
  BALLAST_DEVICE explicit RouterRows(const Linear& op)
      : op_(op), runs_(static_cast<int>(op.weight.columns / kRun)) {
    Load(static_cast<int>(threadIdx.x));
  }

  BALLAST_DEVICE void Multiply(const FloatRun<float>* x, float (&sums)[kBlockExperts]) {
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x); first < runs_;) {
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) {
        const int run = first + i * kRmsThreads;
        const FloatRun<float> inputs = run < runs_ ? x[run] : FloatRun<float>{};
#pragma unroll
        for (int row = 0; row < kBlockExperts; ++row) sums[row] += held_[row][i].Dot(inputs);
      }
      first += kHeldRuns * kRmsThreads;
      if (first < runs_) Load(first);
    }
  }

 private:
  BALLAST_DEVICE void Load(int first) {
#pragma unroll
    for (int i = 0; i < kBlockExperts; ++i) {
      const int64_t expert = min(int64_t{blockIdx.x} * kBlockExperts + i, op_.n - 1);
      const auto* row =
          static_cast<const FloatRun<W>*>(op_.weight.data) + (op_.first_row + expert) * runs_;
#pragma unroll
      for (int j = 0; j < kHeldRuns; ++j) {
        const int run = first + j * kRmsThreads;
        held_[i][j] = run < runs_ ? row[run] : FloatRun<W>{};
      }
    }
  }

  const Linear& op_;
  int runs_;
  FloatRun<W> held_[kBlockExperts][kHeldRuns];
};

// By one warp.
template <int kPerLane>
BALLAST_DEVICE void CollectAndPick(const TopKAndSoftmax& choice, MailSlot* slots) {
  constexpr int kSlots = kPerLane / kBlockExperts;
  const int lane = static_cast<int>(threadIdx.x);
  float4 fours[kSlots];
  Collect(fours, (static_cast<int>(gridDim.x) - lane + kWarpSize - 1) / kWarpSize,
          [&](int i) { return slots + i * kWarpSize + lane; });
  __syncwarp();
  LaneValues<kPerLane> scores;
  memcpy(scores.values, fours, sizeof(fours));
  Unrolled<kPerLane>([&](int i) {
    scores.columns[i] = (i / kBlockExperts * kWarpSize + lane) * kBlockExperts + i % kBlockExperts;
  });
  scores.Choose(choice, blockIdx.y);
}

template <class W, int kPerLane>
__global__ void __launch_bounds__(kRmsThreads, 2)
    RouteTokens(const __grid_constant__ RouterOperands op) {
  extern __shared__ __align__(16) float router_shared[];
  __shared__ RmsScratch scratch;
  __shared__ float of_warps[kBlockExperts][kRmsWarps];
  const int thread = static_cast<int>(threadIdx.x);
  const int k = static_cast<int>(op.scores.weight.columns);
  if (op.norm.weight != nullptr) Prefetch(op.norm, k);
  RouterRows<W> rows(op.scores);
  AwaitPredecessor();

  const uint32_t started = thread == 0 ? atomicInc(op.starts + blockIdx.y, gridDim.x - 1) : 0;
  const int64_t expert = blockIdx.x * kBlockExperts + thread;
  float score =
      thread < kBlockExperts && expert < op.scores.n ? LoadOr(op.scores.bias, expert, 0) : 0;
  const float* x = static_cast<const float*>(op.scores.x.data) + int64_t{blockIdx.y} * k;
  if (op.norm.weight != nullptr) {
    NormalizeInto(router_shared, op.norm, x, k, scratch);  // A thread reads back only its own.
    x = router_shared;
  }
  const auto* runs = reinterpret_cast<const FloatRun<float>*>(x);
  float sums[kBlockExperts] = {};
  rows.Multiply(runs, sums);
#pragma unroll
  for (int i = 0; i < kBlockExperts; ++i) {
    const float sum = WarpSum(sums[i]);
    if (thread % kWarpSize == 0) of_warps[i][thread / kWarpSize] = sum;
  }
  __syncthreads();

  if (thread >= kWarpSize) {
    if (op.norm.weight == nullptr || blockIdx.x != 0) return;
    auto* out = reinterpret_cast<FloatRun<float>*>(op.normalized + int64_t{blockIdx.y} * k);
    for (int i = thread - kWarpSize; i < k / kRun; i += kRmsThreads - kWarpSize) out[i] = runs[i];
    return;
  }
#pragma unroll
  for (const float part : of_warps[thread % kBlockExperts]) score += part;
  const auto of_lane = [&](int lane) { return __shfl_sync(kAllLanes, score, lane); };
  const float4 four = {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
  MailSlot* slots = op.mailbox + blockIdx.y * gridDim.x;
  if (thread == 0) Post(slots + blockIdx.x, four);
  if (__shfl_sync(kAllLanes, started, 0) == gridDim.x - 1) {
    CollectAndPick<kPerLane>(op.choice, slots);
  }
}

// Every block reads its own copy of a token, so they must be few enough to run at once.
bool IsOneLaunch(const Router& op, const Context& context) {
  const Linear& scores = op.scores;
  return IsFloat(scores.weight.dtype) && scores.x.dtype == DType::kF32 &&
         scores.weight.columns % kRun == 0 && scores.weight.columns <= 1 << 16 &&
         IsShort(op.choice.top) &&
         scores.m * CeilDiv(scores.n, kBlockExperts) <= 2 * context.multiprocessors();
}

bool BlocksCanApply(const Normalize& norm) {
  return norm.norm == Norm::kRms && norm.x.dtype == DType::kF32 && norm.weight.data != nullptr &&
         norm.weight.dtype == DType::kF32 && norm.bias.data == nullptr &&
         norm.columns <= kStreamNormValues;
}

}  // namespace

int64_t ScratchBytes(const Router& op, const Context& context) {
  if (IsOneLaunch(op, context)) return 0;
  return std::max(ScratchBytes(op.scores, context), ScratchBytes(op.choice, context));
}

template <>
cudaError_t Launch(const Router& op, Context& context, Scratch scratch) {
  if (!IsOneLaunch(op, context)) return LaunchMembers(op, context, scratch);
  const bool normalizes = op.norm && BlocksCanApply(*op.norm);
  if (op.norm && !normalizes) BALLAST_CUDA_TRY(Launch(*op.norm, context, scratch));

  RouterOperands operands = {.scores = op.scores,
                             .choice = op.choice,
                             .mailbox = context.mailbox(),
                             .starts = context.counters()};
  Grid grid = {.blocks = Blocks(CeilDiv(op.scores.n, kBlockExperts), op.scores.m),
               .threads = kRmsThreads,
               .most_shared = true};
  if (normalizes) {
    operands.scores.x = op.norm->x;
    operands.norm = {static_cast<const float*>(op.norm->weight.data), op.norm->epsilon};
    operands.normalized = static_cast<float*>(op.norm->out.data);
    grid.shared_bytes = static_cast<int>(ByteSize(DType::kF32, op.norm->columns));
  }
  const auto kernel = WithFloatType(op.scores.weight.dtype, [&]<class W>(W) {
    return op.scores.n <= kFewPerLane * kWarpSize ? RouteTokens<W, kFewPerLane>
                                                  : RouteTokens<W, kMostPerLane>;
  });
  return LaunchKernel(kernel, grid, context, operands);
}

}  // namespace ballast::kernels::cuda
