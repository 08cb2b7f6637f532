// A large product of 16-bit floats on Hopper, with the activation or the gate that follows it,
// which cuBLAS cannot apply. Such a function takes up to half as long as the product, so here it
// runs on warps of its own, while the tensor cores are at work on the next piece:
//
//   one thread       copies 64 columns of tokens and of weights into each stage of a ring
//   two warpgroups   multiply 64 tokens by 256 rows each, and leave the sums in shared memory
//   three warps      add the bias, apply the function, and store
//
// The 256 rows are of one weight, or the same 128 of a gate and of its partner. Sums are rounded to
// the weights' type on the way, as the op's inner arrays would be.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/tensor_map.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kTokens = 128;
constexpr int kHalfRows = 128;
constexpr int kRows = 2 * kHalfRows;
constexpr int kGroups = 2;  // Of multiplying warps.
constexpr int kGroupWarps = 4;
constexpr int kGroupTokens = kTokens / kGroups;
constexpr int kStoringWarps = 3;
constexpr int kThreads = (1 + kStoringWarps + kGroups * kGroupWarps) * kWarpSize;
constexpr int kStages = 3;
constexpr int kPacket = 8;  // Values in 16 bytes.

struct GatedOperands {
  CUtensorMap x;
  CUtensorMap weights[2];  // For each half of the rows.
  In biases[2];
  void* y;
  Function function;
  int m;
  int n;
  int chunks;         // Of k.
  int piece_columns;  // Of y.
  int token_blocks;
  int row_blocks;
};

struct Shared {
  struct Stage {
    uint8_t tokens[kTokens][kChunkRowBytes];
    uint8_t rows[kRows][kChunkRowBytes];
  };
  Stage stages[kStages];
  uint4 sums[kGroups][kGroupTokens][kRows / kPacket + 1];  // Padded: tokens differ in bank.
  uint64_t filled[kStages];
  uint64_t drained[kStages];
  uint64_t summed[kGroups];
  uint64_t stored[kGroups];
};

#ifdef BALLAST_HAS_WGMMA

// Calls visit(first token, first column of y, parity) for each of the block's pieces. Those that
// run together are close in both directions, so that L2 serves most of what they read.
template <class Visit>
BALLAST_DEVICE void ForEachPiece(const GatedOperands& op, Visit visit) {
  constexpr int kBand = 16;  // Of token blocks.
  uint32_t parity = 0;
#pragma unroll 1
  for (int piece = blockIdx.x; piece < op.token_blocks * op.row_blocks; piece += gridDim.x) {
    const int first = piece / (kBand * op.row_blocks) * kBand;
    const int in_band = piece - first * op.row_blocks;
    const int band = min(op.token_blocks - first, kBand);
    visit((first + in_band % band) * kTokens, in_band / band * op.piece_columns, parity);
    parity ^= 1;
  }
}

BALLAST_DEVICE void CopyPieces(const GatedOperands& op, Shared& shared) {
  RingCursor at;
  ForEachPiece(op, [&](int token, int column, uint32_t /*parity*/) {
#pragma unroll 1
    for (int k = 0; k < op.chunks * kChunkColumns; k += kChunkColumns, at.Advance(kStages)) {
      Shared::Stage& stage = shared.stages[at.stage];
      const uint32_t filled = AddressOf(shared.filled[at.stage]);
      ptx::AwaitPhase(AddressOf(shared.drained[at.stage]), at.parity ^ 1);
      ptx::ArriveExpecting(filled, sizeof(stage));
      CopyBox(stage.tokens, op.x, token, k, filled);
      CopyBox(stage.rows, op.weights[0], column, k, filled);
      CopyBox(stage.rows[kHalfRows], op.weights[1], column + op.piece_columns - kHalfRows, k,
              filled);
    }
  });
}

