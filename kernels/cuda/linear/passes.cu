#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/rms.cuh"
#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"

namespace ballast::kernels::cuda {
namespace {

// Prepare works in pieces of 8 values, which are 16 bytes of F16.
constexpr int kPieceValues = 8;
constexpr int kTilePieces = kTileColumns / kPieceValues;
constexpr int kChunkPieces = kChunkColumns / kPieceValues;
// A block is small enough to wait beside the product before it. A thread keeps some pieces in
// registers, rather than read them twice: few if that covers the row, and otherwise many.
constexpr int kPrepareThreads = 256;
constexpr int kPrepareRegisters = 88;
constexpr int kFewPieces = 2;
constexpr int kFewRegisters = 64;  // With which a prefill's blocks all run at once.
constexpr int kManyPieces = 7;
constexpr int kRoutedPieces = 4;
constexpr int kNormPieces = kPrepareNormColumns / kPieceValues / kPrepareThreads;

BALLAST_HOST_DEVICE int Pieces(const PrepareOperands& op) {
  const bool swizzled = op.form == ActivationForm::kSwizzled;
  return static_cast<int>((swizzled ? RoundUp(op.k, kTileColumns) : RowPitch(op.k)) / kPieceValues);
}

template <class X>
struct alignas(2 * sizeof(X)) Pair {
  X first;
  X second;
};

// Zeros past the end of the row. A swizzled piece is one pair of columns from each of four slabs:
// what the four lanes of a quad hold of `a`.
template <class X, bool kSwizzled>
BALLAST_DEVICE void LoadPiece(const X* row, int k, int piece, float (&out)[kPieceValues]) {
#pragma unroll
  for (int i = 0; i < kPieceValues / 2; ++i) {
    const unsigned column = kSwizzled ? piece / 16 * 128 + i * kSlabColumns + piece % 16 * 2
                                      : piece * kPieceValues + 2 * i;
    Pair<X> pair = {};
    if (kSwizzled || k % 2 == 0) {
      if (column < k) pair = *reinterpret_cast<const Pair<X>*>(row + column);
    } else {
      if (column < k) pair.first = row[column];
      if (column + 1 < k) pair.second = row[column + 1];
    }
    out[2 * i] = static_cast<float>(pair.first);
    out[2 * i + 1] = static_cast<float>(pair.second);
  }
}

// A piece as the sum of two in BF16. The high one is finite, so that the low one is what remains.
struct Terms {
  BALLAST_DEVICE explicit Terms(const float (&v)[kPieceValues]) {
    const auto finite = [](float value) { return fminf(fmaxf(value, -0x1.fep127F), 0x1.fep127F); };
    uint32_t highs[4];
    uint32_t lows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      highs[i] = ptx::RoundPair<BFloat16>(finite(v[2 * i]), finite(v[2 * i + 1]));
      lows[i] = ptx::RoundPair<BFloat16>(v[2 * i] - __uint_as_float(highs[i] << 16),
                                         v[2 * i + 1] - __uint_as_float(highs[i] & 0xffff0000));
    }
    high = {highs[0], highs[1], highs[2], highs[3]};
    low = {lows[0], lows[1], lows[2], lows[3]};
  }

