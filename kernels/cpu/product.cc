// Product and Convolution, as batches of matrix products whose operands are gathered into dense
// panels of floats. A convolution multiplies a group's filters by the patches of an image.
#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/multiply.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int kTileRows = 96;
constexpr int kTileColumns = 13 * kStripColumns;  // Odd, so that a strip spreads over cache sets.
constexpr int kPanelDepth = 64;

struct Sizes {
  int64_t batch, m, n, k;
};

struct Span {
  int64_t first;
  int count;
};

Span SpanAt(int64_t first, int most, int64_t end) {
  return {first, static_cast<int>(std::min<int64_t>(most, end - first))};
}

struct MatrixView {
  In array;
  int64_t start;
  int64_t row_stride;
  int64_t column_stride;

  // Reads along whichever axis is adjacent.
  void Pack(Span rows, Span columns, float* panel, int pitch) const {
    const int64_t corner = start + rows.first * row_stride + columns.first * column_stride;
    if (row_stride == 1 && column_stride > 1) {
      for (int column = 0; column < columns.count; ++column) {
        float buffer[std::max(kTileRows, kPanelDepth)];
        const float* values =
            ViewFloats(array, corner + column * column_stride, rows.count, buffer);
        for (int row = 0; row < rows.count; ++row) panel[row * pitch + column] = values[row];
      }
      return;
    }
    constexpr int kRowsAhead = 4;
    const int64_t size = Info(array.dtype).block_bytes;
    for (int row = 0; row < rows.count; ++row) {
      const int64_t offset = corner + row * row_stride;
      for (int64_t byte = 0; byte < columns.count * size; byte += kCacheLine) {
        Prefetch(array.data, (offset + kRowsAhead * row_stride) * size + byte);
      }
      LoadFloats(array, offset, column_stride, columns.count, panel + row * pitch);
    }
  }
};

// The matrix whose column p is the patch under output pixel p, in the order of a filter.
struct Patches {
  const Convolution& op;
  int64_t first_plane;

  void Pack(Span taps, Span pixels, float* panel, int pitch) const {
    const Extents shape = {op.out_size[0], op.out_size[1]};
    for (int row = 0; row < taps.count; ++row) {
      const int64_t tap = taps.first + row;
      const int64_t plane = first_plane + tap / (op.kernel[0] * op.kernel[1]);
      const int64_t top = tap / op.kernel[1] % op.kernel[0] * op.dilation[0] - op.padding[0];
      const int64_t left = tap % op.kernel[1] * op.dilation[1] - op.padding[1];
      ForEachRun(2, shape, pixels.first, pixels.count, [&](int64_t done, int64_t size) {
        const int64_t pixel = pixels.first + done;
        LoadLine(plane, top + pixel / shape[1] * op.stride[0],
                 left + pixel % shape[1] * op.stride[1], size, panel + row * pitch + done);
      });
    }
  }

  // `count` values a stride apart, from (y, x) on. Those outside the image are zeros.
  void LoadLine(int64_t plane, int64_t y, int64_t x, int64_t count, float* target) const {
    const int64_t stride = op.stride[1];
    const int64_t begin = std::clamp<int64_t>(CeilDiv(-x, stride), 0, count);
    const int64_t end = y < 0 || y >= op.size[0]
                            ? begin
                            : std::clamp(CeilDiv(op.size[1] - x, stride), begin, count);
    std::fill(target, target + begin, 0.0F);
    std::fill(target + end, target + count, 0.0F);
    if (begin == end) return;
    LoadFloats(op.x, (plane * op.size[0] + y) * op.size[1] + x + begin * stride, stride,
               end - begin, target + begin);
  }
};

// One product of a batch: out = a b, plus a bias for each row.
template <class Right>
struct Factors {
  MatrixView a;
  Right b;
  In bias;
  int64_t first_bias;
};

template <class Right>
void ComputeTile(const Factors<Right>& factors, const Sizes& sizes, int64_t item, Span rows,
                 Span columns, const Out& out) {
  alignas(kCacheLine) float a[kTileRows * kPanelDepth];
  alignas(kCacheLine) float b[kPanelDepth * kTileColumns];
  alignas(kCacheLine) float sums[kTileRows * kTileColumns];
  const int pitch = RoundUp(columns.count, kStripColumns);
  if (pitch != columns.count) std::fill_n(b, std::min<int64_t>(sizes.k, kPanelDepth) * pitch, 0.0F);
  for (int row = 0; row < rows.count; ++row) {
    std::fill_n(sums + row * pitch, pitch,
                LoadOr(factors.bias, factors.first_bias + rows.first + row, 0));
  }
  for (int64_t k = 0; k < sizes.k; k += kPanelDepth) {
    const Span depth = SpanAt(k, kPanelDepth, sizes.k);
    factors.a.Pack(rows, depth, a, kPanelDepth);
    factors.b.Pack(depth, columns, b, pitch);
    Multiply<6>(a, kPanelDepth, rows.count, b, depth.count, pitch, sums);
  }
  for (int row = 0; row < rows.count; ++row) {
    StoreFloats(sums + row * pitch, columns.count, out,
                (item * sizes.m + rows.first + row) * sizes.n + columns.first);
  }
}

template <class FactorsOf>
void MultiplyBatch(const Sizes& sizes, const Out& out, Part part, ThreadPool& pool,
                   FactorsOf factors_of) {
  const int64_t down = CeilDiv(sizes.m, kTileRows);
  const int64_t across = CeilDiv(sizes.n, kTileColumns);
  const int64_t grain = GrainFor(std::min<int64_t>(sizes.n, kTileColumns) * (sizes.k + sizes.m));
  ForEachTask(sizes.batch * down * across, grain, part, pool, [&](int64_t tile) {
    const int64_t item = tile / (down * across);
    ComputeTile(factors_of(item), sizes, item,
                SpanAt(tile / across % down * kTileRows, kTileRows, sizes.m),
                SpanAt(tile % across * kTileColumns, kTileColumns, sizes.n), out);
  });
}

}  // namespace

template <>
void Run(const Product& op, ThreadPool& pool) {
  const Sizes sizes = {ElementCount(op.rank, op.batch), op.m, op.n, op.k};
  MultiplyBatch(sizes, op.out, op.part, pool, [&](int64_t item) {
    const auto view = [&](const Strided& operand) {
      return MatrixView{operand.array, OffsetOf(item, op.rank, op.batch, operand.strides),
                        operand.strides[op.rank], operand.strides[op.rank + 1]};
    };
    return Factors<MatrixView>{view(op.a), view(op.b), {}, 0};
  });
}

template <>
void Run(const Convolution& op, ThreadPool& pool) {
  const int64_t channels = op.in_channels / op.groups;
  const Sizes sizes = {op.batch * op.groups, op.out_channels / op.groups,
                       op.out_size[0] * op.out_size[1], channels * op.kernel[0] * op.kernel[1]};
  MultiplyBatch(sizes, op.out, op.part, pool, [&](int64_t item) {
    const int64_t first_filter = item % op.groups * sizes.m;
    return Factors<Patches>{{op.weight, first_filter * sizes.k, sizes.k, 1},
                            {op, item * channels},
                            op.bias,
                            first_filter};
  });
}

}  // namespace ballast::kernels::cpu
