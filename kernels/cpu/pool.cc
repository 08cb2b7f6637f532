#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/reduce_math.h"

namespace ballast::kernels::cpu {
namespace {

void PoolSequence(const Pool& op, int64_t sequence) {
  const PooledRows rows(op, sequence);
  for (int64_t column = 0; column < op.columns; column += kPiece) {
    const int64_t size = std::min(kPiece, op.columns - column);
    double totals[kPiece];
    std::fill_n(totals, size, rows.reducer.Identity());
    float buffer[kPiece];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* x = ViewFloats(op.x, row * op.columns + column, size, buffer);
      std::transform(totals, totals + size, x, totals, rows.reducer);
    }
    for (int64_t i = 0; i < size; ++i) buffer[i] = rows.Finish(totals[i]);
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
