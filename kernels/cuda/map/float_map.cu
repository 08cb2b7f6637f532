// Interprets a FloatProgram. Choosing a step's function and operands is paid once for a thread's
// packets, and all its inputs are in flight together.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/map/float_program.h"
#include "kernels/cuda/map/packet_walk.cuh"
#include "kernels/cuda/map/paths.h"
#include "kernels/map_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = FloatProgram::kWidth;
constexpr int kMostPackets = 4;

// How the packets of an array lie in memory.
enum class Access : uint8_t {
  kFlat,       // Aligned, and in the order of the elements.
  kRows,       // Aligned.
  kScattered,  // Anyhow.
};

struct Array {
  Strided view;
  Access access;
};

struct FloatMap {
  FloatProgram program;
  PacketWalk walk;
  int32_t count;
  int32_t last_start;  // Of a packet.
  int last_axis;
  int input_count;
  Array inputs[kMaxMapInputs];
  Array out;
};

template <class Bits>
struct alignas(kWidth * sizeof(Bits)) Quad {
  Bits at[kWidth];
};

template <class Body>
BALLAST_DEVICE void WithBitsOf(DType dtype, Body body) {
  if (dtype == DType::kF32) {
    body(uint32_t{});
  } else if (dtype == DType::kBool) {
    body(uint8_t{});
  } else {
    body(uint16_t{});
  }
}

// Functions whose code is too long to repeat for each of a thread's values.
constexpr bool IsLong(Function function) {
  using enum Function;
  return function == kPow || function == kFloorDiv || function == kMod || function == kSin ||
         function == kCos || function == kSoftplus || function == kLog1p || function == kExpm1;
}

template <Function kFunction>
__device__ __noinline__ float Call(float a, float b) {
  return Evaluate<kFunction>(a, b, 0.0F);
}

template <int kPackets>
class Thread {
  static constexpr int kCount = kPackets * kWidth;
  using Floats = float[kCount];
  using Place = FloatProgram::Operand::Place;

 public:
  BALLAST_DEVICE Thread(const FloatMap& map, float4* slots)
      : map_(map),
        slots_(slots + threadIdx.x),
        first_((blockIdx.x * kPackets * kThreads + threadIdx.x) * kWidth),
        whole_(Start(kPackets - 1) + kWidth <= map.count) {}

  BALLAST_DEVICE void Run() {
#pragma unroll 1
    for (int i = 0; i < map_.input_count; ++i) Fetch(map_.inputs[i], i);
    ptx::CommitCopies();
    ptx::AwaitCopies<0>();
    Floats latest = {};
#pragma unroll 1
    for (int i = 0;;) {
      const FloatProgram::Step& step = map_.program.steps[i];
      Compute(step, latest);
      if (++i == map_.program.step_count) break;
      Keep(step, latest);
    }
    Store(latest);
  }

 private:
  BALLAST_DEVICE int32_t Start(int packet) const { return first_ + packet * kThreads * kWidth; }
  BALLAST_DEVICE float4* Slot(int slot, int packet) const {
    return slots_ + (slot * kPackets + packet) * kThreads;
  }
  BALLAST_DEVICE bool InPackets(const Array& array) const {
    return whole_ && array.access != Access::kScattered;
  }

  BALLAST_DEVICE void PacketOffsets(const Array& array, int32_t (&offsets)[kPackets]) const {
    Unrolled<kPackets>([&](int p) { offsets[p] = Start(p); });
    if (array.access == Access::kFlat) return;
    Unrolled<kPackets>(
        [&](int p) { offsets[p] = map_.walk.FindWhole(offsets[p], array.view.strides); });
  }

  // Elements past the end stand for others.
  BALLAST_DEVICE void ElementOffsets(const Array& array, int32_t (&offsets)[kCount]) const {
    const Extents& strides = array.view.strides;
    const auto stride = static_cast<int32_t>(strides[map_.last_axis]);
    Unrolled<kPackets>([&](int p) {
      const PacketPlace place =
          map_.walk.Find<kWidth>(min(Start(p), map_.last_start), strides, stride);
      Unrolled<kWidth>([&](int i) { offsets[p * kWidth + i] = place.Base(i) + i * stride; });
    });
  }

