#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd.h"
#include "kernels/functions.h"

namespace ballast::kernels::cpu {
namespace {

// The values of `operand` for elements [start, start + count) of the output.
const float* ViewOperand(const Elementwise& op, const Elementwise::Operand& operand, int64_t start,
                         int64_t count, float* buffer) {
  const In& array = operand.array;
  if (array.data == nullptr) {
    std::fill_n(buffer, count, operand.scalar);
    return buffer;
  }
  return ViewStrided({array, operand.strides}, op.rank, op.shape, start, count, buffer);
}

void ComputePiece(const Elementwise& op, int64_t start, int64_t count) {
  float a_buffer[kPiece];
  float b_buffer[kPiece];
  float results[kPiece];
  const float* a = ViewOperand(op, op.a, start, count, a_buffer);
  const float* b = IsBinary(op.function) ? ViewOperand(op, op.b, start, count, b_buffer) : a;
  WithFunction(op.function, [&]<class Constant>(Constant) {
    Vectorized([a, b, count, out = +results] {
      for (int64_t i = 0; i < count; ++i) out[i] = Apply<Constant::value>(a[i], b[i]);
    });
  });
  StoreFloats(results, count, op.out, start);
}

}  // namespace

template <>
void Run(const Elementwise& op, ThreadPool& pool) {
  pool.ParallelFor(ElementCount(op), GrainFor(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kPiece) ComputePiece(op, i, std::min(kPiece, end - i));
  });
}

}  // namespace ballast::kernels::cpu
