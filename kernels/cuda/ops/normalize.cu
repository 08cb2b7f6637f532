// Normalize and Softmax: a team of threads makes two or three passes over a row that it holds in
// registers, so memory is read once.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/normalize.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kPackets = 4;  // That a thread holds at a time.

// A thread's share of a row of type kDType. A row too long for the team's registers is read again
// in each pass. A ragged one starts or ends inside a packet, and those edges are taken singly.
template <DType kDType, bool kRagged>
class Row {
  static constexpr int kValueBytes = Info(kDType).block_bytes;

 public:
  static constexpr int kWidth = 16 / kValueBytes;
  static constexpr bool kAligned = !kRagged;

  __device__ Row(const In& x, int64_t start, int64_t columns)
      : x_{static_cast<const uint8_t*>(x.data) + start * kValueBytes, kDType},
        begin_(kRagged ? static_cast<int>(min(-start & (kWidth - 1), columns)) : 0),
        edges_(kRagged ? begin_ + static_cast<int>((columns - begin_) % kWidth) : 0),
        end_(columns - (edges_ - begin_)) {
    if (threadIdx.x < edges_) first_edge_.Fetch(x_, EdgeColumn(threadIdx.x));
  }

  // Calls visit(values, column) for each of the thread's packets, and single values.
  template <class Visit>
  __device__ __forceinline__ void ForEachPacket(Visit visit) {
    const int step = blockDim.x * kWidth;
    for (int64_t first = begin_ + threadIdx.x * kWidth; first < end_; first += kPackets * step) {
      const int left = static_cast<int>(min(end_ - first, int64_t{kPackets * step}));
      if (!held_) {
        Unrolled<kPackets>([&](int p) {
          if (p * step < left) packets_[p].Fetch(x_, first + p * step);
        });
      }
      Unrolled<kPackets>([&](int p) {
        if (p * step < left) visit(packets_[p].Widen(kDType), first + p * step);
      });
    }
    held_ = end_ - begin_ <= kPackets * step;
#pragma unroll 1
    for (int edge = threadIdx.x; kRagged && edge < edges_; edge += blockDim.x) {
      const int64_t column = EdgeColumn(edge);
      visit(edge == threadIdx.x ? first_edge_.Widen(kDType) : Packet<1>::Load(x_, column), column);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void ForEachValue(Visit visit) {
    ForEachPacket([&]<int kCount>(const Values<kCount>& x, int64_t /*column*/) {
      Unrolled<kCount>([&](int i) { visit(x.at[i]); });
    });
  }

  // The same columns of a weight or a bias, whose own packets a ragged row's straddle.
  template <int kCount>
  static __device__ __forceinline__ Values<kCount> LoadBeside(const In& array, int64_t column) {
    if constexpr (kAligned) {
      return Packet<kCount>::Load(array, column);
    } else {
      Values<kCount> values;
      WithConstantDType(array.dtype, [&](DType dtype) {
        values = Packet<kCount>::Each(
            [&](int i) { return Packet<1>::Load({array.data, dtype}, column + i).at[0]; });
      });
      return values;
    }
  }

 private:
  __device__ int64_t EdgeColumn(int edge) const {
    return edge < begin_ ? edge : end_ + edge - begin_;
  }

  In x_;
  int begin_;  // Of the whole packets.
  int edges_;
  int64_t end_;
  bool held_ = false;
  Packet<kWidth> packets_[kPackets];
  Packet<1> first_edge_;
};

// Sums of a row's values less some center.
struct Deviations {
  float values = 0;
  float squares = 0;

  __device__ Deviations operator+(const Deviations& other) const {
    return {values + other.values, squares + other.squares};
  }
};

// A row's mean, as center + shift for twice a float's precision, and its squares about that.
struct Moments {
  float center = 0;
  float shift = 0;
  float squares = 0;
};

template <class RowType>
__device__ __forceinline__ Moments RawMoments(RowType& row) {
  float squares = 0;
  row.ForEachValue([&](float x) { squares += x * x; });
  return {.squares = TeamSum(squares)};
}

template <class RowType>
__device__ __forceinline__ Moments MomentsAbout(float center, RowType& row, float count) {
  Deviations sums;
  row.ForEachValue(
      [&](float x) { sums = sums + Deviations{x - center, (x - center) * (x - center)}; });
  sums = TeamSum(sums);
  const float shift = sums.values / count;
  return {center, shift, fabsf(sums.squares - shift * sums.values)};
}

// One pass does, unless the mean is so large beside the spread that the squares cancel.
template <class RowType>
__device__ __forceinline__ Moments CentralMoments(RowType& row, int64_t columns) {
  const auto count = static_cast<float>(columns);
  const Moments first = MomentsAbout(0, row, count);
  if (first.shift * first.shift * count <= 4 * first.squares && first.squares > kSmallSquares)
    return first;
  return MomentsAbout(first.shift, row, count);
}

__device__ __noinline__ void NormalizeHardRow(const Normalize& op, int64_t start) {
  NormalizeInDoubles(op, start, threadIdx.x, blockDim.x, [](double x) { return TeamSum(x); });
}

// When decoding, the weight was last used a whole model ago.
__device__ __forceinline__ void PrefetchToL2(const In& array, int64_t count) {
  const int64_t offset = int64_t{threadIdx.x} * ptx::kLineBytes;
  if (array.data != nullptr && offset < count * (array.dtype == DType::kF32 ? 4 : 2)) {
    ptx::PrefetchLine(static_cast<const uint8_t*>(array.data) + offset);
  }
}

template <class RowType>
__device__ __forceinline__ void ComputeRow(const Normalize& op, RowType& row, int64_t start) {
  // A lone token would wait for its weight after the reduction. Wider rows lack the registers.
  constexpr bool kFetchesEarly = RowType::kAligned && RowType::kWidth == 4;
  const int64_t early_column = int64_t{threadIdx.x} * RowType::kWidth;
  Packet<RowType::kWidth> early_weight;
  if (kFetchesEarly && op.weight.data != nullptr && early_column < op.columns) {
    early_weight.Fetch(op.weight, early_column);
  }

  const Moments moments =
      op.norm == Norm::kLayer ? CentralMoments(row, op.columns) : RawMoments(row);
  if (!IsTrustworthy(moments.squares, op.epsilon)) return NormalizeHardRow(op, start);

  const float factor = NormFactor(op, moments.squares);
  row.ForEachPacket([&]<int kCount>(const Values<kCount>& x, int64_t column) {
    using Wide = Packet<kCount>;
    const auto load_weights = [&] {
      if constexpr (kFetchesEarly && kCount == RowType::kWidth) {
        if (column == early_column) return early_weight.Widen(op.weight.dtype);
      }
      return RowType::template LoadBeside<kCount>(op.weight, column);
    };
    auto y = Wide::Each([&](int i) { return (x.at[i] - moments.center - moments.shift) * factor; });
    if (op.weight.data != nullptr) {
      const auto weights = load_weights();
      y = Wide::Each([&](int i) { return y.at[i] * weights.at[i]; });
    }
    if (op.bias.data != nullptr) {
      const auto bias = RowType::template LoadBeside<kCount>(op.bias, column);
      y = Wide::Each([&](int i) { return y.at[i] + bias.at[i]; });
    }
    Wide::Store(op.out, start + column, y);
  });
}

template <class RowType>
__device__ __forceinline__ void ComputeRow(const Softmax& op, RowType& row, int64_t start) {
  const SoftmaxTerms terms(op.scale);
  float peak = -kInfinity;
  row.ForEachValue([&](float x) { peak = fmaxf(peak, terms.Logit(x)); });
  peak = TeamReduce(peak, -kInfinity, [](float a, float b) { return fmaxf(a, b); });
  float sum = 0;
  row.ForEachValue([&](float x) { sum += terms.Term(x, peak); });
  const float factor = SoftmaxTerms::Factor(TeamSum(sum));
  row.ForEachPacket([&]<int kCount>(const Values<kCount>& x, int64_t column) {
    using Wide = Packet<kCount>;
    Wide::Store(op.out, start + column,
                Wide::Each([&](int i) { return terms.Term(x.at[i], peak) * factor; }));
  });
}

template <class RowOp, DType kDType, bool kRagged>
__global__ void __launch_bounds__(kMaxTeam) ComputeRows(const __grid_constant__ RowOp op) {
  if constexpr (std::is_same_v<RowOp, Normalize>) {
    if (blockIdx.x == 0) PrefetchToL2(op.weight, op.columns);
  }
  AwaitPredecessor();
  if (TeamRow() >= op.rows) return;
  const int64_t start = TeamRow() * op.columns;
  Row<kDType, kRagged> row(op.x, start, op.columns);
  ComputeRow(op, row, start);
}

template <DType kDType, class RowOp>
cudaError_t LaunchRowsOf(const RowOp& op, Context& context) {
  constexpr int kWidth = Row<kDType, false>::kWidth;
  const bool ragged = op.columns % kWidth != 0;
  // With few rows latency is what counts, so each thread takes as little as it can.
  const bool few = op.rows <= context.multiprocessors();
  Grid grid = TeamGrid(op.rows, CeilDiv(op.columns, kWidth * (few ? 1 : kPackets)));
  grid.most_shared = few;  // So that the product that follows can start beside it.
  return LaunchKernel(ragged ? ComputeRows<RowOp, kDType, true> : ComputeRows<RowOp, kDType, false>,
                      grid, context, op);
}

template <class RowOp>
cudaError_t LaunchRows(const RowOp& op, Context& context) {
  if (op.columns == 0) return cudaSuccess;
  if (op.x.dtype == DType::kF16) return LaunchRowsOf<DType::kF16>(op, context);
  if (op.x.dtype == DType::kBF16) return LaunchRowsOf<DType::kBF16>(op, context);
  return LaunchRowsOf<DType::kF32>(op, context);
}

}  // namespace

template <>
cudaError_t Launch(const Normalize& op, Context& context, Scratch /*scratch*/) {
  return LaunchRows(op, context);
}

template <>
cudaError_t Launch(const Softmax& op, Context& context, Scratch /*scratch*/) {
  return LaunchRows(op, context);
}

}  // namespace ballast::kernels::cuda
