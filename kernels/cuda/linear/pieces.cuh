// What the kernels of mma_kernel.cuh and float_pieces.cu have in common: all but the multiplying.
//
// A block takes one piece: 128 rows x a block of tokens x a range of k. Its eight warps leave their
// sums in shared memory, which puts them in the order of y. Where k is split, the blocks of a piece
// then meet in the mailbox.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/piece_operands.h"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

// Blocks that run together take the same weights, so that L2 serves all but one. If routed, they
// take the same activations instead, since all the groups' are too many for L2.
struct Piece {
  static BALLAST_DEVICE bool Exists(const PieceOperands& op) {
    return !op.routed.present() || blockIdx.x < *op.routed.count * op.row_blocks;
  }

  BALLAST_DEVICE Piece(const PieceOperands& op, int block_tokens) {
    const bool routed = op.routed.present();
    const unsigned splits = op.splits;
    const unsigned k_tiles = CeilDiv(op.k, kTileColumns);
    const unsigned together = routed ? op.row_blocks : op.token_blocks;
    const auto fast = static_cast<int>(blockIdx.x / splits % together);
    const auto slow = static_cast<int>(blockIdx.x / splits / together);
    const int row_block = routed ? fast : slow;
    token_block = routed ? slow : fast;
    const int first = token_block * block_tokens;
    tokens = routed ? op.routed.at[token_block] : Group{0, first, min(first + block_tokens, op.m)};
    paired = op.products.paired;
    owner = op.products.Owner(row_block);
    first_row_tile = (row_block - op.products.at[owner].first_block) * (kPieceRowTiles >> paired);
    split = static_cast<int>(blockIdx.x % splits);
    first_k = static_cast<int>(split * k_tiles / splits);
    end_k = static_cast<int>((split + 1) * k_tiles / splits);
  }

  // Which product one of the piece's row tiles belongs to, and its place in that.
  BALLAST_DEVICE int ProductOf(int tile) const {
    return owner + (tile * 2 / kPieceRowTiles & paired);
  }
  BALLAST_DEVICE int RowTileOf(int tile) const {
    return first_row_tile + (tile & (kPieceRowTiles >> paired) - 1);
  }

  BALLAST_DEVICE TileRange Tiles(const PieceOperands& op, int tile, int slab_bytes) const {
    const TiledProducts::Product& own = op.products.at[ProductOf(tile)];
    return op.routed.present() ? own.TilesOfMatrix(tokens.matrix, slab_bytes) : own.weight;
  }

  Group tokens;
  int token_block;
  int paired;
  int owner;
  int first_row_tile;
  int split;
  int first_k;  // In tiles.
  int end_k;
};

// What turns sums into results. It is read at the start, while the block waits for weights anyway.
struct PieceEdges {
  float row_factors[kPieceRows];
  float biases[kPieceRows];
  float token_factors[kPieceThreads - kPieceRows];
  int skipped;
  uint32_t shares;  // Of the splits' sums, that this block adds up.

  // By the first kPieceThreads. Floats have no slabs, and so 0 for `slab_bytes`.
  BALLAST_DEVICE void Load(const PieceOperands& op, const Piece& piece, int slab_bytes) {
    const int thread = static_cast<int>(threadIdx.x);
    if (thread >= kPieceRows) {
      const int token = piece.tokens.first + thread - kPieceRows;
      const bool scaled = op.token_factors != nullptr && token < piece.tokens.end;
      token_factors[thread - kPieceRows] = scaled ? op.token_factors[token] : 1;
      return;
    }
    const int tile = thread / kTileRows;
    const int row = thread % kTileRows;
    const TileRange weight = piece.Tiles(op, tile, slab_bytes);
    const Epilogue epilogue =
        op.products.at[piece.ProductOf(tile)].epilogue.OfMatrix(piece.tokens.matrix);
    const int64_t first_row = int64_t{piece.RowTileOf(tile)} * kTileRows;
    const int64_t column = first_row + row - weight.skipped;
    const bool covered = epilogue.Covers(column);
    const float factor = covered && slab_bytes > 0
                             ? RowExponents(weight.exponents + first_row, row % 8).Factor(row / 8)
                             : 1;
    biases[thread] = covered ? epilogue.Bias(column) : 0;
    row_factors[thread] = factor;
    if (thread == 0) skipped = weight.skipped;
  }

  // By one thread.
  BALLAST_DEVICE void Claim(const PieceOperands& op, const Piece& piece) {
    uint32_t* roll = op.rolls + blockIdx.x / op.splits;
    shares = op.splits > 1 ? ClaimShares(roll, piece.split, op.splits) : 1;
  }
};

// Calls visit(sum, its place) for a warp's MMA results of one of the piece's row tiles.
template <int kCount, class Visit>
BALLAST_DEVICE void ForEachSum(const float (&sums)[kCount], int tile, uint8_t* shared,
                               Visit visit) {
  float* own = reinterpret_cast<float*>(shared) + LaneIndex() % 4 * 2 * kPieceSumPitch +
               tile * kTileRows + LaneIndex() / 4;
#pragma unroll
  for (int j = 0; j < kCount; ++j)
    visit(sums[j], own[(j / 4 * 8 + j % 2) * kPieceSumPitch + j / 2 % 2 * 8]);
}

// Takes a piece's sums from shared memory to y. A warp has two tokens at a time, which are a
// *couple*, and a lane every 32nd row of them.
template <int kTokens>
class PieceOutput {
  static constexpr int kLaneRows = kPieceRows / kWarpSize;
  static constexpr int kValues = 2 * kLaneRows;
  using Values = float[kValues];  // By token, and then by row.

