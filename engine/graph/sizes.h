// The sizes, other than tokens and sequences, that a program leaves to each request: open axes of
// its inputs, and arithmetic on those. A graph is made for one choice of them, so no op sees one.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/base/status.h"
#include "kernels/ops.h"

namespace ballast {

// In a program, kFirstSize + i stands for its size i.
inline constexpr int64_t kFirstSize = -(int64_t{1} << 62);
inline constexpr int kMaxSizes = 4096;

constexpr bool StandsForSize(int64_t number) {
  return number >= kFirstSize && number < kFirstSize + kMaxSizes;
}

struct SizeRule {
  // An axis.
  std::string name;
  int64_t example = 0;
  int64_t least = 0;
  int64_t most = std::numeric_limits<int64_t>::max();
  // Or function(a, b).
  std::optional<kernels::Function> function;
  int64_t a = 0;
  int64_t b = 0;
};

// Every size, from those of the axes. `axes` has a place for each rule.
absl::StatusOr<std::vector<int64_t>> ComputeSizes(std::span<const SizeRule> rules,
                                                  std::span<const std::optional<int64_t>> axes);

// `number`, or the one of `sizes` that it stands for.
absl::StatusOr<int64_t> Substitute(int64_t number, std::span<const int64_t> sizes);

}  // namespace ballast
