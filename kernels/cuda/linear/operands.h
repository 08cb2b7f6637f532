// What the host hands to Linear's kernels, and the table of one format's kernels. Only the kernels
// are compiled once a format: all that chooses, plans and launches is ordinary code over the table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>

#include "kernels/common.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/routed/routes.h"
#include "kernels/float16.h"
#include "kernels/functions.h"
#include "kernels/ops.h"

namespace ballast::kernels::cuda {

// The layout that these describe is drawn in tile.cuh.
inline constexpr int kTileRows = 16;
inline constexpr int kSlabColumns = 32;
inline constexpr int kTileSlabs = 8;
inline constexpr int kTileColumns = kTileSlabs * kSlabColumns;

// The row tiles that cover some rows of a repacked matrix.
struct TileRange {
  uint8_t* tiles;
  uint8_t* exponents;
  int row_tiles;
  int row_slabs;  // The matrix's width.
  int skipped;    // How many rows of the first row tile come before those that were asked for.

  BALLAST_HOST_DEVICE int KTiles() const { return CeilDiv(row_slabs, kTileSlabs); }
};

// For rows [first_row, first_row + rows) of a matrix of `all_rows` that starts at `data`.
BALLAST_HOST_DEVICE TileRange TilesAt(void* data, int64_t all_rows, int row_slabs, int slab_bytes,
                                      int64_t first_row, int64_t rows) {
  auto* tiles = static_cast<uint8_t*>(data);
  const int64_t row_tile_bytes = int64_t{row_slabs} * slab_bytes;
  const int64_t first = first_row / kTileRows;
  return {.tiles = tiles + first * row_tile_bytes,
          .exponents = tiles + CeilDiv(all_rows, kTileRows) * row_tile_bytes + first * kTileRows,
          .row_tiles = static_cast<int>(CeilDiv(first_row + rows, kTileRows) - first),
          .row_slabs = row_slabs,
          .skipped = static_cast<int>(first_row % kTileRows)};
}

// Where sums go. Every path ends in Store(), or in its steps.
struct Epilogue {
  In bias;
  Out y;
  int64_t n;
  int64_t pitch;                   // Of y and of `other`, in values.
  const float* other = nullptr;    // Optional: a residual to add, or a gate.
  Function join = Function::kAdd;  // One that IsJoin().

  BALLAST_HOST_DEVICE bool Covers(int64_t column) const { return column >= 0 && column < n; }

  BALLAST_HOST_DEVICE float Bias(int64_t column) const {
    return bias.data != nullptr ? LoadFloat(bias.data, bias.dtype, column) : 0;
  }

  // Of a routed product, whose matrices have a row of the bias each.
  BALLAST_HOST_DEVICE Epilogue OfMatrix(int matrix) const {
    Epilogue own = *this;
    if (bias.data == nullptr) return own;
    const int value_bytes = bias.dtype == DType::kF32 ? 4 : 2;
    own.bias.data = static_cast<const uint8_t*>(bias.data) + matrix * n * value_bytes;
    return own;
  }

  // Makes each value join(other, value), if there is such an array.
  template <int kCount>
  BALLAST_HOST_DEVICE void Join(const float (&others)[kCount], float (&values)[kCount]) const {
    const auto apply = [&]<Function kFunction>() {
      for (int i = 0; i < kCount; ++i) values[i] = Apply<kFunction>(others[i], values[i]);
    };
    if (other == nullptr) return;
    if (join == Function::kAdd) return apply.template operator()<Function::kAdd>();
    if (join == Function::kSwiGlu) return apply.template operator()<Function::kSwiGlu>();
    if (join == Function::kGeGlu) return apply.template operator()<Function::kGeGlu>();
    apply.template operator()<Function::kGeGluTanh>();
  }

  // `of_other` is that array's value at the same place.
  BALLAST_HOST_DEVICE void Store(int64_t token, int64_t column, float sum,
                                 float of_other = 0) const {
    StoreAt(token * pitch + column, sum + Bias(column), of_other);
  }

  // Likewise by its index in y, once it has its bias.
  BALLAST_HOST_DEVICE void StoreAt(int64_t index, float biased, float of_other) const {
    float value[] = {biased};
    Join({of_other}, value);
    StoreFloat(y.data, y.dtype, index, value[0]);
  }
};

// x / sqrt(mean(x^2) + epsilon) * weight. Absent when `weight` is null.
struct RmsNorm {
  const void* weight = nullptr;
  float epsilon = 0;
  DType dtype = DType::kF32;  // Of the weight.
};

inline constexpr int kMaxProducts = 3;

// The weights that one launch multiplies x by. Each has a run of the launch's blocks of rows,
// except that a pair has them all, and each block takes the same rows of both.
struct TiledProducts {
  struct Product {
    TileRange weight;
    Epilogue epilogue;
    int first_block = std::numeric_limits<int>::max();
    // If routed: its matrices, unless they are all in `weight`, one after another.
    const Matrix* table = nullptr;

