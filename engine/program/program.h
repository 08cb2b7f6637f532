// A program as its author wrote it: well-formed on the wire, but not yet checked.
// proto/ballast/v1/program.proto says what each op means.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/base/tensor.h"
#include "kernels/ops.h"

namespace ballast {

// A shape's first dimension may be one of these, whose size a request chooses.
inline constexpr int64_t kTokensAxis = -1;
inline constexpr int64_t kSequencesAxis = -2;

struct ValueType {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }

  // kTokensAxis, kSequencesAxis, or 0 if every dimension is fixed.
  int64_t open_axis() const { return !shape.empty() && shape[0] < 0 ? shape[0] : 0; }

  // Such as "f32[tokens,4096]".
  std::string ToString() const;
};

struct NamedValueType {
  std::string name;
  ValueType type;
};

struct ValueName {
  std::string name;
};

struct WeightName {
  std::string name;
};

// Absent, a value, a weight, or a scalar.
using Operand = std::variant<std::monostate, ValueName, WeightName, double>;

namespace ops {

struct Linear {
  static constexpr std::string_view kName = "linear";
  Operand x;
  std::string weight;
  Operand bias;
  std::optional<int64_t> index;
};

struct Attention {
  static constexpr std::string_view kName = "attention";
  struct Cache {
    std::string name;
    DType dtype = DType::kF16;
  };
  Operand q, k, v, mask;
  std::optional<double> scale;
  bool causal = false;
  int64_t window = 0;
  double soft_cap = 0;
  std::vector<int64_t> key_lengths;
  std::optional<Cache> cache;
};

struct Elementwise {
  static constexpr std::string_view kName = "elementwise";
  kernels::Function function = kernels::Function::kAdd;
  Operand a, b;
};

struct Normalize {
  static constexpr std::string_view kName = "normalize";
  enum class Kind : uint8_t { kRms, kLayer, kL2, kBatch };
  Kind kind = Kind::kRms;
  Operand x;
  double epsilon = 0;
  Operand weight, bias, mean, variance;
};

struct Softmax {
  static constexpr std::string_view kName = "softmax";
  Operand x;
  double scale = 1;
};

struct Rope {
  static constexpr std::string_view kName = "rope";
  Operand x, positions, factors;
  double base = 10000;
  double frequency_scale = 1;
  std::optional<int64_t> rotary_size;
  bool split_halves = false;
};

struct Gather {
  static constexpr std::string_view kName = "gather";
  std::string weight;
  Operand indices;
};

struct Reshape {
  static constexpr std::string_view kName = "reshape";
  Operand x;
  Shape shape;
};

struct Slice {
  static constexpr std::string_view kName = "slice";
  Operand x;
  int64_t axis = 0;
  int64_t start = 0;
  std::optional<int64_t> stop;
};

struct Concat {
  static constexpr std::string_view kName = "concat";
  std::vector<Operand> parts;
  int64_t axis = 0;
};

struct Pool {
  static constexpr std::string_view kName = "pool";
  kernels::Pooling kind = kernels::Pooling::kLast;
  Operand x;
};

struct Argmax {
  static constexpr std::string_view kName = "argmax";
  Operand x;
};

struct TopK {
  static constexpr std::string_view kName = "top_k";
  Operand x;
  int64_t k = 1;
};

struct Positions {
  static constexpr std::string_view kName = "positions";
};

using Any = std::variant<Linear, Attention, Elementwise, Normalize, Softmax, Rope, Gather, Reshape,
                         Slice, Concat, Pool, Argmax, TopK, Positions>;

// Every op's kName.
std::vector<std::string_view> Names();

}  // namespace ops

struct Op {
  ops::Any kind;
  std::vector<std::string> outputs;
  std::optional<DType> output_dtype;
};

// Immutable, and shared by the requests that run it.
class Program {
 public:
  // Equal ids must mean equal programs: it keys the caches of checks and plans, and requests with
  // the same id may be batched.
  Program(std::string id, std::vector<NamedValueType> inputs, std::vector<Op> ops,
          std::vector<std::string> outputs);

  const std::string& id() const { return id_; }
  const std::vector<NamedValueType>& inputs() const { return inputs_; }
  const std::vector<Op>& ops() const { return ops_; }
  const std::vector<std::string>& outputs() const { return outputs_; }

  // Every weight that it names: sorted, once each.
  const std::vector<std::string>& weights() const { return weights_; }
  int WeightIndex(const std::string& name) const;  // Of one of those.

  // What it counts as in a cache of programs: one for each 1024 kernels or so.
  int64_t cost() const { return cost_; }

 private:
  std::string id_;
  std::vector<NamedValueType> inputs_;
  std::vector<Op> ops_;
  std::vector<std::string> outputs_;
  std::vector<std::string> weights_;
  int64_t cost_ = 1;
};

}  // namespace ballast
