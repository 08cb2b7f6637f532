// Reduce and CumulativeSum. A block's x runs along the inner axis, its y along the axis that is
// summed and its z along the outer, so that neighbouring threads read neighbouring values whatever
// the shape. Floats are added in float64, a few at a time.
#include <algorithm>
#include <bit>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/reduce_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 4;
constexpr int kTogether = 4;  // Loads that a thread has in flight.
constexpr int kScanTerms = 8;

// Where a thread stands. One past an edge reads as the one at the edge does, and stores nothing.
struct Place {
  int64_t outer;
  int64_t column;
  bool inside;
};

struct Layout {
  int64_t outer, length, columns;
  dim3 threads;
  unsigned strips;  // Of the columns.

  // A thread takes about `terms` terms, or more if the block has no more threads.
  Layout(int64_t outer, int64_t length, int64_t columns, int terms)
      : outer(outer), length(length), columns(columns) {
    const auto cover = [](int64_t count, int64_t most) {
      return std::bit_ceil<uint32_t>(std::min(count, most));
    };
    threads.x = cover(columns, kWarpSize);
    threads.y = cover(CeilDiv(length, terms), kThreads / threads.x);
    threads.x = cover(columns, kThreads / threads.y);
    threads.z = cover(kThreads / (threads.x * threads.y), 64);
    strips = CeilDiv(columns, threads.x);
  }

  int64_t Blocks() const { return CeilDiv(outer, threads.z) * strips; }

  BALLAST_DEVICE Place Own() const {
    const int64_t row = int64_t{blockIdx.x / strips} * blockDim.z + threadIdx.z;
    const int64_t column = int64_t{blockIdx.x % strips} * blockDim.x + threadIdx.x;
    return {min(row, outer - 1), min(column, columns - 1), row < outer && column < columns};
  }
};

BALLAST_DEVICE int ThreadInBlock() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// A column is `width` neighbouring values of the inner axis. With no inner axis, they are of the
// reduced one, and are folded together. Each of `splits` blocks takes some of the length.
struct ReducePlan {
  Reduce op;
  Layout layout;
  int width;
  bool folds;
  int splits;
  void* partials;  // [outputs, splits], if there is more than one split.

  BALLAST_HOST_DEVICE int64_t Outputs() const { return op.outer * op.inner; }
  int64_t ScratchBytes() const { return splits > 1 ? Outputs() * splits * sizeof(double) : 0; }
};

ReducePlan MakePlan(const Reduce& op, const Context& context) {
  constexpr int kTerms = 2 * kTogether;
  const bool folds = IsFloat(op.x.dtype) && op.inner == 1 && op.length % kVector == 0;
  const int width = folds || (IsFloat(op.x.dtype) && op.inner % kVector == 0) ? kVector : 1;
  const Layout layout(op.outer, folds ? op.length / width : op.length, folds ? 1 : op.inner / width,
                      kTerms);
  const int64_t splits = std::min(
      {8 * context.multiprocessors() / layout.Blocks(), layout.length / (layout.threads.y * kTerms),
       context.scratch_allowance() / ByteSize(DType::kF64, op.outer * op.inner)});
  return {op, layout, width, folds, static_cast<int>(std::max<int64_t>(splits, 1))};
}

// Combines this thread's terms into `totals`.
template <Reduction kReduction, int kWidth>
BALLAST_DEVICE void AddTerms(const ReducePlan& plan, int64_t first, int64_t stride, int64_t count,
                             double (&totals)[kWidth]) {
  const Reducer<float> narrow{kReduction};
  WithConstantDType(plan.op.x.dtype, [&](DType dtype) {
#pragma unroll 1
    for (; count > 0; count -= kTogether, first += kTogether * stride) {
      Packet<kWidth> packets[kTogether];
      Unrolled<kTogether>([&](int i) {
        packets[i].Fetch({plan.op.x.data, dtype}, i < count ? first + i * stride : first);
      });
      Unrolled<kWidth>([&](int j) {
        float some = packets[0].Widen(dtype).at[j];
        Unrolled<kTogether - 1>([&](int i) {
          if (i + 1 < count) some = narrow(some, packets[i + 1].Widen(dtype).at[j]);
        });
        totals[j] = Reducer<double>{kReduction}(totals[j], some);
      });
    }
  });
}

template <Reduction kReduction>
BALLAST_DEVICE void AddTerms(const ReducePlan& plan, int64_t first, int64_t stride, int64_t count,
                             int64_t (&totals)[1]) {
#pragma unroll kTogether
  for (int64_t i = 0; i < count; ++i) {
    totals[0] = Reducer<int64_t>{kReduction}(totals[0], LoadInteger(plan.op.x, first + i * stride));
  }
}