  BALLAST_DEVICE void Fetch(const Array& input, int slot) const {
    const In& array = input.view.array;
    if (InPackets(input)) {
      int32_t offsets[kPackets];
      PacketOffsets(input, offsets);
      return WithBitsOf(array.dtype, [&]<class Bits>(Bits) {
        Unrolled<kPackets>([&](int p) {
          ptx::CopyAsyncCached<sizeof(Quad<Bits>)>(
              ptx::SharedAddress(Slot(slot, p)), static_cast<const Bits*>(array.data) + offsets[p]);
        });
      });
    }
    int32_t offsets[kCount];
    ElementOffsets(input, offsets);
    WithBitsOf(array.dtype, [&]<class Bits>(Bits) {
      Quad<Bits> quads[kPackets];
      Unrolled<kCount>([&](int i) {
        quads[i / kWidth].at[i % kWidth] = static_cast<const Bits*>(array.data)[offsets[i]];
      });
      Unrolled<kPackets>([&](int p) { *reinterpret_cast<Quad<Bits>*>(Slot(slot, p)) = quads[p]; });
    });
  }

  // `values` holds the latest result on entry.
  BALLAST_DEVICE void Read(const FloatProgram::Operand& operand, Floats& values) const {
    if (operand.place == Place::kLatest) return;
    if (operand.place == Place::kConstant) {
      Unrolled<kCount>([&](int i) { values[i] = operand.constant; });
    } else if (operand.dtype == DType::kBool) {
      Unrolled<kCount>([&](int i) {
        values[i] =
            reinterpret_cast<const uint8_t*>(Slot(operand.slot, i / kWidth))[i % kWidth] != 0 ? 1
                                                                                              : 0;
      });
    } else {
      WithConstantDType(operand.dtype, [&](DType dtype) {
        Unrolled<kPackets>([&](int p) {
          const Values<kWidth> four = Packet<kWidth>::Load({Slot(operand.slot, p), dtype}, 0);
          Unrolled<kWidth>([&](int i) { values[p * kWidth + i] = four.at[i]; });
        });
      });
    }
  }

  BALLAST_DEVICE void Compute(const FloatProgram::Step& step, Floats& latest) const {
    Floats others[2];
    Unrolled<2>([&](int j) {
      if (j + 1 >= Arity(step.function)) return;
      if (step.operands[j + 1].place == Place::kLatest)
        Unrolled<kCount>([&](int i) { others[j][i] = latest[i]; });
      Read(step.operands[j + 1], others[j]);
    });
    Read(step.operands[0], latest);
    WithAnyFunction(step.function, [&]<class Constant>(Constant) {
      constexpr Function kFunction = Constant::value;
      Unrolled<kCount>([&](int i) {
        const float b = Arity(kFunction) > 1 ? others[0][i] : 0;
        if constexpr (IsLong(kFunction)) {
          latest[i] = Call<kFunction>(latest[i], b);
        } else {
          latest[i] = Evaluate<kFunction>(latest[i], b, Arity(kFunction) > 2 ? others[1][i] : 0);
        }
      });
    });
  }

  // Rounds a result to its type, and puts it in its slot if it has one.
  BALLAST_DEVICE void Keep(const FloatProgram::Step& step, Floats& values) const {
    if (step.dtype == DType::kBool) {
      Unrolled<kCount>([&](int i) { values[i] = values[i] != 0 ? 1 : 0; });
    } else if (step.dtype != DType::kF32) {
      WithConstantDType(step.dtype, [&](DType dtype) {
        Unrolled<kPackets>([&](int p) {
          float4 stored;
          Packet<kWidth>::Store({&stored, dtype}, 0, PacketOf(values, p));
          const Values<kWidth> four = Packet<kWidth>::Load({&stored, dtype}, 0);
          Unrolled<kWidth>([&](int i) { values[p * kWidth + i] = four.at[i]; });
        });
      });
    }
    if (step.slot == FloatProgram::kNoSlot) return;
    Unrolled<kPackets>([&](int p) {
      Packet<kWidth>::Store({Slot(step.slot, p), DType::kF32}, 0, PacketOf(values, p));
    });
  }

