// Normalize, BatchNormalize and Softmax. Statistics are doubles, so no float's square overflows.
#include <algorithm>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

// The sum of term(x) over x[start : start + count].
template <class Term>
double SumOver(const In& x, int64_t start, int64_t count, Term term) {
  double sum = 0;
  ForEachPiece(x, start, count, [&](const float* values, int64_t /*offset*/, int64_t size) {
    sum += Sum(size, [&](int64_t i) { return term(values[i]); });
  });
  return sum;
}

void NormalizeRow(const Normalize& op, int64_t start) {
  double mean = 0;
  if (op.norm == Norm::kLayer) {
    mean = SumOver(op.x, start, op.columns, [](double x) { return x; }) /
           static_cast<double>(op.columns);
  }
  const double factor = NormFactor(
      op, SumOver(op.x, start, op.columns, [=](double x) { return (x - mean) * (x - mean); }));

  ForEachPiece(op.x, start, op.columns, [&](const float* x, int64_t offset, int64_t size) {
    float results[kPiece];
    float buffer[kPiece];
    for (int64_t i = 0; i < size; ++i) results[i] = static_cast<float>((x[i] - mean) * factor);
    if (op.weight.data != nullptr) {
      const float* weight = ViewFloats(op.weight, offset, size, buffer);
      for (int64_t i = 0; i < size; ++i) results[i] *= weight[i];
    }
    if (op.bias.data != nullptr) {
      const float* bias = ViewFloats(op.bias, offset, size, buffer);
      for (int64_t i = 0; i < size; ++i) results[i] += bias[i];
    }
    StoreFloats(results, size, op.out, start + offset);
  });
}

void SoftmaxRow(const Softmax& op, int64_t start) {
  const SoftmaxTerms terms(op.scale);
  float peak = -kInfinity;
  ForEachPiece(op.x, start, op.columns, [&](const float* x, int64_t /*offset*/, int64_t size) {
    peak = std::max(peak, Max(size, [&](int64_t i) { return terms.Logit(x[i]); }));
  });
  const float factor = SoftmaxTerms::Factor(static_cast<float>(
      SumOver(op.x, start, op.columns, [=](float x) { return terms.Term(x, peak); })));

  ForEachPiece(op.x, start, op.columns, [&](const float* x, int64_t offset, int64_t size) {
    float results[kPiece];
    for (int64_t i = 0; i < size; ++i) results[i] = terms.Term(x[i], peak) * factor;
    StoreFloats(results, size, op.out, start + offset);
  });
}

// Neighbouring channels are done together, so that reads are long even when `inner` is 1.
constexpr int64_t kChannelsTogether = 64;

// Calls visit(channel, i) for each value i of a piece that starts `offset` values into channel 0.
template <class Visit>
void ForEachByChannel(int64_t inner, int64_t offset, int64_t size, Visit visit) {
  for (int64_t i = 0, channel = offset / inner; i < size; ++channel) {
    const int64_t stop = std::min(size, (channel + 1) * inner - offset);
    for (; i < stop; ++i) visit(channel, i);
  }
}

void NormalizeChannels(const BatchNormalize& op, int64_t begin, int64_t end) {
  const int64_t channels = end - begin;
  const auto for_each_piece = [&](auto body) {
    for (int64_t outer = 0; outer < op.outer; ++outer) {
      const int64_t start = (outer * op.channels + begin) * op.inner;
      ForEachPiece(
          op.x, start, channels * op.inner,
          [&](const float* x, int64_t offset, int64_t size) { body(x, start, offset, size); });
    }
  };

  ShiftedSums sums[kChannelsTogether];
  if (op.mean.data == nullptr) {
    float firsts[kChannelsTogether];
    for (int64_t c = 0; c < channels; ++c) firsts[c] = FirstOfChannel(op, begin + c);
    for_each_piece([&](const float* x, int64_t /*start*/, int64_t offset, int64_t size) {
      ForEachByChannel(op.inner, offset, size,
                       [&](int64_t c, int64_t i) { sums[c].Add(x[i], firsts[c]); });
    });
  }

  ChannelNorm norms[kChannelsTogether];
  for (int64_t c = 0; c < channels; ++c) norms[c] = NormOfChannel(op, begin + c, sums[c]);
  for_each_piece([&](const float* x, int64_t start, int64_t offset, int64_t size) {
    float results[kPiece];
    ForEachByChannel(op.inner, offset, size,
                     [&](int64_t c, int64_t i) { results[i] = norms[c](x[i]); });
    StoreFloats(results, size, op.out, start + offset);
  });
}

template <auto kComputeRow, class RowOp>
void ForEachRow(const RowOp& op, ThreadPool& pool) {
  if (op.columns == 0) return;
  pool.ParallelFor(op.rows, GrainFor(op.columns), [&](int64_t begin, int64_t end) {
    Vectorized([&] {
      for (int64_t row = begin; row < end; ++row) kComputeRow(op, row * op.columns);
    });
  });
}

}  // namespace

template <>
void Run(const Normalize& op, ThreadPool& pool) {
  ForEachRow<NormalizeRow>(op, pool);
}

template <>
void Run(const Softmax& op, ThreadPool& pool) {
  ForEachRow<SoftmaxRow>(op, pool);
}

template <>
void Run(const BatchNormalize& op, ThreadPool& pool) {
  if (op.outer == 0 || op.inner == 0) return;
  pool.ParallelFor(
      op.channels, CeilDiv(kChannelsTogether, op.inner),
      [&](int64_t begin, int64_t end) { Vectorized([&] { NormalizeChannels(op, begin, end); }); });
}

}  // namespace ballast::kernels::cpu
