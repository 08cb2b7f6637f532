// The ways in which a warp of the streaming kernel multiplies. Each holds 256 columns of the
// activations in registers, and takes them through these steps:
//
//   Prefetch()     starts to load the next 256 columns
//   Convert()      makes those the current ones, as the `b` of MMAs
//   Accumulate()   adds their product with one tile to that row tile's sums in shared memory
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/cuda/linear/slab.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"

namespace ballast::kernels::cuda {

inline constexpr int kStreamRegisters = 128;  // With which two blocks fill a multiprocessor.

// The tokens of one block, as one lane sees them. It reads eight values of each tile's width.
struct TokenRows {
  BALLAST_DEVICE TokenRows(In x, int64_t first, int count, int columns)
      : all(x.data),
        dtype(x.dtype),
        count(count),
        value_bytes(dtype == DType::kF32 ? 4 : 2),
        pitch(columns * value_bytes),
        columns_left(columns - 8 * LaneIndex()),
        start(static_cast<const uint8_t*>(x.data) + first * pitch + 8 * LaneIndex() * value_bytes) {
  }

  const void* all;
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

  template <class X>
  BALLAST_DEVICE void Widen(float (&out)[8]) const {
    const uint32_t words[8] = {first_.x,  first_.y,  first_.z,  first_.w,
                               second_.x, second_.y, second_.z, second_.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (std::is_same_v<X, float>) {
        out[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<X, Half>) {
        out[i] = OfRow(__half22float2(AsHalves(words[i / 2])), i % 2);
      } else {
        out[i] = __uint_as_float(words[i / 2] >> i % 2 * 16 << 16);
      }
    }
  }

 private:
  uint4 first_;
  uint4 second_;
};

// Several under one branch, so that the work on them overlaps.
template <int kCount>
BALLAST_DEVICE void Widen(DType dtype, const Octet* octets, float (&out)[kCount][8]) {
  WithFloatType(dtype, [&]<class X>(X) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) octets[i].Widen<X>(out[i]);
  });
}

// One token's activations as the `b` of integer MMAs.
//
// They become 16-bit integers with a scale for each slab, split into a high and a low byte. `b` is
// block-diagonal: columns 2t and 2t + 1 hold those bytes in the rows that lanes (_, t) fill in `a`,
// and zeros elsewhere. So each lane gets back the sums over its own slab, and can scale them.
template <int kRuns>
struct ByteToken {
  static constexpr int kStagingBytes = 2 * kTileColumns;

  // The first step: each lane rounds the values that it loaded, and leaves them in `staging`.
  BALLAST_DEVICE void Round(const float (&values)[8], uint8_t* staging) {
    const int lane = LaneIndex();
    uint32_t peak = PeakBits(values);
    peak = max(max(peak, __shfl_xor_sync(kAllLanes, peak, 1)),
               max(__shfl_xor_sync(kAllLanes, peak, 2), __shfl_xor_sync(kAllLanes, peak, 3)));
    // A little headroom, because the high byte rounds up.
    PowerOfTwo power = PowerOfTwo::For(peak + (1 << 17));
    if (peak >= kInfinityBits) power.out = __uint_as_float(~0U);  // Integers have no NaN.

    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits. With 128 more, byte 1
    // is the high byte, and byte 0 is the signed low byte plus 128.
    constexpr uint32_t kRounder = 0x4b400000 + 128;
    uint32_t rounded[8];
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rounded[i] = __float_as_uint(fmaf(values[i], power.in, __uint_as_float(kRounder)));
      total += rounded[i] - kRounder;
    }
    uint32_t high[2];
    uint32_t low[2];
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      const uint32_t even = __byte_perm(rounded[4 * quad], rounded[4 * quad + 2], 0x5140);
      const uint32_t odd = __byte_perm(rounded[4 * quad + 1], rounded[4 * quad + 3], 0x5140);
      high[quad] = __byte_perm(even, odd, 0x7632);
      low[quad] = __byte_perm(even, odd, 0x5410) ^ 0x80808080;
    }
    reinterpret_cast<uint2*>(staging)[lane] = {high[0], high[1]};
    reinterpret_cast<uint2*>(staging + kTileColumns)[lane] = {low[0], low[1]};

    total += __shfl_xor_sync(kAllLanes, total, 1);
    const float of_sixteen = static_cast<float>(static_cast<int>(total)) * power.out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first_lane = 4 * (4 * half + lane % 4);
      scale[half] = __shfl_sync(kAllLanes, power.out, first_lane);
      const float first = __shfl_sync(kAllLanes, of_sixteen, first_lane);
      const float second = __shfl_sync(kAllLanes, of_sixteen, first_lane + 2);
      sum[half][kRuns - 1] = second;
      sum[half][0] = kRuns == 1 ? first + second : first;
    }
  }

  // The second, after the warp has met.
  BALLAST_DEVICE void Collect(const uint8_t* staging) {
    const int g = LaneIndex() / 4;
    const int t = LaneIndex() % 4;
    if (g / 2 != t) return;
    const auto* bytes =
        reinterpret_cast<const uint4*>(staging + g % 2 * kTileColumns + t * kSlabColumns);
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i / 2][i % 2] = bytes[i / 2 * 8 + i % 2];
  }

  // By half of the tile's columns.
  uint4 b[2][2] = {};
  float scale[2];
  float sum[2][kRuns];  // Of the activations as rounded.
};

