// Attention, in its three layouts.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/str_join.h"
#include "engine/program/checker.h"

namespace ballast {
namespace {

using Layout = kernels::Attention::Layout;
using ScoreShape = std::array<int64_t, 4>;  // Sequences, heads, queries, keys.

constexpr int64_t kMaxHeads = 65535;
constexpr int64_t kMaxLength = kernels::kMaxSequenceRows;

struct Operands {
  Value q, k, v, mask;

  absl::Status Refuse(std::string_view why) const {
    return InvalidArgument("q is ", q.ToString(), ", k is ", k.ToString(), " and v is ",
                           v.ToString(), ": ", why);
  }
};

absl::StatusOr<Operands> ReadOperands(const ops::Attention& op, Checker& checker) {
  Operands in;
  BALLAST_ASSIGN_OR_RETURN(in.q, checker.ReadFloats(op.q, "q"));
  BALLAST_ASSIGN_OR_RETURN(in.k, checker.ReadFloats(op.k, "k"));
  BALLAST_ASSIGN_OR_RETURN(in.v, checker.ReadFloats(op.v, "v"));
  const Shape& q = in.q.shape;
  const Shape& k = in.k.shape;
  const Shape& v = in.v.shape;
  if ((q.size() != 3 && q.size() != 4) || k.size() != q.size() || v.size() != q.size()) {
    return in.Refuse("all must be [batch, heads, tokens, size], or all [tokens, heads, size]");
  }
  if (!op.cache && (in.k.dtype != in.q.dtype || in.v.dtype != in.q.dtype)) {
    return in.Refuse("their dtypes differ");
  }
  if (!std::equal(k.begin(), k.end() - 1, v.begin())) {
    return in.Refuse("k and v may differ only in their last dimension");
  }
  if (k.back() != q.back()) return in.Refuse("q and k differ in head size");
  if (std::min(k.back(), v.back()) < 1 || std::max(k.back(), v.back()) > kernels::kMaxHeadSize) {
    return in.Refuse(Cat("a head's size is from 1 to ", kernels::kMaxHeadSize));
  }
  if (k[1] < 1 || q[1] < k[1] || q[1] % k[1] != 0 || q[1] > kMaxHeads) {
    return in.Refuse(Cat("q's heads must be a multiple of k's, and at most ", kMaxHeads));
  }

  if (IsAbsent(op.mask)) return in;
  BALLAST_ASSIGN_OR_RETURN(in.mask, checker.Read(op.mask, "mask"));
  if (IsIndex(in.mask.dtype) || in.mask.rank() > 4) {
    return InvalidArgument("mask is ", in.mask.ToString(),
                           ", and must be bool or a float type, with at most 4 dimensions");
  }
  return in;
}

ScoreShape MaskShape(const Value& mask) {
  ScoreShape shape = {1, 1, 1, 1};
  std::ranges::copy_backward(mask.shape, shape.end());
  return shape;
}

absl::Status CheckMask(const Value& mask, const ScoreShape& scores) {
  const auto fits = [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; };
  if (std::ranges::equal(MaskShape(mask), scores, fits)) return absl::OkStatus();
  return InvalidArgument("mask is ", mask.ToString(), ", which does not broadcast to the scores' [",
                         absl::StrJoin(scores, ","), "]");
}

// The kernel's op, less what depends on the batch.
absl::StatusOr<kernels::Attention> Settings(const ops::Attention& op, const Operands& in) {
  kernels::Attention kernel = {.heads = static_cast<int>(in.q.shape[1]),
                               .kv_heads = static_cast<int>(in.k.shape[1]),
                               .head_size = static_cast<int>(in.q.shape.back()),
                               .value_size = static_cast<int>(in.v.shape.back()),
                               .causal = op.causal};
  BALLAST_ASSIGN_OR_RETURN(
      kernel.scale, FiniteSetting("scale", op.scale.value_or(1 / std::sqrt(kernel.head_size))));
  BALLAST_ASSIGN_OR_RETURN(kernel.soft_cap, FiniteSetting("soft_cap", op.soft_cap, 0));
  if (op.window < 0) return InvalidArgument("window is ", op.window, ", and must be at least 0");
  kernel.window = op.window < kMaxLength ? op.window : 0;  // Wider than any sequence is none.

  const ScoreShape mask = MaskShape(in.mask);
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    kernel.mask_strides[axis] = mask[axis] == 1 ? 0 : stride;
    stride *= std::max<int64_t>(mask[axis], 0);
  }
  return kernel;
}

absl::Status CheckQueries(const kernels::Attention& kernel, int64_t queries) {
  const int64_t most = kMaxLength / (kernel.heads / kernel.kv_heads);
  if (queries <= most) return absl::OkStatus();
  return InvalidArgument("a sequence has ", queries, " queries, and these heads allow ", most);
}

absl::Status CheckDense(const ops::Attention& op, const Operands& in, kernels::Attention& kernel) {
  if (op.cache || !op.key_lengths.empty()) {
    return in.Refuse("a cache or key lengths need them packed, as [tokens, heads, size]");
  }
  if (in.k.shape[0] != in.q.shape[0]) return in.Refuse("their batch sizes differ");
  kernel.queries = in.q.shape[2];
  kernel.keys = in.k.shape[2];
  if (std::max(in.q.shape[0], kernel.keys) > kMaxLength) {
    return in.Refuse(Cat("there are at most ", kMaxLength, " sequences, and as many keys in each"));
  }
  BALLAST_RETURN_IF_ERROR(CheckQueries(kernel, kernel.queries));
  return CheckMask(in.mask, {in.q.shape[0], kernel.heads, kernel.queries, kernel.keys});
}

// Returns the running totals of the key lengths, and sets kernel.keys to the longest.
absl::StatusOr<Value> KeyStarts(const std::vector<int64_t>& lengths, const Operands& in,
                                kernels::Attention& kernel, Checker& checker) {
  std::vector<int32_t> starts = {0};
  for (const int64_t length : lengths) {
    if (length < 0 || length > kMaxLength - starts.back()) {
      return InvalidArgument("key length ", length, " is negative, or takes the total past ",
                             kMaxLength);
    }
    starts.push_back(starts.back() + static_cast<int32_t>(length));
    kernel.keys = std::max(kernel.keys, length);
  }
  if (starts.back() != in.k.shape[0]) {
    return in.Refuse(Cat("the key lengths add up to ", starts.back()));
  }
  checker.CheckEachRequest([count = std::ssize(lengths)](const BatchShape& shape) {
    if (shape.sequences == count) return absl::OkStatus();
    return InvalidArgument("there are ", count, " key lengths for ", shape.sequences, " sequences");
  });
  return checker.Constant(std::ssize(starts), [starts](std::span<int32_t> values) {
    std::ranges::copy(starts, values.begin());
  });
}

absl::Status EmitAppend(const ops::Attention::Cache& cache, const Operands& in,
                        const kernels::Attention& settings, Checker& checker) {
  if (!IsFloat(cache.dtype)) {
    return InvalidArgument("the cache is ", Info(cache.dtype).name,
                           ", and must be f32, f16 or bf16");
  }
  BALLAST_RETURN_IF_ERROR(checker.AddCache(
      cache.name, {cache.dtype, settings.kv_heads, settings.head_size, settings.value_size}));
  checker.Emit(in.q.dtype, in.k, [=, name = cache.name](const Frame& frame) {
    return kernels::AppendToCache{.k = frame.in(in.k),
                                  .v = frame.in(in.v),
                                  .tokens = frame.shape.tokens,
                                  .kv_heads = settings.kv_heads,
                                  .head_size = settings.head_size,
                                  .value_size = settings.value_size,
                                  .token_sequences = frame.tables.token_sequences,
                                  .positions = frame.tables.positions,
                                  .cache = frame.Cache(name)};
  });
  return absl::OkStatus();
}

// The most keys of any sequence, where each has its own number of them.
int64_t LongestKeys(const kernels::Attention& settings, bool has_key_lengths,
                    const BatchShape& shape) {
  if (settings.layout == Layout::kPaged) return shape.keys;
  return has_key_lengths ? settings.keys : shape.queries;
}

// Returns the keys' own running totals, if they have them.
absl::StatusOr<Value> CheckPacked(const ops::Attention& op, const Operands& in,
                                  kernels::Attention& kernel, Checker& checker) {
  const bool has_key_lengths = !op.key_lengths.empty();
  if (in.q.open_axis() != kTokensAxis || (in.k.open_axis() != kTokensAxis && !has_key_lengths)) {
    return in.Refuse("packed operands need the tokens axis, or for k and v, key lengths");
  }
  if (op.cache && has_key_lengths) return InvalidArgument("a cache takes no key lengths");
  kernel.layout = op.cache ? Layout::kPaged : Layout::kPacked;
  checker.UseTables();
  checker.CheckEachSequence(
      [=](const BatchShape& shape) { return CheckQueries(kernel, shape.queries); });
  if (!op.cache || !op.causal) checker.LimitCut(Cut::kBetweenSequences);

  Value key_starts;
  if (has_key_lengths) {
    BALLAST_ASSIGN_OR_RETURN(key_starts, KeyStarts(op.key_lengths, in, kernel, checker));
  }
  if (op.cache) BALLAST_RETURN_IF_ERROR(EmitAppend(*op.cache, in, kernel, checker));
  if (in.mask.present()) {
    checker.CheckEachRequest([=, mask = in.mask](const BatchShape& shape) {
      return CheckMask(mask, {shape.sequences, kernel.heads, shape.queries,
                              LongestKeys(kernel, has_key_lengths, shape)});
    });
  }
  return key_starts;
}

}  // namespace

