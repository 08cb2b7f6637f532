// Checks a program op by op. Each op has one Lower() function, which reads its operands, checks
// that they agree, declares its results and emits its steps, all through the Checker.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "engine/program/checked.h"

namespace ballast {

class Checker {
 public:
  // A weight that a kernel reads in its own format.
  struct Weight {
    int index = 0;  // Into Frame::weights.
    TensorType type;
  };

  Checker(const Program& program, std::span<const TensorType> weights)
      : program_(program), weights_(weights) {}

  absl::StatusOr<CheckedProgram> Run() &&;

  // Operands. `role` is what errors call it.
  absl::StatusOr<Value> Read(const Operand& operand, std::string_view role);
  absl::StatusOr<Value> ReadFloats(const Operand& operand, std::string_view role);
  // Floats whose last axis is fixed, for an op that works along it.
  absl::StatusOr<Value> ReadRows(const Operand& operand, std::string_view role);
  // Floats of shape [length], or absent.
  absl::StatusOr<Value> ReadOptionalVector(const Operand& operand, std::string_view role,
                                           int64_t length);
  absl::StatusOr<Weight> ReadWeight(const std::string& name);

  // Results, in the order of the op's outputs. A float result has the op's output dtype, if any.
  absl::StatusOr<Value> FloatResult(DType by_default, Shape shape);
  absl::StatusOr<Value> Result(ValueType type);
  absl::Status Alias(const Value& source, Shape shape);
  std::optional<DType> output_dtype() const { return op().output_dtype; }

  // I32 [count], written on the host for each batch.
  Value Constant(int64_t count, std::function<void(std::span<int32_t>)> fill);
  Value Range(int64_t count);  // 0, 1, ...

  template <class Recipe>
  void Emit(DType dtype, const Value& result, Recipe recipe) {
    AddStep(dtype, result, typeid(std::invoke_result_t<Recipe, const Frame&>), std::move(recipe));
  }

  // What the op needs of a batch.
  void UseTables() { checked_.reads_tables = true; }
  void LimitCut(Cut cut) { checked_.cut = std::min(checked_.cut, cut); }
  absl::Status AddCache(const std::string& name, const CacheLayout::Layer& layer);
  // Checks something that merging and slicing requests cannot make false.
  void CheckEachSequence(std::function<absl::Status(const BatchShape&)> check);
  void CheckEachRequest(std::function<absl::Status(const BatchShape&)> check);

  int op_index() const { return op_index_; }
  bool has_tokens() const { return has_tokens_; }

 private:
  const Op& op() const { return program_.ops()[op_index_]; }
  std::string_view op_name() const;
  std::string op_label() const;

  absl::Status AddInput(const NamedValueType& input);
  absl::Status AddOp();
  absl::Status AddOutput(const std::string& name);
  void PlaceCaches();

  absl::StatusOr<Value> Find(const Operand& operand, std::string_view role);
  absl::StatusOr<Value> ReadWeightAsValue(const std::string& name);
  Value AddSlot(Slot::Kind kind, ValueType type);
  void AddStep(DType dtype, const Value& result, const std::type_info& kernel, Step::Recipe recipe);
  absl::Status NameResult(const Value& value);
  absl::Status Name(const std::string& name, const Value& value);

  const Program& program_;
  std::span<const TensorType> weights_;
  CheckedProgram checked_;
  std::map<std::string, Value> values_;
  bool has_tokens_ = false;
  int op_index_ = 0;
  // Of the current op, so far.
  std::vector<Value> operands_;
  size_t results_ = 0;
};

absl::Status Lower(const ops::Linear& op, Checker& checker);
absl::Status Lower(const ops::Gather& op, Checker& checker);
absl::Status Lower(const ops::Attention& op, Checker& checker);
absl::Status Lower(const ops::Elementwise& op, Checker& checker);
absl::Status Lower(const ops::Normalize& op, Checker& checker);
absl::Status Lower(const ops::Softmax& op, Checker& checker);
absl::Status Lower(const ops::Rope& op, Checker& checker);
absl::Status Lower(const ops::Argmax& op, Checker& checker);
absl::Status Lower(const ops::TopK& op, Checker& checker);
absl::Status Lower(const ops::Reshape& op, Checker& checker);
absl::Status Lower(const ops::Slice& op, Checker& checker);
absl::Status Lower(const ops::Concat& op, Checker& checker);
absl::Status Lower(const ops::Pool& op, Checker& checker);
absl::Status Lower(const ops::Positions& op, Checker& checker);

inline bool IsAbsent(const Operand& operand) {
  return std::holds_alternative<std::monostate>(operand);
}

// An op's setting as an F32, which must be finite and at least `least`.
absl::StatusOr<float> FiniteSetting(std::string_view name, double value,
                                    double least = std::numeric_limits<double>::lowest());

}  // namespace ballast
