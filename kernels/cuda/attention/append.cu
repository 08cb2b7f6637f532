// AppendToCache, alone or with RoPE. A thread moves one chunk of one head; tile.cuh says where to.
#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cuda/attention/new_heads.cuh"
#include "kernels/cuda/cuda.h"

namespace ballast::kernels::cuda {
namespace attention {
namespace {

constexpr int kThreads = 128;
constexpr int kRotatingThreads = 256;
constexpr int kRotatingBlocks = 4;  // Of a multiprocessor.

BALLAST_HOST_DEVICE int64_t Chunks(const AppendToCache& op, int size) {
  return op.tokens * op.kv_heads * CeilDiv(size, kChunkValues);
}

// Where one token's keys and values go.
class TokenPlace {
 public:
  BALLAST_DEVICE TokenPlace(const AppendToCache& op, int64_t token) : op_(op) {
    const PagedCache& cache = op.cache;
    const int sequence = op.token_sequences[token];
    const int position = op.positions[token];
    if (sequence < 0) return;
    page_ = static_cast<uint8_t*>(
        cache.pages[sequence * cache.pages_per_sequence + position / kPageTokens]);
    slot_ = position % kPageTokens;
  }

  BALLAST_DEVICE bool exists() const { return page_ != nullptr; }  // Padding has none.

  BALLAST_DEVICE Out Layer(bool keys) const {
    return {page_ + (keys ? op_.cache.key_offset : op_.cache.value_offset), op_.cache.dtype};
  }

  // A page was last touched a whole step ago, so even its address is slow to look up.
  BALLAST_DEVICE void Prefetch(bool keys) const {
    if (exists() && Lane() == 0) ptx::PrefetchLine(Layer(keys).data);
  }

  // In values, from the layer's start.
  BALLAST_DEVICE int64_t OffsetOf(bool keys, int kv_head, int chunk) const {
    const int size = keys ? op_.head_size : op_.value_size;
    return PagesAreTiles(op_.cache.dtype, op_.head_size, op_.value_size)
               ? PageRow(kv_head, 0) * size + TileOffset(size, slot_, chunk) / 2
               : PageRow(kv_head, slot_) * size + chunk * kChunkValues;
  }

