// One kernel serves every function, type and broadcast: each is a branch that all threads take
// alike, and costs little beside the memory traffic.
#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVector = 4;
constexpr int kDeepPackets = 4;  // For each thread, once there is enough work to fill the GPU.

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
  __device__ OperandPackets(const Elementwise::Operand& operand, bool repeats)
      : operand_(operand), repeats_(repeats) {}

  __device__ __forceinline__ void Fetch(const int64_t (&offsets)[kPackets]) {
    const In& array = operand_.array;
    if (array.data == nullptr) return;
    if (repeats_) {
      Unrolled<kPackets>([&](int p) { packets_[p].FetchFirst(array, offsets[p]); });
    } else {
      WithConstantDType(array.dtype, [&](DType dtype) {
        Unrolled<kPackets>([&](int p) { packets_[p].Fetch({array.data, dtype}, offsets[p]); });
      });
    }
  }

  __device__ __forceinline__ void Widen(Values<kWidth> (&values)[kPackets]) const {
    if (operand_.array.data == nullptr) {
      Unrolled<kPackets>([&](int p) { values[p] = Splat(operand_.scalar); });
      return;
    }
    WithConstantDType(operand_.array.dtype, [&](DType dtype) {
      Unrolled<kPackets>([&](int p) { values[p] = packets_[p].Widen(dtype); });
    });
    if (repeats_) Unrolled<kPackets>([&](int p) { values[p] = Splat(values[p].at[0]); });
  }

 private:
  static __device__ __forceinline__ Values<kWidth> Splat(float value) {
    return Packet<kWidth>::Each([=](int) { return value; });
  }

  const Elementwise::Operand& operand_;
  bool repeats_;
  Packet<kWidth> packets_[kPackets];
};

template <int kWidth, int kPackets>
__global__ void __launch_bounds__(kThreads, 10) Compute(const __grid_constant__ Job job) {
  const Elementwise& op = job.op;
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

  OperandPackets<kWidth, kPackets> a_packets(op.a, job.a_repeats);
  OperandPackets<kWidth, kPackets> b_packets(op.b, job.b_repeats);
  a_packets.Fetch(a_offsets);
  b_packets.Fetch(b_offsets);
  Values<kWidth> a[kPackets];
  Values<kWidth> b[kPackets] = {};
  a_packets.Widen(a);
  if (IsBinary(op.function)) b_packets.Widen(b);

  WithFunction(op.function, [&]<class Constant>(Constant) {
    Unrolled<kPackets>([&](int p) {
      a[p] = Packet<kWidth>::Each(
          [&](int i) { return Apply<Constant::value>(a[p].at[i], b[p].at[i]); });
    });
  });

  WithConstantDType(op.out.dtype, [&](DType dtype) {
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

template <int kWidth, int kPackets>
cudaError_t LaunchRange(Job job, int64_t begin, int64_t end, const Context& context) {
  job.begin = begin;
  job.end = end;
  const auto blocks = static_cast<unsigned>(CeilDiv(end - begin, kThreads * kWidth * kPackets));
  return LaunchKernel(Compute<kWidth, kPackets>, {blocks, kThreads}, context, job);
}

// Whether each aligned vector of the output comes from one aligned vector, or value, of `operand`.
bool IsVectorizable(const Elementwise& op, const Elementwise::Operand& operand) {
  const int last = op.rank - 1;
  if (operand.array.data == nullptr) return true;
  if (last > 0 && op.shape[last] % kVector != 0) return false;
  if (operand.strides[last] == 0) return true;
  return operand.strides[last] == 1 &&
         std::all_of(operand.strides.begin(), operand.strides.begin() + last,
                     [](int64_t stride) { return stride % kVector == 0; });
}

bool IsDense(const Elementwise& op, const Elementwise::Operand& operand) {
  return operand.array.data == nullptr || (op.rank == 1 && operand.strides[0] == 1);
}

}  // namespace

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

  const bool vectorizable = IsVectorizable(op, op.a) && IsVectorizable(op, job.op.b);
  const int64_t vectorized = vectorizable ? count / kVector * kVector : 0;
  if (vectorized > resident_threads * kVector) {
    BALLAST_CUDA_TRY((LaunchRange<kVector, kDeepPackets>(job, 0, vectorized, context)));
  } else {
    BALLAST_CUDA_TRY((LaunchRange<kVector, 1>(job, 0, vectorized, context)));
  }
  return LaunchRange<1, kDeepPackets>(job, vectorized, count, context);
}

}  // namespace ballast::kernels::cuda
