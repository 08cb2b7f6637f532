// AppendToCache. A thread moves one chunk of one head; tile.cuh says where to.
#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {
namespace attention {
namespace {

constexpr int kThreads = 128;

BALLAST_HOST_DEVICE int64_t Chunks(const AppendToCache& op, int size) {
  return op.tokens * op.kv_heads * CeilDiv(size, kChunkValues);
}

BALLAST_DEVICE uint4 LoadRounded(const In& from, int64_t index, DType dtype) {
  return WithFloatType(from.dtype, [&]<class Source>(Source) {
    const Source* source = static_cast<const Source*>(from.data) + index;
    return dtype == DType::kF16 ? LoadChunk<Half>(source) : LoadChunk<BFloat16>(source);
  });
}

// The grid's second dimension tells keys from values.
__global__ void __launch_bounds__(kThreads) Append(const __grid_constant__ AppendToCache op) {
  const bool keys = blockIdx.y == 0;
  const In from = keys ? op.k : op.v;
  const int size = keys ? op.head_size : op.value_size;
  const PagedCache& cache = op.cache;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int row_chunks = max(1, CeilDiv(size, kChunkValues));
  const int64_t row = index / row_chunks;
  const int chunk = static_cast<int>(index % row_chunks);
  const int64_t token = row / op.kv_heads;
  const int kv_head = static_cast<int>(row % op.kv_heads);
  AwaitPredecessor();
  if (index >= Chunks(op, size)) return;

  const int sequence = op.token_sequences[token];
  const int position = op.positions[token];
  const int64_t source = row * size + chunk * kChunkValues;
  const bool whole_chunks = cache.dtype != DType::kF32 && size % kChunkValues == 0;
  const uint4 rounded = whole_chunks ? LoadRounded(from, source, cache.dtype) : uint4{};
  if (sequence < 0) return;

  void* page = cache.pages[sequence * cache.pages_per_sequence + position / kPageTokens];
  uint8_t* layer = static_cast<uint8_t*>(page) + (keys ? cache.key_offset : cache.value_offset);
  const int slot = position % kPageTokens;
  int64_t target = PageRow(kv_head, slot) * size + chunk * kChunkValues;
  if (PagesAreTiles(cache.dtype, op.head_size, op.value_size)) {
    target = PageRow(kv_head, 0) * size + TileOffset(size, slot, chunk) / 2;
  }
  if (whole_chunks) {
    reinterpret_cast<uint4*>(layer)[target / kChunkValues] = rounded;
    return;
  }
  for (int i = 0; i < kChunkValues && chunk * kChunkValues + i < size; ++i) {
    StoreFloat(layer, cache.dtype, target + i, LoadFloat(from.data, from.dtype, source + i));
  }
}

}  // namespace
}  // namespace attention

cudaError_t Launch(const AppendToCache& op, Context& context, Scratch /*scratch*/) {
  using namespace attention;
  const int64_t blocks = CeilDiv(Chunks(op, std::max(op.head_size, op.value_size)), kThreads);
  return LaunchKernel(Append, {dim3(blocks, 2), dim3(kThreads)}, context, op);
}

}  // namespace ballast::kernels::cuda
