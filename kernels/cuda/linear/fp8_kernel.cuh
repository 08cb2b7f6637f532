// Linear on Hopper's FP8 tensor cores, for FP8_G128 tiles and the activations of fp8_tokens.h.
//
// A piece of work is 128 rows by one or two parts of 128 tokens, and a block takes one after
// another. It goes along k in steps of 128 columns, which have one scale for each row:
//
//   three threads    copy a step of tokens, and of four row tiles each, into a stage of a ring
//   two warpgroups   multiply 64 rows each, then add the step's sums times their scales in F32
//
// The tensor cores serve one warpgroup while the other adds. They read both operands from shared
// memory, so a multiplying warp loads nothing but scales.
//
// One warpgroup takes the first 8 rows of every row tile, and the other the last 8. Warp w of each
// has row tiles 2w and 2w + 1. For a gated pair those are the same rows of the two weights, so a
// thread has both of the sums of each of its outputs.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/fp8_ptx.cuh"
#include "kernels/cuda/linear/fp8_tokens.h"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/formats/fp8_g128.h"

namespace ballast::kernels::cuda::fp8 {

using Tiles = Tile<formats::FP8_G128>;
static_assert(Tiles::kSwizzled);

inline constexpr int kParts = 2;
inline constexpr int kStages = 4;
inline constexpr int kRowTiles = 8;  // Of a piece. There are as many multiplying warps.
inline constexpr int kHalfTiles = kRowTiles / 2;
inline constexpr int kThreads = (kRowTiles + 4) * kWarpSize;
inline constexpr int kCopiers = 3;
inline constexpr int kStepBytes = Tiles::kHalfStride;  // Of a row tile: its codes, then its scales.
inline constexpr int kAtomBytes = 8 * kStepColumns;    // The swizzle repeats after so many.
inline constexpr int kPitch = RoundUp(kStepBytes, kAtomBytes);  // Of row tiles in a stage.
inline constexpr int kPartBytes = kPartTokens * kStepColumns;   // Of a step.

struct Operands {
  TiledProducts products;
  DType other_dtype;  // What the epilogue's `other` really points to.
  const uint8_t* x;
  const float* token_factors;
  int m;
  int steps;
  int row_pieces;  // How many pieces have the same rows.
  int pieces;
  int whole_pieces;  // Each of the others is divided between two blocks.
};

struct Ring {
  uint8_t tokens[kStages][kParts][kPartBytes];
  uint8_t rows[kStages][kRowTiles][kPitch];
  uint64_t filled[kStages];
  uint64_t drained[kStages];
};

#ifdef BALLAST_HAS_WGMMA

struct Piece {
  int first_part;
  int parts;
  int product;
  int first_row_tile;  // Within the product.
};

// Blocks that run together take the same weights, so that L2 serves all but one.
template <class Visit>
BALLAST_DEVICE void ForEachPiece(const Operands& op, Visit visit) {
  const unsigned count = 2 * op.pieces - op.whole_pieces;
#pragma unroll 1
  for (unsigned i = blockIdx.x; i < count; i += gridDim.x) {
    const bool whole = i < op.whole_pieces;
    const unsigned piece = whole ? i : (i + op.whole_pieces) / 2;
    const int first_part = piece % op.row_pieces * kParts + (whole ? 0 : (i - op.whole_pieces) % 2);
    const int parts = min(whole ? kParts : 1, CeilDiv(op.m, kPartTokens) - first_part);
    const int row_block = piece / op.row_pieces;
    const int owner = op.products.Owner(row_block);
    const int first_row_tile = (row_block - op.products.at[owner].first_block) * kRowTiles;
    if (parts > 0) visit(Piece{first_part, parts, owner, first_row_tile >> op.products.paired});
  }
}

// Calls copy(stage, barrier) for each step of a piece, which brings `bytes`.
template <class Copy>
BALLAST_DEVICE void FillStages(Ring& ring, RingCursor& at, int steps, int bytes, Copy copy) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.Advance(kStages)) {
    const uint32_t filled = ptx::SharedAddress(&ring.filled[at.stage]);
    ptx::AwaitPhase(ptx::SharedAddress(&ring.drained[at.stage]), at.parity ^ 1);
    ptx::ArriveExpecting(filled, bytes);
    copy(at.stage, filled);
  }
}

BALLAST_DEVICE void BringTokens(const Operands& op, Ring& ring) {
  const int step_bytes = CeilDiv(op.m, kPartTokens) * kPartBytes;
  RingCursor at;
  ForEachPiece(op, [&](Piece piece) {
    const int bytes = piece.parts * kPartBytes;
    const uint8_t* source = op.x + piece.first_part * kPartBytes;
    FillStages(ring, at, op.steps, bytes, [&](int stage, uint32_t filled) {
      ptx::CopyBulk(ptx::SharedAddress(ring.tokens[stage]), source, bytes, filled);
      source += step_bytes;
    });
  });
}

