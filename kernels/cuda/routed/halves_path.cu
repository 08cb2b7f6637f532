// A routed product of F16 or BF16 matrices, which are row-major. Activations need no scaling: they
// are TF32 for F16 weights, and two BF16 terms for BF16 ones.
//
// A warp takes 32 rows for one group, a *step* of 32 columns at a time. Lane (g, t) has the t-th
// eight of those, of both operands. For a small group they go straight from memory into registers,
// and a block's warps divide k, or if it is short, rows. For a large one the warps divide rows, and
// share the tokens through a ring in shared memory.
#include <algorithm>
#include <bit>
#include <type_traits>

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

// As words, which the compiler would otherwise take apart and put together again.
template <class T>
struct Eight {
  static constexpr int kPieces = sizeof(T) / 2;

  // With zeros from `end` on, which is a multiple of 8.
  static BALLAST_DEVICE Eight Load(const T* row, int column, int end) {
    __builtin_assume(__isGlobal(row));
    Eight eight = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (column < end) eight.pieces[i] = reinterpret_cast<const uint4*>(row + column)[i];
    }
    return eight;
  }

  // For a row of 16-bit values that has another length, and so is not aligned.
  static BALLAST_DEVICE Eight LoadOneByOne(const T* row, int column, int end) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < end) words[i / 2] |= uint32_t{row[column + i].bits} << i % 2 * 16;
    }
    return {{{words[0], words[1], words[2], words[3]}}};
  }

  BALLAST_DEVICE float operator[](int i) const {
    const auto* words = reinterpret_cast<const uint32_t*>(pieces);
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, Half>) {
      return OfRow(__half22float2(AsHalves(words[i / 2])), i % 2);
    } else {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
    }
  }

  uint4 pieces[kPieces];
};

// Eight activations, in the form that weights of W are multiplied by.
template <class W>
struct Operand {
  template <class X>
  static BALLAST_DEVICE Operand Of(const Eight<X>& x) {
    Operand operand;
    auto* words = reinterpret_cast<uint32_t*>(operand.pieces);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<W, Half>) {
        words[i] = ptx::RoundToTf32(x[i]);
        words[4 + i] = ptx::RoundToTf32(x[4 + i]);
      } else {
        words[i] = ptx::RoundPair<BFloat16>(x[2 * i], x[2 * i + 1]);
        words[4 + i] =
            ptx::RoundPair<BFloat16>(x[2 * i] - __uint_as_float(words[i] << 16),
                                     x[2 * i + 1] - __uint_as_float(words[i] & 0xffff0000));
      }
    }
    return operand;
  }

  uint4 pieces[2];
};

