#include <algorithm>
#include <functional>
#include <span>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

void SelectRow(const TopK& op, int64_t row) {
  // A heap of the best so far, with the weakest on top. Any value outranks the zeros it starts as.
  uint64_t storage[kMaxTopK];
  const std::span<uint64_t> best(storage, op.k);
  std::ranges::fill(best, 0);
  ForEachPiece(op.x, row * op.columns, op.columns,
               [&](const float* x, int64_t offset, int64_t size) {
                 for (int64_t i = 0; i < size; ++i) {
                   const uint64_t rank = Rank(x[i], static_cast<uint32_t>(offset + i));
                   if (rank < best.front()) continue;
                   std::ranges::pop_heap(best, std::greater());
                   best.back() = rank;
                   std::ranges::push_heap(best, std::greater());
                 }
               });
  std::ranges::sort_heap(best, std::greater());
  for (int place = 0; place < op.k; ++place) StoreRanked(op, row, place, best[place]);
}

}  // namespace

template <>
void Run(const TopK& op, ThreadPool& pool) {
  if (op.k == 0) return;
  pool.ParallelFor(op.rows, GrainFor(op.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) SelectRow(op, row);
  });
}

}  // namespace ballast::kernels::cpu
