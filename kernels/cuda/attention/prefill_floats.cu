// Attention for many queries in F32, on the tensor cores, with each float as two TF32 terms.
//
// The schedule is that of prefill.cu. Keys and values stay F32 in shared memory, queries in
// registers, and all are split as they are used.
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/tf32_terms.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = kPageTokens;
constexpr int kFour = 4;  // Floats that one access moves.

// Each is padded so that the lanes of its own product differ in bank.
template <int kSize>
struct Shared {
  float keys[kKeys][kSize + 16];
  float values[kKeys][kSize + 4];
};

// Of each kStep columns of rows g and g + 8, lane (g, t) has the t-th four.
template <int kSize>
using Queries = Values<kFour>[2][kSize / kStep];

// Starts to copy `count` rows of `size` floats, with zeros around them.
template <int kSize, int kPitch>
BALLAST_DEVICE void CopyFloats(const Attention& op, const uint8_t* rows, int size, int count,
                               float (&target)[kKeys][kPitch]) {
  constexpr int kRowThreads = kSize / kFour;
  constexpr int kPassRows = kThreads / kRowThreads;
  if (count == 0) return;
  const int column = threadIdx.x % kRowThreads * kFour;
  const int first = threadIdx.x / kRowThreads;
  const int64_t stride = KeyStride(op, size);
  const float* source = reinterpret_cast<const float*>(rows) + first * stride + column;
#pragma unroll 4
  for (int row = first; row < kKeys; row += kPassRows, source += kPassRows * stride) {
    ptx::CopyAsync(ptx::SharedAddress(&target[row][column]), source, row < count && column < size);
  }
}

template <int kSize>
BALLAST_DEVICE void LoadQueries(const Attention& op, const RowTile& tile, int first_row,
                                Queries<kSize>& queries) {
  const int own = LaneColumn() * 2;
  WithConstantDType(op.q.dtype, [&](DType dtype) {
    Unrolled<2>([&](int half) {
      const int64_t start = tile.QueryRow(first_row + LaneRow() + 8 * half) * op.head_size + own;
      Unrolled<kSize / kStep>([&](int step) {
        queries[half][step] = step * kStep + own < op.head_size
                                  ? Packet<kFour>::Load({op.q.data, dtype}, start + step * kStep)
                                  : Values<kFour>{};
      });
    });
  });
}

// The order of the columns does not matter, as long as both operands have the same.
template <int kSize>
BALLAST_DEVICE void Score(const Queries<kSize>& queries, const Shared<kSize>& shared,
                          float (&scores)[kKeys / 2]) {
  Unrolled<kSize / kStep>([&](int step) {
    const auto& top = queries[0][step].at;
    const auto& bottom = queries[1][step].at;
    const Tf32Terms<4> first({top[0], bottom[0], top[1], bottom[1]});
    const Tf32Terms<4> second({top[2], bottom[2], top[3], bottom[3]});
    Unrolled<kKeys / 8>([&](int i) {
      const auto key = *reinterpret_cast<const float4*>(
          &shared.keys[8 * i + LaneRow()][step * kStep + LaneColumn() * 2]);
      MmaTerms(Fragment(scores, i), first, Tf32Terms<2>({key.x, key.y}));
      MmaTerms(Fragment(scores, i), second, Tf32Terms<2>({key.z, key.w}));
    });
  });
}

// A page's products are summed apart, and then added with rounding, or a long text's would drift.
template <int kSize>
BALLAST_DEVICE void AddValues(float (&weights)[kKeys / 2], const Shared<kSize>& shared,
                              float (&sums)[kSize / 2]) {
  constexpr int kColumns = std::min(kSize, 64);  // At a time, for want of registers.
  Unrolled<kSize / kColumns>([&](int part) {
    float added[kColumns / 2] = {};
    Unrolled<kKeys / 8>([&](int step) {
      const float (&own)[4] = Fragment(weights, step);
      const Tf32Terms<4> terms({own[0], own[2], own[1], own[3]});
      const auto* rows = &shared.values[8 * step + LaneColumn()];
      Unrolled<kColumns / 8>([&](int i) {
        const int column = part * kColumns + 8 * i + LaneRow();
        MmaTerms(Fragment(added, i), terms, Tf32Terms<2>({rows[0][column], rows[1][column]}));
      });
    });
    Unrolled<kColumns / 2>([&](int i) { sums[part * kColumns / 2 + i] += added[i]; });
  });
}

template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize <= 64 ? 3 : 2)
    PrefillFloats(const __grid_constant__ Work work) {
  using Softmax = OnlineSoftmax<float, kSize, kKeys>;
  extern __shared__ __align__(kAtomBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  const Attention& op = work.op;
  const RowTile tile(work, kWarps * kWarpRows);
  AwaitPredecessor();
  if (tile.rows() == 0) return;

  const int first_row = threadIdx.x / kWarpSize * kWarpRows;
  const bool has_rows = first_row < tile.rows();
  const KeyRange range = tile.VisibleToAny();
  KeyRun run = tile.KeysFrom<float>(range.begin, range.end);
  CopyFloats<kSize>(op, run.k, op.head_size, run.count, shared.keys);
  Queries<kSize> queries;
  LoadQueries<kSize>(op, tile, first_row, queries);

  Softmax softmax(work, tile, first_row);
  typename Softmax::Sums sums = {};
  for (int key = range.begin; key < range.end; key += kKeys) {
    TurnRing<2>();
    CopyFloats<kSize>(op, run.v, op.value_size, run.count, shared.values);
    run = tile.KeysFrom<float>(key + kKeys, range.end);
    typename Softmax::Scores scores = {};
    if (has_rows) Score<kSize>(queries, shared, scores);

    TurnRing<2>();
    CopyFloats<kSize>(op, run.k, op.head_size, run.count, shared.keys);
    if (!has_rows) continue;
    softmax.Adjust(scores, key);
    softmax.Weigh(scores, key);
    softmax.Rescale(sums);
    AddValues<kSize>(scores, shared, sums);
  }
  if (has_rows) softmax.Store(sums);
}

template <int kSize>
Kernel KernelOfSize() {
  return {.function = PrefillFloats<kSize>,
          .tile_rows = kWarps * kWarpRows,
          .threads = kThreads,
          .shared_bytes = sizeof(Shared<kSize>)};
}

}  // namespace

std::optional<Kernel> FloatPrefillKernel(const Attention& op) {
  const int size = std::max(op.head_size, op.value_size);
  if (KeyType(op) != DType::kF32 || (op.head_size | op.value_size) % kChunkValues != 0 ||
      size > 128)
    return std::nullopt;
  return size <= 32 ? KernelOfSize<32>() : size <= 64 ? KernelOfSize<64>() : KernelOfSize<128>();
}

}  // namespace ballast::kernels::cuda::attention