// Of the warp's rows and 8 tokens. at[i / 2] has row g + 8i of tokens 2t and 2t + 1, at 2 (i % 2)
// and the next.
struct OctetSums {
  template <class W>
  BALLAST_DEVICE void Add(const Eight<W> (&w)[kLaneRows], const Operand<W>& x) {
    const auto* b = reinterpret_cast<const uint32_t*>(x.pieces);
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const auto word = [&](int row, int column) {
        return std::is_same_v<W, Half>
                   ? __float_as_uint(w[row][column])
                   : reinterpret_cast<const uint32_t*>(w[row].pieces)[column % 4];
      };
#pragma unroll
      for (int i = 0; i < kLaneRows; i += 2) {
        const uint32_t a[4] = {word(i, j), word(i + 1, j), word(i, j + 1), word(i + 1, j + 1)};
        if constexpr (std::is_same_v<W, Half>) {
          ptx::MmaTf32(at[i / 2], a, b[j], b[j + 1]);
        } else {
          ptx::Mma<BFloat16>(at[i / 2], a, b[j], b[j + 1]);
        }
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

// A warp's rows. Those past the matrix's last repeat it.
template <class W>
struct WarpRows {
  BALLAST_DEVICE WarpRows(const RowTask& task, int64_t first_row)
      : last(static_cast<int>(min(task.rows - 1 - first_row, int64_t{kWarpRows}))),
        k(static_cast<int>(task.weight.columns)),
        first(static_cast<const W*>(task.weight.data) + (task.first_row + first_row) * k) {}

  BALLAST_DEVICE const W* operator[](int row) const { return first + int64_t{min(row, last)} * k; }

  int last;  // Negative if the warp has none.
  int k;
  const W* first;
};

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
  const WarpRows<W> rows(task, first_row);
  const int g = LaneIndex() / 4;
  const int k = rows.last >= 0 ? rows.k : 0;
  const X* token = task.RowOfX<X>(min(g, task.Tokens() - 1));

  OctetSums sums;
  const auto add_runs = [&]<int kSteps>(auto load) {
#pragma unroll 1
    for (int start = k_way * kSteps * kStepColumns; start < k;
         start += k_ways * kSteps * kStepColumns) {
      Eight<W> w[kSteps][kLaneRows];
      Eight<X> x[kSteps];
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int column = start + step * kStepColumns + LaneIndex() % 4 * 8;
          w[step][i] = load(rows[g + 8 * i], column);
          if (i == 0) x[step] = Eight<X>::Load(token, column, k);
        }
      }
      __syncwarp();  // Or the compiler saves registers by loading each step only when it is needed.
#pragma unroll
      for (int step = 0; step < kSteps; ++step) sums.Add(w[step], Operand<W>::Of(x[step]));
    }
  };
  if (k % 8 == 0) {
    add_runs.template operator()<kRunSteps>(
        [&](const W* row, int column) { return Eight<W>::Load(row, column, k); });
  } else {
    add_runs.template operator()<1>(
        [&](const W* row, int column) { return Eight<W>::LoadOneByOne(row, column, k); });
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

// One step, with a place for each thread's operands. The 16-byte pieces of x are apart, and steps
// are padded, so that lanes differ in bank.
template <class W>
struct Step {
  // Turns the X that this thread brought into an operand, once for all the warps.
  template <class X>
  BALLAST_DEVICE void Convert() {
    Eight<X> brought;
#pragma unroll
    for (int i = 0; i < Eight<X>::kPieces; ++i) brought.pieces[i] = x[i][threadIdx.x];
    const auto operand = Operand<W>::Of(brought);
#pragma unroll
    for (int i = 0; i < 2; ++i) x[i][threadIdx.x] = operand.pieces[i];
  }

  Eight<W> w[kLaneRows][kThreads];
  uint4 x[2][kThreads];
  uint4 padding[4];
};

// Two steps travel together, so that a row's part is a whole line. The ring holds two such stages.
constexpr int kStageColumns = 2 * kStepColumns;
constexpr int kLargeBytes = 4 * sizeof(Step<Half>);
static_assert(4 * kLargeGroup == kThreads && sizeof(TokenSums[kWarps][kLargeGroup]) <= kLargeBytes);

// A warp brings its own rows, and four lanes bring a token, which may be null.
template <class W, class X>
BALLAST_DEVICE void Bring(const WarpRows<W>& rows, const X* token, int start, Step<W>* steps) {
  const int lane = LaneIndex();
  const int column = start + lane % 8 * 8;
  const auto row = [&](int i) { return rows[4 * i + lane / 8]; };
  Eight<W>* first = &steps[lane % 8 / 4].w[0][threadIdx.x - lane + lane / 8 * 4 + lane % 4];
  const auto target = [&](int i) { return first + i / 2 * kThreads + i % 2 * 16; };
  if (rows.last >= 0 && rows.k % 8 == 0) {
#pragma unroll 2
    for (int i = 0; i < kWarpRows / 4; ++i) {
      ptx::CopyAsyncAhead(ptx::SharedAddress(target(i)), row(i) + min(column, rows.k - 8),
                          column < rows.k);
    }
  } else if (rows.last >= 0) {
#pragma unroll 1
    for (int i = 0; i < kWarpRows / 4; ++i)
      *target(i) = Eight<W>::LoadOneByOne(row(i), column, rows.k);
  }
#pragma unroll
  for (int i = 0; i < 2 * Eight<X>::kPieces && token != nullptr; ++i) {
    const int own = start + i % 2 * kStepColumns + lane % 4 * 8;
    ptx::CopyAsync(ptx::SharedAddress(&steps[i % 2].x[i / 2][threadIdx.x]),
                   reinterpret_cast<const uint4*>(token + (own < rows.k ? own : 0)) + i / 2,
                   own < rows.k);
  }
  ptx::CommitCopies();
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
  auto* ring = reinterpret_cast<Step<W>*>(halves_shared);
  AwaitPredecessor();
  if (!RowTask::Exists(op)) return;
  const RowTask task(op);
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + WarpIndex()) * kWarpRows;
  const WarpRows<W> rows(task, first_row);
  const int tokens = task.Tokens();
  const X* token = thread / 4 < tokens ? task.RowOfX<X>(thread / 4) : nullptr;

  OctetSums sums[kLargeGroup / 8];
  if (rows.k > 0) Bring(rows, token, 0, ring);
#pragma unroll 1
  for (int at = 0; at * kStepColumns < rows.k; ++at) {
    if (at % 2 == 0) {
      ptx::AwaitCopies<0>();
#pragma unroll
      for (int i = 0; i < 2 && token != nullptr; ++i) ring[at % 4 + i].template Convert<X>();
      __syncthreads();
      const int next = at * kStepColumns + kStageColumns;
      if (next < rows.k) Bring(rows, token, next, ring + (at + 2) % 4);
    }
    const Step<W>& step = ring[at % 4];
    Eight<W> w[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) w[i] = step.w[i][thread];
#pragma unroll
    for (int octet = 0; octet < kLargeGroup / 8; ++octet) {
      if (octet % 2 == 0 && 8 * octet >= tokens) break;
      const int place = octet * kWarpSize + LaneIndex();
      sums[octet].Add(w, Operand<W>{{step.x[0][place], step.x[1][place]}});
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
