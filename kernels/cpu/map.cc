// A Map is interpreted a piece at a time, so that choosing a function is paid once for many values.
#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd.h"
#include "kernels/map_math.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int64_t kMapPiece = 256;
constexpr int kOperands = kMaxMapInputs + kMaxMapInstructions;

// A piece of a value. Floats of any type are held as F32, and the other types as I64.
struct Register {
  float reals[kMapPiece];
  int64_t wholes[kMapPiece];

  template <class T>
  T* As() {
    if constexpr (std::is_same_v<T, float>) {
      return reals;
    } else {
      return wholes;
    }
  }
};

template <class To, class From>
To CastTo(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    return Saturate<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// Elements [start, start + count) of a Map.
class Piece {
 public:
  Piece(const Map& op, int64_t start, int64_t count) : op_(op), start_(start), count_(count) {}

  void Solve() {
    for (int i = 0; i < op_.input_count; ++i) Load(i);
    for (int i = 0; i < op_.instruction_count; ++i) {
      if (op_.instructions[i].integer) {
        Execute<int64_t>(op_.instructions[i], kMaxMapInputs + i);
      } else {
        Execute<float>(op_.instructions[i], kMaxMapInputs + i);
      }
    }
    Store(registers_[kMaxMapInputs + op_.instruction_count - 1]);
  }

 private:
  // Calls body(done, size, offset, stride) for each run of an array with `strides`.
  template <class Body>
  void ForEachRunOf(const Extents& strides, Body body) const {
    ForEachRun(op_.rank, op_.shape, start_, count_, [&](int64_t done, int64_t size) {
      body(done, size, OffsetOf(start_ + done, op_.rank, op_.shape, strides),
           strides[op_.rank - 1]);
    });
  }

  void Load(int input) {
    const In& array = op_.inputs[input].array;
    Register& target = registers_[input];
    ForEachRunOf(op_.inputs[input].strides,
                 [&](int64_t done, int64_t size, int64_t offset, int64_t stride) {
                   if (IsFloat(array.dtype))
                     return LoadFloats(array, offset, stride, size, target.reals + done);
                   for (int64_t i = 0; i < size; ++i)
                     target.wholes[done + i] = LoadInteger(array, offset + i * stride);
                 });
  }

  void Store(const Register& result) const {
    const bool real = IsFloat(op_.out.dtype);
    ForEachRunOf(op_.out_strides, [&](int64_t done, int64_t size, int64_t offset, int64_t stride) {
      if (real && stride == 1) return StoreFloats(result.reals + done, size, op_.out, offset);
      for (int64_t i = 0; i < size; ++i) {
        if (real) {
          StoreAs(op_.out, offset + i * stride, result.reals[done + i]);
        } else {
          StoreAs(op_.out, offset + i * stride, result.wholes[done + i]);
        }
      }
    });
  }

  // Operand `i` as T, in `spare` if it has to be converted.
  template <class T>
  const T* Operand(const Instruction& instruction, int i, T* spare) {
    using Other = std::conditional_t<std::is_same_v<T, float>, int64_t, float>;
    const int operand = instruction.operands[i];
    Register& source = registers_[operand];
    if (IsFloat(OperandType(op_, operand)) == std::is_same_v<T, float>) return source.As<T>();
    const bool condition = IsCondition(instruction.function, i);
    std::transform(source.As<Other>(), source.As<Other>() + count_, spare, [=](Other value) {
      return condition ? static_cast<T>(value != 0) : CastTo<T>(value);
    });
    return spare;
  }

  template <class T>
  void Execute(const Instruction& instruction, int target) {
    T* out = registers_[target].As<T>();
    if (instruction.function == Function::kConstant) {
      std::fill_n(out, count_,
                  instruction.integer ? CastTo<T>(instruction.whole) : CastTo<T>(instruction.real));
    } else if (instruction.function == Function::kIndex) {
      for (int64_t i = 0; i < count_; ++i)
        out[i] = static_cast<T>((start_ + i) % op_.shape[op_.rank - 1]);
    } else {
      T spares[3][kMapPiece];
      const int arity = Arity(instruction.function);
      const T* a = Operand(instruction, 0, spares[0]);
      const T* b = arity > 1 ? Operand(instruction, 1, spares[1]) : a;
      const T* c = arity > 2 ? Operand(instruction, 2, spares[2]) : a;
      WithAnyFunction(instruction.function, [&]<class Constant>(Constant) {
        const auto loop = [a, b, c, out, count = count_] {
          for (int64_t i = 0; i < count; ++i) out[i] = Evaluate<Constant::value>(a[i], b[i], c[i]);
        };
        if constexpr (std::is_same_v<T, float>) {
          Vectorized(loop);
        } else {
          loop();
        }
      });
    }
    if constexpr (std::is_integral_v<T>) {
      if (WrapsToI32(instruction)) {
        std::transform(out, out + count_, out, [](T value) { return static_cast<int32_t>(value); });
      }
    }
    Narrow(out, instruction.dtype, registers_[target]);
  }

  // Leaves in `target` what an array of `dtype` would hold.
  template <class T>
  void Narrow(const T* values, DType dtype, Register& target) const {
    const auto convert = [&](auto* out, auto cast) {
      std::transform(values, values + count_, out, cast);
    };
    if (dtype == DType::kBool) return convert(target.wholes, [](T value) { return value != 0; });
    if (dtype == DType::kI32)
      return convert(target.wholes, [](T x) { return Saturate<int32_t>(x); });
    if (dtype == DType::kI64) return convert(target.wholes, CastTo<int64_t, T>);
    if (!std::is_same_v<T, float>) convert(target.reals, CastTo<float, T>);
    if (dtype == DType::kF32) return;
    WithFloatType(dtype, [&]<class Stored>(Stored) {
      Stored rounded[kMapPiece];
      StoreFloats(target.reals, count_, {rounded, dtype}, 0);
      LoadFloats({rounded, dtype}, 0, count_, target.reals);
    });
  }

  const Map& op_;
  const int64_t start_;
  const int64_t count_;
  Register registers_[kOperands];
};

template <class Bits>
void CopyRun(const Bits* source, int64_t source_stride, int64_t count, Bits* target,
             int64_t target_stride) {
  if (source_stride == 1 && target_stride == 1) {
    std::copy_n(source, count, target);
  } else {
    for (int64_t i = 0; i < count; ++i) target[i * target_stride] = source[i * source_stride];
  }
}

template <class Bits>
void CopyRows(const Map& op, const Strided& source, ThreadPool& pool) {
  const int last = op.rank - 1;
  pool.ParallelFor(ElementCount(op.rank, op.shape), GrainFor(1), [&](int64_t begin, int64_t end) {
    ForEachRun(op.rank, op.shape, begin, end - begin, [&](int64_t done, int64_t size) {
      CopyRun(static_cast<const Bits*>(source.array.data) +
                  OffsetOf(begin + done, op.rank, op.shape, source.strides),
              source.strides[last], size,
              static_cast<Bits*>(op.out.data) +
                  OffsetOf(begin + done, op.rank, op.shape, op.out_strides),
              op.out_strides[last]);
    });
  });
}

// In square tiles of the last axis and `across`, so that both sides use whole cache lines.
template <class Bits>
void CopyTiles(const Map& op, const Strided& source, int across, ThreadPool& pool) {
  constexpr int64_t kSide = 32;
  const int last = op.rank - 1;
  Extents tiles = op.shape;
  Extents source_steps = source.strides;
  Extents target_steps = op.out_strides;
  Extents row_steps{};
  Extents column_steps{};
  row_steps[across] = column_steps[last] = kSide;
  for (const int axis : {across, last}) {
    tiles[axis] = CeilDiv(tiles[axis], kSide);
    source_steps[axis] *= kSide;
    target_steps[axis] *= kSide;
  }
  pool.ParallelFor(
      ElementCount(op.rank, tiles), GrainFor(kSide * kSide), [&](int64_t begin, int64_t end) {
        for (int64_t tile = begin; tile < end; ++tile) {
          const auto at = [&](const Extents& steps) {
            return OffsetOf(tile, op.rank, tiles, steps);
          };
          const Bits* from = static_cast<const Bits*>(source.array.data) + at(source_steps);
          Bits* to = static_cast<Bits*>(op.out.data) + at(target_steps);
          const int64_t rows = std::min(kSide, op.shape[across] - at(row_steps));
          const int64_t columns = std::min(kSide, op.shape[last] - at(column_steps));
          for (int64_t row = 0; row < rows; ++row) {
            CopyRun(from + row, source.strides[last], columns, to + row * op.out_strides[across],
                    op.out_strides[last]);
          }
        }
      });
}

}  // namespace

template <>
void Run(const Map& op, ThreadPool& pool) {
  if (const Strided* source = CopiedInput(op)) {
    const int across = TransposedAxis(op, *source);
    return WithBitsType(op.out.dtype, [&]<class Bits>(Bits) {
      across < 0 ? CopyRows<Bits>(op, *source, pool) : CopyTiles<Bits>(op, *source, across, pool);
    });
  }
  pool.ParallelFor(ElementCount(op.rank, op.shape), GrainFor(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kMapPiece)
      Piece(op, i, std::min(kMapPiece, end - i)).Solve();
  });
}

}  // namespace ballast::kernels::cpu
