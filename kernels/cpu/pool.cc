#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

void PoolSequence(const Pool& op, int64_t sequence) {
  const RowRange rows = PooledRows(op, sequence);
  for (int64_t column = 0; column < op.columns; column += kPiece) {
    const int64_t size = std::min(kPiece, op.columns - column);
    double sums[kPiece] = {};
    float buffer[kPiece];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* x = ViewFloats(op.x, row * op.columns + column, size, buffer);
      for (int64_t i = 0; i < size; ++i) sums[i] += x[i];
    }
    for (int64_t i = 0; i < size; ++i) buffer[i] = rows.Mean(sums[i]);
    StoreFloats(buffer, size, op.out, sequence * op.columns + column);
  }
}

}  // namespace

template <>
void Run(const Pool& op, ThreadPool& pool) {
  pool.ParallelFor(op.sequences, 1, [&](int64_t begin, int64_t end) {
    for (int64_t sequence = begin; sequence < end; ++sequence) PoolSequence(op, sequence);
  });
}

}  // namespace ballast::kernels::cpu