// A mean is a kSum here.
template <class T, int kWidth, Reduction kReduction>
__global__ void __launch_bounds__(kThreads) ReduceStrips(const __grid_constant__ ReducePlan plan) {
  __shared__ T shared[kWidth][kThreads];
  const Reducer<T> reducer{kReduction};
  const Layout& layout = plan.layout;
  const Place place = layout.Own();
  const unsigned lanes = gridDim.y * blockDim.y;
  const unsigned lane = blockIdx.y * blockDim.y + threadIdx.y;
  const int64_t first =
      ((place.outer * layout.length + lane) * layout.columns + place.column) * kWidth;
  const int64_t count = CeilDiv(layout.length - lane, int64_t{lanes});
  T totals[kWidth];
  for (T& total : totals) total = reducer.Identity();
  AwaitPredecessor();
  AddTerms<kReduction>(plan, first, lanes * layout.columns * kWidth, count, totals);

  const int own = ThreadInBlock();
  const int width = plan.folds ? 1 : kWidth;
  if (plan.folds)
    Unrolled<kWidth - 1>([&](int j) { totals[0] = reducer(totals[0], totals[j + 1]); });
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    Unrolled<kWidth>([&](int j) {
      if (j < width && threadIdx.y >= half && threadIdx.y < 2 * half) shared[j][own] = totals[j];
    });
    __syncthreads();
    Unrolled<kWidth>([&](int j) {
      if (j < width && threadIdx.y < half)
        totals[j] = reducer(totals[j], shared[j][own + half * blockDim.x]);
    });
  }
  if (threadIdx.y != 0 || !place.inside) return;
  Unrolled<kWidth>([&](int j) {
    if (j >= width) return;
    const int64_t output = (place.outer * layout.columns + place.column) * width + j;
    if (plan.splits > 1) {
      static_cast<T*>(plan.partials)[output * plan.splits + blockIdx.y] = totals[j];
    } else {
      StoreAs(plan.op.out, output, Reducer<T>{plan.op.reduction}.Finish(totals[j], plan.op.length));
    }
  });
}

template <class T>
__global__ void ReduceSplits(const __grid_constant__ ReducePlan plan) {
  const Reducer<T> reducer{plan.op.reduction};
  const int64_t output = min(TeamRow(), plan.Outputs() - 1);
  AwaitPredecessor();
  T total = reducer.Identity();
  for (int i = threadIdx.x; i < plan.splits; i += blockDim.x) {
    total = reducer(total, static_cast<const T*>(plan.partials)[output * plan.splits + i]);
  }
  total = TeamReduce(total, reducer.Identity(), reducer);
  if (threadIdx.x == 0 && output == TeamRow())
    StoreAs(plan.op.out, output, reducer.Finish(total, plan.op.length));
}

template <class T, int kWidth>
cudaError_t LaunchPlan(const ReducePlan& plan, Context& context) {
  auto kernel = ReduceStrips<T, kWidth, Reduction::kSum>;
  if (plan.op.reduction == Reduction::kMax) kernel = ReduceStrips<T, kWidth, Reduction::kMax>;
  if (plan.op.reduction == Reduction::kMin) kernel = ReduceStrips<T, kWidth, Reduction::kMin>;
  BALLAST_CUDA_TRY(LaunchKernel(
      kernel, {Blocks(plan.layout.Blocks(), plan.splits), plan.layout.threads}, context, plan));
  if (plan.splits == 1) return cudaSuccess;
  return LaunchKernel(ReduceSplits<T>, TeamGrid(plan.Outputs(), plan.splits), context, plan);
}

// In each round a thread sums kScanTerms neighbouring terms, and the block scans those sums.
template <class T>
__global__ void __launch_bounds__(kThreads) Scan(const CumulativeSum op, const Layout layout) {
  __shared__ T shared[kThreads];
  const Reducer<T> add{Reduction::kSum};
  const Place place = layout.Own();
  const int own = ThreadInBlock();
  const auto index = [&](int64_t i) {
    return (place.outer * op.length + i) * op.inner + place.column;
  };
  AwaitPredecessor();
  T carried = 0;
  for (int64_t round = 0; round < op.length; round += blockDim.y * kScanTerms) {
    const int64_t first = round + threadIdx.y * kScanTerms;
    T sums[kScanTerms] = {};
    Unrolled<kScanTerms>([&](int i) {
      if (first + i >= op.length) return;
      if constexpr (std::is_integral_v<T>) {
        sums[i] = LoadInteger(op.x, index(first + i));
      } else {
        sums[i] = LoadFloat(op.x.data, op.x.dtype, index(first + i));
      }
    });
    Unrolled<kScanTerms - 1>([&](int i) { sums[i + 1] = add(sums[i], sums[i + 1]); });
    shared[own] = sums[kScanTerms - 1];
    __syncthreads();
    for (unsigned distance = 1; distance < blockDim.y; distance *= 2) {
      const T earlier = threadIdx.y >= distance ? shared[own - distance * blockDim.x] : 0;
      __syncthreads();
      shared[own] = add(earlier, shared[own]);
      __syncthreads();
    }
    const T before = add(carried, threadIdx.y > 0 ? shared[own - blockDim.x] : 0);
    carried = add(carried, shared[own + (blockDim.y - 1 - threadIdx.y) * blockDim.x]);
    __syncthreads();
    Unrolled<kScanTerms>([&](int i) {
      if (place.inside && first + i < op.length)
        StoreAs(op.out, index(first + i), add(before, sums[i]));
    });
  }
}

}  // namespace

int64_t ScratchBytes(const Reduce& op, const Context& context) {
  return op.outer == 0 || op.inner == 0 ? 0 : MakePlan(op, context).ScratchBytes();
}

template <>
cudaError_t Launch(const Reduce& op, Context& context, Scratch scratch) {
  if (op.outer == 0 || op.inner == 0) return cudaSuccess;
  ReducePlan plan = MakePlan(op, context);
  if (plan.ScratchBytes() > scratch.bytes) return cudaErrorInvalidValue;
  plan.partials = scratch.data;
  if (!IsFloat(op.x.dtype)) return LaunchPlan<int64_t, 1>(plan, context);
  return plan.width == 1 ? LaunchPlan<double, 1>(plan, context)
                         : LaunchPlan<double, kVector>(plan, context);
}

template <>
cudaError_t Launch(const CumulativeSum& op, Context& context, Scratch /*scratch*/) {
  const Layout layout(op.outer, op.length, op.inner, kScanTerms);
  return LaunchKernel(IsFloat(op.x.dtype) ? Scan<double> : Scan<int64_t>,
                      {Blocks(layout.Blocks()), layout.threads}, context, op, layout);
}

}  // namespace ballast::kernels::cuda