  BALLAST_DEVICE void Store(const Floats& values) const {
    const Out out = {const_cast<void*>(map_.out.view.array.data), map_.out.view.array.dtype};
    if (InPackets(map_.out) && IsFloat(out.dtype)) {
      int32_t offsets[kPackets];
      PacketOffsets(map_.out, offsets);
      return WithConstantDType(out.dtype, [&](DType dtype) {
        Unrolled<kPackets>([&](int p) {
          Packet<kWidth>::Store({out.data, dtype}, offsets[p], PacketOf(values, p));
        });
      });
    }
    int32_t offsets[kCount];
    ElementOffsets(map_.out, offsets);
    const auto store = [&](DType dtype) {
      Unrolled<kCount>([&](int i) {
        if (Start(i / kWidth) + i % kWidth < map_.count)
          StoreAs({out.data, dtype}, offsets[i], values[i]);
      });
    };
    IsFloat(out.dtype) ? WithConstantDType(out.dtype, store) : store(DType::kBool);
  }

  static BALLAST_DEVICE Values<kWidth> PacketOf(const Floats& values, int packet) {
    return Packet<kWidth>::Each([&](int i) { return values[packet * kWidth + i]; });
  }

  const FloatMap& map_;
  float4* slots_;
  int32_t first_;
  bool whole_;  // No packet reaches past the end.
};

template <int kPackets>
__global__ void __launch_bounds__(kThreads, 7)
    InterpretFloats(const __grid_constant__ FloatMap map) {
  extern __shared__ float4 slots[];
  AwaitPredecessor();
  Thread<kPackets>(map, slots).Run();
}

Array ArrayOf(const Map& op, const Strided& view) {
  const Extents dense = DenseStrides(op.rank, op.shape);
  const bool flat = std::equal(dense.begin(), dense.begin() + op.rank, view.strides.begin());
  if (flat && HasAlignedRows(view.array, 1, {1}, kWidth)) return {view, Access::kFlat};
  const bool rows = op.shape[op.rank - 1] % kWidth == 0 &&
                    HasAlignedRows(view.array, op.rank, view.strides, kWidth);
  return {view, rows ? Access::kRows : Access::kScattered};
}

bool FitsNarrowIndices(const Map& op) {
  const auto fits = [&](const Strided& view) {
    return HasNarrowOffsets(op.rank, op.shape, view.strides);
  };
  return fits({.strides = op.out_strides}) &&
         std::all_of(op.inputs.begin(), op.inputs.begin() + op.input_count, fits);
}

}  // namespace

std::optional<cudaError_t> LaunchFloatMap(const Map& op, Context& context) {
  const std::optional<FloatProgram> program = CompileToFloats(op);
  if (!program || !FitsNarrowIndices(op) || !PacketWalk::Suits(op.shape[op.rank - 1], kWidth)) {
    return std::nullopt;
  }
  const auto count = static_cast<int32_t>(ElementCount(op.rank, op.shape));
  FloatMap map = {.program = *program,
                  .walk = {op.rank, op.shape},
                  .count = count,
                  .last_start = (count - 1) / kWidth * kWidth,
                  .last_axis = op.rank - 1,
                  .input_count = op.input_count,
                  .out = ArrayOf(op, {{op.out.data, op.out.dtype}, op.out_strides})};
  for (int i = 0; i < op.input_count; ++i) map.inputs[i] = ArrayOf(op, op.inputs[i]);

  // A thread takes many packets once there is enough work to fill the GPU.
  const int packet_bytes = program->slots * kThreads * sizeof(float4);
  const bool large = map.count > context.multiprocessors() * 1024 * kWidth &&
                     kMostPackets * packet_bytes <= context.max_shared_bytes() / 2;
  const int packets = large ? kMostPackets : 1;
  const Grid grid = {Blocks(CeilDiv(map.count, kThreads * kWidth * packets)), kThreads,
                     packets * packet_bytes};
  return LaunchKernel(large ? InterpretFloats<kMostPackets> : InterpretFloats<1>, grid, context,
                      map);
}

}  // namespace ballast::kernels::cuda