  uint4 high;
  uint4 low;
};

BALLAST_DEVICE void StoreRowPiece(const PrepareOperands& op, int64_t token, int piece,
                                  const float (&v)[kPieceValues], float factor) {
  const int64_t at = token * Pieces(op) + piece;
  if (op.form == ActivationForm::kHalf) {
    static_cast<uint4*>(op.out)[at] = ScaledHalves(v, factor);
  } else if (op.form == ActivationForm::kFloat) {
    static_cast<float4*>(op.out)[2 * at] = {v[0], v[1], v[2], v[3]};
    static_cast<float4*>(op.out)[2 * at + 1] = {v[4], v[5], v[6], v[7]};
  } else {
    const Terms terms(v);
    static_cast<uint4*>(op.out)[at] = terms.high;
    static_cast<uint4*>(op.out)[at + int64_t{op.m} * Pieces(op)] = terms.low;
  }
}

// Of a swizzled row that the block holds whole. As a rule it only applies the weights, and returns
// the factor that is still to be applied: the row's peak then need not wait for its sum of squares.
template <int kPieces>
BALLAST_DEVICE float NormalizeHeld(const RmsNorm& norm, const float* row, int k,
                                   float (&held)[kPieces][kPieceValues], uint32_t& peak) {
  static_assert(kPrepareThreads == kRmsThreads);
  __shared__ RmsScratch scratch;
  __shared__ uint2 of_warps[kRmsWarps];
  const auto load = [&]<class T>(const T* from, int i, float (&out)[kPieceValues]) {
    LoadPiece<T, true>(from, k, threadIdx.x + i * kPrepareThreads, out);
  };
  const auto load_weights = [&](float (&out)[kPieces][kPieceValues]) {
    WithFloatType(norm.dtype, [&]<class W>(W) {
      Unrolled<kPieces>([&](int i) { load(static_cast<const W*>(norm.weight), i, out[i]); });
    });
  };
  float weights[kPieces][kPieceValues];
  load_weights(weights);
  float squares = 0;
  Unrolled<kPieces>([&](int i) {
    Unrolled<kPieceValues>([&](int j) {
      squares += held[i][j] * held[i][j];
      held[i][j] *= weights[i][j];
    });
    peak = max(peak, PeakBits(held[i]));
  });
  const uint2 of_warp = {__reduce_max_sync(kAllLanes, peak), __float_as_uint(WarpSum(squares))};
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  float total = 0;
  for (const uint2& part : of_warps) {
    peak = max(peak, part.x);
    total += __uint_as_float(part.y);
  }
  const float largest = __uint_as_float(peak);
  if (total > kSmallSquares && total < kInfinity && largest > 0x1p-60F && largest < 0x1p60F) {
    return rsqrtf(__fdividef(total, k) + norm.epsilon);
  }

  const RmsFactor factor = FactorOf(norm, row, k, squares, scratch);
  peak = 0;
  load_weights(weights);
  Unrolled<kPieces>([&](int i) {
    load(row, i, held[i]);
    Unrolled<kPieceValues>([&](int j) { held[i][j] = factor.Apply(held[i][j], weights[i][j]); });
    peak = max(peak, PeakBits(held[i]));
  });
  peak = BlockPeak(peak);
  return 1;
}

// A block for each part of each token, which blockIdx.y and blockIdx.x name.
template <class X, bool kSwizzled, int kHeldPieces, bool kNormalizes = false, bool kRouted = false>
__global__ void __maxnreg__(kHeldPieces == kFewPieces ? kFewRegisters : kPrepareRegisters)
    PrepareTokens(const PrepareOperands op) {
  const int threads = kRouted ? static_cast<int>(blockDim.x) : kPrepareThreads;
  int source = static_cast<int>(blockIdx.x);
  Place place = {source, source};
  if (kRouted) {
    AwaitPredecessor();  // The product starts by reading the groups.
    place = op.places[source];
    source = op.sharing > 0 ? source / op.sharing : place.row;
  }
  const int token = place.padded_row;
  const int k = static_cast<int>(op.k);
  const auto start_of = [&](unsigned part) {
    return static_cast<int>(part * (Pieces(op) / kTilePieces) / gridDim.y * kTilePieces);
  };
  const int end = kSwizzled ? start_of(blockIdx.y + 1) : Pieces(op);
  const int end_column = min(k, end * kPieceValues);
  const int thread = start_of(blockIdx.y) + static_cast<int>(threadIdx.x);  // Its first piece.
  const X* row = static_cast<const X*>(op.x.data) + source * op.k;
  uint4* swizzled = nullptr;
  if (kSwizzled) {
    const int in_block = token % op.block_tokens;
    swizzled = static_cast<uint4*>(op.out) + int64_t{token - in_block} * Pieces(op) +
               in_block * kChunkPieces;
  }
  if (kNormalizes) Prefetch(op.norm, k);
  // The product's blocks may as well fill their rings already: they wait for this kernel anyway.
  StartSuccessor();
  AwaitEarlierWrites();

  float held[kHeldPieces][kPieceValues];
  uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) {
    LoadPiece<X, kSwizzled>(row, end_column, thread + i * threads, held[i]);
  }
  float norm_factor = 1;
  if constexpr (kNormalizes) {
    norm_factor = NormalizeHeld(op.norm, row, k, held, peak);
  } else {
    for (int piece = thread + kHeldPieces * threads; piece < end; piece += threads) {
      float values[kPieceValues];
      LoadPiece<X, kSwizzled>(row, k, piece, values);
      peak = max(peak, PeakBits(values));
    }
#pragma unroll
    for (int i = 0; i < kHeldPieces; ++i) peak = max(peak, PeakBits(held[i]));
    peak = BlockPeak(peak);
  }
  const PowerOfTwo scale = kSwizzled ? PowerOfTwo::For(peak) : PowerOfTwo::IfNeeded(peak, 1);
  if (threadIdx.x == 0 && op.factors != nullptr) {
    op.factors[blockIdx.y * op.m + place.row] = scale.out * norm_factor;
  }