// The even row tiles or the odd ones: for a pair, those of its second weight or of its first. Past
// the last row tile it repeats that.
BALLAST_DEVICE void BringRows(const Operands& op, Ring& ring, int odd) {
  const bool paired = op.products.paired != 0;
  RingCursor at;
  ForEachPiece(op, [&](Piece piece) {
    const TileRange& weight = op.products.at[paired ? 1 - odd : piece.product].weight;
    const uint8_t* rows[kHalfTiles];
#pragma unroll
    for (int i = 0; i < kHalfTiles; ++i) {
      const int row_tile = piece.first_row_tile + (paired ? i : 2 * i + odd);
      rows[i] =
          weight.tiles + Tiles::Offset(weight.row_slabs, min(row_tile, weight.row_tiles - 1), 0);
    }
    FillStages(ring, at, op.steps, kHalfTiles * kStepBytes, [&](int stage, uint32_t filled) {
#pragma unroll
      for (int i = 0; i < kHalfTiles; ++i) {
        const uint32_t target = ptx::SharedAddress(ring.rows[stage][2 * i + odd]);
        ptx::CopyBulkOnce(target, rows[i], kStepBytes, filled);
        rows[i] += kStepBytes;
      }
    });
  });
}

// One multiplying warp.
class Multiplier {
  static constexpr int kGroupWarps = 4;
  static constexpr int kSums = kPartTokens / 2;
  static constexpr int kValues = kSums / 2;  // Of each row.
  static constexpr int kFactors = kPartTokens / kWarpSize;

 public:
  BALLAST_DEVICE Multiplier(const Operands& op, Ring& ring, int warp)
      : op_(op),
        ring_(ring),
        group_(warp / kGroupWarps),
        warp_(warp % kGroupWarps),
        scales_at_(2 * warp_ * kPitch + Tiles::kScalesAt +
                   Tiles::Scales::PairAt(0, LaneIndex() / 4)) {
    Keep(scales_at_);
  }

