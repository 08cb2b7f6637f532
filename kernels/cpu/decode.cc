#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/fault.h"
#include "kernels/cpu/groups.h"
#include "kernels/cpu/simd.h"
#include "kernels/functions.h"

namespace ballast::kernels::cpu {
namespace {

// Format::Decode, an octet at a time.
template <class F, class Isa>
void DecodeBlocks(const typename F::Block* blocks, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    ForEachGroup<F, Isa>(blocks[i], [&](const formats::Group& group) {
      for (int j = 0; j < 4; ++j, out += kLanes) {
        StoreLanes(out, OctetOf<Isa>(group, j) * group.scale.of[j / 2] + group.offset.of[j / 2]);
      }
    });
  }
}

void GatherRow(const Gather& op, int64_t i) {
  const Matrix& table = op.table;
  const int64_t row = LoadInteger(op.indices, i);
  const bool valid = row >= 0 && row < table.rows;
  if (!valid) Raise(*op.fault, op.tag, row);
  float values[kPiece];
  for (int64_t column = 0; column < table.columns; column += kPiece) {
    const int64_t size = std::min(kPiece, table.columns - column);
    if (valid) {
      const int64_t offset = ByteSize(table.dtype, row * table.columns + column);
      Decode(table.dtype, static_cast<const uint8_t*>(table.data) + offset, size, values);
    } else {
      std::fill_n(values, size, 0.0F);
    }
    StoreFloats(values, size, op.out, i * table.columns + column);
  }
}

}  // namespace

void Decode(DType dtype, const void* blocks, int64_t values, float* out) {
  if (IsFloat(dtype)) return LoadFloats({blocks, dtype}, 0, values, out);
  formats::WithFormat(dtype, [=]<class F>(F) {
    Vectorized([=]<class Isa>(Isa) {
      DecodeBlocks<F, Isa>(static_cast<const typename F::Block*>(blocks),
                           values / formats::kBlockValues<F>, out);
    });
  });
}

template <>
void Run(const Gather& op, ThreadPool& pool) {
  pool.ParallelFor(op.count, GrainFor(op.table.columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) GatherRow(op, i);
  });
}

}  // namespace ballast::kernels::cpu
