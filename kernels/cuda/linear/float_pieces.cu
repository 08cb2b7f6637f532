// Linear of F16 or BF16 weights for one block of tokens on Hopper, where all that counts is that
// memory never rests. pieces.cuh says what a block takes.
//
// One thread copies a chunk of the weights and of the tokens into each stage of a ring, and two
// warpgroups multiply 64 rows each. As in stream_kernel.cuh, a block has half of a multiprocessor,
// and fills its ring with weights while the launch before still runs.
#include <algorithm>

#include "kernels/cuda/linear/pieces.cuh"
#include "kernels/cuda/linear/shared_halves.h"
#include "kernels/cuda/linear/tensor_map.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kGroupRows = 64;
constexpr int kWeightBytes = kPieceRows * kChunkRowBytes;  // Of a stage. Its tokens follow.
constexpr int kThreads = kPieceThreads + 2 * kWarpSize;    // One more to copy, and one to claim.

constexpr auto kFetched = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;  // Twice as much is 5% slower.

struct FloatOperands {
  CUtensorMap x;
  CUtensorMap weights[kMaxProducts];
  PieceOperands pieces;
  DType dtype;
  int terms;
  int stages;
  int stage_bytes;
  int copied_bytes;  // Of a stage. The rows of absent tokens keep garbage, which is quicker than
                     // zeros.
  int ring_bytes;    // With room for the sums, which take its place.
};

// In shared memory, after the ring.
struct Trailer {
  uint64_t filled[kMaxRingStages];
  uint64_t drained[kMaxRingStages];
  PieceEdges edges;
};

#ifdef BALLAST_HAS_WGMMA

class FloatRing {
 public:
  BALLAST_DEVICE FloatRing(const FloatOperands& op, const Piece& piece, uint8_t* stages,
                           Trailer& trailer)
      : op_(op),
        piece_(piece),
        stages_(stages),
        trailer_(trailer),
        first_(piece.first_k * kTileChunks),
        chunks_(min(piece.end_k * kTileChunks, CeilDiv(op.pieces.k, kChunkColumns)) - first_),
        turned_(blockIdx.x * kTileChunks % chunks_) {}

  BALLAST_DEVICE void InitBarriers() const {
    for (int stage = 0; stage < op_.stages; ++stage) {
      ptx::InitBarrier(AddressOf(trailer_.filled[stage]), 1);
      ptx::InitBarrier(AddressOf(trailer_.drained[stage]), kPieceWarps);
    }
    ptx::FenceAsyncProxy();
  }

  BALLAST_DEVICE void Fill(int block_tokens) const {
    const int early = min(chunks_, op_.stages);
    for (int chunk = 0; chunk < early; ++chunk) CopyWeights(chunk, chunk);
    AwaitPredecessor();
    for (int chunk = 0; chunk < early; ++chunk) CopyTokens(chunk, chunk, block_tokens);
    RingCursor at;
#pragma unroll 1
    for (int chunk = early; chunk < chunks_; ++chunk, at.Advance(op_.stages)) {
      ptx::AwaitPhase(AddressOf(trailer_.drained[at.stage]), at.parity);
      CopyWeights(chunk, at.stage);
      CopyTokens(chunk, at.stage, block_tokens);
    }
  }

  template <class T, int kSums>
  BALLAST_DEVICE void Multiply(int group, float (&sums)[kSums]) const {
    RingCursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk, at.Advance(op_.stages)) {
      const uint64_t a = DescribeBox(Stage(at.stage) + group * kGroupRows * kChunkRowBytes);
      ptx::AwaitPhase(AddressOf(trailer_.filled[at.stage]), at.parity);
#pragma unroll 1
      for (int term = 0; term < op_.terms; ++term) {
        const uint64_t b = DescribeBox(Tokens(at.stage, term, 2 * kSums));
        ptx::PinRegisters(sums);
        ptx::WgmmaFence();
#pragma unroll
        for (int i = 0; i < kChunkColumns / 16; ++i) ptx::Wgmma<T>(sums, a + 2 * i, b + 2 * i);
        ptx::CommitWgmma();
        ptx::AwaitWgmma<0>();
        ptx::PinRegisters(sums);
      }
      if (LaneIndex() == 0) ptx::Arrive(AddressOf(trailer_.drained[at.stage]));
    }
  }

 private:
  // Blocks start at different columns, or all would ask L2 for the same tokens at once.
  BALLAST_DEVICE int Column(int chunk) const {
    chunk += turned_;
    return (first_ + (chunk < chunks_ ? chunk : chunk - chunks_)) * kChunkColumns;
  }

  BALLAST_DEVICE uint8_t* Stage(int stage) const { return stages_ + stage * op_.stage_bytes; }
  BALLAST_DEVICE uint8_t* Tokens(int stage, int term, int block_tokens) const {
    return Stage(stage) + kWeightBytes + term * block_tokens * kChunkRowBytes;
  }

  BALLAST_DEVICE void CopyWeights(int chunk, int stage) const {
    const uint32_t filled = AddressOf(trailer_.filled[stage]);
    ptx::ArriveExpecting(filled, op_.copied_bytes);
#pragma unroll
    for (int row = 0; row < kPieceRows; row += kGroupRows) {
      CopyBox(Stage(stage) + row * kChunkRowBytes, op_.weights[piece_.ProductOf(row / kTileRows)],
              piece_.RowTileOf(row / kTileRows) * kTileRows, Column(chunk), filled, /*once=*/true);
    }
  }

  BALLAST_DEVICE void CopyTokens(int chunk, int stage, int block_tokens) const {
#pragma unroll 1
    for (int term = 0; term < op_.terms; ++term) {
      CopyBox(Tokens(stage, term, block_tokens), op_.x, term * op_.pieces.m + piece_.tokens.first,
              Column(chunk), AddressOf(trailer_.filled[stage]));
    }
  }

  const FloatOperands& op_;
  const Piece& piece_;
  uint8_t* stages_;
  Trailer& trailer_;
  int first_;
  int chunks_;
  int turned_;
};