// Exactly kTokens tokens, 1 or 2, on integer tensor cores: the codes need a mask and nothing more.
template <class F, int kTokens>
class IntegerMultiplier {
  using T = Tile<F>;
  using Token = ByteToken<T::kRuns>;

 public:
  static constexpr bool kUsesExponents = false;
  static constexpr bool kCanNormalize = true;
  static constexpr int kRegisters = kStreamRegisters;

  static constexpr int StagingBytes(int /*tokens*/) { return kTokens * Token::kStagingBytes; }
  static constexpr int SumFloats(int /*tokens*/) { return kTokens * kTileRows; }
  static BALLAST_DEVICE int SumSlot(int token, int row) { return token * kTileRows + row; }

  // Lane (g, t) adds up row g + 8 (t % 2) of token t / 2.
  explicit BALLAST_DEVICE IntegerMultiplier(int /*tokens*/)
      : slot_(SumSlot(LaneIndex() % 4 / 2, LaneIndex() / 4 + LaneIndex() % 2 * 8)) {
    Keep(slot_);
  }

  BALLAST_DEVICE void Prefetch(const TokenRows& rows, int k_tile) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) next_[i].Load(rows, i, k_tile);
  }

  BALLAST_DEVICE void Convert(const TokenRows& rows, int /*k_tile*/, uint8_t* staging) {
    float values[kTokens][8];
    Widen(rows.dtype, next_, values);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      tokens_[i].Round(values[i], staging + i * Token::kStagingBytes);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTokens; ++i) tokens_[i].Collect(staging + i * Token::kStagingBytes);
  }

  BALLAST_DEVICE void Accumulate(const LaneSlabs<F>& tile, const uint8_t* /*exponents*/,
                                 float* sums) const {
    const bool stores = slot_ < SumFloats(kTokens);
    const float before = stores ? sums[slot_] : 0;
    float of_token[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float2 rows = Dot(tile, tokens_[i]);
      of_token[i] = Exchange(rows.x, rows.y, (slot_ & 8) != 0, 1);
    }
    const float total = Exchange(of_token[0], of_token[kTokens - 1], slot_ >= kTileRows, 2);
    if (stores) sums[slot_] = before + total;
  }

 private:
  // Of two lanes `distance` apart, one gets the sum of their `first`s and the other of their
  // `second`s.
  static BALLAST_DEVICE float Exchange(float first, float second, bool takes_second, int distance) {
    return (takes_second ? second : first) +
           __shfl_xor_sync(kAllLanes, takes_second ? first : second, distance);
  }

  // Over the lane's own two slabs.
  static BALLAST_DEVICE float2 Dot(const LaneSlabs<F>& tile, const Token& token) {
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
        const uint4 b = token.b[half][quad / 4];
        ptx::MmaBytes<uint8_t>(d[slab.RunOf(quad)], a, quad % 4 ? b.z : b.x, quad % 4 ? b.w : b.y);
      }
#pragma unroll
      for (int run = 0; run < T::kRuns; ++run) {
        const float sum = token.sum[half][run];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float unit = token.scale[half] * (1.0F / (1 << T::Shift(row)));
          float dot = static_cast<float>(d[run][2 * row] * 256 + d[run][2 * row + 1]) * unit;
          if (T::kZero != 0 || T::kHasZeros) dot -= OfRow(slab.Zero(), row) * sum;
          scaled[row] += dot * OfRow(slab.Step(run), row);
          if constexpr (T::kHasOffset) offsets[row] += sum * OfRow(slab.Min(run), row);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scaled[row] *= OfRow(tile.half[0].BlockScale(), row);
      if (T::kHasOffset) scaled[row] += offsets[row] * OfRow(tile.half[0].BlockOffset(), row);
    }
    return {scaled[0], scaled[1]};
  }

  int slot_;
  Octet next_[kTokens];
  Token tokens_[kTokens];
};

// Up to 8 tokens, on F16 tensor cores. Each token has a power of two for each 256 columns.
template <class F>
class HalfProducts {
 public:
  static constexpr bool kUsesExponents = true;

  // Lane (g, t) keeps its four sums together.
  static constexpr int SumFloats(int tokens) { return RoundUp(tokens, 2) * kTileRows; }
  static BALLAST_DEVICE int SumSlot(int token, int row) {
    return token / 2 * 32 + row % 8 * 4 + row / 8 * 2 + token % 2;
  }

