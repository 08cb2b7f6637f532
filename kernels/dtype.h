// Every element type that Ballast can hold, and how many bytes it takes.
//
// A type is stored in blocks: `block_values` consecutive values of a row take `block_bytes`. Plain
// types have blocks of one. Knowing a type here is enough to hold it and read it back; computing on
// a quantized type also takes its header in formats/.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ballast {

// The values are those of ballast.v1.DataType on the wire, so they never change.
// clang-format off
enum class DType : uint8_t {
  kF32 = 1, kF16, kBF16, kF64, kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kC64,
  kF8_E4M3, kF8_E5M2, kF8_E8M0, kF8_E4M3FNUZ, kF8_E5M2FNUZ, kF4, kF6_E2M3, kF6_E3M2,

  kQ4_0 = 64, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ8_1, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kQ8_K,
  kIQ4_NL, kIQ4_XS, kMXFP4, kIQ1_S, kIQ1_M, kIQ2_XXS, kIQ2_XS, kIQ2_S, kIQ3_XXS, kIQ3_S,
  kTQ1_0, kTQ2_0, kNVFP4, kQ1_0, kQ2_0,

  kFP8_G32 = 128, kFP8_G128, kINT8_G32, kINT8_G128, kINT4_G32, kINT4_G32F, kINT4_G128,
};
// clang-format on

inline constexpr int kNotInGguf = -1;

struct DTypeInfo {
  DType dtype;
  std::string_view name;  // Lower case. In upper case, the name that safetensors uses.
  int block_values;
  int block_bytes;
  int gguf_id = kNotInGguf;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::kF32, "f32", 1, 4, 0},
    {DType::kF16, "f16", 1, 2, 1},
    {DType::kBF16, "bf16", 1, 2, 30},
    {DType::kF64, "f64", 1, 8, 28},
    {DType::kBool, "bool", 1, 1},
    {DType::kI8, "i8", 1, 1, 24},
    {DType::kI16, "i16", 1, 2, 25},
    {DType::kI32, "i32", 1, 4, 26},
    {DType::kI64, "i64", 1, 8, 27},
    {DType::kU8, "u8", 1, 1},
    {DType::kU16, "u16", 1, 2},
    {DType::kU32, "u32", 1, 4},
    {DType::kU64, "u64", 1, 8},
    {DType::kC64, "c64", 1, 8},
    {DType::kF8_E4M3, "f8_e4m3", 1, 1},
    {DType::kF8_E5M2, "f8_e5m2", 1, 1},
    {DType::kF8_E8M0, "f8_e8m0", 1, 1},
    {DType::kF8_E4M3FNUZ, "f8_e4m3fnuz", 1, 1},
    {DType::kF8_E5M2FNUZ, "f8_e5m2fnuz", 1, 1},
    {DType::kF4, "f4", 2, 1},
    {DType::kF6_E2M3, "f6_e2m3", 4, 3},
    {DType::kF6_E3M2, "f6_e3m2", 4, 3},
    {DType::kQ4_0, "q4_0", 32, 18, 2},
    {DType::kQ4_1, "q4_1", 32, 20, 3},
    {DType::kQ5_0, "q5_0", 32, 22, 6},
    {DType::kQ5_1, "q5_1", 32, 24, 7},
    {DType::kQ8_0, "q8_0", 32, 34, 8},
    {DType::kQ8_1, "q8_1", 32, 36, 9},
    {DType::kQ2_K, "q2_k", 256, 84, 10},
    {DType::kQ3_K, "q3_k", 256, 110, 11},
    {DType::kQ4_K, "q4_k", 256, 144, 12},
    {DType::kQ5_K, "q5_k", 256, 176, 13},
    {DType::kQ6_K, "q6_k", 256, 210, 14},
    {DType::kQ8_K, "q8_k", 256, 292, 15},
    {DType::kIQ4_NL, "iq4_nl", 32, 18, 20},
    {DType::kIQ4_XS, "iq4_xs", 256, 136, 23},
    {DType::kMXFP4, "mxfp4", 32, 17, 39},
    {DType::kIQ1_S, "iq1_s", 256, 50, 19},
    {DType::kIQ1_M, "iq1_m", 256, 56, 29},
    {DType::kIQ2_XXS, "iq2_xxs", 256, 66, 16},
    {DType::kIQ2_XS, "iq2_xs", 256, 74, 17},
    {DType::kIQ2_S, "iq2_s", 256, 82, 22},
    {DType::kIQ3_XXS, "iq3_xxs", 256, 98, 18},
    {DType::kIQ3_S, "iq3_s", 256, 110, 21},
    {DType::kTQ1_0, "tq1_0", 256, 54, 34},
    {DType::kTQ2_0, "tq2_0", 256, 66, 35},
    {DType::kNVFP4, "nvfp4", 64, 36, 40},
    {DType::kQ1_0, "q1_0", 128, 18, 41},
    {DType::kQ2_0, "q2_0", 64, 18, 42},
    {DType::kFP8_G32, "fp8_g32", 32, 36},
    {DType::kFP8_G128, "fp8_g128", 128, 132},
    {DType::kINT8_G32, "int8_g32", 32, 37},
    {DType::kINT8_G128, "int8_g128", 128, 133},
    {DType::kINT4_G32, "int4_g32", 32, 19},
    {DType::kINT4_G32F, "int4_g32f", 32, 21},
    {DType::kINT4_G128, "int4_g128", 128, 69},
});

namespace internal {

inline constexpr auto kDTypeRows = [] {
  std::array<uint8_t, 256> rows{};
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    rows[static_cast<uint8_t>(kDTypes[i].dtype)] = static_cast<uint8_t>(i);
  }
  return rows;
}();

template <class Predicate>
constexpr std::optional<DType> FindDType(Predicate matches) {
  for (const DTypeInfo& info : kDTypes) {
    if (matches(info)) return info.dtype;
  }
  return std::nullopt;
}

}  // namespace internal

constexpr const DTypeInfo& Info(DType dtype) {
  return kDTypes[internal::kDTypeRows[static_cast<uint8_t>(dtype)]];
}

constexpr std::optional<DType> DTypeFromName(std::string_view name) {
  return internal::FindDType([&](const DTypeInfo& info) { return info.name == name; });
}

constexpr std::optional<DType> DTypeFromNumber(int number) {
  return internal::FindDType(
      [&](const DTypeInfo& info) { return static_cast<int>(info.dtype) == number; });
}

constexpr std::optional<DType> DTypeFromGgufId(uint32_t id) {
  return internal::FindDType([&](const DTypeInfo& info) { return info.gguf_id == int64_t{id}; });
}

// The types that activations and results of arithmetic have.
constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

constexpr bool IsIndex(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

// The types that a value inside a program may have.
constexpr bool IsValueType(DType dtype) {
  return IsFloat(dtype) || IsIndex(dtype) || dtype == DType::kBool;
}

constexpr bool IsQuantized(DType dtype) { return dtype >= DType::kQ4_0; }

// The types whose weights can be multiplied and decoded.
constexpr bool IsWeightFormat(DType dtype) { return IsFloat(dtype) || IsQuantized(dtype); }

// Bytes of `values` values, which must be whole blocks.
constexpr int64_t ByteSize(DType dtype, int64_t values) {
  return values / Info(dtype).block_values * Info(dtype).block_bytes;
}

}  // namespace ballast
