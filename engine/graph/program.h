// A program as its author wrote it: well-formed on the wire, but not yet checked.
// proto/ballast/v1/program.proto says what each op means.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/base/tensor.h"
#include "engine/graph/attributes.h"
#include "engine/graph/sizes.h"

namespace ballast {

// As dimensions, these have a size that each request chooses.
inline constexpr int64_t kTokensAxis = -1;
inline constexpr int64_t kSequencesAxis = -2;

using WeightVersions = std::map<std::string, std::string>;  // By the weights' names.

// The type of an input or an output, as a client sees it.
struct ValueType {
  DType dtype = DType::kF32;
  Shape shape;

  bool has_tokens() const { return !shape.empty() && shape[0] == kTokensAxis; }
  bool has_sequences() const { return !shape.empty() && shape[0] == kSequencesAxis; }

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

using Operand = std::variant<ValueName, WeightName, double, int64_t>;

// One use of an op. Every op has this one form.
struct Statement {
  std::string op;                                         // Its field of ballast.v1.Op.
  std::vector<std::pair<std::string, Operand>> operands;  // By role. A role may repeat.
  Attributes attributes;
  std::vector<std::string> outputs;
  std::optional<DType> output_dtype;
};

// Immutable, and shared by the requests that run it.
class Program {
 public:
  struct Listing {
    std::vector<NamedValueType> inputs;
    std::vector<Statement> statements;
    std::vector<std::string> outputs;
    std::vector<SizeRule> sizes;
    WeightVersions weight_versions;
    int64_t max_length = 0;
  };

  // Equal ids must mean equal programs: it keys the caches of graphs, and requests with the same id
  // may be batched.
  Program(std::string id, Listing listing);

  const std::string& id() const { return id_; }
  const std::vector<NamedValueType>& inputs() const { return listing_.inputs; }
  const std::vector<Statement>& statements() const { return listing_.statements; }
  const std::vector<std::string>& outputs() const { return listing_.outputs; }
  const std::vector<SizeRule>& sizes() const { return listing_.sizes; }
  const WeightVersions& weight_versions() const { return listing_.weight_versions; }
  int64_t max_length() const { return listing_.max_length; }

  // Every weight that it names: sorted, once each.
  const std::vector<std::string>& weights() const { return weights_; }
  int WeightIndex(const std::string& name) const;  // Of one of those.

  // The first statement that appends to a KV cache.
  std::optional<int> FirstToCache() const;

  // Such as "op 3 (linear)".
  std::string Label(int statement) const;

  // Roughly, of host memory.
  int64_t bytes() const { return bytes_; }

 private:
  std::string id_;
  Listing listing_;
  std::vector<std::string> weights_;
  int64_t bytes_ = 0;
};

}  // namespace ballast