template <class T>
BALLAST_DEVICE void MultiplyPieces(const GatedOperands& op, Shared& shared, int warp) {
  const int group = warp / kGroupWarps;
  const auto arrive = [](const uint64_t& barrier) {
    if (LaneIndex() == 0) ptx::Arrive(AddressOf(barrier));
  };
  RingCursor at;
  float sums[kRows / 2] = {};
  ForEachPiece(op, [&](int /*token*/, int /*column*/, uint32_t parity) {
    int before = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < op.chunks; ++chunk, at.Advance(kStages)) {
      const uint64_t a = DescribeBox(shared.stages[at.stage].tokens[group * kGroupTokens]);
      const uint64_t b = DescribeBox(shared.stages[at.stage].rows);
      ptx::AwaitPhase(AddressOf(shared.filled[at.stage]), at.parity);
      ptx::PinRegisters(sums);
      ptx::WgmmaFence();
#pragma unroll
      for (int i = 0; i < kChunkColumns / 16; ++i)
        ptx::Wgmma<T>(sums, a + 2 * i, b + 2 * i, chunk + i > 0);
      ptx::CommitWgmma();
      ptx::AwaitWgmma<1>();
      if (chunk > 0) arrive(shared.drained[before]);
      before = at.stage;
    }
    ptx::AwaitWgmma<0>();
    ptx::PinRegisters(sums);
    arrive(shared.drained[before]);

    ptx::AwaitPhase(AddressOf(shared.stored[group]), parity ^ 1);
    auto* token = shared.sums[group] + warp % kGroupWarps * 16 + LaneIndex() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      reinterpret_cast<uint32_t*>(&token[i % 2 * 8][i / 2])[LaneIndex() % 4] =
          ptx::RoundPair<T>(sums[2 * i], sums[2 * i + 1]);
    }
    ptx::Arrive(AddressOf(shared.summed[group]));
  });
}

template <class T>
struct alignas(16) Values {
  T at[kPacket];
};

// A lane keeps to eight columns of a piece.
template <class T, Function kFunction>
BALLAST_DEVICE void StorePieces(const GatedOperands& op, Shared& shared, int warp) {
  constexpr int kOperands = Arity(kFunction);
  constexpr int kPackets = kRows / kPacket / kOperands;  // Of a token.
  constexpr int kWarpTokens = kWarpSize / kPackets;
  const int packet = LaneIndex() % kPackets;
  ForEachPiece(op, [&](int first_token, int first_column, uint32_t parity) {
    const int column = first_column + packet * kPacket;
    float biases[2][kPacket] = {};
#pragma unroll
    for (int j = 0; j < kOperands; ++j) {
      if (column >= op.n || op.biases[j].data == nullptr) continue;
      const auto bias = static_cast<const Values<T>*>(op.biases[j].data)[column / kPacket];
#pragma unroll
      for (int i = 0; i < kPacket; ++i) biases[j][i] = static_cast<float>(bias.at[i]);
    }
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const int64_t first = first_token + group * kGroupTokens;
      const int end = column < op.n ? min(op.m - static_cast<int>(first), kGroupTokens) : 0;
      T* y = static_cast<T*>(op.y) + first * op.n + column;
      ptx::AwaitPhase(AddressOf(shared.summed[group]), parity);
#pragma unroll 2
      for (int token = warp * kWarpTokens + LaneIndex() / kPackets; token < end;
           token += kStoringWarps * kWarpTokens) {
        const auto* sums = reinterpret_cast<const Values<T>*>(shared.sums[group][token]) + packet;
        const Values<T> a = sums[0];
        const Values<T> b = sums[(kOperands - 1) * kPackets];
        const auto result = [&](int i) {
          return Apply<kFunction>(static_cast<float>(a.at[i]) + biases[0][i],
                                  static_cast<float>(b.at[i]) + biases[1][i]);
        };
        const auto pair = [&](int i) { return ptx::RoundPair<T>(result(i), result(i + 1)); };
        *reinterpret_cast<uint4*>(y + int64_t{token} * op.n) = {pair(0), pair(2), pair(4), pair(6)};
      }
      ptx::Arrive(AddressOf(shared.stored[group]));
    }
  });
}

template <class T, Function... kFunctions>
BALLAST_DEVICE void StoreByOneOf(const GatedOperands& op, Shared& shared, int warp) {
  ((op.function == kFunctions ? StorePieces<T, kFunctions>(op, shared, warp) : void()), ...);
}

