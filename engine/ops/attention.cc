// Attention, in its three layouts. With a cache, an "append" node stands just before it.
#include <algorithm>
#include <array>
#include <cmath>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

using Layout = kernels::Attention::Layout;

constexpr int64_t kMaxHeads = 65535;
constexpr int64_t kMaxLength = kernels::kMaxSequenceRows;

// The node's inputs. With a cache, k and v have a shape but no buffer.
struct AttentionOperands {
  View q, k, v, mask, sinks, key_starts;

  static AttentionOperands Of(const Node& node) {
    const std::vector<View>& in = node.inputs;
    return {in[0], in[1], in[2], in[3], in[4], in[5]};
  }
  std::vector<View> ToInputs() const { return {q, k, v, mask, sinks, key_starts}; }

  absl::Status Refuse(std::string_view why) const {
    return InvalidArgument("q is ", q.ToString(), ", k is ", k.ToString(), " and v is ",
                           v.ToString(), ": ", why);
  }
};

absl::Status CheckHeads(const AttentionOperands& in, bool cached) {
  const auto& [q, k, v] = std::tie(in.q, in.k, in.v);
  if (!cached && (k.dtype != q.dtype || v.dtype != q.dtype))
    return in.Refuse("their dtypes differ");
  if (!std::equal(k.shape.begin(), k.shape.end() - 1, v.shape.begin())) {
    return in.Refuse("k and v may differ only in their last dimension");
  }
  if (k.columns() != q.columns()) return in.Refuse("q and k differ in head size");
  if (std::min(k.columns(), v.columns()) < 1 ||
      std::max(k.columns(), v.columns()) > kernels::kMaxHeadSize) {
    return in.Refuse(Cat("a head's size is from 1 to ", kernels::kMaxHeadSize));
  }
  const int64_t heads = q.shape[1].count;
  const int64_t kv_heads = k.shape[1].count;
  if (kv_heads < 1 || heads < kv_heads || heads % kv_heads != 0 || heads > kMaxHeads) {
    return in.Refuse(Cat("q's heads must be a multiple of k's, and at most ", kMaxHeads));
  }
  return absl::OkStatus();
}

// An axis that repeats is not written out, but keeps its size, to be checked.
absl::StatusOr<View> ReadMask(Builder& builder) {
  if (builder.Find("mask") == nullptr) return View{};
  BALLAST_ASSIGN_OR_RETURN(const View mask, builder.Read("mask"));
  if (IsIndex(mask.dtype) || mask.rank() > 4) {
    return InvalidArgument("mask is ", mask.ToString(),
                           ", and must be bool or a float type, with at most 4 dimensions");
  }
  View least = mask;
  for (int axis = 0; axis < mask.rank(); ++axis) {
    if (mask.strides[axis] == 0 && mask.shape[axis].count > 0) least.shape[axis] = {1};
  }
  return builder.Dense(least).Expanded(mask.shape);
}

View SwapHeadsAndTokens(const View& view) { return view.Permuted(std::array{0, 2, 1, 3}); }

// Whether operands of [batch, heads, tokens, size] lie in memory as packed ones do, as they do when
// they come straight from Linears. The kernel then takes them so, and they are not copied.
bool LieAsPacked(const AttentionOperands& in) {
  constexpr int64_t kMostSequences = 4096;
  const auto lies_so = [&](const View& view) {
    return !view.open_axis() && view.shape[2] == in.q.shape[2] &&
           SwapHeadsAndTokens(view).IsDense();
  };
  return in.q.rank() == 4 && !in.q.IsDense() && lies_so(in.q) && lies_so(in.k) && lies_so(in.v) &&
         in.q.shape[0].count <= kMostSequences && in.q.rows().count <= kMaxLength;
}

absl::StatusOr<AttentionOperands> ReadAttentionOperands(Builder& builder) {
  AttentionOperands in;
  BALLAST_ASSIGN_OR_RETURN(in.q, builder.ReadFloats("q"));
  BALLAST_ASSIGN_OR_RETURN(in.k, builder.ReadFloats("k"));
  BALLAST_ASSIGN_OR_RETURN(in.v, builder.ReadFloats("v"));
  const int rank = in.q.rank();
  if ((rank != 3 && rank != 4) || in.k.rank() != rank || in.v.rank() != rank) {
    return in.Refuse("all must be [batch, heads, tokens, size], or all [tokens, heads, size]");
  }
  const bool stay = LieAsPacked(in);
  for (View* operand : {&in.q, &in.k, &in.v}) {
    BALLAST_RETURN_IF_ERROR(builder.NeedOpenAxisFirst(*operand));
    if (!stay) *operand = builder.Dense(*operand);
  }
  BALLAST_RETURN_IF_ERROR(CheckHeads(in, builder.settings().Has("cache")));
  BALLAST_ASSIGN_OR_RETURN(in.mask, ReadMask(builder));
  BALLAST_ASSIGN_OR_RETURN(in.sinks, builder.ReadOptionalVector("sinks", in.q.shape[1].count));
  return in;
}

