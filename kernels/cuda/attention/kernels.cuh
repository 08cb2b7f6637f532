// The four attention kernels. attention.cu chooses among them.
#pragma once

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
Kernel PrefillKernel(const Attention& op);
Kernel HopperPrefillKernel(const Attention& op);

template <class T, int kSize>
struct TileShape {};

// Calls `describe` with the TileShape of the op's type and TileSize().
template <class Describe>
Kernel ForTileShape(const Attention& op, Describe describe) {
  const auto for_size = [&]<class T>(T) {
    const int size = TileSize(KeyType(op), op.head_size, op.value_size);
    if (size == 64) return describe(TileShape<T, 64>{});
    if (size == 128) return describe(TileShape<T, 128>{});
    return describe(TileShape<T, 256>{});
  };
  return KeyType(op) == DType::kF16 ? for_size(Half{}) : for_size(BFloat16{});
}

}  // namespace ballast::kernels::cuda::attention
