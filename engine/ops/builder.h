// What an op's `infer` rule works with: the operands and settings of one statement, and the graph
// so far. `role` is a field of the op's message, and what errors call the operand.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/graph/program.h"
#include "engine/ops/op.h"

namespace ballast {

class Builder {
 public:
  // `weights` has the type of each of program.weights(). With `fixed`, the graph is for that many
  // tokens and sequences alone.
  Builder(const Program& program, std::span<const TensorType> weights,
          std::span<const int64_t> sizes, const std::optional<BatchShape>& fixed);

  // For the pass that drives it.
  absl::Status AddInput(const NamedValueType& input);
  absl::Status AddStatement(int index);
  absl::Status AddOutput(const std::string& name);
  bool needs_fixed_axes() const { return needs_fixed_axes_; }
  Graph Finish() &&;

  // The statement, with the program's sizes filled in.
  const Attributes& settings() const { return statement_.attributes; }
  std::optional<DType> output_dtype() const { return statement_.output_dtype; }
  const Operand* Find(std::string_view role) const;  // Null if it is absent.
  // An enum, which must be set.
  absl::StatusOr<int64_t> Choice(std::string_view name) const;
  // A number that an F32 can hold.
  absl::StatusOr<double> Finite(std::string_view name, double by_default,
                                double least = std::numeric_limits<double>::lowest()) const;

  // Operands, with any strides.
  absl::StatusOr<View> Read(std::string_view role);
  absl::StatusOr<std::vector<View>> ReadAll(std::string_view role);
  absl::StatusOr<View> ReadFloats(std::string_view role);
  absl::StatusOr<View> ReadIndices(std::string_view role);
  // Dense floats whose last axis is fixed, for an op that works along it.
  absl::StatusOr<View> ReadRows(std::string_view role);
  // Dense floats of shape [length], or absent.
  absl::StatusOr<View> ReadOptionalVector(std::string_view role, int64_t length);
  // A weight that a kernel reads in its own format.
  absl::StatusOr<View> ReadMatrix(std::string_view role);
  absl::StatusOr<std::vector<View>> ReadMatrices(std::string_view role);
  std::string QuotedWeight(const View& weight) const;

  // Axes. Where an op cannot leave one open, the graph is made anew with all of them fixed.
  Dim tokens() const { return tokens_; }
  Dim sequences() const { return sequences_; }
  bool has_tokens() const { return has_tokens_; }
  absl::Status NeedFixedAxes(std::string_view why);
  absl::StatusOr<int> FixedAxis(const View& x, int64_t axis);
  absl::Status NeedOpenAxisFirst(const View& x);

  // New, dense values. A float result has the statement's output dtype, if it has one.
  absl::StatusOr<View> NewValue(DType dtype, Dims shape);
  absl::StatusOr<View> NewFloats(DType by_default, Dims shape);
  View Literal(const TensorType& type, std::string bytes);
  View UnfilledLiteral(DType dtype, int64_t count);  // For a later step to give its bytes.
  View Positions();
  absl::StatusOr<View> Range(DType dtype, int64_t count);  // 0, 1, ...

  // These add a node only if `x` is not what is asked for already.
  View Dense(const View& x);
  View DenseAs(DType dtype, const View& x);

  // From a row for each sequence to a copy of that row for each of its tokens.
  View Spread(const View& x);

  void Add(std::string_view op, std::vector<View> inputs, std::vector<View> outputs,
           Attributes attributes = {});
  void Copy(const View& source, const View& target);
  absl::Status AddCache(const std::string& name, const CacheLayout::Layer& layer);

  // Names the statement's results.
  absl::Status Yield(const std::vector<View>& results);

 private:
  absl::StatusOr<View> ReadOperand(const Operand* operand, std::string_view role);
  absl::StatusOr<View> Decode(const View& weight);
  absl::Status CheckComputable(const View& weight) const;
  absl::Status CheckShape(DType dtype, const Dims& shape);
  absl::Status FillInSizes();
  absl::Status Name(const std::string& name, const View& value);

  const Program& program_;
  std::span<const int64_t> sizes_;
  Dim tokens_ = {1, Axis::kTokens};
  Dim sequences_ = {1, Axis::kSequences};
  bool has_tokens_ = false;
  bool needs_fixed_axes_ = false;

  Graph graph_;
  std::vector<View> weights_;
  View positions_;
  std::map<std::string, View> values_;

  int index_ = 0;
  Statement statement_;
};

// Counts a negative axis from the end.
absl::StatusOr<int> AxisOf(const View& x, int64_t axis);

}  // namespace ballast
