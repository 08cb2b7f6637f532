// The two ways in which a warp of the streaming kernel multiplies. Each holds 256 columns of the
// activations in registers, and takes them through these steps:
//
//   Prefetch()     starts to load the next 256 columns
//   Convert()      makes those the current ones, as the `b` of MMAs
//   Accumulate()   adds their product with one tile to that row tile's sums in shared memory
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/cuda/linear/slab.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"

namespace ballast::kernels::cuda {

// The tokens of one block, as one lane sees them. It reads eight values of each tile's width.
struct TokenRows {
  BALLAST_DEVICE TokenRows(In x, int64_t first, int count, int columns)
      : dtype(x.dtype),
        count(count),
        value_bytes(dtype == DType::kF32 ? 4 : 2),
        pitch(columns * value_bytes),
        columns_left(columns - 8 * LaneIndex()),
        start(static_cast<const uint8_t*>(x.data) + first * pitch + 8 * LaneIndex() * value_bytes) {
  }

  DType dtype;
  int count;
  int value_bytes;
  int pitch;
  int columns_left;
  const uint8_t* start;
};

// Those eight values, as loaded: widening them would wait for the load.
class Octet {
 public:
  // Zeros past the end of the row.
  BALLAST_DEVICE void Load(const TokenRows& rows, int token, int k_tile) {
    const int column = k_tile * kTileColumns;
    const auto* pieces = reinterpret_cast<const uint4*>(
        rows.start + static_cast<unsigned>(token * rows.pitch + column * rows.value_bytes));
    const bool inside = column < rows.columns_left;
    first_ = inside ? pieces[0] : uint4{};
    second_ = inside && rows.dtype == DType::kF32 ? pieces[1] : uint4{};
  }

  BALLAST_DEVICE void Widen(DType dtype, float (&out)[8]) const {
    const uint32_t words[8] = {first_.x,  first_.y,  first_.z,  first_.w,
                               second_.x, second_.y, second_.z, second_.w};
    if (dtype == DType::kF32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i] = __uint_as_float(words[i]);
    } else if (dtype == DType::kF16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i] = OfRow(__half22float2(AsHalves(words[i / 2])), i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i] = __uint_as_float(words[i / 2] >> i % 2 * 16 << 16);
    }
  }

 private:
  uint4 first_;
  uint4 second_;
};

// One token, on integer tensor cores: the codes need a mask and nothing more.
//
// Activations become 16-bit integers with a scale for each slab, split into a high and a low byte.
// `b` is block-diagonal: columns 2t and 2t + 1 hold those bytes in the rows that lanes (_, t) fill
// in `a`, and zeros elsewhere. So each lane gets back the sums over its own slab, and scales them.
template <class F, int kWarpCount>
class ByteMultiplier {
  using T = Tile<F>;

 public:
  static constexpr int kWarps = kWarpCount;
  static constexpr bool kUsesExponents = false;

  static constexpr int StagingBytes(int /*tokens*/) { return 2 * kTileColumns; }
  static constexpr int SumFloats(int /*tokens*/) { return kTileRows; }
  static BALLAST_DEVICE int SumSlot(int /*token*/, int row) { return row; }

  BALLAST_DEVICE void Prefetch(const TokenRows& rows, int k_tile) { next_.Load(rows, 0, k_tile); }

  BALLAST_DEVICE void Convert(const TokenRows& rows, int /*k_tile*/, uint8_t* staging) {
    const int lane = LaneIndex();
    float values[8];
    next_.Widen(rows.dtype, values);
    uint32_t peak = PeakBits(values);
    peak = max(peak, __shfl_xor_sync(kAllLanes, peak, 1));
    peak = max(peak, __shfl_xor_sync(kAllLanes, peak, 2));
    // A little headroom, because the high byte rounds up.
    PowerOfTwo scale = PowerOfTwo::For(peak + (1 << 17));
    if (peak >= kInfinityBits) scale.out = __uint_as_float(~0U);  // Integers have no NaN.

    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits. With 128 more, byte 1
    // is the high byte, and byte 0 is the signed low byte plus 128.
    constexpr uint32_t kRounder = 0x4b400000 + 128;
    uint32_t rounded[8];
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rounded[i] = __float_as_uint(fmaf(values[i], scale.in, __uint_as_float(kRounder)));
      total += rounded[i] - kRounder;
    }
    total += __shfl_xor_sync(kAllLanes, total, 1);
    if (T::kRuns == 1) total += __shfl_xor_sync(kAllLanes, total, 2);