#endif  // BALLAST_HAS_WGMMA

template <int kTokens>
__global__ void __launch_bounds__(kThreads, 2)
    MultiplyFloatPieces([[maybe_unused]] const __grid_constant__ FloatOperands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(1024) uint8_t float_shared[];
  auto& trailer = *reinterpret_cast<Trailer*>(float_shared + op.ring_bytes);
  const Piece piece(op.pieces, kTokens);
  const FloatRing ring(op, piece, float_shared, trailer);
  if (threadIdx.x == 0) ring.InitBarriers();
  __syncthreads();

  const int warp = WarpIndex();
  if (warp == kPieceWarps) {
    if (ptx::ElectOne()) ring.Fill(kTokens);
    return;
  }
  AwaitPredecessor();
  if (warp > kPieceWarps) {
    if (LaneIndex() == 0) trailer.edges.Claim(op.pieces, piece);
    __syncwarp();
    return ptx::SyncNamed(1, kPieceThreads + kWarpSize);
  }
  trailer.edges.Load(op.pieces, piece, /*slab_bytes=*/0);
  float sums[kTokens / 2] = {};
  if (op.dtype == DType::kF16) {
    ring.Multiply<Half>(warp * kTileRows / kGroupRows, sums);
  } else {
    ring.Multiply<BFloat16>(warp * kTileRows / kGroupRows, sums);
  }
  ptx::SyncNamed(2, kPieceThreads);
  ForEachSum(sums, warp, float_shared, [](float sum, float& place) { place = sum; });
  ptx::SyncNamed(1, kPieceThreads + kWarpSize);
  PieceOutput<kTokens>(op.pieces, piece, float_shared, trailer.edges).Store(warp);
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace

cudaError_t LaunchFloatPieces(const PieceOperands& op, DType dtype, int block_tokens, int terms,
                              Context& context) {
  const int tokens = std::min(op.m, block_tokens);
  FloatOperands operands = {.pieces = op,
                            .dtype = dtype,
                            .terms = terms,
                            .stage_bytes = kWeightBytes + terms * block_tokens * kChunkRowBytes,
                            .copied_bytes = kWeightBytes + terms * tokens * kChunkRowBytes};
  BALLAST_CUDA_TRY(MapRows(op.x, terms * op.m, op.k, tokens, operands.x, kFetched));
  for (int i = 0; i < kMaxProducts; ++i) {
    const TiledProducts::Product& product = op.products.at[i];
    if (product.epilogue.n == 0) continue;
    BALLAST_CUDA_TRY(MapRows(product.weight.tiles, product.epilogue.n, op.k, kGroupRows,
                             operands.weights[i], kFetched));
  }
  const int64_t blocks = int64_t{op.row_blocks} * op.token_blocks * op.splits;
  const int shared_bytes = SharedHalves({}, context).Next(blocks, context);
  operands.ring_bytes =
      (shared_bytes - static_cast<int>(sizeof(Trailer))) / kAlignment * kAlignment;
  operands.stages = std::min(operands.ring_bytes / operands.stage_bytes, kMaxRingStages);
  if (block_tokens > 64) return cudaErrorInvalidValue;
  const auto kernel = block_tokens == 16   ? MultiplyFloatPieces<16>
                      : block_tokens == 32 ? MultiplyFloatPieces<32>
                                           : MultiplyFloatPieces<64>;
  const Grid grid = {.blocks = Blocks(blocks),
                     .threads = kThreads,
                     .shared_bytes = shared_bytes,
                     .most_shared = true};
  return LaunchKernel(kernel, grid, context, operands);
}

}  // namespace ballast::kernels::cuda