 public:
  BALLAST_DEVICE PieceOutput(const PieceOperands& op, const Piece& piece, const uint8_t* sums,
                             const PieceEdges& edges)
      : op_(op),
        piece_(piece),
        sums_(reinterpret_cast<const float*>(sums) + LaneIndex()),
        edges_(edges),
        epilogue_(op.products.at[piece.owner + piece.paired].epilogue),
        column_(int64_t{piece.first_row_tile} * kTileRows + LaneIndex() - edges.skipped) {}

  // Split s has couples s, s + splits, and so on.
  BALLAST_DEVICE void Store(int warp) const {
    const int couples = CeilDiv(piece_.tokens.end - piece_.tokens.first, 2);
    const bool is_split = op_.splits > 1;
#pragma unroll 1
    for (int token = warp; is_split && token < 2 * couples; token += kPieceWarps) {
      Post(Slot(piece_.split, token), OwnSums(token));
    }
#pragma unroll 1
    for (uint32_t shares = edges_.shares; shares != 0; shares &= shares - 1) {
#pragma unroll 1
      for (int couple = __ffs(shares) - 1 + warp * op_.splits; couple < couples;
           couple += kPieceWarps * op_.splits) {
        Values others = {};
        if (op_.other.data != nullptr) {
          ForEach(op_.other, couple,
                  [&](int i, const auto& at) { others[i] = static_cast<float>(at); });
        }
        Values values = {};
        if (is_split) {
          AddSplits(couple, values);
        } else {
          Add(OwnSums(2 * couple), values);
          Add(OwnSums(2 * couple + 1), values + kLaneRows);
        }
        Scale(couple, values);
        Join(others, values);
        ForEach(epilogue_.y, couple, [&]<class Y>(int i, Y& at) { at = Y(values[i]); });
      }
    }
  }

 private:
  BALLAST_DEVICE float4 OwnSums(int token) const {
    const float* own = sums_ + token * kPieceSumPitch;
    return {own[0], own[kWarpSize], own[2 * kWarpSize], own[3 * kWarpSize]};
  }

  BALLAST_DEVICE MailSlot* Slot(int split, int token) const {
    const int block = static_cast<int>(blockIdx.x) - piece_.split + split;
    return op_.mailbox + (block * PieceMailSlots(kTokens) + token * kWarpSize + LaneIndex());
  }

  static BALLAST_DEVICE void Add(float4 part, float* four) {
    four[0] += part.x;
    four[1] += part.y;
    four[2] += part.z;
    four[3] += part.w;
  }

  BALLAST_DEVICE void AddSplits(int couple, Values& values) const {
#pragma unroll 1
    for (int first = 0; first < op_.splits; first += kSplitsTogether) {
      float4 parts[2 * kSplitsTogether];
      Collect(parts, 2 * (op_.splits - first), [&, slot = Slot(first, 2 * couple)](int i) {
        return slot + i / 2 * PieceMailSlots(kTokens) + i % 2 * kWarpSize;
      });
#pragma unroll
      for (int i = 0; i < 2 * kSplitsTogether; ++i) Add(parts[i], values + i % 2 * kLaneRows);
    }
  }

  BALLAST_DEVICE void Scale(int couple, Values& values) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int row = i % kLaneRows * kWarpSize + LaneIndex();
      const float factor =
          edges_.token_factors[2 * couple + i / kLaneRows] * edges_.row_factors[row];
      values[i] = values[i] * factor + edges_.biases[row];
    }
  }

  // A pair's results take the place of its first half. An activation is the gate of a one.
  BALLAST_DEVICE void Join(Values& others, Values& values) const {
    using enum Function;
    const Function join = op_.join;
    if (join == kCast) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (op_.other.data != nullptr) continue;
      others[i] = values[i];
      values[i] = piece_.paired ? values[i | kLaneRows / 2] : 1;
    }
    const auto apply = [&]<Function kFunction>() {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = Apply<kFunction>(others[i], values[i]);
    };
    if (join == kAdd) return apply.template operator()<kAdd>();
    if (join == kRelu) return apply.template operator()<kRelu>();
    if (join == kSwiGlu || join == kSilu) return apply.template operator()<kSwiGlu>();
    if (join == kGeGlu || join == kGelu) return apply.template operator()<kGeGlu>();
    apply.template operator()<kGeGluTanh>();
  }

  // Calls visit(i, element) for the values that lie within `array`, an In or Out of y's shape.
  template <class Array, class Visit>
  BALLAST_DEVICE void ForEach(const Array& array, int couple, Visit visit) const {
    const int token = piece_.tokens.first + 2 * couple;
    WithFloatType(array.dtype, [&]<class T>(T) {
      using Element = std::conditional_t<std::is_same_v<Array, In>, const T, T>;
      Element* first = static_cast<Element*>(array.data) + token * epilogue_.pitch + column_;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const int row = i % kLaneRows * kWarpSize;
        if (token + i / kLaneRows < piece_.tokens.end && row < kPieceRows >> piece_.paired &&
            epilogue_.Covers(column_ + row)) {
          visit(i, first[i / kLaneRows * epilogue_.pitch + row]);
        }
      }
    });
  }

  const PieceOperands& op_;
  const Piece& piece_;
  const float* sums_;
  const PieceEdges& edges_;
  const Epilogue& epilogue_;
  int64_t column_;  // Of the lane's first row.
};

}  // namespace ballast::kernels::cuda