    uint32_t high[2];
    uint32_t low[2];
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      const uint32_t even = __byte_perm(rounded[4 * quad], rounded[4 * quad + 2], 0x5140);
      const uint32_t odd = __byte_perm(rounded[4 * quad + 1], rounded[4 * quad + 3], 0x5140);
      high[quad] = __byte_perm(even, odd, 0x7632);
      low[quad] = __byte_perm(even, odd, 0x5410) ^ 0x80808080;
    }
    __syncwarp();
    reinterpret_cast<uint2*>(staging)[lane] = {high[0], high[1]};
    reinterpret_cast<uint2*>(staging + kTileColumns)[lane] = {low[0], low[1]};
    __syncwarp();

    const int g = lane / 4;
    const float sum = static_cast<float>(static_cast<int>(total)) * scale.out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slab = 4 * half + lane % 4;
      if (g / 2 == lane % 4) {
        const auto* bytes =
            reinterpret_cast<const uint4*>(staging + g % 2 * kTileColumns + slab * kSlabColumns);
        b_[half][0] = bytes[0];
        b_[half][1] = bytes[1];
      }
      scale_[half] = __shfl_sync(kAllLanes, scale.out, 4 * slab);
#pragma unroll
      for (int run = 0; run < T::kRuns; ++run) {
        sum_[half][run] = __shfl_sync(kAllLanes, sum, 4 * slab + 2 * run);
      }
    }
  }

  BALLAST_DEVICE void Accumulate(const LaneSlabs<F>& tile, const uint8_t* /*exponents*/,
                                 int /*tokens*/, float* sums) const {
    float scaled[2] = {};
    float offsets[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Slab<F>& slab = tile.half[half];
      int d[T::kRuns][4] = {};
#pragma unroll
      for (int quad = 0; quad < kSlabQuads; quad += 2) {
        const uint32_t a[4] = {slab.Bytes(quad, 0), slab.Bytes(quad, 1), slab.Bytes(quad + 1, 0),
                               slab.Bytes(quad + 1, 1)};
        const uint4 b = b_[half][quad / 4];
        ptx::MmaBytes<uint8_t>(d[slab.RunOf(quad)], a, quad % 4 ? b.z : b.x, quad % 4 ? b.w : b.y);
      }
#pragma unroll
      for (int run = 0; run < T::kRuns; ++run) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float unit = scale_[half] * (1.0F / (1 << slab.Shift(row)));
          float dot = static_cast<float>(d[run][2 * row] * 256 + d[run][2 * row + 1]) * unit;
          if (T::kZero != 0) dot -= T::kZero * sum_[half][run];
          scaled[row] += dot * OfRow(slab.Step(run), row);
          if constexpr (T::kHasOffset) offsets[row] += sum_[half][run] * OfRow(slab.Min(run), row);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scaled[row] *= OfRow(tile.half[0].BlockScale(), row);
      if (T::kHasOffset) scaled[row] += offsets[row] * OfRow(tile.half[0].BlockOffset(), row);
    }

    // Even lanes of a quad total row g, and odd ones row g + 8.
    const int lane = LaneIndex();
    const bool odd = lane % 2 != 0;
    float total = odd ? scaled[1] : scaled[0];
    total += __shfl_xor_sync(kAllLanes, odd ? scaled[0] : scaled[1], 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (lane % 4 < 2) sums[lane / 4 + lane % 2 * 8] += total;
  }

 private:
  Octet next_;
  uint4 b_[2][2] = {};
  float scale_[2];
  float sum_[2][T::kRuns];  // Of the activations as rounded.
};

// Up to 8 tokens, on F16 tensor cores. Each token has a power of two for each 256 columns.
template <class F>
class HalfMultiplier {
 public:
  static constexpr int kWarps = 8;
  static constexpr bool kUsesExponents = true;

