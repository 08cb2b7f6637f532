// The attention kernels. attention.cu chooses among them.
#pragma once

#include <optional>

#include "kernels/cuda/attention/tile.cuh"

namespace ballast::kernels::cuda::attention {

struct Kernel {
  void (*function)(Work) = nullptr;
  int tile_rows = 0;
  int threads = 0;
  int shared_bytes = 0;
  bool splits_keys = false;
  bool most_shared = false;  // See Grid. Without it, the products that follow could not overlap.
};

// For any op.
Kernel GeneralKernel(const Attention& op);

// For an op that has a TileSize(). Hopper's also needs sm_90a, and scores that are not adjusted.
Kernel DecodeKernel(const Attention& op);
Kernel QuantizedDecodeKernel(const Attention& op);  // What that is for a Q8_0 cache.
Kernel PrefillKernel(const Attention& op);
Kernel HopperPrefillKernel(const Attention& op);

// For F32 heads of up to 128 values, if that is a multiple of 8.
std::optional<Kernel> FloatPrefillKernel(const Attention& op);

template <class T, int kSize>
struct TileShape {};

// These call `describe` with the TileShape of the op's type and TileSize().
template <class T, class Describe>
Kernel ForTileSize(const Attention& op, Describe describe) {
  const int size = TileSize(KeyType(op), op.head_size, op.value_size);
  if (size == 64) return describe(TileShape<T, 64>{});
  if (size == 128) return describe(TileShape<T, 128>{});
  return describe(TileShape<T, 256>{});
}

template <class Describe>
Kernel ForFloatTileShape(const Attention& op, Describe describe) {
  return KeyType(op) == DType::kF16 ? ForTileSize<Half>(op, describe)
                                    : ForTileSize<BFloat16>(op, describe);
}

template <class Describe>
Kernel ForTileShape(const Attention& op, Describe describe) {
  return KeyType(op) == DType::kQ8_0 ? ForTileSize<Quantized>(op, describe)
                                     : ForFloatTileShape(op, describe);
}

}  // namespace ballast::kernels::cuda::attention
