// Moves bits between the file's layout and the tiles. Both directions follow one list of pairs of
// positions, so neither can lose what the other keeps.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/slab.cuh"

namespace ballast::kernels::cuda {

// Calls pair(bit of the file's block, bit of the tile, whether it is inverted) for all that one row
// of one slab holds.
template <class F, class Pair>
BALLAST_DEVICE void ForEachBit(int slabs, int slab, int row, Pair pair) {
  using T = Tile<F>;
  const int group = slab % formats::kBlockGroups<F>;
  CodesOf<F>::ForEachBit(slab, row, pair);
  const auto field = [&]<class Plane>(Plane, int plane_at, int of_slab, auto file_bit) {
#pragma unroll 1
    for (int bit = 0; bit != Plane::kFieldBits; ++bit) {
      pair(file_bit(bit), 8 * plane_at + Plane::Bit(of_slab, row, bit), false);
    }
  };
  if constexpr (T::kScaleBits > 0 && !T::kHasCodebook) {
    if (slab == T::ScaleOwner(slab)) {
      field(typename T::Scales{}, T::kScalesAt, slab,
            [&](int bit) { return F::ScaleBit(group, bit); });
      field(typename T::Zeros{}, T::kZerosAt, slab,
            [&](int bit) { return F::ScaleBit(group, T::kScaleBits + bit); });
    }
  }
  constexpr int kBlockScaleAt = F::kTiling.block_scale_at;
  if (slab == 0) {
    field(typename T::BlockScales{}, T::kBlockScalesAt, 0,
          [](int bit) { return formats::BitAt(kBlockScaleAt, bit); });
  }
  constexpr int kSumsAt = F::kTiling.sums_at;
  field(typename T::Sums{}, T::SumsAt(slabs), slab,
        [&](int bit) { return formats::BitAt(kSumsAt, group * T::kSumBits + bit); });
}

// A block for each tile, and a thread for each row of each slab.
template <class F>
__global__ void __launch_bounds__(kRepackThreads) RepackTiles(const RepackOperands op) {
  using T = Tile<F>;
  constexpr int kGroups = formats::kBlockGroups<F>;
  constexpr int kBlockBytes = sizeof(typename F::Block);
  constexpr int kRowBytes = kTileSlabs / kGroups * kBlockBytes;
  constexpr int kWords = T::kBytes / 4;
  static_assert(kTileRows * kRowBytes <= T::kBytes);
  __shared__ uint32_t file[kWords];
  __shared__ uint32_t tile[kWords];

  const int thread = static_cast<int>(threadIdx.x);
  const int64_t row_tile = blockIdx.x / op.tiles.KTiles();
  const int k_tile = static_cast<int>(blockIdx.x % op.tiles.KTiles());
  const int slabs = T::Slabs(op.tiles.row_slabs, k_tile);
  auto* stored =
      reinterpret_cast<uint32_t*>(op.tiles.tiles + T::Offset(op.tiles.row_slabs, row_tile, k_tile));
  const int stored_words = slabs * T::kSlabBytes / 4;
  const int64_t file_pitch = op.tiles.row_slabs / kGroups * kBlockBytes;
  const auto for_each_file_byte = [&](auto visit) {
#pragma unroll 4
    for (int i = thread; i < kTileRows * kRowBytes; i += kRepackThreads) {
      const int64_t row = row_tile * kTileRows + i / kRowBytes;
      if (row >= op.rows || i % kRowBytes >= slabs / kGroups * kBlockBytes) continue;
      visit(op.file[row * file_pitch + k_tile * kRowBytes + i % kRowBytes],
            reinterpret_cast<uint8_t*>(file)[i]);
    }
  };

#pragma unroll 1
  for (int i = thread; i < kWords; i += kRepackThreads) {
    file[i] = 0;
    tile[i] = op.unpack && i < stored_words ? stored[i] : 0;
  }
  __syncthreads();
  if (!op.unpack) for_each_file_byte([](uint8_t global, uint8_t& shared) { shared = global; });
  __syncthreads();

  const int row = thread % kTileRows;
  const int slab = thread / kTileRows;
  const uint32_t* source = op.unpack ? tile : file;
  uint32_t* target = op.unpack ? file : tile;
  if (slab < slabs) {
    const int block_at = 8 * (row * kRowBytes + slab / kGroups * kBlockBytes);
    ForEachBit<F>(slabs, slab, row, [&](int file_bit, int tile_bit, bool inverted) {
      const unsigned from = op.unpack ? tile_bit : block_at + file_bit;
      const unsigned to = op.unpack ? block_at + file_bit : tile_bit;
      if ((source[from / 32] >> from % 32 & 1) != inverted)
        atomicOr(&target[to / 32], 1U << to % 32);
    });
  }
  __syncthreads();

  if (op.unpack) {
    for_each_file_byte([](uint8_t& global, uint8_t shared) { global = shared; });
  } else {
#pragma unroll 1
    for (int i = thread; i < stored_words; i += kRepackThreads) stored[i] = tile[i];
  }
}

// Of a positive value, and very low for zero.
BALLAST_DEVICE int ExponentOf(double value) { return (__double2hiint(value) >> 20) - 1023; }

// A warp for each row tile. A row's exponent brings the most that its scales allow under 2^15, and
// for subnormal codes, its scales under 2^16. If a run's weights would then have under 10 bits, the
// row tile is wide instead.
template <class F>
__global__ void __launch_bounds__(kWarpSize) FindExponents(const TileRange range) {
  using T = Tile<F>;
  constexpr int kLeast = Slab<F>::kHalfScales ? -T::kUnitBits : -126;
  constexpr int kBelowAll = -1024;
  const int g = static_cast<int>(threadIdx.x / 4);
  const int t = static_cast<int>(threadIdx.x % 4);
  int of_wide[2] = {kBelowAll, kBelowAll};
  int of_narrow[2] = {kBelowAll, kBelowAll};
  int most_allowed[2] = {-kBelowAll, -kBelowAll};
#pragma unroll 1
  for (int i = t; i < range.row_slabs; i += 4) {
    const Slab<F> slab = SlabOf<F>(range, blockIdx.x, i, g);
#pragma unroll
    for (int j = 0; j < 2 * T::kRuns; ++j) {
      const int row = j % 2;
      const double peak = slab.Peak(j / 2, row);
      if (!isfinite(peak)) continue;
      of_wide[row] = max(of_wide[row], ExponentOf(peak) - 14);
      if constexpr (Slab<F>::kSubnormalCodes) {
        of_narrow[row] = max(of_narrow[row], ExponentOf(slab.SubnormalPeak(j / 2, row)) - 15);
        const float size = slab.Size(j / 2, row);
        if (size > 0) most_allowed[row] = min(most_allowed[row], ExponentOf(size) + 24 - 10);
      }
    }
  }
  const auto of_row = [](int exponent) {
    exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, 1));
    return max(exponent, __shfl_xor_sync(kAllLanes, exponent, 2));
  };
  // Where there is room below, an exponent gets its parity from there.
  const auto settle = [&](int row, int needed, bool wide) {
    const int exponent = min(max(needed, kLeast), 126);
    const bool differs = Slab<F>::kSubnormalCodes && row == 1 && (exponent % 2 != 0) != wide;
    return !differs ? exponent : needed < exponent ? exponent - 1 : exponent + 1;
  };
  bool wide = !Slab<F>::kSubnormalCodes;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    of_wide[row] = of_row(of_wide[row]);
    of_narrow[row] = settle(row, max(of_row(of_narrow[row]), of_wide[row]), false);
    wide |= __any_sync(kAllLanes, of_narrow[row] > max(most_allowed[row], kLeast));
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (t != 0) continue;
    range.exponents[int64_t{blockIdx.x} * kTileRows + ExponentSlot(g + 8 * row)] =
        (wide ? settle(row, of_wide[row], true) : of_narrow[row]) + 127;
  }
}

}  // namespace ballast::kernels::cuda
