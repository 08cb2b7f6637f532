// A draw takes four kernels, so that even a single row has many multiprocessors for the dear parts:
//
//   ScoreChunks   for each chunk   applies the penalties and the mask, and sums the chunk up
//   FindFloors    for each row     finds the least score that top-k, top-p and min-p keep
//   RaceChunks    for each chunk   adds noise to the scores that are kept, and finds the highest
//   NameWinners   for each row     picks among the chunks' winners
//
// Scores pass between them as keys: integers in the scores' order.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/sample_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kChunkThreads = 512;
constexpr int kTokensPerThread = 8;
constexpr int kChunkTokens = kChunkThreads * kTokensPerThread;
constexpr int kRowThreads = kChunkTokens / 4;  // Each reads one uint4 of every chunk.
constexpr int kBinBits = 11;                   // Three histograms then cover any range of keys.
constexpr int kBinsPerThread = (1 << kBinBits) / kRowThreads;
constexpr int64_t kMaxGridRows = 65535;
constexpr float kLowest = std::numeric_limits<float>::lowest();

__device__ __forceinline__ uint32_t KeyOf(float score) { return Rank(score, 0) >> 32; }

__device__ __forceinline__ float ScoreOfKey(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

struct Extremes {
  float peak = -kInfinity;  // Of the logits, with NaN as +inf.
  float best = -kInfinity;  // Of the scores,
  float worst = kInfinity;  // and of those above -inf.

  static __device__ __forceinline__ Extremes Join(const Extremes& a, const Extremes& b) {
    return {fmaxf(a.peak, b.peak), fmaxf(a.best, b.best), fminf(a.worst, b.worst)};
  }
};

struct Sums {
  float terms = 0;    // Of exp(logit - peak).
  float chances = 0;  // Of each token's chance over that of the best score.

  __device__ __forceinline__ Sums operator+(const Sums& other) const {
    return {terms + other.terms, chances + other.chances};
  }
};

// Of a chunk, or of a row.
struct Summary {
  Extremes extremes;
  Sums sums;
  uint32_t floor;  // A row's least key that is kept, or kNoDraw.
};

constexpr uint32_t kNoDraw = ~0U;

// The rows of one launch, and their scratch.
struct Field {
  int64_t first_row;
  int chunks;         // In each row.
  uint32_t* keys;     // [rows, chunks, kChunkTokens]
  uint64_t* winners;  // [rows, chunks], as Rank()s.
  Summary* of_chunks;
  Summary* of_rows;
};

__device__ __forceinline__ uint32_t TokenOfThread(int i) {
  return blockIdx.x * kChunkTokens + i * kChunkThreads + threadIdx.x;
}

__device__ __forceinline__ int64_t ChunkOfBlock() {
  return int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
}

// Calls visit(place in the chunk) for each of the row's listed tokens that the block's chunk has.
template <class Visit>
__device__ __forceinline__ void ForEachListed(const Sample::TokenLists& lists, int64_t row,
                                              Visit visit) {
  for (int64_t i = threadIdx.x; i < lists.length; i += kChunkThreads) {
    const uint32_t place = lists.tokens[row * lists.length + i] - blockIdx.x * kChunkTokens;
    if (place < kChunkTokens) visit(place);
  }
}

__global__ void __launch_bounds__(kChunkThreads) ScoreChunks(Sample op, Field field) {
  __shared__ uint32_t occurrences[kChunkTokens];
  Unrolled<kTokensPerThread>([&](int i) { occurrences[i * kChunkThreads + threadIdx.x] = 0; });
  __syncthreads();
  AwaitPredecessor();

  const int64_t row = field.first_row + blockIdx.y;
  const auto last = static_cast<uint32_t>(op.columns - 1);
  float logits[kTokensPerThread];
  WithConstantDType(op.x.dtype, [&](DType dtype) {
    Unrolled<kTokensPerThread>([&](int i) {
      logits[i] = LoadFloat(op.x.data, dtype, row * op.columns + min(TokenOfThread(i), last));
    });
  });
  const SampleSettings settings = op.settings[row];
  ForEachListed(op.prompt, row, [&](uint32_t place) { atomicOr(&occurrences[place], kInPrompt); });
  ForEachListed(op.written, row, [&](uint32_t place) { atomicAdd(&occurrences[place], 1); });
  __syncthreads();

  float scores[kTokensPerThread];
  Extremes own;
  Unrolled<kTokensPerThread>([&](int i) {
    const int place = i * kChunkThreads + threadIdx.x;
    if (TokenOfThread(i) > last) logits[i] = -kInfinity;
    scores[i] =
        ScoreOf(op, settings, row, min(TokenOfThread(i), last), logits[i], occurrences[place]);
    field.keys[ChunkOfBlock() * kChunkTokens + place] = KeyOf(scores[i]);
    own = Extremes::Join(own, {isnan(logits[i]) ? kInfinity : logits[i], scores[i],
                               scores[i] > -kInfinity ? scores[i] : kInfinity});
  });
  const Extremes extremes = TeamReduce(own, Extremes{}, Extremes::Join);

  const Tempering tempered(settings.temperature, fmaxf(extremes.best, kLowest));
  Sums sums;
  Unrolled<kTokensPerThread>([&](int i) {
    sums =
        sums + Sums{Decay(logits[i] - fmaxf(extremes.peak, kLowest)), Decay(tempered(scores[i]))};
  });
  sums = TeamSum(sums);
  if (threadIdx.x == 0) field.of_chunks[ChunkOfBlock()] = {extremes, sums, 0};
}

__device__ __forceinline__ Summary SumUpRow(const Summary* chunks, int count, float temperature) {
  Extremes own;
  for (int i = threadIdx.x; i < count; i += kRowThreads)
    own = Extremes::Join(own, chunks[i].extremes);
  const Extremes extremes = TeamReduce(own, Extremes{}, Extremes::Join);
  const Tempering tempered(temperature, extremes.best);
  Sums sums;
  for (int i = threadIdx.x; i < count; i += kRowThreads) {
    const Summary& chunk = chunks[i];
    sums = sums + Sums{chunk.sums.terms * Decay(chunk.extremes.peak - extremes.peak),
                       chunk.sums.chances * Decay(tempered(chunk.extremes.best))};
  }
  return {extremes, TeamSum(sums), kNoDraw};
}

template <class Visit>
__device__ __forceinline__ void ForEachKey(const Field& field, Visit visit) {
  constexpr int kInFlight = 8;
  const uint4* own = reinterpret_cast<const uint4*>(field.keys) +
                     int64_t{blockIdx.x} * field.chunks * kRowThreads + threadIdx.x;
  for (int first = 0; first < field.chunks; first += kInFlight) {
    uint4 keys[kInFlight];
    Unrolled<kInFlight>([&](int i) {
      keys[i] = first + i < field.chunks ? own[(first + i) * kRowThreads] : uint4{};
    });
    Unrolled<kInFlight>([&](int i) {
      for (const uint32_t key : {keys[i].x, keys[i].y, keys[i].z, keys[i].w}) visit(key);
    });
  }
}

// Among the row's keys from `low` to `high`, a floor that keeps the fewest whose weights add up to
// want(all their weights). Each histogram narrows the range to the bin in which that happens.
// Weights are integers, so that the order of the atomic additions does not matter.
template <class Weigh, class Want>
__device__ __forceinline__ uint32_t FindFloor(const Field& field, uint32_t low, uint32_t high,
                                              Weigh weigh, Want want) {
  using Scan = cub::BlockScan<uint32_t, kRowThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ uint32_t histogram[1 << kBinBits];  // From `high` down.
  __shared__ struct {
    uint32_t bin;
    uint32_t wanted;  // Of its weight.
    uint32_t weight;
  } edge;

  uint32_t* own_bins = histogram + threadIdx.x * kBinsPerThread;
  for (uint32_t wanted = 0; low < high;) {
    const int shift = max(32 - __clz(high - low) - kBinBits, 0);
    Unrolled<kBinsPerThread>([&](int i) { own_bins[i] = 0; });
    __syncthreads();
    ForEachKey(field, [&](uint32_t key) {
      if (high - key <= high - low) atomicAdd(&histogram[(high - key) >> shift], weigh(key));
    });
    __syncthreads();

    uint32_t weights[kBinsPerThread];
    uint32_t above[kBinsPerThread];
    uint32_t total = 0;
    Unrolled<kBinsPerThread>([&](int i) { weights[i] = own_bins[i]; });
    Scan(scan_storage).ExclusiveSum(weights, above, total);
    if (wanted == 0) wanted = max(min(want(total), total), 1U);
    Unrolled<kBinsPerThread>([&](int i) {
      if (above[i] >= wanted || above[i] + weights[i] < wanted) return;
      edge = {threadIdx.x * kBinsPerThread + i, wanted - above[i], weights[i]};
    });
    __syncthreads();

    high -= edge.bin << shift;
    low = high - min(high - low, (1U << shift) - 1);
    wanted = edge.wanted;
    if (wanted == edge.weight) break;
  }
  return low;
}

__device__ __forceinline__ uint32_t FloorOfRow(const Sample& op, const Field& field,
                                               const SampleSettings& settings,
                                               const Summary& summary) {
  const float best = summary.extremes.best;
  if (settings.temperature == 0) return KeyOf(best);
  uint32_t floor = KeyOf(summary.extremes.worst);
  if (CutsByCount(settings, op.columns)) {
    floor = FindFloor(
        field, floor, KeyOf(best), [](uint32_t /*key*/) { return 1U; },
        [&](uint32_t /*total*/) { return static_cast<uint32_t>(settings.top_k); });
  }
  if (settings.top_p < 1) {
    const Tempering tempered(settings.temperature, best);
    const float unit = 0x1p31F / summary.sums.chances;
    floor = FindFloor(
        field, floor, KeyOf(best),
        [&](uint32_t key) { return __float2uint_rn(Decay(tempered(ScoreOfKey(key))) * unit); },
        [&](uint32_t total) { return __double2uint_ru(double{settings.top_p} * total); });
  }
  return max(floor, KeyOf(FloorOfMinP(settings, best)));
}

__global__ void __launch_bounds__(kRowThreads) FindFloors(Sample op, Field field) {
  AwaitPredecessor();
  const int64_t row = field.first_row + blockIdx.x;
  const SampleSettings settings = op.settings[row];
  Summary summary = SumUpRow(field.of_chunks + int64_t{blockIdx.x} * field.chunks, field.chunks,
                             settings.temperature);
  if (PositionOfRow(op, row) >= 0) {
    const SampleFault fault = !AreValid(settings)                   ? SampleFault::kBadSettings
                              : summary.extremes.peak == kInfinity  ? SampleFault::kBadLogit
                              : summary.extremes.best == -kInfinity ? SampleFault::kNothingLeft
                                                                    : SampleFault::kNone;
    if (fault == SampleFault::kNone) {
      summary.floor = FloorOfRow(op, field, settings, summary);
    } else if (threadIdx.x == 0) {
      *op.fault = {1, op.tag, static_cast<int64_t>(fault)};
    }
  }
  if (threadIdx.x == 0) field.of_rows[blockIdx.x] = summary;
}

__device__ __forceinline__ uint64_t TeamBest(uint64_t rank) {
  return TeamReduce(rank, uint64_t{0}, [](uint64_t a, uint64_t b) { return max(a, b); });
}

__global__ void __launch_bounds__(kChunkThreads) RaceChunks(Sample op, Field field) {
  AwaitPredecessor();
  const int64_t row = field.first_row + blockIdx.y;
  const Summary summary = field.of_rows[blockIdx.y];
  if (summary.floor == kNoDraw) return;
  uint64_t winner = 0;
  if (KeyOf(field.of_chunks[ChunkOfBlock()].extremes.best) >= summary.floor) {
    uint32_t keys[kTokensPerThread];
    Unrolled<kTokensPerThread>([&](int i) {
      keys[i] = field.keys[ChunkOfBlock() * kChunkTokens + i * kChunkThreads + threadIdx.x];
    });
    const float temperature = op.settings[row].temperature;
    const Tempering tempered(temperature, summary.extremes.best);
    const GumbelNoise noise(op.seeds[row], PositionOfRow(op, row));
    Unrolled<kTokensPerThread>([&](int i) {
      if (keys[i] < summary.floor) return;
      const uint32_t token = TokenOfThread(i);
      const float lead = temperature == 0 ? 0 : tempered(ScoreOfKey(keys[i])) + noise(token);
      winner = max(winner, Rank(lead, token));
    });
    winner = TeamBest(winner);
  }
  if (threadIdx.x == 0) field.winners[ChunkOfBlock()] = winner;
}

__global__ void __launch_bounds__(kWarpSize) NameWinners(Sample op, Field field) {
  AwaitPredecessor();
  const int64_t row = field.first_row + blockIdx.x;
  const Summary summary = field.of_rows[blockIdx.x];
  if (summary.floor == kNoDraw) {
    if (threadIdx.x == 0) StoreNoToken(op, row);
    return;
  }
  uint64_t winner = 0;
  for (int i = threadIdx.x; i < field.chunks; i += kWarpSize) {
    winner = max(winner, field.winners[int64_t{blockIdx.x} * field.chunks + i]);
  }
  const auto token = static_cast<uint32_t>(~TeamBest(winner));
  if (threadIdx.x == 0) StoreToken(op, row, token, summary.extremes.peak, summary.sums.terms);
}

int64_t BytesPerRow(const Sample& op) {
  constexpr int64_t kChunkBytes =
      kChunkTokens * sizeof(uint32_t) + sizeof(uint64_t) + sizeof(Summary);
  return CeilDiv(op.columns, kChunkTokens) * kChunkBytes + int64_t{sizeof(Summary)};
}

// The executor keeps scratch of up to half the allowance from one batch to the next.
int64_t RowsAtOnce(const Sample& op, const Context& context) {
  const int64_t affordable = context.scratch_allowance() / 2 / BytesPerRow(op);
  return std::min(op.rows, std::clamp<int64_t>(affordable, 1, kMaxGridRows));
}

}  // namespace

