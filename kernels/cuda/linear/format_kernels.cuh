// Instantiates the family of kernels for one format.
#pragma once

#include <utility>

#include "kernels/cuda/linear/mma_kernel.cuh"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/pack_kernels.cuh"
#include "kernels/cuda/linear/row_kernels.cuh"
#include "kernels/cuda/linear/stream_kernel.cuh"
#include "kernels/cuda/linear/wgmma_kernel.cuh"
#include "kernels/cuda/routed/mixing_kernel.cuh"
#include "kernels/cuda/routed/stream_kernel.cuh"

namespace ballast::kernels::cuda {

static_assert(std::size(kPieceTokens) == kRoutedSizes);

template <class F, size_t... kSizes, size_t... kGroupSizes>
constexpr TileKernels MakeTileKernels(std::index_sequence<kSizes...> /*sizes*/,
                                      std::index_sequence<kGroupSizes...> /*group_sizes*/) {
  return {
      Tile<F>::kSlabBytes,
      Tile<F>::kLiveBytes,
      Tile<F>::kCodebookBytes,
      RepackTiles<F>,
      FindExponents<F>,
      GatherGroups<TiledRows<F>>,
      DecodeTiles<F>,
      {MakeStreamKernel<F, ByteMultiplier<F, 1>>(), MakeStreamKernel<F, ByteMultiplier<F, 2>>()},
      MakeStreamKernel<F, HalfMultiplier<F>>(),
      StreamRoutedTiles<F>,
      MixingKernel<F>(),
      {WgmmaTiles<F, WgmmaShape<kWgmmaTokens[kSizes], false>>...},
      {WgmmaTiles<F, WgmmaShape<kWgmmaTokens[kGroupSizes], true>>...},
      {MmaTiles<F, kPieceTokens[kGroupSizes]>...},
      MakeStreamKernel<F, PreparedMultiplier<F>>()};
}

template <class F>
constexpr FormatKernels MakeFormatKernels() {
  FormatKernels kernels = {{GatherGroups<FileRows<F>>, DecodeFileRows<F>, DotRows<FileRows<F>>}};
  if constexpr (formats::Tiled<F>) {
    kernels.tiles = MakeTileKernels<F>(std::make_index_sequence<std::size(kWgmmaTokens)>(),
                                       std::make_index_sequence<kRoutedSizes>());
  }
  return kernels;
}

template <class F>
const FormatKernels& KernelsOf() {
  static const FormatKernels kernels = MakeFormatKernels<F>();
  return kernels;
}

}  // namespace ballast::kernels::cuda
