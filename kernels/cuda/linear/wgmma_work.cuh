// How the kernel of wgmma_kernel.cuh divides its work.
//
// A *piece* is some row tiles x a block of tokens x a range of k, and a block takes one after
// another. For a pair of weights, half of the row tiles are each one's. In a routed product a block
// of tokens is a group, which has a matrix of its own. How many there are is known only on the
// device.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/tile.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

// A WgmmaBlock as constants.
template <int kBlockTokens, bool kIsRouted>
struct WgmmaShape {
  static constexpr int kTokens = kBlockTokens;
  static constexpr bool kRouted = kIsRouted;
  static constexpr WgmmaBlock kBlock = {kTokens, kRouted};
  static constexpr int kRowTiles = kBlock.RowTiles();
  static constexpr int kStageChunks = kBlock.StageChunks();

  // A block starts with kRegisters for each thread, and its four helping warps then give some to
  // those that multiply. A small block leaves room for the next launch to wait beside it.
  static constexpr int kRegisters = kTokens > 64 ? 168 : kRouted ? 96 : 112;
  static constexpr int kHelpingRegisters = kTokens > 64   ? 40
                                           : !kRouted     ? 48
                                           : kTokens > 16 ? 32
                                                          : 64;
  static constexpr int kMultiplyingRegisters =
      kRegisters + (kRegisters - kHelpingRegisters) * 4 / kRowTiles;

  // A large group is rarely full. So only its *width* is brought and multiplied: as many quarters
  // of the block as it needs, but no fewer tokens than cost as much as their decoding.
  static constexpr int kLeastWidth = 32;

  static BALLAST_DEVICE int WidthOf(const Group& group) {
    if (!kRouted) return kTokens;
    return min(max(RoundUp(group.end - group.first, kTokens / 4), kLeastWidth), kTokens);
  }
};

// What a block does in one of its turns.
template <class Shape>
struct WgmmaWork {
  static BALLAST_DEVICE bool Exists(const WgmmaOperands& op, int turn) {
    const int token_blocks = Shape::kRouted ? *op.routed.count : op.token_blocks;
    return Piece(op, turn) < token_blocks * op.row_blocks * op.splits;
  }

  // Blocks that run together take the same weights, so that L2 serves all but one. If routed, they
  // take the same activations instead, since all the groups' are too many for L2.
  BALLAST_DEVICE WgmmaWork(const WgmmaOperands& op, int turn) {
    const unsigned splits = Shape::kRouted ? 1 : op.splits;
    const unsigned whole = Piece(op, turn) / splits;
    const unsigned k_tiles = op.products.KTiles();
    const unsigned together = Shape::kRouted ? op.row_blocks : op.token_blocks;
    const auto fast = static_cast<int>(whole % together);
    const auto slow = static_cast<int>(whole / together);
    const int row_block = Shape::kRouted ? fast : slow;
    token_block = Shape::kRouted ? slow : fast;
    product = op.products.Owner(row_block);
    first_row_tile = (row_block - op.products.at[product].first_block) *
                     (Shape::kRowTiles >> op.products.paired);
    split = static_cast<int>(Piece(op, turn) % splits);
    first_k = static_cast<int>(split * k_tiles / splits);
    end_k = static_cast<int>((split + 1) * k_tiles / splits);
  }

  // These look the group up at each use, since there are no registers to keep it in.
  BALLAST_DEVICE Group Tokens(const WgmmaOperands& op) const {
    return Shape::kRouted ? op.routed.at[token_block]
                          : Group{0, token_block * Shape::kTokens, op.m};
  }

  template <class F>
  BALLAST_DEVICE TileRange Tiles(const WgmmaOperands& op, int of_pair = 0) const {
    const TiledProducts::Product& own = op.products.at[product + of_pair];
    if constexpr (Shape::kRouted) {
      return own.TilesOfMatrix(op.routed.at[token_block].matrix, Tile<F>::kSlabBytes);
    } else {
      return own.weight;
    }
  }

  int token_block;
  int product;         // Or the first of a pair.
  int first_row_tile;  // Within the product.
  int split;
  int first_k;  // In tiles.
  int end_k;

 private:
  static BALLAST_DEVICE unsigned Piece(const WgmmaOperands& op, int turn) {
    return blockIdx.x + turn * gridDim.x;
  }
};

}  // namespace ballast::kernels::cuda
