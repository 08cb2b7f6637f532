// What the formats of quantized safetensors checkpoints share. The files keep codes, scales and
// zeros in separate tensors, so these blocks are Ballast's own; checkpoint.h writes them. A block
// is 32 or 128 codes with one scale, and for integers one zero:
//
//     scale * (code - zero)
//
// A file's scale that covers more values is repeated in each of their blocks.
#pragma once

#include "kernels/formats/group.h"
#include "kernels/formats/tiling.h"

namespace ballast::kernels::formats {

// An F32 at any address.
struct LooseFloat {
  uint8_t bytes[4];

  LooseFloat() = default;
  explicit LooseFloat(float value) { memcpy(bytes, &value, sizeof(value)); }
  BALLAST_HOST_DEVICE float Value() const { return LoadUnaligned<float>(bytes); }
};

// The top 20 bits of an F32, which hold any F16 or BF16, above a zero of 4 bits.
struct ShortScale {
  uint8_t bytes[3];

  ShortScale() = default;
  explicit ShortScale(float value, int zero = 0) {
    const uint32_t word = std::bit_cast<uint32_t>(value) >> 12 << 4 | zero;
    memcpy(bytes, &word, sizeof(bytes));
  }
  BALLAST_HOST_DEVICE float Value() const {
    const uint32_t word = uint32_t{bytes[2]} << 24 | bytes[1] << 16 | (bytes[0] & 0xf0) << 8;
    return LoadUnaligned<float>(&word);
  }
  BALLAST_HOST_DEVICE int Zero() const { return bytes[0] & 15; }
};

// Each group of 32 in the order of Q4_0's.
template <size_t kBytes>
void StoreNibbles(const uint8_t* codes, uint8_t (&bytes)[kBytes]) {
  for (size_t i = 0; i < kBytes; ++i) {
    const uint8_t* low = codes + i / 16 * kGroupSize + i % 16;
    bytes[i] = low[0] | low[16] << 4;
  }
}

// Codes are E4M3 floats, except that 0x7f is 480: a block with a NaN has it in its scale.
template <class Self, int kValues>
struct ScaledFp8 : Format<Self> {
  struct Block {
    uint8_t codes[kValues];
    LooseFloat scale;
  };

  static Block Encode(const uint8_t* codes, float scale, int /*zero*/) {
    Block block;
    int nans = 0;
    for (int i = 0; i < kValues; ++i) nans += (codes[i] & 0x7f) == 0x7f ? 1 : 0;
    memcpy(block.codes, codes, kValues);
    block.scale = LooseFloat(nans > 0 ? __builtin_nanf("") : scale);
    return block;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {.codes = LoadUnaligned<Codes>(block.codes + kGroupSize * group),
            .scale = block.scale.Value(),
            .is_e4m3 = true};
  }

  static constexpr Tiling kTiling = {
      .code_bits = 8, .coding = Coding::kE4M3, .scaling = Scaling::kFloat};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};

// Codes and the zero are signed bytes.
template <class Self, int kValues>
struct ScaledInt8 : Format<Self> {
  struct Block {
    int8_t codes[kValues];
    LooseFloat scale;
    int8_t zero;
  };

  static Block Encode(const uint8_t* codes, float scale, int zero) {
    Block block = {.scale = LooseFloat(scale), .zero = static_cast<int8_t>(zero - 128)};
    for (int i = 0; i < kValues; ++i) block.codes[i] = static_cast<int8_t>(codes[i] - 128);
    return block;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {.codes = LoadUnaligned<Codes>(block.codes + kGroupSize * group),
            .scale = block.scale.Value(),
            .zero = static_cast<float>(block.zero)};
  }

  static constexpr Tiling kTiling = {.code_bits = 8, .scaling = Scaling::kFloat, .has_zero = true};

  static constexpr int CodeBit(int value, int bit) {
    return BitAt(offsetof(Block, codes) + value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};

// Codes are nibbles, and the zero is a byte.
template <class Self, int kValues>
struct ScaledInt4 : Format<Self> {
  struct Block {
    uint8_t codes[kValues / 2];
    LooseFloat scale;
    uint8_t zero;
  };

  static Block Encode(const uint8_t* codes, float scale, int zero) {
    Block block = {.scale = LooseFloat(scale), .zero = static_cast<uint8_t>(zero)};
    StoreNibbles(codes, block.codes);
    return block;
  }

  static BALLAST_HOST_DEVICE Group GroupAt(const Block& block, int group) {
    return {Codes::FromNibbles(block.codes + 16 * group).Minus(block.zero & 15),
            block.scale.Value()};
  }

  static constexpr Tiling kTiling = {.code_bits = 4, .scaling = Scaling::kFloat, .has_zero = true};

  static constexpr int CodeBit(int value, int bit) {
    return NibbleBit(offsetof(Block, codes), value, bit);
  }

  static constexpr int ScaleBit(int /*group*/, int bit) {
    return BitAt(offsetof(Block, scale), bit);
  }
};

}  // namespace ballast::kernels::formats
