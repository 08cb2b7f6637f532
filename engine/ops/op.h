// What the engine knows about an op: four rules, none of which has a default. Each file of this
// folder defines a family of ops, and op.cc lists the families.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"
#include "kernels/common.h"
#include "kernels/fused_ops.h"

namespace ballast {

class Builder;

// Where a request's tokens may be divided among batches without changing the result, from the least
// freedom to the most. Requests that can be cut somewhere can also be merged.
enum class Cut : uint8_t { kNowhere, kBetweenSequences, kAnywhere };

struct BatchRule {
  using Admit = absl::Status(const Node& node, const BatchShape& request);

  Cut cut;
  bool reads_tables;  // It needs the SequenceTables.
  // Optional: what can be checked only against a request's own shape. Nodes that differ only in
  // their buffers and their cache get the same answer.
  Admit* admit = nullptr;
  // Pooling part of a sequence gives a provisional row, which a later slice replaces. This input,
  // if any, must not be made from one.
  std::optional<int> needs_final;
};

// In multiply-adds, good to a factor of ten.
struct Work {
  double matrix = 0;  // Those that a GPU does on its tensor cores.
  double plain = 0;
  double split = 0;  // Of F32 values, which it splits into terms for them.
};

// How a batch's tokens divide into sequences, in the form that kernels/ops.h describes.
struct SequenceTables {
  int32_t* query_starts = nullptr;
  int32_t* key_starts = nullptr;
  int32_t* positions = nullptr;
  int32_t* token_sequences = nullptr;
  void** pages = nullptr;
  kernels::Adapter* adapters = nullptr;  // [sequences, adapter_stride]
  int64_t adapter_stride = 0;
};

inline int64_t PagesPerSequence(const BatchShape& shape) {
  return CeilDiv(shape.keys, kernels::kPageTokens);
}

// One batch's sizes, and where everything is on the device.
struct Placement {
  const Graph& graph;
  BatchShape shape;
  std::span<std::byte* const> buffers;
  std::span<const kernels::Matrix> weights;
  SequenceTables tables;
  kernels::IndexFault* fault = nullptr;

  int64_t size(Dim dim) const { return shape.Size(dim); }

  kernels::Out out(const View& view) const {
    if (!view.present()) return {};
    return {buffers[view.buffer] + ByteSize(view.dtype, view.offset), view.dtype};
  }
  kernels::In in(const View& view) const { return {out(view).data, view.dtype}; }
  kernels::Strided strided(const View& view) const;
  const kernels::Matrix& matrix(const View& weight) const {
    return weights[graph.buffers[weight.buffer].weight];
  }
};

// The rules are references, so a definition that leaves one out does not compile.
struct OpDef {
  // Checks a statement's operands, adds its nodes, and yields its results.
  using Infer = absl::Status(Builder& builder);
  using Batch = BatchRule(const Node& node);
  using Cost = Work(const Node& node, const BatchShape& shape);
  // Never called for a node whose first output is empty.
  using Bind = kernels::Op(const Node& node, const Placement& place);

  std::string_view name;  // Its field of ballast.v1.Op, if a program can name it.
  Infer& infer;
  Batch& batch;
  Cost& cost;
  Bind& bind;
};

// Null if there is none.
const OpDef* FindOp(std::string_view name);

// Of those that a program can name.
std::vector<std::string_view> OpNames();

// Rules that many ops share.
absl::Status NoStatement(Builder& builder);   // Other ops or passes make its nodes.
BatchRule RowByRow(const Node& node);         // No token's result needs another token.
BatchRule BatchOfIndexing(const Node& node);  // Likewise, and its second input is indices.
Work OnePass(const Node& node,
             const BatchShape& shape);  // A little for each value that it touches.

// For other rules of cost.
double ValuesOf(const View& view, const BatchShape& shape);
Work Touching(const View& view, const BatchShape& shape, int times = 1);

// The families.
std::span<const OpDef> AttentionOps();
std::span<const OpDef> FusedOps();
std::span<const OpDef> IndexOps();
std::span<const OpDef> LowRankOps();
std::span<const OpDef> MapOps();
std::span<const OpDef> NormOps();
std::span<const OpDef> ProductOps();
std::span<const OpDef> ReduceOps();
std::span<const OpDef> RopeOps();
std::span<const OpDef> RoutedOps();
std::span<const OpDef> SampleOps();
std::span<const OpDef> ViewOps();

}  // namespace ballast
