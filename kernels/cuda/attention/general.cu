// Attention for any type and head size, in F32 arithmetic without the tensor cores.
//
// A block keeps 16 queries and their sums in shared memory, and passes a page of keys, and then of
// values, through a 64 x 64 panel. A warp owns 4 rows. Its lanes own two keys each while scoring,
// and two columns each while summing.
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/split.cuh"

namespace ballast::kernels::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = kSplitTileRows / kWarps;  // Of a warp.
constexpr int kColumns = 64;                    // Of the panel.
constexpr int kPitch = kColumns + 4;            // So that lanes read different banks.

// The queries and the sums follow it.
struct alignas(16) Shared {
  float panel[kPageTokens][kPitch];
  float weights[kSplitTileRows][kPageTokens];
  float largest[kSplitTileRows];
  float totals[kSplitTileRows];
};

BALLAST_HOST_DEVICE int Padded(int size) { return RoundUp(size, kColumns); }

BALLAST_DEVICE float4 LoadQuad(const float* values) {
  return *reinterpret_cast<const float4*>(values);
}

BALLAST_DEVICE float AddProducts(float sum, const float4& a, const float4& b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

template <class Combine>
BALLAST_DEVICE float AcrossWarp(float value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The whole block replaces the panel with columns from `first_column` of `count` rows of `size`.
template <class T>
BALLAST_DEVICE void LoadPanel(const Attention& op, const uint8_t* rows, int size, int count,
                              int first_column, Shared& shared) {
  constexpr int kPassRows = kThreads / kColumns;
  const int row = threadIdx.x / kColumns;
  const int column = threadIdx.x % kColumns;
  const int64_t stride = KeyStride(op, size);
  const T* source = reinterpret_cast<const T*>(rows) + row * stride + first_column + column;
  if (first_column + column >= size) count = 0;
  std::conditional_t<kIsQuantized<T>, float, T> values[kPageTokens / kPassRows] = {};
#pragma unroll
  for (int i = 0; i < kPageTokens / kPassRows; ++i, source += kPassRows * stride) {
    if (i * kPassRows + row >= count) continue;
    if constexpr (kIsQuantized<T>) {
      values[i] = q8::Decode(rows, size, i * kPassRows + row, first_column + column);
    } else {
      values[i] = *source;
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPageTokens / kPassRows; ++i) {
    shared.panel[i * kPassRows + row][column] = static_cast<float>(values[i]);
  }
  __syncthreads();
}

// Adds the panel's part of the products of a warp's rows and a lane's keys.
BALLAST_DEVICE void MultiplyKeys(const Shared& shared, const float* queries, int pitch, int columns,
                                 float (&products)[kRows][2]) {
  const int lane = Lane();
#pragma unroll 2
  for (int column = 0; column < columns; column += 4) {
    const float4 first = LoadQuad(&shared.panel[lane][column]);
    const float4 second = LoadQuad(&shared.panel[lane + kWarpSize][column]);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float4 query = LoadQuad(&queries[row * pitch + column]);
      products[row][0] = AddProducts(products[row][0], query, first);
      products[row][1] = AddProducts(products[row][1], query, second);
    }
  }
}

// One step of a row's online softmax. Returns the factor that devalues its earlier sums.
BALLAST_DEVICE float Weigh(const Work& work, const RowTile& tile, int row, int first_key,
                           const float (&products)[2], Shared& shared) {
  const int lane = Lane();
  const KeyRange visible = tile.VisibleTo(row);
  float scores[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int key = first_key + lane + i * kWarpSize;
    if (key < visible.begin || key >= visible.end) {
      scores[i] = -INFINITY;
    } else if (work.adjusts_scores) {
      scores[i] = AdjustScore(work.op, products[i], tile.MaskOffset(row), key);
    } else {
      scores[i] = products[i];
    }
  }
  const float before = shared.largest[row];
  const float largest = AcrossWarp(fmaxf(before, fmaxf(scores[0], scores[1])),
                                   [](float a, float b) { return fmaxf(a, b); });
  const auto weight = [&](float score) {
    return ptx::Exp2((score - Pivot(largest)) * work.exponent_scale);
  };
  shared.weights[row][lane] = weight(scores[0]);
  shared.weights[row][lane + kWarpSize] = weight(scores[1]);
  const float added =
      AcrossWarp(weight(scores[0]) + weight(scores[1]), [](float a, float b) { return a + b; });
  __syncwarp();
  if (lane == 0) {
    shared.largest[row] = largest;
    shared.totals[row] = shared.totals[row] * weight(before) + added;
  }
  return weight(before);
}

// Brings a warp's sums up to date in the panel's columns.
BALLAST_DEVICE void MultiplyValues(const Shared& shared, int first_row,
                                   const float (&decays)[kRows], float* sums, int pitch) {
  const int lane = Lane();
  float added[kRows][2] = {};
#pragma unroll 2
  for (int key = 0; key < kPageTokens; key += 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* top = &shared.panel[key][lane + i * kWarpSize];
      const float4 values = {top[0], top[kPitch], top[2 * kPitch], top[3 * kPitch]};
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        added[row][i] =
            AddProducts(added[row][i], LoadQuad(&shared.weights[first_row + row][key]), values);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float& sum = sums[row * pitch + lane + i * kWarpSize];
      sum = fmaf(sum, decays[row], added[row][i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) General(const __grid_constant__ Work work) {
  const Attention& op = work.op;
  const RowTile tile(work, kSplitTileRows);
  const Split split(work, tile);
  AwaitPredecessor();
  if (!split.needed()) return;

  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int query_pitch = Padded(op.head_size);
  const int sum_pitch = Padded(op.value_size);
  float* queries = reinterpret_cast<float*>(memory + 1);
  float* sums = queries + kSplitTileRows * query_pitch;

  const int first_row = threadIdx.x / kWarpSize * kRows;
  const int lane = Lane();
  for (int row = first_row; row < first_row + kRows; ++row) {
    const int64_t offset = tile.QueryRow(row) * op.head_size;
    for (int i = lane; i < query_pitch; i += kWarpSize) {
      queries[row * query_pitch + i] =
          i < op.head_size ? LoadFloat(op.q.data, op.q.dtype, offset + i) : 0;
    }
    for (int i = lane; i < sum_pitch; i += kWarpSize) sums[row * sum_pitch + i] = 0;
    if (lane == 0) {
      shared.largest[row] = -INFINITY;
      shared.totals[row] = 0;
    }
  }
  __syncwarp();

  const bool has_rows = first_row < tile.rows();
  for (int key = split.first_key(); key < split.end_key(); key += split.stride()) {
    const KeyRun run = tile.KeysFrom<T>(key, split.end_key());
    float products[kRows][2] = {};
    for (int column = 0; column < op.head_size; column += kColumns) {
      LoadPanel<T>(op, run.k, op.head_size, run.count, column, shared);
      if (!has_rows) continue;
      MultiplyKeys(shared, &queries[first_row * query_pitch + column], query_pitch,
                   min(kColumns, op.head_size - column), products);
    }
    float decays[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (has_rows) decays[row] = Weigh(work, tile, first_row + row, key, products[row], shared);
    }
    for (int column = 0; column < op.value_size; column += kColumns) {
      LoadPanel<T>(op, run.v, op.value_size, run.count, column, shared);
      if (!has_rows) continue;
      MultiplyValues(shared, first_row, decays, &sums[first_row * sum_pitch + column], sum_pitch);
    }
  }

  __syncthreads();
  split.Finish(/*headroom=*/0, [&](int row, int column) {
    return Partial{LoadQuad(&sums[row * sum_pitch + column]), shared.largest[row],
                   shared.totals[row]};
  });
}

}  // namespace

Kernel GeneralKernel(const Attention& op) {
  const int values = kSplitTileRows * (Padded(op.head_size) + Padded(op.value_size));
  return {.function = KeyType(op) == DType::kQ8_0
                          ? &General<Quantized>
                          : WithFloatType(KeyType(op), []<class T>(T) { return &General<T>; }),
          .tile_rows = kSplitTileRows,
          .threads = kThreads,
          .shared_bytes = static_cast<int>(sizeof(Shared) + values * sizeof(float)),
          .splits_keys = true};
}

}  // namespace ballast::kernels::cuda::attention
