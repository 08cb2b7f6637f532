// A routed product of F16 or BF16 matrices, which are row-major. It multiplies in TF32, which holds
// both exactly, and gives activations F16's digits without its need for scaling.
//
// A warp takes 32 rows for one group, a *step* of 32 columns at a time. Lane (g, t) has the t-th
// eight of those, of both operands. For a small group they go straight from memory into registers,
// and a block's warps divide k, or if it is short, rows. For a large one the warps divide rows, and
// share the tokens through a ring in shared memory.
#include <algorithm>
#include <bit>

#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/routed/paths.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpRows = 32;
constexpr int kLaneRows = kWarpRows / 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStepColumns = 32;
constexpr int kRunSteps = 4;  // That a warp loads into registers at once.
constexpr int kRunColumns = kRunSteps * kStepColumns;
constexpr int kSmallGroup = kHalvesGroups[0];
constexpr int kLargeGroup = kHalvesGroups[1];

using TokenSums = float[kWarpRows + 4];  // Padded, so that lanes differ in bank.

template <class T>
struct alignas(16) Eight {
  T values[8];

  // With zeros from `end` on. Rows of other lengths than multiples of 8 are not aligned.
  static BALLAST_DEVICE Eight Load(const T* row, int64_t column, int64_t end, bool aligned) {
    Eight eight = {};
    if (aligned) {
      if (column < end) eight = *reinterpret_cast<const Eight*>(row + column);
      return eight;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < end) eight.values[i] = row[column + i];
    }
    return eight;
  }

  BALLAST_DEVICE float operator[](int i) const { return static_cast<float>(values[i]); }
};

// Of the warp's rows and 8 tokens. at[i / 2] has row g + 8i of tokens 2t and 2t + 1, at 2 (i % 2)
// and the next.
struct OctetSums {
  template <class W, class X>
  BALLAST_DEVICE void Add(const Eight<W> (&w)[kLaneRows], const Eight<X>& x) {
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
#pragma unroll
      for (int i = 0; i < kLaneRows; i += 2) {
        const uint32_t a[4] = {__float_as_uint(w[i][j]), __float_as_uint(w[i + 1][j]),
                               __float_as_uint(w[i][j + 1]), __float_as_uint(w[i + 1][j + 1])};
        ptx::MmaTf32(at[i / 2], a, ptx::RoundToTf32(x[j]), ptx::RoundToTf32(x[j + 1]));
      }
    }
  }

  BALLAST_DEVICE void Store(TokenSums* tokens) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      tokens[LaneIndex() % 4 * 2 + i % 2][LaneIndex() / 4 + i / 2 * 8] = at[i / 4][i % 4];
    }
  }

  float at[kLaneRows / 2][4] = {};
};

// Rows past the last repeat it.
template <class W>
BALLAST_DEVICE void FindRows(const RowTask& task, int64_t first_row, const W* (&rows)[kLaneRows]) {
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const int64_t row = task.first_row + min(first_row + LaneIndex() / 4 + 8 * i, task.rows - 1);
    rows[i] = static_cast<const W*>(task.weight.data) + row * task.weight.columns;
  }
}

template <class W, class X>
__global__ void __launch_bounds__(kThreads, 2)
    MultiplySmallGroups(const __grid_constant__ DotOperands op, const int k_ways) {
  __shared__ TokenSums of_warps[kWarps][kSmallGroup];
  AwaitPredecessor();
  if (!RowTask::Exists(op)) return;
  const RowTask task(op);
  const int warp = WarpIndex();
  const int k_way = warp % k_ways;
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + warp) / k_ways * kWarpRows;
  const int64_t k = first_row < task.rows ? task.weight.columns : 0;
  const W* rows[kLaneRows];
  FindRows(task, first_row, rows);
  const X* token = task.RowOfX<X>(min(LaneIndex() / 4, task.Tokens() - 1));

  OctetSums sums;
#pragma unroll 1
  for (int64_t start = k_way * kRunColumns; start < k; start += k_ways * kRunColumns) {
    const auto column = [&](int step) { return start + step * kStepColumns + LaneIndex() % 4 * 8; };
    Eight<W> w[kRunSteps][kLaneRows];
    Eight<X> x[kRunSteps];
    const auto load = [&](bool aligned) {
#pragma unroll
      for (int step = 0; step < kRunSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          w[step][i] = Eight<W>::Load(rows[i], column(step), k, aligned);
        }
      }
    };
    k % 8 == 0 ? load(true) : load(false);
#pragma unroll
    for (int step = 0; step < kRunSteps; ++step) {
      x[step] = Eight<X>::Load(token, column(step), k, /*aligned=*/true);
    }
#pragma unroll
    for (int step = 0; step < kRunSteps; ++step) sums.Add(w[step], x[step]);
  }
  sums.Store(of_warps[warp]);
  __syncthreads();

  // The warps that divided k now divide the tokens.
  const int64_t row = first_row + LaneIndex();
  if (row >= op.epilogue.n) return;
#pragma unroll 1
  for (int i = k_way; i < task.Tokens(); i += k_ways) {
    float sum = 0;
    for (int way = 0; way < k_ways; ++way) sum += of_warps[warp - k_way + way][i][LaneIndex()];
    task.Store(i, row, row < task.rows ? sum : 0);
  }
}

// One step. A thread reads back the weights that it brought itself. It brings the eight of one
// token, whose 16-byte pieces are apart so that lanes differ in bank.
template <class W, class X>
struct Stage {
  static constexpr int kPieces = sizeof(Eight<X>) / 16;

  Eight<W> w[kLaneRows][kThreads];
  uint4 x[kPieces][kThreads];
};

