// The op that draws tokens, under the contract of ops.h. SampleOp in program.proto defines what the
// settings mean, and sample_math.h has the arithmetic that the devices share.
#pragma once

#include <cstdint>

#include "kernels/ops.h"

namespace ballast::kernels {

inline constexpr int64_t kMaxVocabulary = int64_t{1} << 24;
inline constexpr int kMaskWordBits = 32;

// One row of the op's `settings`.
struct SampleSettings {
  float temperature = 1;
  float top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
};

// Why a row has no token. It is raised as the index of a fault.
enum class SampleFault : uint8_t { kNone, kBadSettings, kBadLogit, kNothingLeft };

// Draws tokens[rows] from x[rows, columns]. A row that is padding or raises `fault` gives the
// token -1, and zeros.
struct Sample {
  struct TokenLists {
    const int32_t* tokens = nullptr;  // [rows, length]
    int64_t length = 0;
  };

  In x;
  int64_t rows = 0;
  int64_t columns = 0;                       // From 1 to kMaxVocabulary.
  const SampleSettings* settings = nullptr;  // [rows]
  const uint64_t* seeds = nullptr;           // [rows]
  const uint32_t* mask = nullptr;            // Optional, [rows, ceil(columns / kMaskWordBits)].
  TokenLists prompt, written;

  // Optional, [tokens]. Without it every row is at position 0. With it comes one of the other two.
  const int32_t* positions = nullptr;
  const int32_t* token_sequences = nullptr;  // If rows are tokens: [rows], negative for padding.
  const int32_t* starts = nullptr;           // If rows are sequences: [rows + 1] running totals.

  int32_t* tokens = nullptr;
  float* log_probabilities = nullptr;
  float* log_sums = nullptr;
  IndexFault* fault = nullptr;
  int32_t tag = 0;
};

}  // namespace ballast::kernels