// `scores` are sequences, heads, queries and keys.
absl::Status CheckMask(const View& mask, const Dims& scores) {
  if (!mask.present() || Broadcast(mask.shape, scores) == scores) return absl::OkStatus();
  return InvalidArgument("mask is ", mask.ToString(), ", which does not broadcast to the scores' ",
                         ToString(scores));
}

absl::Status CheckQueries(const View& q, const View& k, int64_t queries) {
  const int64_t most = kMaxLength / (q.shape[1].count / k.shape[1].count);
  if (queries <= most) return absl::OkStatus();
  return InvalidArgument("a sequence has ", queries, " queries, and these heads allow ", most);
}

absl::Status CheckDense(const Attributes& settings, const AttentionOperands& in) {
  if (settings.Has("cache") || settings.Has("key_lengths")) {
    return in.Refuse("a cache or key lengths need them packed, as [tokens, heads, size]");
  }
  const Dims& q = in.q.shape;
  const Dims& k = in.k.shape;
  if (k[0] != q[0]) return in.Refuse("their batch sizes differ");
  if (std::max(q[0].count, k[2].count) > kMaxLength) {
    return in.Refuse(Cat("there are at most ", kMaxLength, " sequences, and as many keys in each"));
  }
  BALLAST_RETURN_IF_ERROR(CheckQueries(in.q, in.k, q[2].count));
  return CheckMask(in.mask, {q[0], q[1], q[2], k[2]});
}

absl::StatusOr<View> StartsLiteral(Builder& builder, const std::vector<int32_t>& starts) {
  BALLAST_ASSIGN_OR_RETURN(const TensorType type,
                           TensorType::Make(DType::kI32, {std::ssize(starts)}));
  return builder.Literal(type,
                         std::string(reinterpret_cast<const char*>(starts.data()), type.bytes()));
}

// Of sequences that all have q's number of tokens.
absl::StatusOr<View> EvenStarts(Builder& builder, const View& q) {
  std::vector<int32_t> starts;
  for (int64_t i = 0; i <= q.shape[0].count; ++i)
    starts.push_back(static_cast<int32_t>(i * q.shape[2].count));
  return StartsLiteral(builder, starts);
}

// The running totals of the key lengths.
absl::StatusOr<View> KeyStarts(Builder& builder, const AttentionOperands& in) {
  std::vector<int32_t> starts = {0};
  for (const int64_t length : builder.settings().List("key_lengths")) {
    if (length < 0 || length > kMaxLength - starts.back()) {
      return InvalidArgument("key length ", length, " is negative, or takes the total past ",
                             kMaxLength);
    }
    starts.push_back(starts.back() + static_cast<int32_t>(length));
  }
  if (in.k.shape[0] != Dim{starts.back()}) {
    return in.Refuse(Cat("the key lengths add up to ", starts.back()));
  }
  return StartsLiteral(builder, starts);
}

absl::Status AddAppend(Builder& builder, AttentionOperands& in, Attributes& attributes) {
  const std::string& name = builder.settings().Text("cache.name");
  const auto dtype = builder.settings().Choice("cache.dtype", DType::kF16);
  if (name.empty()) return InvalidArgument("the cache's name is empty");
  if (!IsFloat(dtype) && dtype != DType::kQ8_0) {
    return InvalidArgument("the cache is ", Info(dtype).name,
                           ", and must be f32, f16, bf16 or q8_0");
  }
  if (const int block = Info(dtype).block_values;
      in.k.columns() % block != 0 || in.v.columns() % block != 0) {
    return in.Refuse(Cat("in a q8_0 cache, a head's size is a multiple of ", block));
  }
  BALLAST_RETURN_IF_ERROR(
      builder.AddCache(name, {dtype, in.k.shape[1].count, in.k.columns(), in.v.columns()}));
  builder.Add("append", {in.k, in.v}, {}, {{"cache", name}});
  attributes.Set("cache", name);
  in.k.buffer = in.v.buffer = -1;
  in.k.dtype = in.v.dtype = dtype;
  return absl::OkStatus();
}

