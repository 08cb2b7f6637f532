// AppendToCache, alone or with RoPE. A thread moves one chunk of one head; tile.cuh says where to.
#include <optional>
#include <utility>

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/ops/rope.cuh"

namespace ballast::kernels::cuda {
namespace attention {
namespace {

constexpr int kThreads = kRotatorThreads;

BALLAST_HOST_DEVICE int64_t Chunks(const AppendToCache& op, int size) {
  return op.tokens * op.kv_heads * CeilDiv(size, kChunkValues);
}

// Where one token's keys, or its values, go.
class TokenPlace {
 public:
  BALLAST_DEVICE TokenPlace(const AppendToCache& op, int64_t token, bool keys)
      : size_(keys ? op.head_size : op.value_size),
        tiled_(PagesAreTiles(op.cache.dtype, op.head_size, op.value_size)) {
    const PagedCache& cache = op.cache;
    const int sequence = op.token_sequences[token];
    const int position = op.positions[token];
    if (sequence < 0) return;
    void* page = cache.pages[sequence * cache.pages_per_sequence + position / kPageTokens];
    layer_ = static_cast<uint8_t*>(page) + (keys ? cache.key_offset : cache.value_offset);
    slot_ = position % kPageTokens;
  }

  BALLAST_DEVICE uint8_t* layer() const { return layer_; }  // Null for padding.
  BALLAST_DEVICE int slot() const { return slot_; }

  // A page was last touched a whole step ago, so even its address is slow to look up.
  BALLAST_DEVICE void Prefetch() const {
    if (layer_ != nullptr && threadIdx.x % kWarpSize == 0) ptx::PrefetchLine(layer_);
  }

  // In values, from the layer's start.
  BALLAST_DEVICE int64_t Chunk(int kv_head, int chunk) const {
    return tiled_ ? PageRow(kv_head, 0) * size_ + TileOffset(size_, slot_, chunk) / 2
                  : PageRow(kv_head, slot_) * size_ + chunk * kChunkValues;
  }