    BALLAST_HOST_DEVICE TileRange TilesOfMatrix(int matrix, int slab_bytes) const {
      const int64_t n = epilogue.n;
      if (table != nullptr)
        return TilesAt(table[matrix].data, n, weight.row_slabs, slab_bytes, 0, n);
      return TilesAt(weight.tiles, int64_t{weight.row_tiles} * kTileRows, weight.row_slabs,
                     slab_bytes, matrix * n, n);
    }
  };
  Product at[kMaxProducts];
  int paired;  // 0 or 1, so that it also serves as a shift and a mask.

  BALLAST_HOST_DEVICE int Owner(int block) const {
    return (block >= at[1].first_block ? 1 : 0) + (block >= at[2].first_block ? 1 : 0);
  }
  BALLAST_HOST_DEVICE int RowSlabs() const { return at[0].weight.row_slabs; }
  BALLAST_HOST_DEVICE int KTiles() const { return at[0].weight.KTiles(); }
};

inline constexpr int kBarrierBytes = 8;
inline constexpr int kMaxRingStages = 16;

// ---- stream_kernel.cuh ----

inline constexpr int kStreamWarps = 8;
inline constexpr int kStreamThreads = 32 * kStreamWarps;
inline constexpr int kStreamTokens = 8;  // The most that a block takes.
inline constexpr int kByteTokens = 2;
inline constexpr int kStagedTokens = 4;
inline constexpr int kStreamNormValues = 6144;  // The most that a block normalizes for itself.

// The launch that makes PreparedColumns waits between two products, in the registers they leave.
inline constexpr int kPrepareColumnsRegisters = 48;

// A tile's width of up to kStreamTokens tokens, as a warp multiplies it.
struct alignas(128) PreparedColumns {
  uint4 fragments[kTileSlabs][32];  // Each lane's `b`, in F16.
  float factors[kStreamTokens];     // What each token was divided by.
};

struct StreamOperands {
  // How a product's row tiles are dealt out: each block gets `fewest`, and the first few one more.
  struct Deal {
    int fewest;
    int larger_blocks;
  };
  TiledProducts products;
  Deal deals[kMaxProducts];
  In x;
  int m;
  RmsNorm norm;
  // A block's warps divide k so many ways, and the rows so many. Both are powers of two.
  int k_ways;
  int row_ways;
  int stages;
  int in_flight;   // Of a warp's tiles, while it fills its ring.
  int prefetched;  // Tiles past the ring, that a warp has L2 fetch while it waits.
  int lead;        // The next kernel starts when a warp has so many tiles left.
  bool overtakes;  // See Products.
  // In shared memory, after the warps' rings.
  int barriers_at;
  int staging_at;
  int sums_at;
  int exponents_at;
  int normalized_at;
};

struct RoutedStreamOperands {
  StreamOperands stream;  // One product or a pair, with a row of y for each slot.
  Routes routes;
  int sharing;   // How many slots have one row of x.
  bool follows;  // The launch before has the same routes, and has checked them.
};

// For routed/mixing_kernel.cuh.
struct MixingOperands {
  TiledProducts::Product product;  // Its y has a row for each token, and its `other` is added.
  In x;
  In scales;
  Routes routes;
  int choices;    // At most one for each lane.
  int sharing;    // As above,
  bool follows;   // and likewise.
  int row_tiles;  // Of a block, which has a thread for each of their rows.
  int stages;
  // In shared memory, after the warps' rings.
  int barriers_at;
  int staging_at;
  int sums_at;
};

struct StreamKernel {
  void (*function)(StreamOperands);
  int (*staging_bytes)(int tokens);  // For each warp.
  int (*sum_floats)(int tokens);     // For each row tile.
};

// ---- wgmma_kernel.cuh ----

inline constexpr int kWgmmaTokens[] = {16, 32, 64, 128, 256};  // The sizes of a token block.
inline constexpr int kRoutedSizes = 4;    // Of those, for groups. The largest would gain nothing.
inline constexpr int kWgmmaRowTiles = 8;  // One for each multiplying warp, but see WgmmaBlock.
inline constexpr int kMostSplitTokens = 128;  // A larger block is never split.
inline constexpr int kSplitsTogether = 4;     // Whose sums are collected in one trip.
inline constexpr int kChunkColumns = 64;
inline constexpr int kChunkRowBytes = kChunkColumns * sizeof(Half);
inline constexpr int kTileChunks = kTileColumns / kChunkColumns;

struct WgmmaBlock {
  int tokens;
  bool routed;

  // Few tokens are bound by decoding, whose latencies twice the warps hide better. Only a routed
  // product has the rows to spare for that.
  BALLAST_HOST_DEVICE constexpr bool IsTall() const { return routed && tokens <= 64; }
  BALLAST_HOST_DEVICE constexpr int RowTiles() const { return kWgmmaRowTiles * (IsTall() ? 2 : 1); }
  // Of each weight, since a pair divides the warps between its two.
  BALLAST_HOST_DEVICE constexpr int RowTiles(int paired) const { return RowTiles() >> paired; }
  BALLAST_HOST_DEVICE constexpr int Threads() const { return 32 * (RowTiles() + 4); }