absl::Status Lower(const ops::Attention& op, Checker& checker) {
  BALLAST_ASSIGN_OR_RETURN(const Operands in, ReadOperands(op, checker));
  BALLAST_ASSIGN_OR_RETURN(kernels::Attention settings, Settings(op, in));
  Value key_starts;
  if (in.q.rank() == 4) {
    BALLAST_RETURN_IF_ERROR(CheckDense(op, in, settings));
  } else {
    BALLAST_ASSIGN_OR_RETURN(key_starts, CheckPacked(op, in, settings, checker));
  }

  Shape shape = in.q.shape;
  shape.back() = settings.value_size;
  BALLAST_ASSIGN_OR_RETURN(const Value result, checker.FloatResult(in.q.dtype, std::move(shape)));
  checker.Emit(in.q.dtype, result, [=, cache = op.cache](const Frame& frame) {
    kernels::Attention kernel = settings;
    kernel.q = frame.in(in.q);
    kernel.mask = frame.in(in.mask);
    kernel.out = frame.out(result);
    if (cache) {
      kernel.cache = frame.Cache(cache->name);
    } else {
      kernel.k = frame.in(in.k);
      kernel.v = frame.in(in.v);
    }
    if (kernel.layout == Layout::kDense) {
      kernel.sequences = frame.Extent(in.q, 0, 1);
      return kernel;
    }
    kernel.sequences = frame.shape.sequences;
    kernel.tokens = frame.shape.tokens;
    kernel.queries = frame.shape.queries;
    kernel.keys = LongestKeys(settings, key_starts.present(), frame.shape);
    kernel.query_starts = frame.tables.query_starts;
    kernel.key_starts = cache ? frame.tables.key_starts : frame.tables.query_starts;
    if (key_starts.present()) {
      kernel.key_starts = static_cast<const int32_t*>(frame.in(key_starts).data);
    }
    return kernel;
  });
  return absl::OkStatus();
}

}  // namespace ballast
