// What a kernel is asked to do: one plain struct an op, the same for every device.
//
// The planner has checked everything, so kernels check nothing but the indices they read.
//  - Pointers are the executing device's. Arrays are row-major, dense unless strides are given, and
//    start on a 256-byte boundary, except for the two ends of a Copy.
//  - An output overlaps no input, starts as garbage, and is written whole. Any count may be zero.
//  - Arithmetic is F32 or better, whatever the storage type. The same op gives the same bits.
//  - Rows (tokens) and sequences are independent: a NaN in one never reaches another.
//  - Whatever changes from one step of a sequence to the next is in device memory, so that an op
//    can be recorded once and replayed.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/dtype.h"

namespace ballast::kernels {

inline constexpr int kMaxRank = 8;
inline constexpr int kAlignment = 256;

using Extents = std::array<int64_t, kMaxRank>;

// A typed array. An optional one is absent when `data` is null.
struct In {
  const void* data = nullptr;
  DType dtype = DType::kF32;
};

struct Out {
  void* data = nullptr;
  DType dtype = DType::kF32;
};

// A resident weight, its leading dimensions flattened into rows. Quantized formats are in the
// device's own layout; float formats are always plain row-major.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
};

// y[m, n] = x[m, columns] * weight[first_row : first_row + n]^T + bias[n].
struct Linear {
  In x;
  Matrix weight;
  int64_t m = 0;
  int64_t first_row = 0;
  int64_t n = 0;
  In bias;  // Optional.
  Out y;
};

// Where a kernel reports an index that is out of range. Any one of several may win.
struct IndexFault {
  int32_t raised = 0;
  int32_t tag = 0;
  int64_t index = 0;
};

// out[i] = the decoded row indices[i] of table. A bad index raises `fault` and gives zeros.
struct Gather {
  Matrix table;
  In indices;  // I32 or I64.
  int64_t count = 0;
  Out out;
  IndexFault* fault = nullptr;
  int32_t tag = 0;
};

// The values are those of ballast.v1.ElementwiseFunction on the wire.
// clang-format off
enum class Function : uint8_t {
  kAdd = 1, kSub, kMul, kDiv, kMin, kMax, kPow,  // Min and max propagate NaN.
  kSwiGlu, kGeGlu, kGeGluTanh,                   // silu(a) * b, gelu(a) * b, gelu_tanh(a) * b.
  kNeg = 32, kAbs, kExp, kLog, kSqrt, kRsqrt, kTanh, kSigmoid, kRelu, kSilu, kGelu, kGeluTanh,
  kCast,
};
// clang-format on

constexpr bool IsBinary(Function function) { return function < Function::kNeg; }

// out = function(a, b) over `shape`. Operands are floats, each of its own type; only kCast takes
// and gives any IsValueType(). Float to integer truncates and saturates, and NaN gives 0.
struct Elementwise {
  struct Operand {
    In array;  // If absent, the operand is `scalar`.
    float scalar = 0;
    Extents strides{};  // In elements; 0 along a broadcast axis.
  };
  Function function = Function::kAdd;
  int rank = 1;  // At least 1. Axes that can be merged already are, so a dense op has rank 1.
  Extents shape{};
  Operand a, b;
  Out out;
};

// `rows` runs of `row_bytes` bytes, each a pitch after the last: slice and concat.
struct Copy {
  const void* source = nullptr;
  int64_t source_pitch = 0;
  void* target = nullptr;
  int64_t target_pitch = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
};

enum class Norm : uint8_t {
  kRms,    // x / sqrt(mean(x^2) + epsilon)
  kLayer,  // (x - mean(x)) / sqrt(variance(x) + epsilon)
  kL2,     // x / max(sqrt(sum(x^2)), epsilon)
};

// out = norm(x) * weight + bias, row by row.
struct Normalize {
  Norm norm = Norm::kRms;
  In x;
  int64_t rows = 0;
  int64_t columns = 0;
  float epsilon = 0;
  In weight, bias;  // Optional, [columns].
  Out out;
};

// Normalizes each channel of x[outer, channels, inner].
struct BatchNormalize {
  In x;
  int64_t outer = 0;
  int64_t channels = 0;
  int64_t inner = 0;
  float epsilon = 0;
  In weight, bias;    // Optional, [channels].
  In mean, variance;  // Both or neither, [channels]. If absent, x's own (the biased variance).
  Out out;
};

