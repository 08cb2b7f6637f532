// What a kernel is asked to do: one plain struct an op, the same for every device.
//
// The planner has checked everything, so kernels check nothing but the indices they read.
//  - Pointers are the executing device's. Arrays are row-major, dense unless strides are given, and
//    start on a 256-byte boundary, except for a Strided and a Map's out.
//  - An output overlaps no input, starts as garbage, and is written whole. Any count may be zero.
//  - Arithmetic is F32 or better, whatever the storage type. The same op gives the same bits.
//  - Rows (tokens) and sequences are independent: a NaN in one never reaches another.
//  - Whatever changes from one step of a sequence to the next is in device memory, so that an op
//    can be recorded once and replayed.
#pragma once

#include <array>
#include <cstdint>
#include <variant>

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

// A view of an array. It is aligned only to its element.
struct Strided {
  In array;
  Extents strides{};  // In elements, and not negative.
};

// One of `count` shares of an op's outputs, of roughly equal work, so that a long op need not hold
// the device. Together the parts write what the whole does. Some may be empty.
struct Part {
  int32_t index = 0;
  int32_t count = 1;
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
  // Only with an FP8 weight. The device may round x first, as fp8_activations.h says.
  bool fp8_activations = false;
};

// Where a kernel reports an index that is out of range. Any one of several may win.
struct IndexFault {
  int32_t raised = 0;
  int32_t tag = 0;
  int64_t index = 0;
};

inline constexpr int kMaxRoutedMatrices = 1024;
inline constexpr int kMaxChoices = 256;

// y[m, choices, n] = x * matrix[index]^T + bias[index], for each index of indices[m, choices]. With
// `scales`, y[m, n] is instead the sum of those rows times their scales. A bad index raises `fault`
// and counts as 0.
struct RoutedLinear {
  In x;  // [m, k], or [m, choices, k].
  bool x_by_choice = false;
  In indices;  // I32 or I64.
  int64_t m = 0;
  int choices = 1;
  // The matrices, of n rows each, one after another. With a table, it has no data and is [n, k].
  Matrix weight;
  // Optional, [matrices], of the dtype of `weight`. A float one may be smaller than [n, k], and
  // then counts as padded with zeros. It is read early: the op just before must not write it.
  const Matrix* table = nullptr;
  int matrices = 1;
  int64_t n = 0;
  In bias;    // Optional, [matrices, n].
  In scales;  // Optional, [m, choices].
  Out y;
  IndexFault* fault = nullptr;
  int32_t tag = 0;
  Part part;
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

// The values below kConstant are those of ballast.v1.ElementwiseFunction on the wire.
// clang-format off
enum class Function : uint8_t {
  kAdd = 1, kSub, kMul, kDiv, kMin, kMax, kPow,  // Min and max propagate NaN.
  kSwiGlu, kGeGlu, kGeGluTanh,                   // silu(a) * b, gelu(a) * b, gelu_tanh(a) * b.
  kEq, kNe, kLt, kLe, kGt, kGe,
  kAnd, kOr, kXor,                               // Bitwise on integers; floats count as x != 0.
  kFloorDiv, kMod,                               // With Python's signs.
  kNeg = 32, kAbs, kExp, kLog, kSqrt, kRsqrt, kTanh, kSigmoid, kRelu, kSilu, kGelu, kGeluTanh,
  kCast,
  kSin, kCos, kErf, kSoftplus,
  kNot,                                          // x == 0
  kFloor, kCeil, kRound,                         // Halves round to even.
  kSign, kLog1p, kExpm1,
  kWhere = 64, kClamp,                           // a != 0 ? b : c, and min(max(a, b), c).
  kConstant = 128, kIndex,                       // The element's coordinate along the last axis.
};
// clang-format on

constexpr int Arity(Function function) {
  if (function < Function::kNeg) return 2;
  if (function < Function::kWhere) return 1;
  return function < Function::kConstant ? 3 : 0;
}

constexpr bool IsBinary(Function function) { return Arity(function) == 2; }

// Whether Elementwise computes it. Map computes them all.
constexpr bool IsTuned(Function function) {
  return function <= Function::kGeGluTanh ||
         (function >= Function::kNeg && function <= Function::kCast);
}

// out = function(a, b) over `shape`. All three are floats, each of its own type.
struct Elementwise {
  struct Operand {
    In array;  // If absent, the operand is `scalar`.
    float scalar = 0;
    Extents strides{};  // In elements; 0 along a broadcast axis.
  };
  Function function = Function::kAdd;  // One that IsTuned().
  int rank = 1;  // At least 1. Axes that can be merged already are, so a dense op has rank 1.
  Extents shape{};
  Operand a, b;
  Out out;
};

inline constexpr int kMaxMapInputs = 8;
inline constexpr int kMaxMapInstructions = 24;

// One function of a Map. Its operands are converted to I64 if `integer` and else to F32, and its
// result to `dtype`, where float to integer truncates and saturates, and NaN gives 0. The
// condition of a kWhere or kNot is tested before conversion. Integers wrap, at 32 bits for an I32
// result, but a kCast saturates. Their kDiv truncates, and dividing one by 0 gives 0.
struct Instruction {
  Function function = Function::kCast;
  bool integer = false;
  DType dtype = DType::kF32;
  // Below kMaxMapInputs an input, and from there on the results of earlier instructions.
  std::array<uint8_t, 3> operands{};
  double real = 0;    // The value of a kConstant,
  int64_t whole = 0;  // or this if `integer`.

