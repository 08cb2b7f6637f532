// What the host hands to the kernels that are built on pieces.cuh.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

inline constexpr int kPieceRowTiles = 8;  // Of a piece. A pair of weights has half of them each.
inline constexpr int kPieceRows = kPieceRowTiles * kTileRows;
inline constexpr int kPieceWarps = 8;
inline constexpr int kPieceThreads = 32 * kPieceWarps;
inline constexpr int kPieceSumPitch = kPieceRows + 4;  // Padded, so that tokens differ in bank.

// The shared memory that a block's sums pass through.
constexpr int PieceSumBytes(int tokens) {
  return tokens * kPieceSumPitch * static_cast<int>(sizeof(float));
}

// In mma_kernel.cuh, how many chunks of activations a stage has for each half of a tile's width.
constexpr int MmaStageChunks(int tokens) { return tokens <= 64 ? 2 : 1; }
constexpr int MmaStageBytes(int tokens) {
  return 2 * MmaStageChunks(tokens) * tokens * kChunkRowBytes;
}

// What a block's sums take of the mailbox.
BALLAST_HOST_DEVICE constexpr int PieceMailSlots(int tokens) { return tokens * kPieceRows / 4; }

struct PieceOperands {
  // For floats, `tiles` is the first row. The epilogues' joins are unused.
  TiledProducts products;
  Function join = Function::kCast;  // One that IsJoin() or IsActivation(), or else none.
  In other;                         // What a lone product is joined with.
  // For tiles, in ActivationForm::kSwizzled. For floats, rows of k values of the weights' type.
  const uint8_t* x;
  const float* token_factors;  // Optional.
  int m;
  int k;
  int row_blocks;
  int token_blocks;
  int splits;  // Of k. More than 1 only if the device has room for all the blocks at once.
  MailSlot* mailbox;
  uint32_t* rolls;  // For ClaimShares(), one for the splits of each piece.
  // If routed, each block of tokens is a group, and its factors and results are in sorted rows.
  Groups routed;
};

// The kernel of float_pieces.cu, for F16 or BF16 weights on Hopper. x has `terms` times m rows.
cudaError_t LaunchFloatPieces(const PieceOperands& op, DType dtype, int block_tokens, int terms,
                              Context& context);

}  // namespace ballast::kernels::cuda
