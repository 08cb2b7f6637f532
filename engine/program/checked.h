// A program whose operands are known to agree, lowered to steps of one kernel each.
//
// It is checked once, with its tokens and sequences axes left open. A step is a recipe: given a
// Frame, which has one batch's sizes and addresses, it makes the kernel's op.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <typeinfo>
#include <vector>

#include "engine/program/program.h"
#include "kernels/fused_ops.h"

namespace ballast {

// The sizes that a plan is made for.
struct BatchShape {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t queries = 0;  // No sequence has more tokens.
  int64_t keys = 0;     // No KV cache will hold more. 0 without caches.

  // The size of a dimension that may be open.
  int64_t Size(int64_t dimension) const {
    if (dimension >= 0) return dimension;
    return dimension == kTokensAxis ? tokens : sequences;
  }

  int64_t pages_per_sequence() const {
    return (keys + kernels::kPageTokens - 1) / kernels::kPageTokens;
  }

  auto operator<=>(const BatchShape&) const = default;
};

// Memory that holds a value, or several that are reshapes of each other.
struct Slot {
  enum class Kind : uint8_t { kConstant, kInput, kOutput, kTemporary, kWeight };
  Kind kind = Kind::kTemporary;
  ValueType type;
  int first_op = 0;  // A temporary is live from its first op through its last.
  int last_op = 0;
  int weight = 0;                                // For a weight, its place in Program::weights().
  std::function<void(std::span<int32_t>)> fill;  // For a constant.
};

struct Value : ValueType {
  int slot = -1;  // Negative for an optional operand that is absent.

  bool present() const { return slot >= 0; }
};

// Where each layer's keys and values are in a page of KV cache.
struct CacheLayout {
  struct Layer {
    DType dtype = DType::kF16;
    int64_t heads = 0;
    int64_t key_size = 0;
    int64_t value_size = 0;
    int64_t key_offset = 0;
    int64_t value_offset = 0;

    bool operator==(const Layer&) const = default;
  };
  std::map<std::string, Layer> layers;
  int64_t page_bytes = 0;

  bool empty() const { return layers.empty(); }
  bool operator==(const CacheLayout&) const = default;
};

// How a batch's tokens divide into sequences, in the form that ops.h describes.
struct SequenceTables {
  int32_t* query_starts = nullptr;
  int32_t* key_starts = nullptr;
  int32_t* positions = nullptr;
  int32_t* token_sequences = nullptr;
  void** pages = nullptr;
};

// One batch's sizes and device addresses.
struct Frame {
  BatchShape shape;
  std::vector<std::byte*> slots;
  std::span<const kernels::Matrix> weights;
  SequenceTables tables;
  kernels::IndexFault* fault = nullptr;
  const CacheLayout* cache_layout = nullptr;

  kernels::In in(const Value& value) const {
    return {value.present() ? slots[value.slot] : nullptr, value.dtype};
  }
  kernels::Out out(const Value& value) const {
    return {value.present() ? slots[value.slot] : nullptr, value.dtype};
  }

  // The product of dimensions [begin, end) of `value`.
  int64_t Extent(const ValueType& value, int begin, int end) const;
  int64_t elements(const ValueType& value) const { return Extent(value, 0, value.rank()); }
  int64_t rows(const ValueType& value) const { return Extent(value, 0, value.rank() - 1); }

  kernels::PagedCache Cache(const std::string& layer) const;
};

struct Step {
  using Recipe = std::function<kernels::Op(const Frame&)>;

  int op_index = 0;
  std::string_view op_name;
  DType dtype = DType::kF32;               // What its timings are filed under.
  Value result;                            // The step is left out when this has no elements.
  std::vector<Value> operands;             // Those that its op had read by then, in order.
  const std::type_info* kernel = nullptr;  // What the recipe makes.
  Recipe recipe;
};

// Where a request's tokens may be divided among batches without changing the result, from the least
// freedom to the most.
enum class Cut : uint8_t { kNowhere, kBetweenSequences, kAnywhere };

struct CheckedProgram {
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<int> constants;  // Slots.
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  CacheLayout cache;
  Cut cut = Cut::kAnywhere;
  bool mergeable = false;     // Requests may share a batch.
  bool reads_tables = false;  // Some step needs the SequenceTables.
  // What can be checked only against a request's exact shape.
  std::vector<std::function<absl::Status(const BatchShape&)>> request_checks;
};

// `weights` has the type of each of program.weights(). An error names the op and the shapes.
absl::StatusOr<CheckedProgram> Check(const Program& program, std::span<const TensorType> weights);

// `type` with its open axis, if any, given its size.
absl::StatusOr<TensorType> Resolve(const ValueType& type, const BatchShape& shape);

}  // namespace ballast
