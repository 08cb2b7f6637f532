// ballast_bench attention: causal attention with Llama-3-8B's heads, by batch, queries and keys.
//
// On the paged cache, q and the output are F32, as they are in a model's program. A dense case has
// one type throughout, as a lone Attention request does.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/commands.h"
#include "bench/comparison.h"
#include "bench/inputs.h"
#include "bench/peer.h"
#include "bench/timing.h"

namespace ballast::bench {
namespace {

using kernels::Attention;
using kernels::kPageTokens;

constexpr char kCases[] = "1x1x1024,1x1x8192,1x1x32768,32x1x2048,1x2048x2048,1x8192x8192";
constexpr char kCpuCases[] = "1x1x1024,1x1x8192,8x1x2048,1x512x512";
constexpr int kHeads = 32;
constexpr int kKvHeads = 8;
constexpr int64_t kLeastGpuOps = 16;  // In a graph, so that the cost of starting it is small.
constexpr int64_t kMostGpuOps = 1024;

struct Case {
  int64_t batch;
  int64_t queries;
  int64_t keys;
  int size;
  DType dtype;
  bool paged;

  int64_t QueryValues() const { return batch * queries * kHeads * size; }
  int64_t KeyValues() const { return batch * keys * kKvHeads * size; }
  DType QueryType() const { return paged ? DType::kF32 : dtype; }

  // Where a row starts in an array of `heads` heads of `tokens` tokens.
  int64_t Offset(int64_t sequence, int head, int heads, int64_t token, int64_t tokens) const {
    return size * (paged ? (sequence * tokens + token) * heads + head
                         : (sequence * heads + head) * tokens + token);
  }
};

std::vector<int32_t> Starts(int64_t sequences, int64_t length) {
  std::vector<int32_t> starts;
  for (int64_t i = 0; i <= sequences; ++i) starts.push_back(static_cast<int32_t>(i * length));
  return starts;
}

// A case's operands, with copies of the keys and values: as many layers of a model, if paged.
class Operands {
 public:
  Operands(Device& device, const Case& shape)
      : shape_(shape),
        q_(device, shape.QueryType(), shape.QueryValues()),
        kv_(device, shape.dtype, ValueStart() + shape.KeyValues()) {
    const Attention op = {
        .layout = shape.paged ? Attention::Layout::kPaged : Attention::Layout::kDense,
        .q = q_.operand(),
        .sequences = shape.batch,
        .heads = kHeads,
        .kv_heads = kKvHeads,
        .head_size = shape.size,
        .value_size = shape.size,
        .queries = shape.queries,
        .keys = shape.keys,
        .scale = 1 / std::sqrt(static_cast<float>(shape.size)),
        .causal = true,
        .out = {Keep(device.Allocate(std::ssize(q_.host))), shape.QueryType()}};
    ops_.assign(std::min(device.ColdCopies(std::ssize(kv_.host)), kMostGpuOps), op);
    shape.paged ? FillPages(device) : FillArrays(device);
    for (int64_t i = 0; device.on_gpu() && std::ssize(ops_) < kLeastGpuOps; ++i) {
      ops_.push_back(ops_[i]);
    }
  }

  const std::vector<Attention>& ops() const { return ops_; }

  // A paged case, whose arrays on the host are in the peer's order.
  Peer::Attention ForPeer() const {
    return {.dtype = shape_.dtype,
            .batch = shape_.batch,
            .queries = shape_.queries,
            .keys = shape_.keys,
            .heads = kHeads,
            .kv_heads = kKvHeads,
            .size = shape_.size,
            .scale = ops_[0].scale,
            .q = q_.host.data(),
            .k = kv_.host.data(),
            .v = Values(kv_.host.data()).data,
            .copies = std::ssize(ops_)};
  }