  // How many chunks of activations travel together: a tile's worth, or 32 KiB, or if tall, 16.
  BALLAST_HOST_DEVICE constexpr int StageChunks() const {
    return std::min((IsTall() ? 128 : 256) / tokens, int{kTileChunks});
  }
  BALLAST_HOST_DEVICE constexpr int ActivationStageBytes() const {
    return StageChunks() * tokens * kChunkRowBytes;
  }
  BALLAST_HOST_DEVICE constexpr int WeightStageBytes(int live_bytes) const {
    return RowTiles() * (live_bytes + kTileRows);
  }
};

// What a block's warps tell each other, in shared memory.
struct WgmmaSignals {
  struct Ring {
    uint64_t full[kMaxRingStages];
    uint64_t empty[kMaxRingStages];
  };
  Ring activations;
  Ring weights;
  uint64_t claimed;  // A barrier, after which `shares` is known.
  uint32_t shares;
  uint32_t started;  // Whether the launch before has ended.
};

// What a block's sums take of the mailbox.
BALLAST_HOST_DEVICE constexpr int WgmmaMailSlots(int block_tokens) {
  return kWgmmaRowTiles * kTileRows * block_tokens / 4;
}

struct WgmmaOperands {
  TiledProducts products;
  const uint8_t* x;  // In ActivationForm::kSwizzled.
  const float* token_factors;
  int factor_pitch;  // From one split's factors to the next one's, or 0 if they have the same.
  int m;
  int row_blocks;
  int token_blocks;
  int splits;  // Of k. More than 1 only if each piece has a block to itself, and never for a pair.
  bool overtakes;  // See Products.
  int activation_stages;
  int weight_stages;
  int in_flight;   // Of the weights' stages.
  int weights_at;  // In shared memory.
  int signals_at;
  MailSlot* mailbox;
  uint32_t* rolls;  // For ClaimShares(), one for the splits of each piece.
  // If routed, each block of tokens is a group, and its factors and results are in sorted rows.
  // There are no splits, and `m` and `token_blocks` are unused.
  Groups routed;
};

// ---- pieces.cuh ----

inline constexpr int kPieceTokens[] = {16, 32, 64, 128};  // The sizes of a token block.

struct PieceOperands;

// ---- row_kernels.cuh ----

inline constexpr int kGatherThreads = 128;
inline constexpr int kDecodeThreads = 128;
inline constexpr int kDotRows = 8;  // Of a block: one for each warp.
inline constexpr int kDotTokens = 8;
inline constexpr int kDotStagedFloats = 32 * (kSlabColumns + 4);  // For each token.

struct DotOperands {
  Matrix weight;
  int64_t first_row;
  In x;
  int m;
  Epilogue epilogue;
  // If routed, the m tokens are slots, and a block takes a group of them.
  Groups routed;
  const Matrix* table;  // As in a RoutedLinear.
  int sharing;          // How many slots have one row of x.
};

// Rows of F16 values, and the power of two that each row was divided by.
struct Panel {
  Half* values;
  float* factors;
  int rows;
};

// ---- pack_kernels.cuh ----

inline constexpr int kRepackThreads = kTileRows * kTileSlabs;

struct RepackOperands {
  TileRange tiles;
  uint8_t* file;
  int64_t rows;
  bool unpack;
};

// ---- The table ----

struct TileKernels {
  int slab_bytes = 0;      // Zero if the format has no tiled layout.
  int live_bytes = 0;      // What multiplying reads of a whole tile.
  int codebook_bytes = 0;  // The static shared memory of a kernel that has rings of tiles.
  void (*repack)(RepackOperands);
  void (*find_exponents)(TileRange);
  void (*gather)(Gather, TileRange);
  void (*decode)(TileRange, Panel);
  StreamKernel stream_bytes[kByteTokens];  // For one token, and for two.
  StreamKernel stream_halves;
  void (*stream_routed)(RoutedStreamOperands);  // In the shared memory of two tokens.
  void (*stream_mixing)(MixingOperands);        // Null if one token needs the rows' exponents.
  void (*wgmma[std::size(kWgmmaTokens)])(WgmmaOperands);
  void (*wgmma_routed[kRoutedSizes])(WgmmaOperands);
  void (*mma[std::size(kPieceTokens)])(PieceOperands);
  StreamKernel stream_prepared;
};

struct FileKernels {
  void (*gather)(Gather, Matrix);
  void (*decode)(Matrix, int64_t first_row, Panel);
  void (*dot)(DotOperands);
};

struct FormatKernels {
  FileKernels file;
  TileKernels tiles;
};

// Instantiated in the format's own translation unit, which the build makes from format_unit.cu.in.
template <class F>
const FormatKernels& KernelsOf();

}  // namespace ballast::kernels::cuda