int64_t ScratchBytes(const Sample& op, const Context& context) {
  return RowsAtOnce(op, context) * BytesPerRow(op);
}

template <>
cudaError_t Launch(const Sample& op, Context& context, Scratch scratch) {
  const int64_t at_once = RowsAtOnce(op, context);
  Field field = {.chunks = static_cast<int>(CeilDiv(op.columns, kChunkTokens)),
                 .keys = static_cast<uint32_t*>(scratch.data)};
  field.winners = reinterpret_cast<uint64_t*>(field.keys + at_once * field.chunks * kChunkTokens);
  field.of_chunks = reinterpret_cast<Summary*>(field.winners + at_once * field.chunks);
  field.of_rows = field.of_chunks + at_once * field.chunks;
  for (; field.first_row < op.rows; field.first_row += at_once) {
    const int64_t rows = std::min(at_once, op.rows - field.first_row);
    const Grid chunks = {Blocks(field.chunks, rows), kChunkThreads};
    BALLAST_CUDA_TRY(LaunchKernel(ScoreChunks, chunks, context, op, field));
    BALLAST_CUDA_TRY(LaunchKernel(FindFloors, {Blocks(rows), kRowThreads}, context, op, field));
    BALLAST_CUDA_TRY(LaunchKernel(RaceChunks, chunks, context, op, field));
    BALLAST_CUDA_TRY(LaunchKernel(NameWinners, {Blocks(rows), kWarpSize}, context, op, field));
  }
  return cudaSuccess;
}

}  // namespace ballast::kernels::cuda
