#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/fault.h"
#include "kernels/functions.h"

namespace ballast::kernels::cpu {
namespace {

// Elements [start, start + count), which lie along the last axis.
template <class Bits>
void TakeRun(const Take& op, int64_t start, int64_t count) {
  const int last = op.rank - 1;
  const auto* x = static_cast<const Bits*>(op.x.array.data);
  const int64_t x_offset = OffsetOf(start, op.rank, op.shape, op.x.strides);
  const int64_t index_offset = OffsetOf(start, op.rank, op.shape, op.indices.strides);
  Bits* out = static_cast<Bits*>(op.out.data) + start;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index =
        LoadInteger(op.indices.array, index_offset + i * op.indices.strides[last]);
    const bool valid = index >= 0 && index < op.axis_size;
    if (!valid && op.fault != nullptr) Raise(*op.fault, op.tag, index);
    out[i] = valid ? x[x_offset + i * op.x.strides[last] + index * op.axis_stride] : 0;
  }
}

}  // namespace

template <>
void Run(const Take& op, ThreadPool& pool) {
  const auto take = WithBitsType(op.out.dtype, []<class Bits>(Bits) { return &TakeRun<Bits>; });
  pool.ParallelFor(ElementCount(op.rank, op.shape), GrainFor(1), [&](int64_t begin, int64_t end) {
    ForEachRun(op.rank, op.shape, begin, end - begin,
               [&](int64_t done, int64_t size) { take(op, begin + done, size); });
  });
}

}  // namespace ballast::kernels::cpu