  static constexpr int StagingBytes(int tokens) {
    return (tokens < kStagedTokens ? RoundUp(tokens, 2) : kStagedTokens) * kStagedPieces * 16;
  }
  // Lane (g, t) keeps its four sums together.
  static constexpr int SumFloats(int tokens) { return RoundUp(tokens, 2) * kTileRows; }
  static BALLAST_DEVICE int SumSlot(int token, int row) {
    return token / 2 * 32 + row % 8 * 4 + row / 8 * 2 + token % 2;
  }

  BALLAST_DEVICE void Prefetch(const TokenRows& rows, int k_tile) { Load(rows, 0, k_tile); }

  // There are registers to prefetch only the first tokens. The rest take their place.
  BALLAST_DEVICE void Convert(const TokenRows& rows, int k_tile, uint8_t* staging) {
#pragma unroll 1
    for (int first = 0; first < rows.count; first += kStagedTokens) {
      if (first > 0) Load(rows, first, k_tile);
      Stage(rows, first, reinterpret_cast<uint4*>(staging));
    }
  }

  BALLAST_DEVICE void Accumulate(const LaneSlabs<F>& tile, const uint8_t* exponents, int tokens,
                                 float* sums) const {
    const int g = LaneIndex() / 4;
    const int t = LaneIndex() % 4;
    const RowExponents row_exponents(exponents, g);
    const typename Slab<F>::HalfScales scales[2] = {tile.half[0].Scaled(row_exponents),
                                                    tile.half[1].Scaled(row_exponents)};
    float d[2][4] = {};  // Two chains, to hide the latency of an MMA.
#pragma unroll
    for (int quad = 0; quad < kSlabQuads; ++quad) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t a[4];
        tile.half[half].Fragment(quad, scales[half], a);
        const uint4 b = b_[half][quad / 2];
        ptx::Mma<Half>(d[half], a, quad % 2 ? b.z : b.x, quad % 2 ? b.w : b.y);
      }
    }
    if (2 * t >= tokens) return;
    float4& four = *reinterpret_cast<float4*>(sums + SumSlot(2 * t, g));
    four = {four.x + (d[0][0] + d[1][0]) * factor_[0], four.y + (d[0][1] + d[1][1]) * factor_[1],
            four.z + (d[0][2] + d[1][2]) * factor_[0], four.w + (d[0][3] + d[1][3]) * factor_[1]};
  }

 private:
  static constexpr int kStagedPieces = kWarpSize + 4;  // Padded, so that tokens differ in bank.

  BALLAST_DEVICE void Load(const TokenRows& rows, int first, int k_tile) {
#pragma unroll
    for (int pair = 0; pair < kStagedTokens; pair += 2) {
      if (first + pair >= rows.count) break;
      next_[pair].Load(rows, first + pair, k_tile);
      next_[pair + 1].Load(rows, min(first + pair + 1, rows.count - 1), k_tile);
    }
  }

  // Loads are coalesced, a token at a time, but lane (g, t) needs two slabs of token g. Shared
  // memory turns the one into the other.
  BALLAST_DEVICE void Stage(const TokenRows& rows, int first, uint4* staging) {
    const int lane = LaneIndex();
    const int slab = lane / 4;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStagedTokens; ++i) {
      if (i % 2 == 0 && first + i >= rows.count) break;
      float v[8];
      next_[i].Widen(rows.dtype, v);
      const auto scale = PowerOfTwo::For(__reduce_max_sync(kAllLanes, PeakBits(v)));
      if ((first + i) / 2 == lane % 4) factor_[i % 2] = scale.out;
      staging[i * kStagedPieces + slab / 4 * 16 + lane % 4 * 4 + slab % 4] =
          ScaledHalves(v, scale.in);
    }
    __syncwarp();
    const int token = lane / 4;
    if (token < first || token >= min(first + kStagedTokens, rows.count)) return;
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) {
      b_[piece / 4][piece % 4] = staging[(token - first) * kStagedPieces + piece * 4 + lane % 4];
    }
  }

  Octet next_[kStagedTokens];
  uint4 b_[2][4] = {};
  float factor_[2] = {};  // Of tokens 2t and 2t + 1.
};

}  // namespace ballast::kernels::cuda
