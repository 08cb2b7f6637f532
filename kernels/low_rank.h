// Low-rank updates (LoRA) whose matrices are data, so that each sequence of a batch has its own.
// The rules at the top of ops.h apply.
#pragma once

#include <cstdint>

#include "kernels/ops.h"

namespace ballast::kernels {

inline constexpr int kMaxAdapterRank = 256;
inline constexpr int kAdapterColumnGranule = 8;  // Of x.

// What one sequence adds to one Linear. A rank of 0 adds nothing.
struct Adapter {
  const void* a = nullptr;  // [rank, k]
  const void* b = nullptr;  // [rows, rank]
  float scale = 0;
  int16_t rank = 0;
  DType dtype = DType::kF32;  // Of both: a float type.

  bool operator==(const Adapter&) const = default;
};

// out[m, n] = y[m, n] + scale * (x[m, k] a^T) b[first_row : first_row + n]^T, where each row takes
// the Adapter of its sequence. The output of a row of padding is unwritten. The three tables are
// read early: the op just before must not write them.
struct LowRank {
  In x, y;
  int64_t m = 0;
  int64_t k = 0;  // A multiple of kAdapterColumnGranule.
  int64_t first_row = 0;
  int64_t n = 0;
  const Adapter* adapters = nullptr;  // That of sequence s is adapters[s * stride].
  int64_t stride = 0;
  int64_t sequences = 0;
  // Both, or neither if row s is sequence s.
  const int32_t* query_starts = nullptr;     // [sequences + 1]
  const int32_t* token_sequences = nullptr;  // [m]; negative for padding.
  Out out;
};

}  // namespace ballast::kernels
