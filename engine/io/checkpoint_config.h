// What a config.json says about how the tensors beside it are stored. Each key of its
// quantization_config is applied, is known to leave the weights' values alone, or is refused by
// name.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string_view>
#include <utility>

#include "engine/base/status.h"
#include "engine/io/conversion.h"

namespace ballast {

struct CheckpointConfig {
  enum class Method : uint8_t { kNone, kFp8, kAwq, kGptq, kCompressedTensors, kMxfp4 };

  // The rows and columns that share a scale.
  using Tile = std::pair<int64_t, int64_t>;
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

  Method method = Method::kNone;
  // Layers may differ, and its own tensors show which of these each has, if it is quantized at all.
  std::set<Tile> tiles;
  Conversion::ZeroShift zero_shift = Conversion::ZeroShift::kNone;
  bool needs_zeros = false;  // No layer is symmetric.
  bool has_transposed_experts = false;
};

// UNIMPLEMENTED for a method or a setting that cannot be applied.
absl::StatusOr<CheckpointConfig> ReadCheckpointConfig(std::string_view text);

}  // namespace ballast
