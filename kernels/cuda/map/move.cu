// The ops that only move bits: a Map that copies, and Take. Both move the widest words that their
// arrays allow. A copy that transposes goes through shared memory.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/map/paths.h"
#include "kernels/cuda/map/walk.cuh"
#include "kernels/map_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 4;
constexpr int kSide = 64;      // Of a tile that is transposed.
constexpr int kLeastSide = 8;  // A thinner tile would be mostly idle threads.

// A Take into a strided target. With no indices it is a copy.
struct Move {
  Take op;
  Extents out_strides;
};

template <class Word, bool kIndexed, class Index>
__global__ void __launch_bounds__(kThreads)
    MoveWords(const __grid_constant__ Move move, const __grid_constant__ Walk<Index> walk,
              Index count) {
  const Take& op = move.op;
  const Index first = static_cast<Index>(blockIdx.x) * kWordsPerThread * kThreads + threadIdx.x;
  Index sources[kWordsPerThread] = {};
  Index targets[kWordsPerThread] = {};
  int64_t indices[kWordsPerThread] = {};
  Unrolled<kWordsPerThread>([&](int i) {
    walk.ForEachAxis(min(first + i * kThreads, count - 1), [&](int axis, Index at) {
      sources[i] += at * static_cast<Index>(op.x.strides[axis]);
      targets[i] += at * static_cast<Index>(move.out_strides[axis]);
      if (kIndexed) indices[i] += at * op.indices.strides[axis];
    });
  });
  AwaitPredecessor();

  if (kIndexed)
    Unrolled<kWordsPerThread>(
        [&](int i) { indices[i] = LoadInteger(op.indices.array, indices[i]); });
  const auto valid = [&](int i) {
    return !kIndexed || (indices[i] >= 0 && indices[i] < op.axis_size);
  };
  const auto* x = static_cast<const Word*>(op.x.array.data);
  Word words[kWordsPerThread] = {};
  Unrolled<kWordsPerThread>([&](int i) {
    if (valid(i)) words[i] = x[sources[i] + indices[i] * op.axis_stride];
  });
  Unrolled<kWordsPerThread>([&](int i) {
    if (!valid(i) && op.fault != nullptr) *op.fault = {1, op.tag, indices[i]};
    if (first + i * kThreads < count) static_cast<Word*>(op.out.data)[targets[i]] = words[i];
  });
}

// Makes each `width` elements of the last axis one, if the arrays allow it.
bool JoinElements(Move& move, int width) {
  Take& op = move.op;
  const int last = op.rank - 1;
  if (op.shape[last] % width != 0 || op.axis_stride % width != 0 || op.indices.strides[last] != 0 ||
      !HasAlignedRows(op.x.array, op.rank, op.x.strides, width) ||
      !HasAlignedRows({op.out.data, op.out.dtype}, op.rank, move.out_strides, width)) {
    return false;
  }
  op.shape[last] /= width;
  op.axis_stride /= width;
  for (int axis = 0; axis < last; ++axis) {
    op.x.strides[axis] /= width;
    move.out_strides[axis] /= width;
  }
  return true;
}

template <bool kIndexed, class Word, class... Narrower>
cudaError_t LaunchWidest(Move move, Context& context) {
  if constexpr (sizeof...(Narrower) > 0) {
    const int width = sizeof(Word) / Info(move.op.out.dtype).block_bytes;
    if (width > 1 && !JoinElements(move, width))
      return LaunchWidest<kIndexed, Narrower...>(move, context);
  }
  const Take& op = move.op;
  const auto launch = [&]<class Index>(Index count) {
    return LaunchKernel(MoveWords<Word, kIndexed, Index>,
                        {Blocks(CeilDiv(count, kThreads * kWordsPerThread)), kThreads}, context,
                        move, Walk<Index>(op.rank, op.shape), count);
  };
  const int64_t count = ElementCount(op.rank, op.shape);
  const bool narrow = HasNarrowOffsets(op.rank, op.shape, op.x.strides) &&
                      HasNarrowOffsets(op.rank, op.shape, move.out_strides);
  return narrow ? launch(static_cast<int32_t>(count)) : launch(count);
}

template <bool kIndexed>
cudaError_t LaunchMove(const Move& move, Context& context) {
  return LaunchWidest<kIndexed, uint4, uint64_t, uint32_t, uint16_t, uint8_t>(move, context);
}

// A tile's rows run along the source's adjacent axis, `across`, and its columns along the last.
struct Transposition {
  const void* source;
  void* target;
  int across;
  int last;
  Extents shape;
  Extents source_strides;
  Extents target_strides;
  Walk<int64_t> tiles;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) Transpose(const __grid_constant__ Transposition op) {
  constexpr int kPass = kThreads / kSide;
  __shared__ Bits tile[kSide][kSide + (sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1)];
  const auto* source = static_cast<const Bits*>(op.source);
  auto* target = static_cast<Bits*>(op.target);
  int rows = 0;
  int columns = 0;
  op.tiles.ForEachAxis(blockIdx.x, [&](int axis, int64_t at) {
    if (axis == op.across || axis == op.last) at *= kSide;
    const int left = static_cast<int>(min(op.shape[axis] - at, int64_t{kSide}));
    if (axis == op.across) rows = left;
    if (axis == op.last) columns = left;
    source += at * op.source_strides[axis];
    target += at * op.target_strides[axis];
  });
  const int lane = threadIdx.x % kSide;
  const int line = threadIdx.x / kSide;
  source += lane + line * op.source_strides[op.last];
  target += lane * op.target_strides[op.last] + line * op.target_strides[op.across];
  const int reads = lane < rows ? columns - line : 0;
  const int writes = lane < columns ? rows - line : 0;
  AwaitPredecessor();

  Bits bits[kSide / kPass] = {};
  Unrolled<kSide / kPass>([&](int i) {
    if (i * kPass < reads) bits[i] = *source;
    source += kPass * op.source_strides[op.last];
  });
  Unrolled<kSide / kPass>([&](int i) { tile[lane][line + i * kPass] = bits[i]; });
  __syncthreads();
  Unrolled<kSide / kPass>([&](int i) {
    if (i * kPass < writes) *target = tile[line + i * kPass][lane];
    target += kPass * op.target_strides[op.across];
  });
}

}  // namespace

cudaError_t LaunchCopy(const Map& op, const Strided& source, Context& context) {
  const int last = op.rank - 1;
  const int across = TransposedAxis(op, source);
  if (across < 0 || std::min(op.shape[across], op.shape[last]) < kLeastSide) {
    const Take take = {.rank = op.rank, .shape = op.shape, .x = source, .out = op.out};
    return LaunchMove</*kIndexed=*/false>({take, op.out_strides}, context);
  }
  Extents tiles = op.shape;
  for (const int axis : {across, last}) tiles[axis] = CeilDiv(tiles[axis], kSide);
  const auto kernel = WithBitsType(op.out.dtype, []<class Bits>(Bits) { return &Transpose<Bits>; });
  return LaunchKernel(kernel, {Blocks(ElementCount(op.rank, tiles)), kThreads}, context,
                      Transposition{source.array.data,
                                    op.out.data,
                                    across,
                                    last,
                                    op.shape,
                                    source.strides,
                                    op.out_strides,
                                    {op.rank, tiles}});
}

template <>
cudaError_t Launch(const Take& op, Context& context, Scratch /*scratch*/) {
  if (ElementCount(op.rank, op.shape) == 0) return cudaSuccess;
  return LaunchMove</*kIndexed=*/true>({op, DenseStrides(op.rank, op.shape)}, context);
}

}  // namespace ballast::kernels::cuda
