// One kernel serves every function, type and broadcast: each is a branch that all threads take
// alike, and costs little beside the memory traffic. Only large tensors of one 16-bit type, which
// leave half as much time for each value, get a copy of it with the type fixed. Large tensors
// whose rows are not whole packets have a second kernel.
#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/map/packet_walk.cuh"
#include "kernels/cuda/ops/narrow_functions.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVector = 4;
constexpr int kNarrowVector = 8;
constexpr int kThreadValues = 16;       // Once there is enough work to fill the GPU.
constexpr DType kMixed = DType::kBool;  // Not a float: each array has the type it says.

// Elements [begin, end) of the op's output.
struct Sweep {
  Elementwise op;
  Divisor extents[kMaxRank];
  int64_t begin;
  int64_t end;
  bool dense;      // Every array is indexed as the output is.
  bool a_repeats;  // Along the last axis.
  bool b_repeats;
};

struct Offsets {
  int64_t a = 0;
  int64_t b = 0;
};

__device__ __forceinline__ Offsets OffsetsOf(const Sweep& sweep, int64_t index) {
  Offsets offsets;
#pragma unroll 1
  for (int axis = sweep.op.rank - 1; axis > 0; --axis) {
    const auto [rest, coordinate] = sweep.extents[axis].Divide(index);
    offsets.a += coordinate * sweep.op.a.strides[axis];
    offsets.b += coordinate * sweep.op.b.strides[axis];
    index = rest;
  }
  return {offsets.a + index * sweep.op.a.strides[0], offsets.b + index * sweep.op.b.strides[0]};
}

// One operand's share of a thread's packets.
template <int kWidth, int kPackets>
class OperandPackets {
 public:
  __device__ OperandPackets(const Elementwise::Operand& operand, DType dtype, bool repeats)
      : array_{operand.array.data, dtype}, scalar_(operand.scalar), repeats_(repeats) {}

  __device__ __forceinline__ void Fetch(const int64_t (&offsets)[kPackets]) {
    if (array_.data == nullptr) return;
    if (repeats_) {
      Unrolled<kPackets>([&](int p) { packets_[p].FetchFirst(array_, offsets[p]); });
    } else {
      Unrolled<kPackets>([&](int p) { packets_[p].Fetch(array_, offsets[p]); });
    }
  }

  __device__ __forceinline__ void Widen(Values<kWidth> (&values)[kPackets]) const {
    if (array_.data == nullptr) {
      Unrolled<kPackets>([&](int p) { values[p] = Splat(scalar_); });
      return;
    }
    WithConstantDType(array_.dtype, [&](DType dtype) {
      Unrolled<kPackets>([&](int p) { values[p] = packets_[p].Widen(dtype); });
    });
    if (repeats_) Unrolled<kPackets>([&](int p) { values[p] = Splat(values[p].at[0]); });
  }

 private:
  static __device__ __forceinline__ Values<kWidth> Splat(float value) {
    return Packet<kWidth>::Each([=](int) { return value; });
  }

  In array_;
  float scalar_;
  bool repeats_;
  Packet<kWidth> packets_[kPackets];
};

template <DType kDType>
__device__ __forceinline__ DType TypeIn(DType given) {
  return kDType == kMixed ? given : kDType;
}

// Finishes a thread's packets, the first of which starts at element `first`.
template <DType kDType, int kWidth, int kPackets>
__device__ __forceinline__ void ApplyAndStore(const Sweep& sweep, int64_t first,
                                              Values<kWidth> (&a)[kPackets],
                                              const Values<kWidth> (&b)[kPackets]) {
  const Elementwise& op = sweep.op;
  WithFunction(op.function, [&]<class Constant>(Constant) {
    Unrolled<kPackets>([&](int p) {
      a[p] = Packet<kWidth>::Each([&](int i) {
        if constexpr (kDType == kMixed) {
          return Apply<Constant::value>(a[p].at[i], b[p].at[i]);
        } else {
          return ApplyNarrow<Constant::value>(a[p].at[i], b[p].at[i]);
        }
      });
    });
  });

  WithConstantDType(TypeIn<kDType>(op.out.dtype), [&](DType dtype) {
    Unrolled<kPackets>([&](int p) {
      const int64_t index = first + p * kThreads * kWidth;
      if (index < sweep.end) Packet<kWidth>::Store({op.out.data, dtype}, index, a[p]);
    });
  });
}

