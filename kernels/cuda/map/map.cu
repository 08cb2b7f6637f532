// Any Map, an element to a thread. Its values wait in shared memory, since registers cannot be
// indexed.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/map/paths.h"
#include "kernels/cuda/map/walk.cuh"
#include "kernels/map_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;

// Floats of any type are held as F32, and the other types as I64.
union Value {
  float real;
  int64_t whole;
};

// What an array of the instruction's type would hold.
template <class T>
BALLAST_DEVICE Value Narrow(T value, const Instruction& instruction) {
  const DType dtype = instruction.dtype;
  if (WrapsToI32(instruction)) return {.whole = static_cast<int32_t>(value)};
  if (dtype == DType::kBool) return {.whole = value != 0};
  if (dtype == DType::kI32) return {.whole = Saturate<int32_t>(value)};
  if (dtype == DType::kI64) return {.whole = Saturate<int64_t>(value)};
  return {WithFloatType(dtype, [&]<class Stored>(Stored) {
    return static_cast<float>(Stored(static_cast<float>(value)));
  })};
}

template <class T>
BALLAST_DEVICE Value Execute(const Map& op, const Instruction& instruction, const Value* values) {
  const auto operand = [&](int i) -> T {
    if (i >= Arity(instruction.function)) return 0;
    const Value value = values[instruction.operands[i] * kThreads];
    if (!IsFloat(OperandType(op, instruction.operands[i]))) return static_cast<T>(value.whole);
    if constexpr (std::is_integral_v<T>) {
      return IsCondition(instruction.function, i) ? value.real != 0 : Saturate<T>(value.real);
    } else {
      return value.real;
    }
  };
  const T a = operand(0);
  const T b = operand(1);
  const T c = operand(2);
  T result = 0;
  WithAnyFunction(instruction.function,
                  [&]<class Constant>(Constant) { result = Evaluate<Constant::value>(a, b, c); });
  return Narrow(result, instruction);
}

__global__ void __launch_bounds__(kThreads)
    Interpret(const __grid_constant__ Map op, const __grid_constant__ Walk<int64_t> walk,
              int64_t count) {
  extern __shared__ Value block_values[];
  Value* values = block_values + threadIdx.x;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  AwaitPredecessor();
  if (index >= count) return;

  for (int i = 0; i < op.input_count; ++i) {
    const In& array = op.inputs[i].array;
    const int64_t offset = walk.Offset(index, op.inputs[i].strides);
    values[i * kThreads] = IsFloat(array.dtype) ? Value{LoadFloat(array.data, array.dtype, offset)}
                                                : Value{.whole = LoadInteger(array, offset)};
  }
  Value result = {};
  for (int i = 0; i < op.instruction_count; ++i) {
    const Instruction& instruction = op.instructions[i];
    if (Arity(instruction.function) > 0) {
      result = instruction.integer ? Execute<int64_t>(op, instruction, values)
                                   : Execute<float>(op, instruction, values);
    } else {
      const bool constant = instruction.function == Function::kConstant;
      const int64_t whole = constant ? instruction.whole : walk.Column(index);
      const float real =
          constant ? static_cast<float>(instruction.real) : static_cast<float>(whole);
      result = instruction.integer ? Narrow(whole, instruction) : Narrow(real, instruction);
    }
    values[(kMaxMapInputs + i) * kThreads] = result;
  }
  const int64_t offset = walk.Offset(index, op.out_strides);
  IsFloat(op.out.dtype) ? StoreAs(op.out, offset, result.real)
                        : StoreAs(op.out, offset, result.whole);
}

}  // namespace

template <>
cudaError_t Launch(const Map& op, Context& context, Scratch /*scratch*/) {
  const int64_t count = ElementCount(op.rank, op.shape);
  if (count == 0) return cudaSuccess;
  if (const Strided* source = CopiedInput(op)) return LaunchCopy(op, *source, context);
  if (const auto launched = LaunchFloatMap(op, context)) return *launched;
  const int shared_bytes = (kMaxMapInputs + op.instruction_count) * kThreads * sizeof(Value);
  return LaunchKernel(Interpret, {Blocks(CeilDiv(count, kThreads)), kThreads, shared_bytes},
                      context, op, Walk<int64_t>(op.rank, op.shape), count);
}

}  // namespace ballast::kernels::cuda