  // Into a Q8_0 cache, by whole warps. The four lanes of a block of values agree on its scale.
  BALLAST_DEVICE void Quantize(bool keys, int kv_head, int chunk, const Chunk& values,
                               bool writes) const {
    float largest = 0;
    for (const float value : values.at) largest = q8::Larger(largest, fabsf(value));
    largest = q8::Larger(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = q8::Larger(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    if (!writes) return;

    const Half scale = q8::ScaleFor(largest);
    uint64_t codes = 0;
    Unrolled<kChunkValues>(
        [&](int i) { codes |= uint64_t{q8::Encode(values.at[i], scale)} << 8 * i; });
    const int size = keys ? op_.head_size : op_.value_size;
    auto* head = static_cast<uint8_t*>(Layer(keys).data) + int64_t{kv_head} * q8::HeadBytes(size);
    const int column = chunk * kChunkValues;
    *reinterpret_cast<uint64_t*>(head + q8::CodeAt(size, slot_, column)) = codes;
    if (column % q8::kBlock != 0) return;
    *reinterpret_cast<Half*>(head + q8::ScaleAt(size, slot_, column)) = scale;
  }

 private:
  const AppendToCache& op_;
  uint8_t* page_ = nullptr;
  int slot_ = 0;
};

// The grid's second dimension tells keys from values.
template <bool kQuantized>
__global__ void __launch_bounds__(kThreads) Append(const __grid_constant__ AppendToCache op) {
  const bool keys = blockIdx.y == 0;
  const In from = keys ? op.k : op.v;
  const int size = keys ? op.head_size : op.value_size;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int row_chunks = max(1, CeilDiv(size, kChunkValues));
  const int64_t row = index / row_chunks;
  const int chunk = static_cast<int>(index % row_chunks);
  const int kv_head = static_cast<int>(row % op.kv_heads);
  const TokenPlace place(op, min(row / op.kv_heads, op.tokens - 1));
  const bool writes = index < Chunks(op, size) && place.exists();
  place.Prefetch(keys);
  AwaitPredecessor();

  using Whole = Packet<kChunkValues>;
  const int64_t source = row * size + chunk * kChunkValues;
  if constexpr (kQuantized) {
    place.Quantize(keys, kv_head, chunk, writes ? Whole::Load(from, source) : Chunk{}, writes);
  } else if (writes) {
    const Out layer = place.Layer(keys);
    const int64_t target = place.OffsetOf(keys, kv_head, chunk);
    if (size % kChunkValues == 0) return Whole::Store(layer, target, Whole::Load(from, source));
    for (int i = 0; i < kChunkValues && chunk * kChunkValues + i < size; ++i) {
      StoreFloat(layer.data, layer.dtype, target + i, LoadFloat(from.data, from.dtype, source + i));
    }
  }
}

struct RotatingAppend {
  NewHeads heads;
  AppendToCache op;
  Out queries;
  int lanes;  // Of all of a token's heads.
};

// Of a token's heads: those of its queries, its keys and its values in turn.
BALLAST_DEVICE std::pair<NewHeads::Kind, int> FindHead(const NewHeads& heads, int index) {
  const int key = index - heads.of[NewHeads::kQueries].heads;
  const int value = key - heads.of[NewHeads::kKeys].heads;
  return key < 0     ? std::pair(NewHeads::kQueries, index)
         : value < 0 ? std::pair(NewHeads::kKeys, key)
                     : std::pair(NewHeads::kValues, value);
}

// The grid is the tokens, by the blocks that share each one's heads.
__global__ void __launch_bounds__(kRotatingThreads, kRotatingBlocks)
    RotateThenAppend(const __grid_constant__ RotatingAppend plan) {
  __shared__ __align__(16) Turn turns[NewHeads::kMostSize];
  const auto& [heads, op, queries, lanes] = plan;
  StartSuccessor();  // Attention has pages to look up, and keys to prefetch.
  const int64_t token = blockIdx.x;
  const TokenPlace place(op, token);
  place.Prefetch(/*keys=*/threadIdx.x < kRotatingThreads / 2);
  const PairAngle angle(heads, threadIdx.x);
  AwaitEarlierWrites();

  const bool quantized = op.cache.dtype == DType::kQ8_0;
  const int chunk = threadIdx.x & (1 << heads.lane_bits) - 1;
#pragma unroll 1
  for (int first = blockIdx.y * kRotatingThreads; first < lanes;
       first += gridDim.y * kRotatingThreads) {
    const auto [kind, head] = FindHead(heads, (first + threadIdx.x) >> heads.lane_bits);
    const int count = heads.of[kind].heads;
    HeadChunk own(heads, kind, token * count + head, chunk, head < count);
    own.Fetch();
    own.FetchWeight();
    if (first == blockIdx.y * kRotatingThreads) {
      angle.Write(token, turns);
      __syncthreads();
    }
    const Chunk values = own.Finish(turns);
    const bool keys = kind == NewHeads::kKeys;
    const bool appends = kind != NewHeads::kQueries && own.present() && place.exists();
    if (quantized) place.Quantize(keys, head, chunk, values, appends);
    if (kind == NewHeads::kQueries ? !own.present() : quantized || !appends) continue;
    Packet<kChunkValues>::Store(appends ? place.Layer(keys) : queries,
                                appends ? place.OffsetOf(keys, head, chunk) : own.index(), values);
  }
}

}  // namespace
}  // namespace attention

template <>
cudaError_t Launch(const AppendToCache& op, Context& context, Scratch /*scratch*/) {
  using namespace attention;
  const int64_t blocks = CeilDiv(Chunks(op, std::max(op.head_size, op.value_size)), kThreads);
  const bool quantized = op.cache.dtype == DType::kQ8_0;
  const Grid grid = {.blocks = dim3(blocks, 2), .threads = kThreads, .most_shared = quantized};
  return LaunchKernel(quantized ? Append<true> : Append<false>, grid, context, op);
}

template <>
cudaError_t Launch(const RotateAndAppend& op, Context& context, Scratch scratch) {
  using namespace attention;
  const std::optional<NewHeads> heads = NewHeads::Of(op);
  if (!heads) return LaunchMembers(op, context, scratch);
  const int lanes = (heads->of[NewHeads::kQueries].heads + 2 * op.append.kv_heads)
                    << heads->lane_bits;
  // A block works the angles out for itself, so a token has only as many as fill the device.
  const int64_t to_fill =
      kRotatingBlocks * context.multiprocessors() / std::max<int64_t>(op.append.tokens, 1);
  const Grid grid = {
      .blocks = Blocks(op.append.tokens, std::min<int64_t>(std::max<int64_t>(to_fill, 1),
                                                           CeilDiv(lanes, kRotatingThreads))),
      .threads = kRotatingThreads,
      .most_shared = true};
  const RotatingAppend plan = {*heads, op.append, op.queries.value_or(Rope{}).out, lanes};
  return LaunchKernel(RotateThenAppend, grid, context, plan);
}

}  // namespace ballast::kernels::cuda
