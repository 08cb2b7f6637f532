#include "engine/io/byte_order.h"

#include <algorithm>
#include <array>

namespace ballast {
namespace {

// `count` numbers of `width` bytes, from `offset` in each block.
struct Fields {
  DType dtype;
  int offset;
  int width;
  int count;
};

// The codebook formats are absent: they read arrays of bytes as wider words, so what a big-endian
// writer swaps in them is not settled.
constexpr auto kBlockFields = std::to_array<Fields>({
    {DType::kQ4_0, 0, 2, 1},    {DType::kQ4_1, 0, 2, 2},   {DType::kQ5_0, 0, 2, 1},
    {DType::kQ5_1, 0, 2, 2},    {DType::kQ8_0, 0, 2, 1},   {DType::kQ8_1, 0, 2, 2},
    {DType::kQ2_K, 80, 2, 2},   {DType::kQ3_K, 108, 2, 1}, {DType::kQ4_K, 0, 2, 2},
    {DType::kQ5_K, 0, 2, 2},    {DType::kQ6_K, 208, 2, 1}, {DType::kQ8_K, 0, 4, 1},
    {DType::kQ8_K, 260, 2, 16}, {DType::kIQ4_NL, 0, 2, 1}, {DType::kIQ4_XS, 0, 2, 2},
    {DType::kTQ1_0, 52, 2, 1},  {DType::kTQ2_0, 64, 2, 1}, {DType::kQ1_0, 0, 2, 1},
    {DType::kQ2_0, 0, 2, 1},    {DType::kMXFP4, 0, 1, 0},  {DType::kNVFP4, 0, 1, 0},
});

void Swap(const Fields& fields, std::span<std::byte> blocks) {
  for (size_t block = 0; block < blocks.size(); block += Info(fields.dtype).block_bytes) {
    std::byte* field = blocks.data() + block + fields.offset;
    for (int i = 0; i < fields.count; ++i, field += fields.width) {
      std::reverse(field, field + fields.width);
    }
  }
}

}  // namespace

bool CanSwapBytes(DType dtype) {
  return !IsQuantized(dtype) || std::ranges::count(kBlockFields, dtype, &Fields::dtype) > 0;
}

void SwapBytes(DType dtype, std::span<std::byte> blocks) {
  if (!IsQuantized(dtype)) Swap({dtype, 0, Info(dtype).block_bytes, 1}, blocks);
  for (const Fields& fields : kBlockFields) {
    if (fields.dtype == dtype) Swap(fields, blocks);
  }
}

}  // namespace ballast