 private:
  int size_;
  bool tiled_;
  uint8_t* layer_ = nullptr;
  int slot_ = 0;
};

BALLAST_DEVICE uint4 LoadRounded(const In& from, int64_t index, DType dtype) {
  return WithFloatType(from.dtype, [&]<class Source>(Source) {
    const Source* source = static_cast<const Source*>(from.data) + index;
    return dtype == DType::kF16 ? LoadChunk<Half>(source) : LoadChunk<BFloat16>(source);
  });
}

BALLAST_DEVICE void AppendChunk(const AppendToCache& op, int64_t block, bool keys) {
  const In from = keys ? op.k : op.v;
  const int size = keys ? op.head_size : op.value_size;
  const DType dtype = op.cache.dtype;
  const int64_t index = block * kThreads + threadIdx.x;
  const int row_chunks = max(1, CeilDiv(size, kChunkValues));
  const int64_t row = index / row_chunks;
  const int chunk = static_cast<int>(index % row_chunks);
  const TokenPlace place(op, min(row / op.kv_heads, op.tokens - 1), keys);
  place.Prefetch();
  AwaitPredecessor();
  if (index >= Chunks(op, size) || place.layer() == nullptr) return;

  const int64_t source = row * size + chunk * kChunkValues;
  const int64_t target = place.Chunk(static_cast<int>(row % op.kv_heads), chunk);
  if (dtype != DType::kF32 && size % kChunkValues == 0) {
    reinterpret_cast<uint4*>(place.layer())[target / kChunkValues] =
        LoadRounded(from, source, dtype);
    return;
  }
  for (int i = 0; i < kChunkValues && chunk * kChunkValues + i < size; ++i) {
    StoreFloat(place.layer(), dtype, target + i, LoadFloat(from.data, from.dtype, source + i));
  }
}

// The grid's second dimension tells keys from values.
__global__ void __launch_bounds__(kThreads) Append(const __grid_constant__ AppendToCache op) {
  AppendChunk(op, blockIdx.x, blockIdx.y == 0);
}

// Likewise, into a Q8_0 cache. The four threads of a block of values agree on its scale.
__global__ void __launch_bounds__(kThreads)
    AppendQuantized(const __grid_constant__ AppendToCache op) {
  const bool keys = blockIdx.y == 0;
  const In from = keys ? op.k : op.v;
  const int size = keys ? op.head_size : op.value_size;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kChunkValues;
  const int64_t row = first / size;
  const int column = static_cast<int>(first % size);
  const int64_t token = row / op.kv_heads;
  const TokenPlace place(op, min(token, op.tokens - 1), keys);
  const bool writes = token < op.tokens && place.layer() != nullptr;
  AwaitPredecessor();

  float values[kChunkValues] = {};
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    if (writes) values[i] = LoadFloat(from.data, from.dtype, first + i);
    largest = q8::Larger(largest, fabsf(values[i]));
  }
  largest = q8::Larger(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  largest = q8::Larger(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  if (!writes) return;

  const Half scale = q8::ScaleFor(largest);
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) codes |= uint64_t{q8::Encode(values[i], scale)} << 8 * i;
  uint8_t* head = place.layer() + row % op.kv_heads * q8::HeadBytes(size);
  *reinterpret_cast<uint64_t*>(head + q8::CodeAt(size, place.slot(), column)) = codes;
  if (column % q8::kBlock != 0) return;
  *reinterpret_cast<Half*>(head + q8::ScaleAt(size, place.slot(), column)) = scale;
}

// A block's scale needs all of its values, so with a Q8_0 cache this goes before the append.
template <class Rotator>
__global__ void __launch_bounds__(kThreads)
    RotateBoth(const __grid_constant__ Rotator queries, const __grid_constant__ Rotator keys) {
  if (blockIdx.x < queries.blocks()) return queries.Run(blockIdx.x);
  keys.Run(blockIdx.x - queries.blocks());
}

// The first blocks take the queries, the next the keys, and the rest the values.
template <class Rotator>
__global__ void __launch_bounds__(kThreads)
    RotateThenAppend(const __grid_constant__ Rotator queries, const __grid_constant__ Rotator keys,
                     const __grid_constant__ AppendToCache op) {
  StartSuccessor();  // Attention has pages to look up, and keys to prefetch.
  int64_t block = blockIdx.x;
  if (block < queries.blocks()) return queries.Run(block);
  block -= queries.blocks();
  if (block >= keys.blocks()) return AppendChunk(op, block - keys.blocks(), /*keys=*/false);
  keys.Run(block, [&](int64_t token) {
    const TokenPlace place(op, token, /*keys=*/true);
    place.Prefetch();
    return [&, place](int head, int column, float value) {
      if (place.layer() == nullptr) return;
      const int64_t target = place.Chunk(head, column / kChunkValues) + column % kChunkValues;
      StoreFloat(place.layer(), op.cache.dtype, target, value);
    };
  });
}

cudaError_t LaunchAppend(const AppendToCache& op, Context& context) {
  const int64_t blocks = CeilDiv(Chunks(op, std::max(op.head_size, op.value_size)), kThreads);
  const bool quantized = op.cache.dtype == DType::kQ8_0;
  const Grid grid = {.blocks = dim3(blocks, 2), .threads = kThreads, .most_shared = quantized};
  return LaunchKernel(quantized ? AppendQuantized : Append, grid, context, op);
}

template <class Rotator>
cudaError_t LaunchWith(const RotateAndAppend& op, Context& context) {
  const Rotator queries(op.queries.value_or(Rope{}), op.query_norm);
  const Rotator keys(op.keys, op.key_norm);
  if (op.append.cache.dtype == DType::kQ8_0) {
    const Grid grid = {.blocks = Blocks(queries.blocks() + keys.blocks()),
                       .threads = kThreads,
                       .most_shared = true};
    BALLAST_CUDA_TRY(LaunchKernel(RotateBoth<Rotator>, grid, context, queries, keys));
    return LaunchAppend(op.append, context);
  }
  const int64_t value_blocks = CeilDiv(Chunks(op.append, op.append.value_size), kThreads);
  const Grid grid = {.blocks = Blocks(queries.blocks() + keys.blocks() + value_blocks),
                     .threads = kThreads,
                     .most_shared = true};
  return LaunchKernel(RotateThenAppend<Rotator>, grid, context, queries, keys, op.append);
}

// A step of few tokens takes as long as one thread does, so then a thread has only one head.
template <bool kMayNormalize>
cudaError_t LaunchRotation(const RotateAndAppend& op, Context& context) {
  constexpr int kFewHeads = kMayNormalize ? 20 : 10;  // For each multiprocessor, as measured.
  const int64_t heads = op.keys.tokens * (op.keys.heads + op.queries.value_or(Rope{}).heads);
  return heads <= kFewHeads * context.multiprocessors()
             ? LaunchWith<Rotator<1, kMayNormalize>>(op, context)
             : LaunchWith<Rotator<kManyHeads, kMayNormalize>>(op, context);
}

}  // namespace
}  // namespace attention

template <>
cudaError_t Launch(const AppendToCache& op, Context& context, Scratch /*scratch*/) {
  return attention::LaunchAppend(op, context);
}

template <>
cudaError_t Launch(const RotateAndAppend& op, Context& context, Scratch scratch) {
  using namespace attention;
  RotateAndAppend rest = op;
  for (std::optional<Normalize>* norm : {&rest.query_norm, &rest.key_norm}) {
    if (*norm && (*norm)->columns % kHeadPacket != 0) {
      BALLAST_CUDA_TRY(Launch(*std::exchange(*norm, std::nullopt), context, scratch));
    }
  }
  return rest.query_norm || rest.key_norm ? LaunchRotation</*kMayNormalize=*/true>(rest, context)
                                          : LaunchRotation</*kMayNormalize=*/false>(rest, context);
}

}  // namespace ballast::kernels::cuda