  const auto store = [&](unsigned piece, const float (&values)[kPieceValues]) {
    if constexpr (kSwizzled) {
      swizzled[piece / kChunkPieces * op.block_tokens * kChunkPieces + (piece ^ token) % 8] =
          ScaledHalves(values, scale.in);
    } else {
      StoreRowPiece(op, token, piece, values, scale.in);
    }
  };
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) {
    if (thread + i * threads < end) store(thread + i * threads, held[i]);
  }
  for (int piece = thread + kHeldPieces * threads; !kNormalizes && piece < end; piece += threads) {
    LoadPiece<X, kSwizzled>(row, k, piece, held[0]);
    store(piece, held[0]);
  }
}

// Zeros past the end of a row whose length is a multiple of 8.
template <class X>
BALLAST_DEVICE void LoadAligned(const X* row, int k, int piece, float (&out)[kPieceValues]) {
  struct alignas(16) Piece {
    X values[kPieceValues];
  };
  const Piece loaded =
      piece * kPieceValues < k ? reinterpret_cast<const Piece*>(row)[piece] : Piece{};
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) out[i] = static_cast<float>(loaded.values[i]);
}

// A warp for each tile's width of each token. For a norm, each block reads the whole token.
template <class X, bool kNormalizes = false>
__global__ void __maxnreg__(kPrepareColumnsRegisters) ConvertColumns(const ColumnOperands op) {
  const int token = static_cast<int>(blockIdx.y);
  const int piece = static_cast<int>(blockIdx.x * kPrepareThreads + threadIdx.x);
  const X* row = static_cast<const X*>(op.x.data) + int64_t{token} * op.k;
  if (kNormalizes) Prefetch(op.norm, op.k);
  StartSuccessor();
  AwaitEarlierWrites();

  float values[kPieceValues];
  LoadAligned(row, op.k, piece, values);
  if constexpr (kNormalizes) {
    __shared__ RmsScratch scratch;
    float weights[kPieceValues];
    WithFloatType(op.norm.dtype, [&]<class W>(W) {
      LoadAligned(static_cast<const W*>(op.norm.weight), op.k, piece, weights);
    });
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kNormPieces; ++i) {
      float any[kPieceValues];
      LoadAligned(row, op.k, static_cast<int>(threadIdx.x) + i * kPrepareThreads, any);
#pragma unroll
      for (const float x : any) squares += x * x;
    }
    const RmsFactor factor = FactorOf(op.norm, row, op.k, squares, scratch);
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      values[i] = piece * kPieceValues < op.k ? factor.Apply(values[i], weights[i]) : 0;
    }
  }
  if (piece / kTilePieces * kTileColumns >= op.k) return;
  const PowerOfTwo scale = PowerOfTwo::For(__reduce_max_sync(kAllLanes, PeakBits(values)));
  PreparedColumns& out = op.out[piece / kTilePieces];
  const int slab = piece % kTilePieces / 4;
  out.fragments[slab / 4 * 4 + piece % 4][4 * token + slab % 4] = ScaledHalves(values, scale.in);
  if (piece % kTilePieces == 0) out.factors[token] = scale.out;
}

constexpr int kSplitThreads = 256;

// A thread for each piece.
__global__ void __launch_bounds__(kSplitThreads) SplitPieces(const SplitOperands op) {
  constexpr int kRunPieces = kSplitColumns / kPieceValues;
  const int64_t index = int64_t{blockIdx.x} * kSplitThreads + threadIdx.x;
  const int64_t pieces = op.columns / kPieceValues;
  const int64_t piece = index % pieces;
  AwaitPredecessor();
  if (index >= op.rows * pieces) return;
  const float4 first = reinterpret_cast<const float4*>(op.values)[2 * index];
  const float4 second = reinterpret_cast<const float4*>(op.values)[2 * index + 1];
  const Terms terms({first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w});
  const int64_t in_run = piece % kRunPieces;
  const int64_t run = min(pieces - (piece - in_run), int64_t{kRunPieces});
  uint4* out = static_cast<uint4*>(op.out) + kSplitTerms * (index - in_run) + in_run;
  out[0] = op.are_weights ? terms.high : terms.low;
  out[run] = op.are_weights ? terms.low : terms.high;
  out[2 * run] = terms.high;
}