  BALLAST_DEVICE void Run() {
    ForEachPiece(op_, [&](Piece piece) {
      float sums[kParts][kSums] = {};
      // Unless the compiler can see that a warp agrees, it runs one wgmma at a time.
      if (__any_sync(kAllLanes, piece.parts == 1)) {
        Multiply<1>(sums);
      } else {
        Multiply<kParts>(sums);
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part < piece.parts) Store(piece, (piece.first_part + part) * kPartTokens, sums[part]);
      }
    });
  }

 private:
  BALLAST_DEVICE bool Paired() const { return op_.products.paired != 0; }

  // Of this lane's row of one of the warp's row tiles.
  BALLAST_DEVICE float Scale(int tile) const {
    const auto both = *reinterpret_cast<const uint2*>(ring_.rows[at_.stage][tile] + scales_at_);
    return __uint_as_float(ptx::Permute(both.x, both.y, group_ == 0 ? 0x5410 : 0x7632));
  }

  // Of the current stage.
  BALLAST_DEVICE void MultiplyPart(int part, float (&partial)[kSums]) const {
    const auto describe = [](const uint8_t* first, int stride) {
      return ptx::MatrixDescriptor(ptx::SharedAddress(first), 16, stride, ptx::Swizzle::k128Bytes);
    };
    const uint64_t rows = describe(ring_.rows[at_.stage][0] + group_ * kAtomBytes, kPitch);
    const uint64_t tokens = describe(ring_.tokens[at_.stage][part], kAtomBytes);
    ptx::PinRegisters(partial);
    ptx::WgmmaFence();
#pragma unroll
    for (int i = 0; i < kStepColumns / 32; ++i) {
      ptx::WgmmaE4M3(partial, rows + 2 * i, tokens + 2 * i, i > 0);
    }
    ptx::CommitWgmma();
    ptx::AwaitWgmma<0>();
    ptx::PinRegisters(partial);
  }

  template <int kUsed>
  BALLAST_DEVICE void Multiply(float (&sums)[kParts][kSums]) {
    float partial[kSums] = {};
#pragma unroll 1
    for (int left = op_.steps; left > 0; --left, at_.Advance(kStages)) {
      ptx::AwaitPhase(ptx::SharedAddress(&ring_.filled[at_.stage]), at_.parity);
      const float scales[] = {Scale(0), Scale(1)};
#pragma unroll
      for (int part = 0; part < kUsed; ++part) {
        MultiplyPart(part, partial);
        if (part == kUsed - 1 && ptx::ElectOne()) {
          ptx::Arrive(ptx::SharedAddress(&ring_.drained[at_.stage]));
        }
#pragma unroll
        for (int j = 0; j < kSums; ++j) sums[part][j] += partial[j] * scales[j / 2 % 2];
        ptx::PinRegisters(sums[part]);
      }
    }
  }

  // A lane's sums are of two columns of y, 16 apart, or for a pair of one. Of each it has tokens 2t
  // and 2t + 1 of every 8.
  BALLAST_DEVICE void Store(Piece piece, int first_token, const float (&sums)[kSums]) const {
    const TiledProducts::Product& product = op_.products.at[piece.product];
    const Epilogue& epilogue = op_.products.at[piece.product + op_.products.paired].epilogue;
    const int token = first_token + LaneIndex() % 4 * 2;
    const int row_tile = piece.first_row_tile + (Paired() ? warp_ : 2 * warp_);
    int64_t column =
        int64_t{row_tile} * kTileRows + 8 * group_ + LaneIndex() / 4 - product.weight.skipped;
    const int64_t next_column = Paired() ? column : column + kTileRows;
    int left = epilogue.Covers(column) ? op_.m - token : 0;
    const int next_left = epilogue.Covers(next_column) ? op_.m - token : 0;
    const float biases[] = {left > 0 ? epilogue.Bias(column) : 0,
                            next_left > 0 ? product.epilogue.Bias(next_column) : 0};

    float factors[kFactors];  // Lane l has those of tokens l, l + 32, and so on.
#pragma unroll
    for (int i = 0; i < kFactors; ++i) {
      factors[i] = op_.token_factors[min(first_token + i * kWarpSize + LaneIndex(), op_.m - 1)];
    }
    float others[2][kValues] = {};
    if (!Paired() && epilogue.other != nullptr) {
      WithFloatType(op_.other_dtype, [&]<class T>(T) {
        const T* other = reinterpret_cast<const T*>(epilogue.other) + column;
        ForEachToken(other, epilogue.pitch, token, [&](int i, const T* at) {
          others[0][i] = static_cast<float>(TokenOf(i) < left ? at[0] : T{});
          others[1][i] = static_cast<float>(TokenOf(i) < next_left ? at[kTileRows] : T{});
        });
      });
    }
    float values[2][kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float factor = __shfl_sync(kAllLanes, factors[TokenOf(i) / kWarpSize],
                                       TokenOf(i) % kWarpSize + LaneIndex() % 4 * 2);
      values[0][i] = sums[i / 2 * 4 + i % 2] * factor + biases[0];
      values[1][i] = sums[i / 2 * 4 + i % 2 + 2] * factor + biases[1];
      if (Paired()) others[0][i] = values[1][i];
    }

    // The loop is not unrolled, to keep the code small.
#pragma unroll 1
    for (bool last = Paired();; last = true, column = next_column, left = next_left) {
      epilogue.Join(others[0], values[0]);
      WithFloatType(epilogue.y.dtype, [&]<class Y>(Y) {
        Y* y = static_cast<Y*>(epilogue.y.data) + column;
        ForEachToken(y, epilogue.pitch, token, [&](int i, Y* at) {
          if (TokenOf(i) < left) *at = Y(values[0][i]);
        });
      });
      if (last) return;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        values[0][i] = values[1][i];
        others[0][i] = others[1][i];
      }
    }
  }

  static constexpr BALLAST_DEVICE int TokenOf(int value) { return value / 2 * 8 + value % 2; }

  template <class T, class Visit>
  static BALLAST_DEVICE void ForEachToken(T* column, int64_t pitch, int first, Visit visit) {
    T* at = column + first * pitch;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      visit(i, at);
      at += (i % 2 == 0 ? 1 : 7) * pitch;
      ptx::PinGlobalPointer(at);
    }
  }

  const Operands& op_;
  Ring& ring_;
  int group_;
  int warp_;  // Within the group.
  int scales_at_;
  RingCursor at_;
};

#endif  // BALLAST_HAS_WGMMA

static __global__ void __launch_bounds__(kThreads, 1)
    MultiplyFp8([[maybe_unused]] const __grid_constant__ Operands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(1024) uint8_t fp8_shared[];
  // Without the shuffle, the compiler finds this address anew at each step, which is slow.
  const uint32_t address = __shfl_sync(kAllLanes, ptx::SharedAddress(fp8_shared), 0);
  auto& ring = *static_cast<Ring*>(__cvta_shared_to_generic(address));
  if (threadIdx.x < kStages) {
    ptx::InitBarrier(ptx::SharedAddress(&ring.filled[threadIdx.x]), kCopiers);
    ptx::InitBarrier(ptx::SharedAddress(&ring.drained[threadIdx.x]), kRowTiles);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();

  const int warp = WarpIndex();
  if (warp < kRowTiles) {
    ptx::GrowRegisters<232>();
    Multiplier multiplier(op, ring, warp);
    AwaitPredecessor();
    multiplier.Run();
  } else {
    ptx::ShrinkRegisters<40>();
    const int role = warp - kRowTiles;  // Weights never change, so they are brought at once.
    if (role < 2 && ptx::ElectOne()) BringRows(op, ring, role);
    __syncwarp();
    AwaitPredecessor();
    if (role == 2 && ptx::ElectOne()) BringTokens(op, ring);
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace ballast::kernels::cuda::fp8
