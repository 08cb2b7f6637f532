// Large products of 16-bit floats on Hopper, with what follows them and cuBLAS cannot apply. Such a
// function takes up to half as long as the product, so it runs on warps of its own, while the
// tensor cores are at work on the next piece:
//
//   one thread       copies 64 columns of tokens and of weights into each stage of a ring
//   two warpgroups   multiply 64 tokens each, from the bias on, and leave the sums in shared memory
//   three warps      apply the function or add the residual, and store
//
// A *piece* is 128 tokens by 192 to 256 rows. Those are of one weight, or half of a gate and half
// of its partner. Sums are rounded to the weights' type on the way, as the op's inner arrays would
// be.
//
// L2 could not feed every block on its own. So the two blocks of a cluster take the same rows, for
// different tokens, and each copies half of them into both.
//
// For a layer norm, a block takes every piece of its tokens, and normalizes them at the end.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/last_norm.cuh"
#include "kernels/cuda/linear/tensor_map.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/ops/narrow_functions.cuh"
#include "kernels/cuda/ops/sixteen_bits.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda::large {

inline constexpr int kTokens = 128;
inline constexpr int kWidths[] = {256, 224, 192};  // How many rows a piece may have.
inline constexpr int kGroups = 2;                  // Of multiplying warps.
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupTokens = kTokens / kGroups;
inline constexpr int kStoringWarps = 3;  // More would leave too few registers for the sums.
inline constexpr int kThreads = kGroups * kGroupThreads + (kStoringWarps + 1) * kWarpSize;
inline constexpr int kMostStages = 4;
inline constexpr int kPacket = 8;  // Values in 16 bytes.

struct Operands {
  struct Product {
    CUtensorMap weight;  // In boxes of half a piece's rows.
    const void* bias;
    void* y;
    int n;
    int first_block = std::numeric_limits<int>::max();
  };
  CUtensorMap x;
  Product products[kMaxProducts];
  Function function = Function::kCast;
  const void* residual;  // For kAdd.
  Normalize norm;        // Absent if it has no rows.
  int paired;            // 0 or 1.
  int m;
  int chunks;  // Of k.
  int width;
  int cluster;       // 1 or 2.
  int token_blocks;  // Each of a whole cluster's tokens.
  int row_blocks;
};

struct Trailer {
  float2 biases[kGroups][2][kGroupThreads];  // Of this piece and the next.
  uint64_t filled[kMostStages];
  uint64_t drained[kMostStages];
  uint64_t summed[kGroups];
  uint64_t stored[kGroups];
};

// Shared memory has the ring, then the sums, and then the trailer.
struct Layout {
  static constexpr int kTokenBytes = kTokens * kChunkRowBytes;  // Of a stage. Its rows follow.

  int width;

  BALLAST_HOST_DEVICE constexpr int Stages() const { return width <= 192 ? kMostStages : 3; }
  BALLAST_HOST_DEVICE constexpr int StageBytes() const {
    return kTokenBytes + width * kChunkRowBytes;
  }
  BALLAST_HOST_DEVICE constexpr int SumPitch() const {
    return 2 * width + 16;
  }  // Tokens differ in bank.
  BALLAST_HOST_DEVICE constexpr int SumsAt(int token) const {
    return Stages() * StageBytes() + token * SumPitch();
  }
  BALLAST_HOST_DEVICE int TrailerAt() const { return SumsAt(kTokens); }
};

static_assert(std::ranges::all_of(kWidths, [](int width) {
  return Layout{width}.SumsAt(0) >= int{sizeof(NormShared)};
}));

#ifdef BALLAST_HAS_WGMMA

BALLAST_DEVICE Trailer& TrailerOf(uint8_t* shared, Layout layout) {
  return *reinterpret_cast<Trailer*>(shared + layout.TrailerAt());
}

BALLAST_DEVICE int RankInCluster(const Operands& op) { return blockIdx.x & (op.cluster - 1); }

// The block's piece number `turn`. Those that run together are close in both directions, so that L2
// serves most of what they read.
struct Piece {
  BALLAST_DEVICE Piece(const Operands& op, unsigned turn) {
    const unsigned shift = op.cluster - 1;
    const unsigned own = blockIdx.x >> shift;
    const unsigned clusters = gridDim.x >> shift;
    const unsigned row_blocks = op.row_blocks;
    unsigned token_block;
    int row_block;
    if (op.norm.rows > 0) {
      token_block = own + turn / row_blocks * clusters;
      row_block = turn % row_blocks;
    } else {
      const unsigned most = 16 >> shift;  // Token blocks in a band.
      const unsigned index = own + turn * clusters;
      if (index >= op.token_blocks * row_blocks) return;
      const unsigned first = index / (most * row_blocks) * most;
      const unsigned in_band = index - first * row_blocks;
      const unsigned band = min(op.token_blocks - first, most);
      token_block = first + in_band % band;
      row_block = in_band / band;
    }
    exists = token_block < op.token_blocks;
    token = (token_block * op.cluster + RankInCluster(op)) * kTokens;
    owner = (row_block >= op.products[1].first_block) + (row_block >= op.products[2].first_block);
    column = (row_block - op.products[owner].first_block) * (op.width >> op.paired);
  }