constexpr int kStages = 4;
constexpr int kLargeBytes = kStages * sizeof(Stage<Half, float>);
static_assert(4 * kLargeGroup == kThreads && sizeof(TokenSums[kWarps][kLargeGroup]) <= kLargeBytes);

template <class W, class X>
BALLAST_DEVICE void Bring(const W* const (&rows)[kLaneRows], const X* token, int64_t column,
                          int64_t k, Stage<W, X>& stage) {
  const bool inside = column < k;
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    Eight<W>& target = stage.w[i][threadIdx.x];
    if (k % 8 == 0) {
      ptx::CopyAsyncAhead(ptx::SharedAddress(&target), rows[i] + (inside ? column : 0), inside);
    } else {
      target = Eight<W>::Load(rows[i], column, k, /*aligned=*/false);
    }
  }
#pragma unroll
  for (int i = 0; i < Stage<W, X>::kPieces; ++i) {
    if (token == nullptr) break;
    ptx::CopyAsync(ptx::SharedAddress(&stage.x[i][threadIdx.x]),
                   reinterpret_cast<const uint4*>(token + (inside ? column : 0)) + i, inside);
  }
}

// A lane for each row. Eight tokens go together, so that their loads overlap.
BALLAST_DEVICE void StoreGroup(const DotOperands& op, int64_t row, bool has_sums,
                               const TokenSums* sums) {
  const Group group = op.routed.at[blockIdx.y];
  const Epilogue epilogue = op.epilogue.OfMatrix(group.matrix);
  const float bias = epilogue.Bias(row);
#pragma unroll 1
  for (int first = group.first; first < group.end; first += 8, sums += 8) {
    int64_t places[8];
    float others[8] = {};
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      places[i] = op.routed.slots[min(first + i, group.end - 1)] * epilogue.pitch + row;
      values[i] = (has_sums ? sums[i][LaneIndex()] : 0) + bias;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (epilogue.other != nullptr) others[i] = epilogue.other[places[i]];
    }
    epilogue.Join(others, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < group.end)
        StoreFloat(epilogue.y.data, epilogue.y.dtype, places[i], values[i]);
    }
  }
}

template <class W, class X>
__global__ void __launch_bounds__(kThreads, 2)
    MultiplyLargeGroups(const __grid_constant__ DotOperands op) {
  extern __shared__ __align__(16) uint8_t halves_shared[];
  auto* stages = reinterpret_cast<Stage<W, X>*>(halves_shared);
  AwaitPredecessor();
  if (!RowTask::Exists(op)) return;
  const RowTask task(op);
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + WarpIndex()) * kWarpRows;
  const int64_t k = task.rows > 0 ? task.weight.columns : 0;
  const int steps = static_cast<int>(CeilDiv(k, kStepColumns));
  const int tokens = task.Tokens();
  const W* rows[kLaneRows];
  FindRows(task, first_row, rows);
  const X* token = thread / 4 < tokens ? task.RowOfX<X>(thread / 4) : nullptr;

  OctetSums sums[kLargeGroup / 8];
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    ptx::AwaitCopies<kStages - 2>();
    __syncthreads();
    if (const int later = step + kStages - 1; later < steps) {
      Bring(rows, token, int64_t{later} * kStepColumns + thread % 4 * 8, k,
            stages[later % kStages]);
    }
    ptx::CommitCopies();
    if (step < 0) continue;
    const Stage<W, X>& stage = stages[step % kStages];
    Eight<W> w[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) w[i] = stage.w[i][thread];
#pragma unroll
    for (int octet = 0; octet < kLargeGroup / 8; ++octet) {
      if (octet % 2 == 0 && 8 * octet >= tokens) break;
      Eight<X> x;
#pragma unroll
      for (int i = 0; i < Stage<W, X>::kPieces; ++i) {
        reinterpret_cast<uint4*>(&x)[i] = stage.x[i][octet * kWarpSize + LaneIndex()];
      }
      sums[octet].Add(w, x);
    }
  }
  __syncthreads();

  TokenSums* own = reinterpret_cast<TokenSums*>(halves_shared) + WarpIndex() * kLargeGroup;
#pragma unroll
  for (int octet = 0; octet < kLargeGroup / 8; ++octet) sums[octet].Store(own + 8 * octet);
  __syncwarp();
  const int64_t row = first_row + LaneIndex();
  if (row < op.epilogue.n) StoreGroup(op, row, row < task.rows, own);
}

template <class W, class X>
cudaError_t LaunchGroups(const DotOperands& op, const SortedSlots& sorted, Context& context) {
  const auto blocks = [&](int k_ways) {
    return Blocks(CeilDiv(op.epilogue.n, kWarps / k_ways * kWarpRows), sorted.most_groups);
  };
  if (sorted.group_size == kLargeGroup) {
    return LaunchKernel(MultiplyLargeGroups<W, X>, {blocks(1), kThreads, kLargeBytes}, context, op);
  }
  const auto ways = std::clamp<int64_t>(op.weight.columns / kRunColumns, 1, kWarps);
  const auto k_ways = static_cast<int>(std::bit_floor(static_cast<unsigned>(ways)));
  return LaunchKernel(MultiplySmallGroups<W, X>, {blocks(k_ways), kThreads}, context, op, k_ways);
}

}  // namespace

cudaError_t HalvesRouted(const DotOperands& op, const SortedSlots& sorted, Context& context) {
  return WithFloatType(op.x.dtype, [&]<class X>(X) {
    return op.weight.dtype == DType::kF16 ? LaunchGroups<Half, X>(op, sorted, context)
                                          : LaunchGroups<BFloat16, X>(op, sorted, context);
  });
}

}  // namespace ballast::kernels::cuda