template <int kWidth, int kPackets, DType kDType>
__global__ void __launch_bounds__(kThreads, kDType == kMixed ? 8 : 10)
    Compute(const __grid_constant__ Sweep sweep) {
  const Elementwise& op = sweep.op;
  const int64_t first =
      sweep.begin + (int64_t{blockIdx.x} * kPackets * kThreads + threadIdx.x) * kWidth;
  constexpr int kStep = kThreads * kWidth;

  // Packets past the end read the last one again, and are not stored.
  int64_t a_offsets[kPackets];
  int64_t b_offsets[kPackets];
  Unrolled<kPackets>([&](int p) {
    const int64_t index = min(first + p * kStep, sweep.end - kWidth);
    const Offsets offsets = sweep.dense ? Offsets{index, index} : OffsetsOf(sweep, index);
    a_offsets[p] = offsets.a;
    b_offsets[p] = offsets.b;
  });
  AwaitPredecessor();

  OperandPackets<kWidth, kPackets> a_packets(op.a, TypeIn<kDType>(op.a.array.dtype),
                                             sweep.a_repeats);
  OperandPackets<kWidth, kPackets> b_packets(op.b, TypeIn<kDType>(op.b.array.dtype),
                                             sweep.b_repeats);
  a_packets.Fetch(a_offsets);
  b_packets.Fetch(b_offsets);
  Values<kWidth> a[kPackets];
  Values<kWidth> b[kPackets] = {};
  a_packets.Widen(a);
  if (IsBinary(op.function)) b_packets.Widen(b);

  ApplyAndStore<kDType>(sweep, first, a, b);
}

// Rows that are not whole packets.
struct RaggedRows {
  PacketWalk walk;
  bool a_flat;  // It is indexed as the output is.
  bool b_flat;

  // The values of an operand, whose last stride is 0 or 1, for the packet at `index`.
  template <int kWidth>
  __device__ __forceinline__ Values<kWidth> Gather(const Elementwise& op,
                                                   const Elementwise::Operand& operand, DType dtype,
                                                   int32_t index) const {
    const auto stride = static_cast<int32_t>(operand.strides[op.rank - 1]);
    const PacketPlace place = walk.Find<kWidth>(index, operand.strides, stride);
    const auto load = [&](int64_t offset) { return LoadFloat(operand.array.data, dtype, offset); };
    if (stride == 0) {
      const float values[] = {load(place.head), load(place.tail)};
      return Packet<kWidth>::Each([&](int i) { return i < place.left ? values[0] : values[1]; });
    }
    return Packet<kWidth>::Each([&](int i) { return load(int64_t{place.Base(i)} + i); });
  }
};

// A function of two arrays. One that is flat still moves in packets, as the output does.
template <int kWidth, int kPackets, DType kDType>
__global__ void __launch_bounds__(kThreads, 8)
    ComputeRagged(const __grid_constant__ Sweep sweep, const __grid_constant__ RaggedRows ragged) {
  const Elementwise& op = sweep.op;
  __builtin_assume(IsBinary(op.function));
  const int32_t first = (blockIdx.x * kPackets * kThreads + threadIdx.x) * kWidth;
  const auto index = [&](int p) {
    return min(first + p * kThreads * kWidth, static_cast<int32_t>(sweep.end) - kWidth);
  };
  const auto fetch = [&](const In& array, Packet<kWidth>(&packets)[kPackets]) {
    Unrolled<kPackets>(
        [&](int p) { packets[p].Fetch({array.data, TypeIn<kDType>(array.dtype)}, index(p)); });
  };
  const auto read = [&](const Elementwise::Operand& operand, bool flat,
                        const Packet<kWidth>(&packets)[kPackets],
                        Values<kWidth>(&values)[kPackets]) {
    WithConstantDType(TypeIn<kDType>(operand.array.dtype), [&](DType dtype) {
      if (flat) return Unrolled<kPackets>([&](int p) { values[p] = packets[p].Widen(dtype); });
      Unrolled<kPackets>(
          [&](int p) { values[p] = ragged.Gather<kWidth>(op, operand, dtype, index(p)); });
    });
  };
  AwaitPredecessor();

  // The other operand is gathered while the flat one is on its way.
  Packet<kWidth> packets[kPackets];
  Values<kWidth> a[kPackets];
  Values<kWidth> b[kPackets];
  if (ragged.a_flat) {
    fetch(op.a.array, packets);
    read(op.b, false, packets, b);
    read(op.a, true, packets, a);
  } else {
    if (ragged.b_flat) fetch(op.b.array, packets);
    read(op.a, false, packets, a);
    read(op.b, ragged.b_flat, packets, b);
  }
  ApplyAndStore<kDType>(sweep, first, a, b);
}

template <int kWidth, int kPackets, DType kDType = kMixed>
cudaError_t LaunchAligned(const Sweep& sweep, Context& context) {
  const dim3 blocks = Blocks(CeilDiv(sweep.end - sweep.begin, kThreads * kWidth * kPackets));
  return LaunchKernel(Compute<kWidth, kPackets, kDType>, {blocks, kThreads}, context, sweep);
}