  // Which product each half of the piece's rows is of, and where in that it starts.
  BALLAST_DEVICE const Operands::Product& ProductOf(const Operands& op, int half) const {
    return op.products[owner + (half & op.paired)];
  }
  BALLAST_DEVICE int RowOf(const Operands& op, int half) const {
    return column + (half & ~op.paired) * (op.width / 2);
  }

  bool exists = false;
  int token = 0;
  int owner = 0;
  int column = 0;  // Of y.
};

BALLAST_DEVICE void CopyPieces(const Operands& op, uint8_t* shared) {
  const Layout layout = {op.width};
  Trailer& trailer = TrailerOf(shared, layout);
  const int rank = RankInCluster(op);
  const int half_bytes = op.width / 2 * kChunkRowBytes;
  RingCursor at;
  const auto await_stage = [&] {
    ptx::AwaitPhase(AddressOf(trailer.drained[at.stage]), at.parity ^ 1);
  };
#pragma unroll 1
  for (unsigned turn = 0;; ++turn) {
    const Piece piece(op, turn);
    if (!piece.exists) break;
#pragma unroll 1
    for (int k = 0; k < op.chunks * kChunkColumns;
         k += kChunkColumns, at.Advance(layout.Stages())) {
      uint8_t* tokens = shared + at.stage * layout.StageBytes();
      uint8_t* rows = tokens + Layout::kTokenBytes;
      const uint32_t filled = AddressOf(trailer.filled[at.stage]);
      await_stage();
      ptx::ArriveExpecting(filled, layout.StageBytes());
      if (op.cluster == 2) {
        CopyBoxToBoth(rows + rank * half_bytes, piece.ProductOf(op, rank).weight,
                      piece.RowOf(op, rank), k, filled);
      } else {
        CopyBox(rows, piece.ProductOf(op, 0).weight, piece.RowOf(op, 0), k, filled);
        CopyBox(rows + half_bytes, piece.ProductOf(op, 1).weight, piece.RowOf(op, 1), k, filled);
      }
      CopyBox(tokens, op.x, piece.token, k, filled);
    }
  }
  // The block must last for as long as the other one arrives at its barriers.
#pragma unroll 1
  for (int i = 0; i < layout.Stages(); ++i, at.Advance(layout.Stages())) await_stage();
}

// Thread t of a warpgroup fetches it for rows 2t and 2t + 1 of the piece.
BALLAST_DEVICE uint32_t FetchBiasPair(const Operands& op, const Piece& piece) {
  const int row = threadIdx.x % kGroupThreads * 2;
  const int half = row >= op.width / 2;
  const Operands::Product& product = piece.ProductOf(op, half);
  const int column = piece.RowOf(op, half) + row - half * (op.width / 2);
  if (!piece.exists || product.bias == nullptr || column >= product.n) return 0;
  return static_cast<const uint32_t*>(product.bias)[column / 2];
}