  // One row of the output, in float64.
  std::vector<double> Reference(int64_t sequence, int head, int64_t query) const {
    const int64_t q = shape_.Offset(sequence, head, kHeads, query, shape_.queries);
    std::vector<double> row(shape_.size);
    double total = 0;
    for (int64_t key = 0; key <= query + shape_.keys - shape_.queries; ++key) {
      const int64_t k =
          shape_.Offset(sequence, head / (kHeads / kKvHeads), kKvHeads, key, shape_.keys);
      double product = 0;
      for (int i = 0; i < shape_.size; ++i) product += q_[q + i] * kv_[k + i];
      const double weight = std::exp(ops_[0].scale * product);
      for (int i = 0; i < shape_.size; ++i) row[i] += weight * kv_[ValueStart() + k + i];
      total += weight;
    }
    for (double& value : row) value /= total;
    return row;
  }

 private:
  // The values follow the keys in one array.
  int64_t ValueStart() const { return RoundUp(shape_.KeyValues(), kernels::kAlignment); }
  kernels::In Values(const uint8_t* keys) const {
    return {keys + ByteSize(shape_.dtype, ValueStart()), shape_.dtype};
  }

  template <class T = uint8_t>
  T* Keep(Buffer buffer) {
    return reinterpret_cast<T*>(buffers_.emplace_back(std::move(buffer)).get());
  }

  void FillArrays(Device& device) {
    for (Attention& op : ops_) {
      uint8_t* copy = Keep(device.Allocate(std::ssize(kv_.host)));
      device.Copy(copy, kv_.buffer.get(), std::ssize(kv_.host));
      op.k = {copy, shape_.dtype};
      op.v = Values(copy);
    }
  }

  void FillPages(Device& device) {
    const int64_t part_bytes =
        ByteSize(shape_.dtype, int64_t{kKvHeads} * kPageTokens * shape_.size);
    const int64_t page_bytes = 2 * part_bytes * std::ssize(ops_);
    const int64_t pages = CeilDiv(shape_.keys, kPageTokens);
    uint8_t* memory = Keep(device.Allocate(shape_.batch * pages * page_bytes));
    std::vector<void*> table;
    for (int64_t i = 0; i < shape_.batch * pages; ++i) table.push_back(memory + i * page_bytes);
    std::ranges::shuffle(table, std::mt19937_64(1));

    std::vector<int32_t> sequences;
    std::vector<int32_t> positions;
    for (int64_t token = 0; token < shape_.batch * shape_.keys; ++token) {
      sequences.push_back(static_cast<int32_t>(token / shape_.keys));
      positions.push_back(static_cast<int32_t>(token % shape_.keys));
    }
    kernels::AppendToCache append = {
        .k = kv_.operand(),
        .v = Values(kv_.buffer.get()),
        .tokens = std::ssize(positions),
        .kv_heads = kKvHeads,
        .head_size = shape_.size,
        .value_size = shape_.size,
        .token_sequences = Keep<int32_t>(device.Upload(sequences)),
        .positions = Keep<int32_t>(device.Upload(positions)),
        .cache = {Keep<void*>(device.Upload(table)), pages, 0, part_bytes, shape_.dtype}};
    const auto* query_starts = Keep<int32_t>(device.Upload(Starts(shape_.batch, shape_.queries)));
    const auto* key_starts = Keep<int32_t>(device.Upload(Starts(shape_.batch, shape_.keys)));
    for (Attention& op : ops_) {
      device.Run(append);
      op.cache = append.cache;
      op.tokens = shape_.batch * shape_.queries;
      op.keys = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(shape_.keys)));
      op.query_starts = query_starts;
      op.key_starts = key_starts;
      append.cache.key_offset += 2 * part_bytes;
      append.cache.value_offset += 2 * part_bytes;
    }
  }

  Case shape_;
  Activations q_;
  Activations kv_;
  std::vector<Buffer> buffers_;
  std::vector<Attention> ops_;
};

double ContractBound(const Case& shape) {
  return (shape.dtype == DType::kF32 ? 1e-9 : 2e-5) + RoundingAllowance(shape.QueryType());
}