#endif  // BALLAST_HAS_WGMMA

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    MultiplyAndGate([[maybe_unused]] const __grid_constant__ GatedOperands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(1024) uint8_t gated_shared[];
  auto& shared = *reinterpret_cast<Shared*>(gated_shared);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::InitBarrier(AddressOf(shared.filled[stage]), 1);
      ptx::InitBarrier(AddressOf(shared.drained[stage]), kGroups * kGroupWarps);
    }
    for (int group = 0; group < kGroups; ++group) {
      ptx::InitBarrier(AddressOf(shared.summed[group]), kGroupWarps * kWarpSize);
      ptx::InitBarrier(AddressOf(shared.stored[group]), kStoringWarps * kWarpSize);
    }
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  AwaitPredecessor();

  using enum Function;
  const int warp = WarpIndex();
  if (warp < kGroups * kGroupWarps) {
    MultiplyPieces<T>(op, shared, warp);
  } else if (const int other = warp - kGroups * kGroupWarps; other < kStoringWarps) {
    StoreByOneOf<T, kRelu, kSilu, kGelu, kGeluTanh, kSwiGlu, kGeGlu, kGeGluTanh>(op, shared, other);
  } else if (ptx::ElectOne()) {
    CopyPieces(op, shared);
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

int PieceColumns(const Products& op) { return op.paired() ? kHalfRows : kRows; }

int64_t Pieces(const Products& op) {
  return CeilDiv(op.m(), kTokens) * CeilDiv(op.linears.front().n, PieceColumns(op));
}

}  // namespace

// With fewer pieces, cuBLAS's smaller ones make up for the function's own launch.
bool SuitsGatedPath(const Products& op, const Context& context) {
  constexpr int64_t kMostExtent = 1 << 24;
  const DType type = op.x().dtype;
  if (!context.has_wgmma() || !op.join || type == DType::kF32 || op.join->out.dtype != type)
    return false;
  const Function function = op.join->function;
  const auto has_type = [&](const Linear& linear) {
    return linear.weight.dtype == type && linear.y.dtype == type &&
           (linear.bias.data == nullptr || linear.bias.dtype == type);
  };
  const auto fits = [](int64_t extent) {
    return extent > 0 && extent % kPacket == 0 && extent <= kMostExtent;
  };
  return (op.paired() ? function != Function::kAdd : IsActivation(function)) &&
         std::ranges::all_of(op.linears, has_type) && fits(op.k()) && fits(op.linears.front().n) &&
         Pieces(op) <= kMostExtent / 2 && 2 * Pieces(op) >= context.multiprocessors();
}

cudaError_t LaunchGated(const Products& op, Context& context) {
  const int64_t n = op.linears.front().n;
  GatedOperands operands = {.y = op.join->out.data,
                            .function = op.join->function,
                            .m = static_cast<int>(op.m()),
                            .n = static_cast<int>(n),
                            .chunks = static_cast<int>(CeilDiv(op.k(), kChunkColumns)),
                            .piece_columns = PieceColumns(op),
                            .token_blocks = static_cast<int>(CeilDiv(op.m(), kTokens)),
                            .row_blocks = static_cast<int>(CeilDiv(n, PieceColumns(op)))};
  BALLAST_CUDA_TRY(MapRows(op.x().data, op.m(), op.k(), kTokens, operands.x));
  for (int half = 0; half < 2; ++half) {
    const Linear& linear = half == 0 ? op.linears.front() : op.linears.back();
    const In rows =
        Advanced(In{linear.weight.data, linear.weight.dtype}, linear.first_row * op.k());
    BALLAST_CUDA_TRY(MapRows(rows.data, n, op.k(), kHalfRows, operands.weights[half]));
    operands.biases[half] = linear.bias;
  }
  const Grid grid = {.blocks = Blocks(std::min<int64_t>(Pieces(op), context.multiprocessors())),
                     .threads = kThreads,
                     .shared_bytes = sizeof(Shared)};
  const auto kernel =
      op.x().dtype == DType::kF16 ? MultiplyAndGate<Half> : MultiplyAndGate<BFloat16>;
  return LaunchKernel(kernel, grid, context, operands);
}

}  // namespace ballast::kernels::cuda