// Returns how many pieces there were.
template <class T, int kWidth>
BALLAST_DEVICE unsigned MultiplyPieces(const Operands& op, uint8_t* shared, int warp) {
  const Layout layout = {kWidth};
  Trailer& trailer = TrailerOf(shared, layout);
  const int group = warp / kGroupWarps;
  const int lane = LaneIndex();
  const auto release = [&](int stage) {
    if (lane < op.cluster) ptx::ArriveIn(lane, AddressOf(trailer.drained[stage]));
  };
  RingCursor at;
  unsigned turn = 0;
  Piece piece(op, 0);
  uint32_t bias_pair = FetchBiasPair(op, piece);
#pragma unroll 1
  for (; piece.exists; ++turn) {
    float2* biases = trailer.biases[group][turn % 2];
    biases[threadIdx.x % kGroupThreads] = WidenedPair<T>(bias_pair);
    ptx::SyncNamed(1 + group, kGroupThreads);
    float sums[kWidth / 2];
    Unrolled<kWidth / 8>([&](int i) {
      const float2 bias = biases[4 * i + lane % 4];
      sums[4 * i] = sums[4 * i + 2] = bias.x;
      sums[4 * i + 1] = sums[4 * i + 3] = bias.y;
    });

    int before = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < op.chunks; ++chunk, at.Advance(layout.Stages())) {
      const uint8_t* stage = shared + at.stage * layout.StageBytes();
      const uint64_t a = DescribeBox(stage + group * kGroupTokens * kChunkRowBytes);
      const uint64_t b = DescribeBox(stage + Layout::kTokenBytes);
      ptx::AwaitPhase(AddressOf(trailer.filled[at.stage]), at.parity);
      ptx::PinRegisters(sums);
      ptx::WgmmaFence();
      Unrolled<kChunkColumns / 16>([&](int i) { ptx::Wgmma<T>(sums, a + 2 * i, b + 2 * i); });
      ptx::CommitWgmma();
      ptx::AwaitWgmma<1>();
      if (chunk > 0) release(before);
      before = at.stage;
    }
    piece = Piece(op, turn + 1);
    bias_pair = FetchBiasPair(op, piece);
    ptx::AwaitWgmma<0>();
    ptx::PinRegisters(sums);
    release(before);

    ptx::AwaitPhase(AddressOf(trailer.stored[group]), turn % 2 ^ 1);
    const uint32_t own =
        ptx::SharedAddress(shared) + layout.SumsAt(warp * 16 + lane % 16) + lane / 16 * 16;
    Unrolled<kWidth / 16>([&](int i) {
      const auto pair = [&](int j) {
        return ptx::RoundPair<T>(sums[8 * i + j], sums[8 * i + j + 1]);
      };
      ptx::StoreMatrices(own + 32 * i, {pair(0), pair(2), pair(4), pair(6)});
    });
    ptx::Arrive(AddressOf(trailer.summed[group]));
  }
  return turn;
}

// Once the block's pieces are stored, each multiplying warp normalizes its own tokens. The ring is
// free for that.
template <class T>
BALLAST_DEVICE void NormalizePieces(const Operands& op, uint8_t* shared, int warp, unsigned turns) {
  static_assert(kNormWarps == kGroups * kGroupWarps);
  const auto meet = [] { ptx::SyncNamed(1 + kGroups, kGroups * kGroupThreads); };
  meet();
  const LastNorm<T> norm(op.norm, *reinterpret_cast<NormShared*>(shared));
  meet();
  ptx::AwaitPhase(AddressOf(TrailerOf(shared, {op.width}).stored[warp / kGroupWarps]),
                  turns % 2 ^ 1);
#pragma unroll 1
  for (unsigned turn = 0; turn < turns; turn += op.row_blocks) {
    norm.Run(Piece(op, turn).token + warp * 16, 16);
  }
}

// Takes sums from shared memory to y. A lane keeps to eight columns of a piece. Of a pair, a warp
// takes two tokens at a time.
template <class T, Function kFunction>
class PieceStorer {
  static constexpr bool kAdds = kFunction == Function::kAdd;
  static constexpr int kOperands = IsJoin(kFunction) && !kAdds ? 2 : 1;  // In shared memory.
  static constexpr int kStride = kStoringWarps * kOperands;              // Between a lane's tokens.
  static constexpr int kSteps = CeilDiv(kGroupTokens, kStride);
  // The tensor cores keep shared memory busy, so its loads are made a batch of steps ahead.
  static constexpr bool kIsLight = kAdds || kFunction == Function::kCast;
  static constexpr int kBatch = 2 / kOperands;

 public:
  BALLAST_DEVICE PieceStorer(const Operands& op, uint8_t* shared, int warp)
      : op_(op),
        shared_(shared),
        layout_{op.width},
        packets_(op.width / kPacket / kOperands),
        packet_(LaneIndex() % (kWarpSize / kOperands)),
        token_(warp * kOperands + LaneIndex() / (kWarpSize / kOperands)) {}