absl::Status PreparePacked(Builder& builder, AttentionOperands& in, Attributes& attributes) {
  const bool cached = builder.settings().Has("cache");
  const std::vector<int64_t>& key_lengths = builder.settings().List("key_lengths");
  if (!builder.has_tokens() || in.q.shape[0] != builder.tokens() ||
      (in.k.shape[0] != builder.tokens() && key_lengths.empty())) {
    return in.Refuse("packed operands need the tokens axis, or for k and v, key lengths");
  }
  if (in.mask.open_axis()) return builder.NeedFixedAxes(Cat("mask is ", in.mask.ToString()));
  if (key_lengths.empty()) return cached ? AddAppend(builder, in, attributes) : absl::OkStatus();

  if (cached) return InvalidArgument("a cache takes no key lengths");
  BALLAST_ASSIGN_OR_RETURN(in.key_starts, KeyStarts(builder, in));
  attributes.Set("longest_keys", std::ranges::max(key_lengths));
  return absl::OkStatus();
}

absl::Status InferAttention(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(AttentionOperands in, ReadAttentionOperands(builder));
  BALLAST_ASSIGN_OR_RETURN(const double scale,
                           builder.Finite("scale", 1 / std::sqrt(in.q.columns())));
  BALLAST_ASSIGN_OR_RETURN(const double soft_cap, builder.Finite("soft_cap", 0, /*least=*/0));
  const int64_t window = builder.settings().Whole("window");
  if (window < 0) return InvalidArgument("window is ", window, ", and must be at least 0");
  Attributes attributes = {{"scale", scale},
                           {"soft_cap", soft_cap},
                           {"causal", builder.settings().Whole("causal")},
                           {"window", window < kMaxLength ? window : 0}};  // Or it hides nothing.
  BALLAST_RETURN_IF_ERROR(in.q.rank() == 4 ? CheckDense(builder.settings(), in)
                                           : PreparePacked(builder, in, attributes));
  Dims shape = in.q.shape;
  shape.back() = in.v.shape.back();
  const bool lie_as_packed = !in.q.IsDense();
  if (lie_as_packed) {
    BALLAST_ASSIGN_OR_RETURN(in.key_starts, EvenStarts(builder, in.q));
    std::swap(shape[1], shape[2]);
  }
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewFloats(in.q.dtype, std::move(shape)));
  builder.Add("attention", in.ToInputs(), {result}, std::move(attributes));
  return builder.Yield({lie_as_packed ? SwapHeadsAndTokens(result) : result});
}

Layout LayoutOf(const Node& node) {
  if (node.inputs[0].rank() == 4) return Layout::kDense;
  return node.inputs[1].present() ? Layout::kPacked : Layout::kPaged;
}

// The most keys of any sequence.
int64_t LongestKeys(const Node& node, const BatchShape& shape) {
  if (LayoutOf(node) == Layout::kDense) return node.inputs[1].shape[2].count;
  if (LayoutOf(node) == Layout::kPaged) return shape.keys;
  return node.attributes.Whole("longest_keys", shape.queries);
}

absl::Status AdmitPacked(const Node& node, const BatchShape& request) {
  const View& q = node.inputs[0];
  const View& mask = node.inputs[3];
  const View& key_starts = node.inputs[5];
  if (key_starts.present() && key_starts.columns() - 1 != request.sequences) {
    return InvalidArgument("there are ", key_starts.columns() - 1, " key lengths for ",
                           request.sequences, " sequences");
  }
  BALLAST_RETURN_IF_ERROR(CheckQueries(q, node.inputs[1], request.queries));
  if (!mask.present()) return absl::OkStatus();
  return CheckMask(
      mask, {{request.sequences}, q.shape[1], {request.queries}, {LongestKeys(node, request)}});
}

BatchRule BatchOfAttention(const Node& node) {
  if (LayoutOf(node) == Layout::kDense) return RowByRow(node);
  const AttentionOperands in = AttentionOperands::Of(node);
  const bool continues = LayoutOf(node) == Layout::kPaged && node.attributes.Whole("causal") != 0;
  const Cut cut = in.mask.present() || in.key_starts.present() ? Cut::kNowhere
                  : continues                                  ? Cut::kAnywhere
                                                               : Cut::kBetweenSequences;
  return {cut, /*reads_tables=*/true, AdmitPacked};
}