// Compares a sample of the rows of `out` with float64, and returns the worst one's NMSE.
double CheckSample(const Device& device, const Case& shape, const Operands& operands,
                   const kernels::Out& out, double bound, const std::string& name) {
  double worst = 0;
  for (const int64_t row : Spread(shape.batch * shape.queries * kHeads, 8)) {
    const int64_t sequence = row / kHeads / shape.queries;
    const int64_t query = row / kHeads % shape.queries;
    const int head = static_cast<int>(row % kHeads);
    const double nmse =
        RowError(device, out, shape.Offset(sequence, head, kHeads, query, shape.queries),
                 operands.Reference(sequence, head, query));
    RequireWithin(bound, nmse, name);
    worst = std::max(worst, nmse);
  }
  return worst;
}

std::optional<Peer::Timing> TimePeer(Peer& peer, const Device& device, const Case& shape,
                                     const Operands& operands, const std::string& name) {
  return peer.Time(operands.ForPeer(), [&](float* out) {
    return CheckSample(device, shape, operands, {out, DType::kF32}, kPeerBound, "ggml's " + name);
  });
}

double FloorMicroseconds(const Case& shape) {
  const int64_t bytes = 2 * (ByteSize(shape.QueryType(), shape.QueryValues()) +
                             ByteSize(shape.dtype, shape.KeyValues()));
  const double mean_keys = static_cast<double>(2 * shape.keys - shape.queries + 1) / 2;
  return Device::FloorMicroseconds(static_cast<double>(bytes),
                                   4 * static_cast<double>(shape.QueryValues()) * mean_keys);
}

}  // namespace

void BenchAttention(Flags& flags) {
  Device device;
  const DType dtype = ParseFloatType(flags.Take("dtype", "f16"));
  const int64_t size = ParsePositive(flags.Take("head_size", "128"));
  if (size > kernels::kMaxHeadSize) {
    throw std::runtime_error("head size " + std::to_string(size) + " is over " +
                             std::to_string(kernels::kMaxHeadSize));
  }
  const std::string layout = flags.Take("layout", "paged");
  if (layout != "paged" && layout != "dense") {
    throw std::runtime_error("layout '" + layout + "' is neither paged nor dense");
  }
  std::vector<Case> cases;
  for (const std::string& text : flags.TakeList("cases", device.on_gpu() ? kCases : kCpuCases)) {
    const std::vector<int64_t> extents = ParseExtents(text, "32x1x2048");
    if (extents[1] > extents[2]) throw std::runtime_error(text + " has more queries than keys");
    cases.push_back(
        {extents[0], extents[1], extents[2], static_cast<int>(size), dtype, layout == "paged"});
  }
  const std::unique_ptr<Peer> peer = TakePeer(flags, device);
  if (peer && layout != "paged") throw std::runtime_error("--peer needs the paged layout");
  flags.RejectUnknown();

  std::printf("batch\tqueries\tkeys\tmicroseconds\tshare_of_h200_floor\tnmse%s\n",
              peer ? Comparison::kColumns : "");
  Comparison comparison;
  for (const Case& shape : cases) {
    const std::string name = std::to_string(shape.batch) + "\t" + std::to_string(shape.queries) +
                             "\t" + std::to_string(shape.keys);
    const Operands operands(device, shape);
    const Attention& op = operands.ops().back();
    device.Run(op);
    const double nmse = CheckSample(device, shape, operands, op.out, ContractBound(shape), name);
    const double microseconds = device.Time(operands.ops());
    const auto theirs = peer ? TimePeer(*peer, device, shape, operands, name) : std::nullopt;
    std::printf("%s\t%.2f\t", name.c_str(), microseconds);
    if (device.on_gpu()) std::printf("%.2f", FloorMicroseconds(shape) / microseconds);
    std::printf("\t%.1e", nmse);
    if (peer) {
      comparison.PrintColumns(shape.queries == 1 ? "decode" : "prefill", name, microseconds,
                              theirs);
    }
    std::printf("\n");
    std::fflush(stdout);
  }
  comparison.PrintSummary();
}

}  // namespace ballast::bench