bool IsFlat(const Elementwise& op, const Elementwise::Operand& operand) {
  const Extents dense = DenseStrides(op.rank, op.shape);
  return std::equal(dense.begin(), dense.begin() + op.rank, operand.strides.begin());
}

template <int kWidth, int kPackets, DType kDType = kMixed>
cudaError_t LaunchRagged(const Sweep& sweep, Context& context) {
  const Elementwise& op = sweep.op;
  const RaggedRows ragged = {{op.rank, op.shape}, IsFlat(op, op.a), IsFlat(op, op.b)};
  return LaunchKernel(ComputeRagged<kWidth, kPackets, kDType>,
                      {Blocks(CeilDiv(sweep.end, kThreads * kWidth * kPackets)), kThreads}, context,
                      sweep, ragged);
}

// Whether each aligned vector of the output comes from one aligned vector, or value, of each
// operand.
bool IsVectorizable(const Elementwise& op, int width) {
  const int last = op.rank - 1;
  const auto fits = [&](const Elementwise::Operand& operand) {
    if (operand.array.data == nullptr) return true;
    if (last > 0 && op.shape[last] % width != 0) return false;
    return operand.strides[last] == 0 ||
           HasAlignedRows(operand.array, op.rank, operand.strides, width);
  };
  return fits(op.a) && fits(op.b);
}

// Whether ComputeRagged can take `op`.
bool IsRagged(const Elementwise& op, int width) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max() - kThreads * kThreadValues;
  const int64_t count = ElementCount(op);
  const auto fits = [&](const Elementwise::Operand& operand) {
    return operand.array.data != nullptr && operand.strides[op.rank - 1] <= 1 &&
           OffsetOf(count - 1, op.rank, op.shape, operand.strides) < kLimit;
  };
  return op.rank > 1 && PacketWalk::Suits(op.shape[op.rank - 1], width) && count < kLimit &&
         fits(op.a) && fits(op.b);
}

// A kernel for the whole packets of `width` values.
struct Choice {
  int width;
  cudaError_t (*launch)(const Sweep& sweep, Context& context);
};

template <int kWidth, DType kDType = kMixed>
std::optional<Choice> ChooseForLarge(const Elementwise& op) {
  constexpr int kPackets = kThreadValues / kWidth;
  if (IsVectorizable(op, kWidth)) return Choice{kWidth, LaunchAligned<kWidth, kPackets, kDType>};
  if (IsRagged(op, kWidth)) return Choice{kWidth, LaunchRagged<kWidth, kPackets, kDType>};
  return std::nullopt;
}

// The widest packets that `op` can use. A thread takes few values unless the op is large.
Choice Choose(const Elementwise& op, bool large) {
  const auto is_like_output = [&](const In& array) {
    return array.data == nullptr || array.dtype == op.out.dtype;
  };
  constexpr Choice kSingles = {1, LaunchAligned<1, 4>};
  if (!large)
    return IsVectorizable(op, kVector) ? Choice{kVector, LaunchAligned<kVector, 1>} : kSingles;
  if (op.out.dtype != DType::kF32 && is_like_output(op.a.array) && is_like_output(op.b.array)) {
    const auto narrow = op.out.dtype == DType::kF16
                            ? ChooseForLarge<kNarrowVector, DType::kF16>(op)
                            : ChooseForLarge<kNarrowVector, DType::kBF16>(op);
    if (narrow) return *narrow;
  }
  return ChooseForLarge<kVector>(op).value_or(kSingles);
}

bool IsDense(const Elementwise& op, const Elementwise::Operand& operand) {
  return operand.array.data == nullptr || (op.rank == 1 && operand.strides[0] == 1);
}

}  // namespace

template <>
cudaError_t Launch(const Elementwise& op, Context& context, Scratch /*scratch*/) {
  const int64_t count = ElementCount(op);
  if (count == 0) return cudaSuccess;
  const int64_t resident_threads = int64_t{context.multiprocessors()} * 2048;
  Sweep sweep = {.op = op,
                 .a_repeats = op.a.strides[op.rank - 1] == 0,
                 .b_repeats = op.b.strides[op.rank - 1] == 0};
  if (!IsBinary(op.function)) sweep.op.b = {};
  sweep.dense = IsDense(op, op.a) && IsDense(op, sweep.op.b);
  for (int axis = 0; axis < op.rank; ++axis) sweep.extents[axis] = Divisor(op.shape[axis]);

  const Choice choice = Choose(sweep.op, /*large=*/count > resident_threads * kVector);
  sweep.end = count / choice.width * choice.width;
  BALLAST_CUDA_TRY(choice.launch(sweep, context));
  sweep.begin = std::exchange(sweep.end, count);
  return LaunchAligned<1, 4>(sweep, context);
}

}  // namespace ballast::kernels::cuda
