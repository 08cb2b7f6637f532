// Reductions and running sums. Floats are added in float64.
#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd.h"
#include "kernels/reduce_math.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int64_t kColumns = 256;  // Of the inner axis, to a task.

void LoadTerms(const In& x, int64_t start, int64_t count, double* terms) {
  float buffer[kPiece];
  std::copy_n(ViewFloats(x, start, count, buffer), count, terms);
}

void LoadTerms(const In& x, int64_t start, int64_t count, int64_t* terms) {
  for (int64_t i = 0; i < count; ++i) terms[i] = LoadInteger(x, start + i);
}

// Calls body(outer, column, columns) for each strip of the inner axis.
template <class AnyOp, class Body>
void ForEachStrip(const AnyOp& op, ThreadPool& pool, Body body) {
  const int64_t strips = CeilDiv(op.inner, kColumns);
  const int64_t grain = GrainFor(op.length * std::min(op.inner, kColumns));
  pool.ParallelFor(op.outer * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % strips * kColumns;
      body(task / strips, column, std::min(kColumns, op.inner - column));
    }
  });
}

template <class T>
void ReduceStrip(const Reduce& op, int64_t outer, int64_t column, int64_t columns) {
  const Reducer<T> reducer{op.reduction};
  T totals[kColumns];
  T terms[kPiece];
  std::fill_n(totals, columns, reducer.Identity());
  const int64_t step = op.inner == 1 ? kPiece : 1;
  for (int64_t i = 0; i < op.length; i += step) {
    const int64_t count = op.inner == 1 ? std::min(step, op.length - i) : columns;
    LoadTerms(op.x, (outer * op.length + i) * op.inner + column, count, terms);
    if (op.inner == 1) {
      totals[0] = reducer(
          totals[0], Fold(count, reducer.Identity(), [&](int64_t j) { return terms[j]; }, reducer));
    } else {
      std::transform(totals, totals + columns, terms, totals, reducer);
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    StoreAs(op.out, outer * op.inner + column + j, reducer.Finish(totals[j], op.length));
  }
}

template <class T>
void AccumulateStrip(const CumulativeSum& op, int64_t outer, int64_t column, int64_t columns) {
  const Reducer<T> add{Reduction::kSum};
  T totals[kColumns];
  T terms[kColumns];
  std::fill_n(totals, columns, 0);
  for (int64_t i = 0; i < op.length; ++i) {
    const int64_t start = (outer * op.length + i) * op.inner + column;
    LoadTerms(op.x, start, columns, terms);
    for (int64_t j = 0; j < columns; ++j) {
      totals[j] = add(totals[j], terms[j]);
      StoreAs(op.out, start + j, totals[j]);
    }
  }
}

}  // namespace

template <>
void Run(const Reduce& op, ThreadPool& pool) {
  const auto reduce = IsFloat(op.x.dtype) ? ReduceStrip<double> : ReduceStrip<int64_t>;
  ForEachStrip(op, pool, [&](auto... strip) { reduce(op, strip...); });
}

template <>
void Run(const CumulativeSum& op, ThreadPool& pool) {
  const auto accumulate = IsFloat(op.x.dtype) ? AccumulateStrip<double> : AccumulateStrip<int64_t>;
  ForEachStrip(op, pool, [&](auto... strip) { accumulate(op, strip...); });
}

}  // namespace ballast::kernels::cpu
