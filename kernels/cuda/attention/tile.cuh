// Tiles of 16-bit rows, as the tensor cores read them from shared memory.
//
// A row is 64, 128 or 256 values, in chunks of 8 (16 bytes). A tile is made of atoms of 8 rows by
// 8 chunks, 1 KiB each, in which row r keeps chunk c at place c ^ r. So any 8 x 8 matrix touches
// every bank once, which is what ldmatrix needs and what wgmma calls the 128-byte swizzle:
//
//                values 0-63     values 64-127          within an atom
//               +--------------+--------------+         row 0:  0 1 2 3 4 5 6 7
//   rows 0-7    | byte 0       | byte 1024    |         row 1:  1 0 3 2 5 4 7 6
//               +--------------+--------------+         row 2:  2 3 0 1 6 7 4 5
//   rows 8-15   | byte 2048    | byte 3072    |          ...
//               +--------------+--------------+         row 7:  7 6 5 4 3 2 1 0
//
// Where the head size is exactly a row, each head of a page is such a tile already, and any 8n
// tokens reach shared memory by one straight copy. Other pages of floats are
// [KV head][token][value].
#pragma once

#include <cstring>

#include "kernels/cuda/attention/work.cuh"

namespace ballast::kernels::cuda::attention {

inline constexpr int kChunkValues = 8;
inline constexpr int kChunkBytes = 16;
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomBytes = 1024;

// The row that holds these heads, padded with zeros, or 0 if they are not for the tensor cores.
BALLAST_HOST_DEVICE int TileSize(DType dtype, int head_size, int value_size) {
  if (dtype == DType::kF32 || (head_size | value_size) % kChunkValues != 0) return 0;
  const int size = head_size > value_size ? head_size : value_size;
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : 0;
}

BALLAST_HOST_DEVICE bool PagesAreTiles(DType dtype, int head_size, int value_size) {
  return IsFloat(dtype) && head_size == value_size &&
         TileSize(dtype, head_size, value_size) == head_size;
}

BALLAST_HOST_DEVICE constexpr int TileBytes(int rows, int size) { return rows * size * 2; }

// In bytes.
BALLAST_DEVICE uint32_t TileOffset(int size, unsigned row, unsigned chunk) {
  return row / kAtomRows * TileBytes(kAtomRows, size) + chunk / 8 * kAtomBytes +
         row % kAtomRows * 8 * kChunkBytes + (chunk ^ row) % 8 * kChunkBytes;
}

// The row that has the byte at `offset`.
BALLAST_DEVICE int RowAt(int size, unsigned offset) {
  return offset / TileBytes(kAtomRows, size) * kAtomRows +
         offset % kAtomBytes / (kAtomBytes / kAtomRows);
}

// The address of chunk 2 * step + c of a row, given that of its chunk c, which is 0 or 1.
BALLAST_DEVICE uint32_t AtStep(uint32_t address, int step) {
  return (address ^ (step % 4 * 2 * kChunkBytes)) + step / 4 * kAtomBytes;
}

// Eight values from a 16-byte boundary, rounded to T.
template <class T, class Source>
BALLAST_DEVICE uint4 LoadChunk(const Source* source) {
  constexpr int kPieces = kChunkValues * sizeof(Source) / sizeof(uint4);
  uint4 pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces[i] = reinterpret_cast<const uint4*>(source)[i];
  if constexpr (std::is_same_v<T, Source>) return pieces[0];
  Source values[kChunkValues];
  memcpy(values, pieces, sizeof(values));
  const auto pair = [&](int i) {
    return ptx::RoundPair<T>(static_cast<float>(values[i]), static_cast<float>(values[i + 1]));
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// kThreads threads bring kRows of a tile's queries to shared memory.
template <class T, int kSize, int kRows, int kThreads>
class QueryLoader {
 public:
  // Only finds them, which may be done before AwaitPredecessor().
  BALLAST_DEVICE QueryLoader(const Attention& op, const RowTile& tile, int first_row) : op_(op) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      offsets_[i] = tile.QueryRow(first_row + Row(i)) * op.head_size + Chunk() * kChunkValues;
      asm volatile("" : "+l"(offsets_[i]));  // Or the compiler would put it off until Load().
    }
  }

  BALLAST_DEVICE void Load(uint8_t* target) const {
    uint4 chunks[kPasses] = {};
    if (Chunk() * kChunkValues < op_.head_size) {
      WithFloatType(op_.q.dtype, [&]<class Source>(Source) {
#pragma unroll
        for (int i = 0; i < kPasses; ++i) {
          chunks[i] = LoadChunk<T>(static_cast<const Source*>(op_.q.data) + offsets_[i]);
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      *reinterpret_cast<uint4*>(target + TileOffset(kSize, Row(i), Chunk())) = chunks[i];
    }
  }

 private:
  static constexpr int kRowChunks = kSize / kChunkValues;
  static constexpr int kPassRows = kThreads / kRowChunks;
  static constexpr int kPasses = kRows / kPassRows;

  static BALLAST_DEVICE int Chunk() { return threadIdx.x % kRowChunks; }
  static BALLAST_DEVICE int Row(int pass) {
    return pass * kPassRows + threadIdx.x % kThreads / kRowChunks;
  }

  const Attention& op_;
  int64_t offsets_[kPasses];
};

// The lower or the upper two of four Q8_0 codes, times two F16 scales.
template <int kHalf>
BALLAST_DEVICE uint32_t ExpandPair(uint32_t codes, uint32_t scales) {
  constexpr uint32_t kHighBytes = 0x64646464;  // Beside such a byte, a code is 1024 + code in F16.
  const auto halves = [](uint32_t bits) { return *reinterpret_cast<const __half2*>(&bits); };
  const uint32_t shifted = ptx::Permute(codes, kHighBytes, kHalf == 0 ? 0x4140 : 0x4342);
  const __half2 pair =
      __hmul2(__hsub2(halves(shifted), __float2half2_rn(1024 + q8::kZero)), halves(scales));
  return *reinterpret_cast<const uint32_t*>(&pair);
}

BALLAST_DEVICE uint4 ExpandChunk(uint32_t first_codes, uint32_t last_codes, uint16_t scale) {
  const uint32_t scales = ptx::Permute(scale, 0, 0x1010);
  return {ExpandPair<0>(first_codes, scales), ExpandPair<1>(first_codes, scales),
          ExpandPair<0>(last_codes, scales), ExpandPair<1>(last_codes, scales)};
}

// CopyRows() for a head of a Q8_0 page. It has finished when it returns.
template <int kSize, int kThreads>
BALLAST_DEVICE void ExpandRows(const uint8_t* head, int size, int count, uint32_t target) {
  constexpr int kRowThreads = kSize / (2 * kChunkValues);
  constexpr int kPassRows = kThreads / kRowThreads;
  constexpr int kPassesAtOnce = std::min(4, kPageTokens / kPassRows);
  const int chunk = threadIdx.x % kRowThreads * 2;
  const int column = chunk * kChunkValues;
  if (column >= size) count = 0;
  const auto store = [&](int row, int place, uint4 values) {
    *static_cast<uint4*>(__cvta_shared_to_generic(target + TileOffset(kSize, row, place))) = values;
  };
#pragma unroll 1
  for (int first = threadIdx.x % kThreads / kRowThreads; first < kPageTokens;
       first += kPassesAtOnce * kPassRows) {
    uint4 codes[kPassesAtOnce] = {};
    uint16_t scales[kPassesAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPassesAtOnce; ++i) {
      const int row = first + i * kPassRows;
      if (row >= count) continue;
      codes[i] = __ldcg(reinterpret_cast<const uint4*>(head + q8::CodeAt(size, row, column)));
      scales[i] = __ldcg(reinterpret_cast<const uint16_t*>(head + q8::ScaleAt(size, row, column)));
    }
#pragma unroll
    for (int i = 0; i < kPassesAtOnce; ++i) {
      store(first + i * kPassRows, chunk, ExpandChunk(codes[i].x, codes[i].y, scales[i]));
      store(first + i * kPassRows, chunk + 1, ExpandChunk(codes[i].z, codes[i].w, scales[i]));
    }
  }
}

// For a block that copies into a ring of kTiles, and calls this after starting each. Afterwards the
// oldest copy has landed, and every warp is done with the tile before that one.
template <int kTiles>
BALLAST_DEVICE void TurnRing() {
  ptx::CommitCopies();
  ptx::AwaitCopies<kTiles - 2>();
  __syncthreads();
}

// kThreads threads start to copy kRows keys or values of `size` into a tile. Rows from `count` on
// become zeros: they may hold NaN, which a weight of zero would not hide.
template <class Stored, int kSize, int kRows, int kThreads>
BALLAST_DEVICE void CopyRows(const Work& work, const uint8_t* source, int size, int count,
                             uint32_t target) {
  if constexpr (kIsQuantized<Stored>) {
    static_assert(kRows == kPageTokens);
    return ExpandRows<kSize, kThreads>(source, size, count, target);
  }
  const unsigned thread = threadIdx.x % kThreads;
  if (work.reads_tiles) {
#pragma unroll
    for (int pass = 0; pass < TileBytes(kRows, kSize); pass += kThreads * kChunkBytes) {
      const unsigned offset = pass + thread * kChunkBytes;
      ptx::CopyAsync(target + offset, source + offset, RowAt(kSize, offset) < count);
    }
    return;
  }
  constexpr int kRowChunks = kSize / kChunkValues;
  constexpr int kPassRows = kThreads / kRowChunks;
  const int chunk = thread % kRowChunks;
  const int64_t stride = KeyStride(work.op, size) * 2;
  if (chunk * kChunkValues >= size) count = 0;
  source += thread / kRowChunks * stride + chunk * kChunkBytes;
#pragma unroll 4
  for (int pass = 0; pass < kRows; pass += kPassRows, source += kPassRows * stride) {
    const int row = pass + thread / kRowChunks;
    ptx::CopyAsync(target + TileOffset(kSize, row, chunk), source, row < count);
  }
}

}  // namespace ballast::kernels::cuda::attention