// softmax(scale * x), row by row. A row of nothing but -inf gives zeros.
struct Softmax {
  In x;
  int64_t rows = 0;
  int64_t columns = 0;
  float scale = 1;
  Out out;
};

// Rotates pair i of the first `rotary_size` values of each head of x[tokens, heads, head_size] by
// position * frequency_scale * base^(-2i / rotary_size) / factors[i], and copies the rest.
struct Rope {
  In x;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t rotary_size = 0;
  bool split_halves = false;  // Pair i is (i, i + rotary_size / 2) instead of (2i, 2i + 1).
  double base = 10000;
  double frequency_scale = 1;
  In positions;  // I32 or I64, [tokens].
  In factors;    // Optional, [rotary_size / 2].
  Out out;
};

enum class Pooling : uint8_t { kFirst, kLast, kMean };

// out[s] = one row for rows starts[s] .. starts[s + 1] of x; zeros for an empty sequence.
struct Pool {
  Pooling pooling = Pooling::kLast;
  In x;
  const int32_t* starts = nullptr;  // [sequences + 1]
  int64_t sequences = 0;
  int64_t columns = 0;
  Out out;
};

inline constexpr int kMaxTopK = 1024;

// The k largest of each row, descending. Ties go to the lower index, and NaN is the largest.
struct TopK {
  In x;
  int64_t rows = 0;
  int64_t columns = 0;  // From k to 2^31 - 1.
  int k = 1;
  Out values;                  // Optional, [rows, k].
  int32_t* indices = nullptr;  // [rows, k]
};

inline constexpr int kPageTokens = 64;
inline constexpr int kMaxHeadSize = 576;
// The most sequences, keys of a sequence, and queries of a sequence times heads / kv_heads.
inline constexpr int64_t kMaxSequenceRows = int64_t{1} << 30;

// One layer's keys and values for a batch of sequences. A page holds kPageTokens tokens of every
// layer of one sequence; this layer's are at two offsets into it. Each takes
// kv_heads * kPageTokens * size values, in an order that only these kernels know. Slots past a
// sequence's length hold garbage, NaN included.
struct PagedCache {
  void* const* pages = nullptr;  // [sequences, pages_per_sequence]; null past a sequence's end.
  int64_t pages_per_sequence = 0;
  int64_t key_offset = 0;  // In bytes, multiples of kAlignment.
  int64_t value_offset = 0;
  DType dtype = DType::kF16;
};

// Rounds k[tokens, kv_heads, head_size] and v[tokens, kv_heads, value_size] into the cache. The
// tables are read early: the op just before must not write them.
struct AppendToCache {
  In k, v;
  int64_t tokens = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;
  const int32_t* token_sequences = nullptr;  // [tokens]; negative for padding, which is skipped.
  const int32_t* positions = nullptr;        // [tokens]
  PagedCache cache;
};

// out = softmax(cap(scale * q k^T) + mask) v for each sequence and head. Head h reads KV head
// h / (heads / kv_heads). Query i of n over m keys stands at key i + m - n. A query that sees no
// key gives zeros.
//
//   Layout   q, out                          k, v
//   dense    [sequences, heads, queries, _]  [sequences, kv_heads, keys, _]
//   packed   [tokens, heads, _]              [key tokens, kv_heads, _]
//   paged    [tokens, heads, _]              `cache`
//
// Dense and packed q, k and v have one type. Paged q has any, and may be rounded to the cache's.
// Sequences may be empty. Rows of q past the last sequence are padding: their output is unwritten.
// When paged, the starts and the page table are read early: the op just before must not write them.
struct Attention {
  enum class Layout : uint8_t { kDense, kPacked, kPaged };
  Layout layout = Layout::kDense;
  In q, k, v;
  PagedCache cache;
  int64_t sequences = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;
  int64_t queries = 0;  // Of each sequence if dense; otherwise no sequence has more.
  int64_t keys = 0;     // Likewise, and when paged up to twice the longest sequence.
  int64_t tokens = 0;   // Rows of q, unless dense.
  // Unless dense, [sequences + 1] running totals. When paged, key_starts gives only the lengths.
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
  float scale = 1;
  float soft_cap = 0;  // If positive, cap(s) = soft_cap * tanh(s / soft_cap).
  bool causal = false;
  int64_t window = 0;  // If positive, only keys less than this far from the query are seen.
  In mask;             // Optional. BOOL (true is seen), or a float type that is added.
  std::array<int64_t, 4> mask_strides{};  // In elements, by sequence, head, query and key.
  Out out;
};

}  // namespace ballast::kernels
