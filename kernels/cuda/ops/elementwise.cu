// One kernel serves every function, type and broadcast: each is a branch that all threads take
// alike, and costs little beside the memory traffic. Only large tensors of one 16-bit type, which
// leave half as much time for each value, get a copy of it with the type fixed.
#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/narrow_functions.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVector = 4;
constexpr int kNarrowVector = 8;
constexpr DType kMixed = DType::kBool;  // Not a float: each array has the type it says.

// Elements [begin, end) of the op's output.
struct Job {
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

__device__ __forceinline__ Offsets OffsetsOf(const Job& job, int64_t index) {
  Offsets offsets;
#pragma unroll 1
  for (int axis = job.op.rank - 1; axis > 0; --axis) {
    const auto [rest, coordinate] = job.extents[axis].Divide(index);
    offsets.a += coordinate * job.op.a.strides[axis];
    offsets.b += coordinate * job.op.b.strides[axis];
    index = rest;
  }
  return {offsets.a + index * job.op.a.strides[0], offsets.b + index * job.op.b.strides[0]};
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

template <int kWidth, int kPackets, DType kDType>
__global__ void __launch_bounds__(kThreads, kDType == kMixed ? 8 : 10)
    Compute(const __grid_constant__ Job job) {
  const Elementwise& op = job.op;
  const auto type = [](DType given) { return kDType == kMixed ? given : kDType; };
  const int64_t first =
      job.begin + (int64_t{blockIdx.x} * kPackets * kThreads + threadIdx.x) * kWidth;
  constexpr int kStep = kThreads * kWidth;

  // Packets past the end read the last one again, and are not stored.
  int64_t a_offsets[kPackets];
  int64_t b_offsets[kPackets];
  Unrolled<kPackets>([&](int p) {
    const int64_t index = min(first + p * kStep, job.end - kWidth);
    const Offsets offsets = job.dense ? Offsets{index, index} : OffsetsOf(job, index);
    a_offsets[p] = offsets.a;
    b_offsets[p] = offsets.b;
  });
  AwaitPredecessor();

  OperandPackets<kWidth, kPackets> a_packets(op.a, type(op.a.array.dtype), job.a_repeats);
  OperandPackets<kWidth, kPackets> b_packets(op.b, type(op.b.array.dtype), job.b_repeats);
  a_packets.Fetch(a_offsets);
  b_packets.Fetch(b_offsets);
  Values<kWidth> a[kPackets];
  Values<kWidth> b[kPackets] = {};
  a_packets.Widen(a);
  if (IsBinary(op.function)) b_packets.Widen(b);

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

  WithConstantDType(type(op.out.dtype), [&](DType dtype) {
    Unrolled<kPackets>([&](int p) {
      const int64_t index = first + p * kStep;
      if (index < job.end) Packet<kWidth>::Store({op.out.data, dtype}, index, a[p]);
    });
  });
}

__global__ void CastIntegers(const __grid_constant__ Elementwise op, int64_t count) {
  AwaitPredecessor();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) {
    CastElement(op, i);
  }
}

template <int kWidth, int kPackets, DType kDType = kMixed>
cudaError_t LaunchRange(Job job, int64_t begin, int64_t end, Context& context) {
  job.begin = begin;
  job.end = end;
  const auto blocks = static_cast<unsigned>(CeilDiv(end - begin, kThreads * kWidth * kPackets));
  return LaunchKernel(Compute<kWidth, kPackets, kDType>, {blocks, kThreads}, context, job);
}

// Whether each aligned vector of the output comes from one aligned vector, or value, of `operand`.
bool IsVectorizable(const Elementwise& op, const Elementwise::Operand& operand, int width) {
  const int last = op.rank - 1;
  if (operand.array.data == nullptr) return true;
  if (last > 0 && op.shape[last] % width != 0) return false;
  if (operand.strides[last] == 0) return true;
  return operand.strides[last] == 1 &&
         std::all_of(operand.strides.begin(), operand.strides.begin() + last,
                     [=](int64_t stride) { return stride % width == 0; });
}

// The widest packets that `op` can use.
int WidthOf(const Elementwise& op, bool large) {
  const auto fits = [&](int width) {
    return IsVectorizable(op, op.a, width) && IsVectorizable(op, op.b, width);
  };
  const auto is_like_output = [&](const In& array) {
    return array.data == nullptr || array.dtype == op.out.dtype;
  };
  const bool narrow =
      op.out.dtype != DType::kF32 && is_like_output(op.a.array) && is_like_output(op.b.array);
  if (large && narrow && fits(kNarrowVector)) return kNarrowVector;
  return fits(kVector) ? kVector : 1;
}

using Launcher = cudaError_t (*)(Job, int64_t, int64_t, Context&);

// A thread takes 16 values once there is enough work to fill the GPU, and otherwise few.
Launcher ChooseLauncher(int width, bool large, DType dtype) {
  if (width == kNarrowVector) {
    return dtype == DType::kF16 ? LaunchRange<kNarrowVector, 2, DType::kF16>
                                : LaunchRange<kNarrowVector, 2, DType::kBF16>;
  }
  if (width == kVector) return large ? LaunchRange<kVector, 4> : LaunchRange<kVector, 1>;
  return LaunchRange<1, 4>;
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
  if (IsIntegerCast(op)) {
    const auto blocks = static_cast<unsigned>(CeilDiv(std::min(count, resident_threads), kThreads));
    return LaunchKernel(CastIntegers, {blocks, kThreads}, context, op, count);
  }

  Job job = {.op = op,
             .a_repeats = op.a.strides[op.rank - 1] == 0,
             .b_repeats = op.b.strides[op.rank - 1] == 0};
  if (!IsBinary(op.function)) job.op.b = {};
  job.dense = IsDense(op, op.a) && IsDense(op, job.op.b);
  for (int axis = 0; axis < op.rank; ++axis) job.extents[axis] = Divisor(op.shape[axis]);

  const bool large = count > resident_threads * kVector;
  const int width = WidthOf(job.op, large);
  const int64_t whole = count / width * width;
  BALLAST_CUDA_TRY(ChooseLauncher(width, large, op.out.dtype)(job, 0, whole, context));
  return LaunchRange<1, 4>(job, whole, count, context);
}

}  // namespace ballast::kernels::cuda