Work CostOfAttention(const Node& node, const BatchShape& shape) {
  constexpr int64_t kLeastForAScore = 128;  // Small heads still pay for the softmax.
  const View& q = node.inputs[0];
  const View& v = node.inputs[2];
  const int64_t window = node.attributes.Whole("window");
  const int64_t keys = std::min(LongestKeys(node, shape), window > 0 ? 2 * window : kMaxLength);
  const double scores =
      ValuesOf(q, shape) / static_cast<double>(q.columns()) * static_cast<double>(keys);
  const double work =
      scores * static_cast<double>(std::max(q.columns() + v.columns(), kLeastForAScore));
  return v.dtype == DType::kF32 ? Work{.plain = work} : Work{.matrix = work};
}

kernels::PagedCache CacheOf(const Node& node, const Placement& place) {
  const CacheLayout::Layer& layer = place.graph.cache.layers.at(node.attributes.Text("cache"));
  return {.pages = place.tables.pages,
          .pages_per_sequence = PagesPerSequence(place.shape),
          .key_offset = layer.key_offset,
          .value_offset = layer.value_offset,
          .dtype = layer.dtype};
}

kernels::Op BindAttention(const Node& node, const Placement& place) {
  const AttentionOperands in = AttentionOperands::Of(node);
  kernels::Attention op;
  op.layout = LayoutOf(node);
  op.q = place.in(in.q);
  op.heads = static_cast<int>(in.q.shape[1].count);
  op.kv_heads = static_cast<int>(in.k.shape[1].count);
  op.head_size = static_cast<int>(in.q.columns());
  op.value_size = static_cast<int>(in.v.columns());
  op.keys = LongestKeys(node, place.shape);
  op.scale = static_cast<float>(node.attributes.Real("scale"));
  op.soft_cap = static_cast<float>(node.attributes.Real("soft_cap"));
  op.causal = node.attributes.Whole("causal") != 0;
  op.window = node.attributes.Whole("window");
  op.mask = place.in(in.mask);
  std::ranges::copy_backward(in.mask.strides, op.mask_strides.end());
  op.sinks = place.in(in.sinks);
  op.out = place.out(node.outputs[0]);
  if (op.layout == Layout::kPaged) {
    op.cache = CacheOf(node, place);
  } else {
    op.k = place.in(in.k);
    op.v = place.in(in.v);
  }
  if (op.layout == Layout::kDense) {
    op.sequences = place.size(in.q.shape[0]);
    op.queries = in.q.shape[2].count;
    if (!in.key_starts.present()) return op;
    op.layout = Layout::kPacked;
    op.tokens = op.sequences * op.queries;
    op.query_starts = op.key_starts = static_cast<const int32_t*>(place.in(in.key_starts).data);
    return op;
  }
  op.sequences = place.shape.sequences;
  op.tokens = place.shape.tokens;
  op.queries = place.shape.queries;
  op.query_starts = place.tables.query_starts;
  op.key_starts = op.layout == Layout::kPaged ? place.tables.key_starts : op.query_starts;
  if (in.key_starts.present())
    op.key_starts = static_cast<const int32_t*>(place.in(in.key_starts).data);
  return op;
}

BatchRule BatchOfAppend(const Node& /*node*/) { return {Cut::kAnywhere, /*reads_tables=*/true}; }

kernels::Op BindAppend(const Node& node, const Placement& place) {
  const View& k = node.inputs[0];
  const View& v = node.inputs[1];
  return kernels::AppendToCache{.k = place.in(k),
                                .v = place.in(v),
                                .tokens = place.shape.tokens,
                                .kv_heads = static_cast<int>(k.shape[1].count),
                                .head_size = static_cast<int>(k.columns()),
                                .value_size = static_cast<int>(v.columns()),
                                .token_sequences = place.tables.token_sequences,
                                .positions = place.tables.positions,
                                .cache = CacheOf(node, place)};
}

constexpr std::array kAttentionOps = {
    OpDef{"attention", InferAttention, BatchOfAttention, CostOfAttention, BindAttention},
    OpDef{"append", NoStatement, BatchOfAppend, OnePass, BindAppend}};

}  // namespace

std::span<const OpDef> AttentionOps() { return kAttentionOps; }

}  // namespace ballast