  bool operator==(const Instruction&) const = default;
};

// A chain of elementwise functions of any IsValueType(), over `shape`. `out` takes the last
// instruction's result and has its dtype; elements outside its strides are untouched. A lone kCast
// between equal types keeps bits, and so is the general copy.
struct Map {
  int rank = 1;  // At least 1. Axes that can be merged already are.
  Extents shape{};
  int input_count = 0;
  std::array<Strided, kMaxMapInputs> inputs{};
  int instruction_count = 0;  // At least 1.
  std::array<Instruction, kMaxMapInstructions> instructions{};
  Out out;
  Extents out_strides{};
};

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin };

// out[outer, inner] from x[outer, length, inner]. Both are floats, or both I32 or I64, which have
// no kMean and are added as wrapping I64. NaN propagates. Only a sum's length may be 0.
struct Reduce {
  Reduction reduction = Reduction::kSum;
  In x;
  int64_t outer = 0;
  int64_t length = 0;
  int64_t inner = 0;
  Out out;
};

// out[o, i, j] = x[o, 0, j] + ... + x[o, i, j], with the types of a Reduce.
struct CumulativeSum {
  In x;
  int64_t outer = 0;
  int64_t length = 0;
  int64_t inner = 0;
  Out out;
};

// out[c] = x[c . x.strides + indices[c . indices.strides] * axis_stride] for each coordinate c of
// `shape`. x and out have one IsValueType(). An index outside [0, axis_size) raises `fault` and
// gives zero.
struct Take {
  int rank = 1;
  Extents shape{};
  Strided x;
  int64_t axis_stride = 0;
  int64_t axis_size = 0;
  Strided indices;  // I32 or I64.
  Out out;
  IndexFault* fault = nullptr;
  int32_t tag = 0;
};

// out[batch..., m, n] = a[batch..., m, k] b[batch..., k, n], each of its own float type.
struct Product {
  int rank = 0;  // Of the batch, up to 6. The matrices' strides are at `rank` and `rank + 1`.
  Extents batch{};
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Strided a, b;
  Out out;
  Part part;
};

// Correlates x[batch, in_channels, size...] with weight[out_channels, in_channels / groups,
// kernel...] into out[batch, out_channels, out_size...], each of its own float type. Pairs are
// height and width, and one dimension is a height of 1.
struct Convolution {
  In x, weight;
  In bias;  // Optional, [out_channels].
  int64_t batch = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;
  std::array<int64_t, 2> size{};
  std::array<int64_t, 2> kernel{};
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> padding{};  // Zeros before x. After it there are all that out_size needs.
  std::array<int64_t, 2> dilation{1, 1};
  std::array<int64_t, 2> out_size{};
  Out out;
  Part part;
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
  In positions;         // I32 or I64, [tokens].
  In factors;           // Optional, [rotary_size / 2].
  In frequencies;       // Optional, [rotary_size / 2], in place of the powers of `base`.
  float amplitude = 1;  // Multiplies the rotated values.
  Out out;
};

enum class Pooling : uint8_t { kFirst, kLast, kMean, kMax, kSum };

// out[s] = one row for rows starts[s] .. starts[s + 1] of x; zeros for an empty sequence. NaN
// propagates.
struct Pool {
  Pooling pooling = Pooling::kLast;
  In x;
  const int32_t* starts = nullptr;  // [sequences + 1]
  int64_t sequences = 0;
  int64_t columns = 0;
  Out out;
  bool is_picked = false;  // x has only that one row of each sequence, even of an empty one.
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
  In sinks;  // Optional, [heads]: one more logit, neither scaled nor capped, that has no value.
  Out out;
  Part part;
};

// Any op above, or one of `Fused`.
template <class... Fused>
using OpOr = std::variant<Linear, RoutedLinear, Gather, Elementwise, Map, Reduce, CumulativeSum,
                          Take, Product, Convolution, Normalize, BatchNormalize, Softmax, Rope,
                          Pool, TopK, AppendToCache, Attention, Fused...>;

}  // namespace ballast::kernels