constexpr int kFinishThreads = 256;
constexpr int kFinishTokens = 4;  // Of a thread, at once, so that their loads overlap.

// A thread for each column.
__global__ void __launch_bounds__(kFinishThreads) FinishSums(const FinishOperands op) {
  AwaitPredecessor();
  const int64_t column = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (column >= op.epilogue.n) return;
  const float row_factor = op.row_factors != nullptr ? op.row_factors[column] : 1;
  const bool only_scales = op.sums == op.epilogue.y.data && op.epilogue.bias.data == nullptr;

  for (int first = blockIdx.y * kFinishTokens; first < op.m; first += gridDim.y * kFinishTokens) {
    float factors[kFinishTokens];
    float sums[kFinishTokens] = {};
    bool changes = !only_scales;
#pragma unroll
    for (int i = 0; i < kFinishTokens; ++i) {
      factors[i] = row_factor;
      if (op.token_factors != nullptr) factors[i] *= op.token_factors[min(first + i, op.m - 1)];
      changes |= factors[i] != 1;
    }
    if (!changes) continue;
#pragma unroll 4
    for (int part = 0; part < op.parts; ++part) {
#pragma unroll
      for (int i = 0; i < kFinishTokens; ++i) {
        sums[i] += op.sums[(part * op.m + min(first + i, op.m - 1)) * op.pitch + column];
      }
    }
#pragma unroll
    for (int i = 0; i < kFinishTokens; ++i) {
      if (first + i < op.m) op.epilogue.Store(first + i, column, sums[i] * factors[i]);
    }
  }
}

}  // namespace

cudaError_t Prepare(const PrepareOperands& op, Context& context) {
  const bool routed = op.places != nullptr;
  const bool few =
      CeilDiv(Pieces(op) / kTilePieces, op.parts) * kTilePieces <= kFewPieces * kPrepareThreads;
  const auto kernel = WithFloatType(op.x.dtype, [&]<class X>(X) {
    if (routed) return PrepareTokens<X, true, kRoutedPieces, false, true>;
    if (op.norm.weight != nullptr) {
      return few ? PrepareTokens<float, true, kFewPieces, true>
                 : PrepareTokens<float, true, kNormPieces, true>;
    }
    if (op.form != ActivationForm::kSwizzled) return PrepareTokens<X, false, kFewPieces>;
    return few ? PrepareTokens<X, true, kFewPieces> : PrepareTokens<X, true, kManyPieces>;
  });
  // Slots are many and their rows often short, so a block has only the threads that it needs.
  const int needed = RoundUp(CeilDiv(Pieces(op), kRoutedPieces), kWarpSize);
  const Grid grid = {
      .blocks = Blocks(op.m, op.parts),
      .threads = Blocks(routed ? std::min(needed, kPrepareThreads) : kPrepareThreads),
      .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

cudaError_t PrepareColumns(const ColumnOperands& op, Context& context) {
  const auto kernel = WithFloatType(op.x.dtype, [&]<class X>(X) {
    return op.norm.weight != nullptr ? ConvertColumns<float, true> : ConvertColumns<X>;
  });
  const Grid grid = {.blocks = Blocks(CeilDiv(op.k, kPieceValues * kPrepareThreads), op.m),
                     .threads = kPrepareThreads,
                     .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

cudaError_t Split(const SplitOperands& op, Context& context) {
  const int64_t blocks = CeilDiv(op.rows * op.columns / kPieceValues, kSplitThreads);
  return LaunchKernel(SplitPieces, {Blocks(blocks), kSplitThreads}, context, op);
}

cudaError_t Finish(const FinishOperands& op, Context& context) {
  const int64_t column_blocks = CeilDiv(op.epilogue.n, kFinishThreads);
  const int64_t enough = CeilDiv(int64_t{16} * context.multiprocessors(), column_blocks);
  const Grid grid = {
      .blocks = Blocks(column_blocks, std::min<int64_t>(CeilDiv(op.m, kFinishTokens), enough)),
      .threads = kFinishThreads};
  return LaunchKernel(FinishSums, grid, context, op);
}

}  // namespace ballast::kernels::cuda