  BALLAST_DEVICE void Run() const {
#pragma unroll 1
    for (unsigned turn = 0;; ++turn) {
      const Piece piece(op_, turn);
      if (!piece.exists) return;
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) Store(piece, group, turn % 2);
    }
  }

 private:
  BALLAST_DEVICE void Store(const Piece& piece, int group, uint32_t parity) const {
    Trailer& trailer = TrailerOf(shared_, layout_);
    const Operands::Product& product = op_.products[piece.owner];
    const int column = piece.column + packet_ * kPacket;
    const int first = piece.token + group * kGroupTokens;
    const bool covered = packet_ < packets_ && column < product.n;
    const int left = covered ? min(op_.m - first, kGroupTokens) - token_ : 0;
    const int64_t start = (int64_t{first + token_} * product.n + column) / kPacket;
    int step = kStride * (product.n / kPacket);
    Keep(step);
    uint4* y = static_cast<uint4*>(product.y) + start;
    ptx::PinGlobalPointer(y);
    uint4 residuals[kAdds ? kSteps : 1] = {};
    if constexpr (kAdds) {
      const uint4* residual = static_cast<const uint4*>(op_.residual) + start;
      Unrolled<kSteps>([&](int i) {
        if (i * kStride < left) residuals[i] = residual[i * step];
      });
    }

    const auto load = [&](int i, int operand) {
      const int token = group * kGroupTokens + min(token_ + i * kStride, kGroupTokens - 1);
      const auto* sums = reinterpret_cast<const uint4*>(shared_ + layout_.SumsAt(token));
      return sums[min(packet_, packets_ - 1) + operand * packets_];
    };
    const auto store = [&](int i, const uint4& a, const uint4& b) {
      uint4 result = a;
      if constexpr (kFunction != Function::kCast) {
        const Values<8> first = Widened<T>(a);
        const Values<8> second = Widened<T>(b);
        result =
            Rounded<T>([&](int j) { return ApplyInProduct<kFunction>(first.at[j], second.at[j]); });
      }
      StoreIf(i * kStride < left, y + i * step, result);
    };
    ptx::AwaitPhase(AddressOf(trailer.summed[group]), parity);
    if constexpr (kIsLight) {
      constexpr int kAhead = kAdds ? 6 : kSteps;
      uint4 sums[kAhead];
      Unrolled<kAhead>([&](int i) { sums[i] = load(i, 0); });
      Unrolled<kSteps>([&](int i) {
        const uint4 own = sums[i % kAhead];
        if (i + kAhead < kSteps) sums[i % kAhead] = load(i + kAhead, 0);
        store(i, own, residuals[kAdds ? i : 0]);
      });
    } else {
      const auto load_batch = [&](int i) {
        return std::array{load(i, 0), load(i + kBatch - 1, kOperands - 1)};
      };
      auto next = load_batch(0);
#pragma unroll 1
      for (int i = 0; i < kSteps; i += kBatch) {
        const auto own = next;
        next = load_batch(i + kBatch);
        store(i, own[0], own[1]);
        if (kBatch == 2) store(i + 1, own[1], own[1]);
      }
    }
    ptx::Arrive(AddressOf(trailer.stored[group]));
  }

  // Without a branch, across which the compiler would overlap nothing.
  static BALLAST_DEVICE void StoreIf(bool wanted, uint4* target, const uint4& packet) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
        "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(int{wanted}),
        "l"(target), "r"(packet.x), "r"(packet.y), "r"(packet.z), "r"(packet.w));
  }

  const Operands& op_;
  uint8_t* shared_;
  Layout layout_;
  int packets_;  // Of a token's results.
  int packet_;
  int token_;  // The lane's first of a group.
};

template <class T, Function... kFunctions>
BALLAST_DEVICE void StoreByOneOf(const Operands& op, uint8_t* shared, int warp) {
  ((op.function == kFunctions ? PieceStorer<T, kFunctions>(op, shared, warp).Run() : void()), ...);
}

#endif  // BALLAST_HAS_WGMMA

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    MultiplyLarge([[maybe_unused]] const __grid_constant__ Operands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(1024) uint8_t large_shared[];
  if (threadIdx.x == 0) {
    Trailer& trailer = TrailerOf(large_shared, {op.width});
    for (int stage = 0; stage < kMostStages; ++stage) {
      ptx::InitBarrier(AddressOf(trailer.filled[stage]), 1);
      ptx::InitBarrier(AddressOf(trailer.drained[stage]), op.cluster * kGroups * kGroupWarps);
    }
    for (int group = 0; group < kGroups; ++group) {
      ptx::InitBarrier(AddressOf(trailer.summed[group]), kGroupThreads);
      ptx::InitBarrier(AddressOf(trailer.stored[group]), kStoringWarps * kWarpSize);
    }
    ptx::FenceAsyncProxy();
  }
  __syncwarp();
  ptx::SyncCluster();
  AwaitPredecessor();

  using enum Function;
  const int warp = WarpIndex();
  if (warp < kGroups * kGroupWarps) {
    const unsigned turns =
        op.width == kWidths[0]   ? MultiplyPieces<T, kWidths[0]>(op, large_shared, warp)
        : op.width == kWidths[1] ? MultiplyPieces<T, kWidths[1]>(op, large_shared, warp)
                                 : MultiplyPieces<T, kWidths[2]>(op, large_shared, warp);
    if (op.norm.rows > 0) NormalizePieces<T>(op, large_shared, warp, turns);
  } else if (const int other = warp - kGroups * kGroupWarps; other < kStoringWarps) {
    StoreByOneOf<T, kCast, kAdd, kRelu, kSilu, kGelu, kGeluTanh, kSwiGlu, kGeGlu, kGeGluTanh>(
        op, large_shared, other);
  } else if (ptx::ElectOne()) {
    CopyPieces(op, large_shared);
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace ballast::kernels::cuda::large