  explicit BALLAST_DEVICE HalfProducts(int tokens)
      : g_(LaneIndex() / 4),
        slot_(2 * (LaneIndex() % 4) < tokens ? SumSlot(2 * (LaneIndex() % 4), g_) : -1) {
    Keep(g_);
    Keep(slot_);
  }

  BALLAST_DEVICE void Accumulate(const LaneSlabs<F>& tile, const uint8_t* exponents,
                                 float* sums) const {
    const typename Slab<F>::RowScales rows(RowExponents(exponents, g_));
    const typename Slab<F>::HalfScales scales[2] = {tile.half[0].Scaled(rows),
                                                    tile.half[1].Scaled(rows)};
    float d[2][4] = {};  // Two chains, to hide the latency of an MMA.
    WithNarrowness<F>(rows.wide, [&](auto narrow) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabQuads; ++i) {
        const int quad = i / 2;
        const int half = i % 2;
        uint32_t a[4];
        tile.half[half].template Fragment<narrow.value>(quad, scales[half], rows, a);
        const uint4 b = b_[half][quad / 2];
        ptx::Mma<Half>(d[half], a, quad % 2 ? b.z : b.x, quad % 2 ? b.w : b.y);
      }
    });
    auto* four = reinterpret_cast<float4*>(sums + slot_);
    const float4 before = slot_ >= 0 ? *four : float4{};
    const float4 after = {
        before.x + (d[0][0] + d[1][0]) * factor_[0], before.y + (d[0][1] + d[1][1]) * factor_[1],
        before.z + (d[0][2] + d[1][2]) * factor_[0], before.w + (d[0][3] + d[1][3]) * factor_[1]};
    if (slot_ >= 0) *four = after;
  }

 protected:
  uint4 b_[2][4] = {};
  float factor_[2] = {};  // Of tokens 2t and 2t + 1.

 private:
  int g_;
  int slot_;  // Negative if the lane has no token.
};

// Those, where x is an array of PreparedColumns. The ring covers the wait for the next ones.
template <class F>
class PreparedMultiplier : public HalfProducts<F> {
 public:
  static constexpr bool kCanNormalize = false;
  static constexpr int kRegisters = kStreamRegisters - kPrepareColumnsRegisters / 2;

  using HalfProducts<F>::HalfProducts;

  static constexpr int StagingBytes(int /*tokens*/) { return 0; }

  BALLAST_DEVICE void Prefetch(const TokenRows& /*rows*/, int /*k_tile*/) {}

  BALLAST_DEVICE void Convert(const TokenRows& rows, int k_tile, uint8_t* /*staging*/) {
    const int lane = LaneIndex();
    const PreparedColumns& columns = static_cast<const PreparedColumns*>(rows.all)[k_tile];
#pragma unroll
    for (int i = 0; i < kTileSlabs; ++i) {
      if (lane / 4 < rows.count) this->b_[i / 4][i % 4] = columns.fragments[i][lane];
    }
    const float2 factors = reinterpret_cast<const float2*>(columns.factors)[lane % 4];
    this->factor_[0] = factors.x;
    this->factor_[1] = factors.y;
  }
};

// Those, where each warp converts x for itself.
template <class F>
class HalfMultiplier : public HalfProducts<F> {
 public:
  static constexpr bool kCanNormalize = Tile<F>::kHasFloatCodes;
  static constexpr int kRegisters = kStreamRegisters;

  using HalfProducts<F>::HalfProducts;

  static constexpr int StagingBytes(int tokens) {
    return (tokens < kStagedTokens ? RoundUp(tokens, 2) : kStagedTokens) * kStagedPieces * 16;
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
    for (int pair = 0; pair < kStagedTokens; pair += 2) {
      if (first + pair >= rows.count) break;
      float values[2][8];
      Widen(rows.dtype, next_ + pair, values);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto scale = PowerOfTwo::For(__reduce_max_sync(kAllLanes, PeakBits(values[i])));
        if ((first + pair) / 2 == lane % 4) this->factor_[i] = scale.out;
        staging[(pair + i) * kStagedPieces + slab / 4 * 16 + lane % 4 * 4 + slab % 4] =
            ScaledHalves(values[i], scale.in);
      }
    }
    __syncwarp();
    const int token = lane / 4;
    if (token < first || token >= min(first + kStagedTokens, rows.count)) return;
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) {
      this->b_[piece / 4][piece % 4] =
          staging[(token - first) * kStagedPieces + piece * 4 + lane % 4];
    }
  }

  Octet next_[kStagedTokens];
};

// For exactly kTokens tokens, 1 or 2. Codes that are floats are no operands of integer MMAs.
template <class F, int kTokens>
using ByteMultiplier =
    std::conditional_t<Tile<F>::kHasFloatCodes, HalfMultiplier<F>, IntegerMultiplier<F, kTokens>>;

}  // namespace ballast::kernels::cuda
