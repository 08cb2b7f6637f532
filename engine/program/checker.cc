#include "engine/program/checker.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "kernels/common.h"

namespace ballast {
namespace {

// An open axis counts as one, so that the rest is known not to overflow.
absl::Status CheckSound(const ValueType& type) {
  return Resolve(type, {.tokens = 1, .sequences = 1}).status();
}

}  // namespace

absl::StatusOr<CheckedProgram> Check(const Program& program, std::span<const TensorType> weights) {
  return Checker(program, weights).Run();
}

absl::StatusOr<float> FiniteSetting(std::string_view name, double value, double least) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    return InvalidArgument(name, " is ", value, ", and must be finite");
  }
  if (value < least) return InvalidArgument(name, " is ", value, ", and must be at least ", least);
  return static_cast<float>(value);
}

absl::StatusOr<CheckedProgram> Checker::Run() && {
  for (const NamedValueType& input : program_.inputs()) {
    BALLAST_RETURN_IF_ERROR(InContext(Cat("input ", Quote(input.name)), AddInput(input)));
  }
  for (; op_index_ < std::ssize(program_.ops()); ++op_index_) {
    if (const absl::Status status = AddOp(); !status.ok()) return InContext(op_label(), status);
  }
  std::set<std::string_view> seen;
  for (const std::string& name : program_.outputs()) {
    if (!seen.insert(name).second)
      return InvalidArgument("output ", Quote(name), " is named twice");
    BALLAST_RETURN_IF_ERROR(AddOutput(name));
  }
  PlaceCaches();

  if (!has_tokens_) checked_.cut = Cut::kNowhere;
  checked_.mergeable =
      checked_.cut != Cut::kNowhere &&
      std::ranges::all_of(checked_.inputs, [](const Value& input) { return input.open_axis(); });
  return std::move(checked_);
}

absl::Status Checker::AddInput(const NamedValueType& input) {
  if (!IsValueType(input.type.dtype)) {
    return InvalidArgument("it is ", input.type.ToString(),
                           ", and a value must be f32, f16, bf16, i32, i64 or bool");
  }
  if (const int64_t axis = input.type.open_axis(); axis != 0 && axis != kTokensAxis) {
    return InvalidArgument("its first dimension is ", axis,
                           ", and only -1 (tokens) may be negative");
  }
  BALLAST_RETURN_IF_ERROR(CheckSound(input.type));
  has_tokens_ = has_tokens_ || input.type.open_axis() != 0;
  checked_.inputs.push_back(AddSlot(Slot::Kind::kInput, input.type));
  return Name(input.name, checked_.inputs.back());
}

absl::Status Checker::AddOp() {
  const size_t results = std::holds_alternative<ops::TopK>(op().kind) ? 2 : 1;
  if (op().outputs.size() != results) {
    return InvalidArgument("it has ", results, " result(s), and ", op().outputs.size(),
                           " output name(s)");
  }
  operands_.clear();
  results_ = 0;
  BALLAST_RETURN_IF_ERROR(
      std::visit([this](const auto& kind) { return Lower(kind, *this); }, op().kind));

  const Value& result = values_.at(op().outputs.front());
  if (output_dtype().value_or(result.dtype) != result.dtype) {
    return InvalidArgument("its result is ", result.ToString(), ", and cannot be ",
                           Info(output_dtype().value_or(result.dtype)).name, ": add a cast");
  }
  return absl::OkStatus();
}

absl::Status Checker::AddOutput(const std::string& name) {
  const auto found = values_.find(name);
  if (found == values_.end()) return InvalidArgument("output ", Quote(name), " is not a value");
  Slot& slot = checked_.slots[found->second.slot];
  if (slot.kind == Slot::Kind::kTemporary) slot.kind = Slot::Kind::kOutput;
  checked_.outputs.push_back(found->second);
  return absl::OkStatus();
}

void Checker::PlaceCaches() {
  int64_t& bytes = checked_.cache.page_bytes;
  for (auto& [name, layer] : checked_.cache.layers) {
    const auto place = [&, &layer = layer](int64_t size) {
      const int64_t offset = bytes;
      bytes += RoundUp(ByteSize(layer.dtype, layer.heads * kernels::kPageTokens * size),
                       kernels::kAlignment);
      return offset;
    };
    layer.key_offset = place(layer.key_size);
    layer.value_offset = place(layer.value_size);
  }
}

absl::StatusOr<Value> Checker::Read(const Operand& operand, std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(Value value, Find(operand, role));
  checked_.slots[value.slot].last_op = op_index_;
  constexpr size_t kMostOperands = 8;  // Only Concat has more, and each would be in each step.
  if (operands_.size() < kMostOperands) operands_.push_back(value);
  return value;
}

absl::StatusOr<Value> Checker::Find(const Operand& operand, std::string_view role) {
  if (const auto* weight = std::get_if<WeightName>(&operand)) {
    return ReadWeightAsValue(weight->name);
  }
  const auto* named = std::get_if<ValueName>(&operand);
  if (named == nullptr) {
    return InvalidArgument(role, IsAbsent(operand) ? " is missing" : " must be a tensor");
  }
  const auto found = values_.find(named->name);
  if (found == values_.end()) {
    return InvalidArgument(role, " is ", Quote(named->name),
                           ", which is neither an input nor an earlier result");
  }
  return found->second;
}

absl::StatusOr<Value> Checker::ReadFloats(const Operand& operand, std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(Value value, Read(operand, role));
  if (!IsFloat(value.dtype)) {
    return InvalidArgument(role, " is ", value.ToString(), ", and must be f32, f16 or bf16");
  }
  return value;
}

absl::StatusOr<Value> Checker::ReadRows(const Operand& operand, std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(Value value, ReadFloats(operand, role));
  if (value.shape.empty() || value.shape.back() < 0) {
    return InvalidArgument(role, " is ", value.ToString(), ", and needs a last axis of fixed size");
  }
  return value;
}

absl::StatusOr<Value> Checker::ReadOptionalVector(const Operand& operand, std::string_view role,
                                                  int64_t length) {
  if (IsAbsent(operand)) return Value{};
  BALLAST_ASSIGN_OR_RETURN(Value value, ReadFloats(operand, role));
  if (value.shape != Shape{length}) {
    return InvalidArgument(role, " is ", value.ToString(), ", and must have shape [", length, "]");
  }
  return value;
}

absl::StatusOr<Checker::Weight> Checker::ReadWeight(const std::string& name) {
  const int index = program_.WeightIndex(name);
  const TensorType& type = weights_[index];
  if (!IsWeightFormat(type.dtype())) {
    return InvalidArgument("weight ", Quote(name), " is ", type.ToString(),
                           ", which can be held and read back, but not computed with here");
  }
  return Weight{index, type};
}

absl::StatusOr<Value> Checker::ReadWeightAsValue(const std::string& name) {
  const int index = program_.WeightIndex(name);
  const TensorType& type = weights_[index];
  if (IsValueType(type.dtype())) {
    Value value = AddSlot(Slot::Kind::kWeight, {type.dtype(), type.shape()});
    checked_.slots.back().weight = index;
    return value;
  }
  BALLAST_RETURN_IF_ERROR(ReadWeight(name).status());
  const Value rows = Range(type.rows());
  Value decoded = AddSlot(Slot::Kind::kTemporary, {DType::kF32, type.shape()});
  Emit(type.dtype(), decoded, [=](const Frame& frame) {
    return kernels::Gather{.table = frame.weights[index],
                           .indices = frame.in(rows),
                           .count = rows.shape[0],
                           .out = frame.out(decoded),
                           .fault = frame.fault};
  });
  return decoded;
}

absl::StatusOr<Value> Checker::FloatResult(DType by_default, Shape shape) {
  const DType dtype = output_dtype().value_or(by_default);
  if (!IsFloat(dtype)) {
    return InvalidArgument("the output dtype is ", Info(dtype).name,
                           ", and must be f32, f16 or bf16");
  }
  return Result({dtype, std::move(shape)});
}

absl::StatusOr<Value> Checker::Result(ValueType type) {
  Value value = AddSlot(Slot::Kind::kTemporary, std::move(type));
  BALLAST_RETURN_IF_ERROR(NameResult(value));
  return value;
}

absl::Status Checker::Alias(const Value& source, Shape shape) {
  return NameResult({{source.dtype, std::move(shape)}, source.slot});
}

Value Checker::Constant(int64_t count, std::function<void(std::span<int32_t>)> fill) {
  Value value = AddSlot(Slot::Kind::kConstant, {DType::kI32, {count}});
  checked_.slots.back().fill = std::move(fill);
  checked_.constants.push_back(value.slot);
  return value;
}

Value Checker::Range(int64_t count) {
  return Constant(count, [](std::span<int32_t> values) {
    std::iota(values.begin(), values.end(), uint32_t{0});
  });
}

void Checker::AddStep(DType dtype, const Value& result, const std::type_info& kernel,
                      Step::Recipe recipe) {
  checked_.steps.push_back(
      {op_index_, op_name(), dtype, result, operands_, &kernel, std::move(recipe)});
}

absl::Status Checker::AddCache(const std::string& name, const CacheLayout::Layer& layer) {
  if (!checked_.cache.layers.emplace(name, layer).second) {
    return InvalidArgument("an earlier op already appends to cache ", Quote(name));
  }
  return absl::OkStatus();
}

void Checker::CheckEachRequest(std::function<absl::Status(const BatchShape&)> check) {
  LimitCut(Cut::kNowhere);
  CheckEachSequence(std::move(check));
}

void Checker::CheckEachSequence(std::function<absl::Status(const BatchShape&)> check) {
  checked_.request_checks.emplace_back(
      [label = op_label(), check = std::move(check)](const BatchShape& shape) {
        return InContext(label, check(shape));
      });
}

std::string_view Checker::op_name() const {
  return std::visit([](const auto& kind) { return kind.kName; }, op().kind);
}

std::string Checker::op_label() const { return Cat("op ", op_index_, " (", op_name(), ")"); }

Value Checker::AddSlot(Slot::Kind kind, ValueType type) {
  checked_.slots.push_back(
      {.kind = kind, .type = type, .first_op = op_index_, .last_op = op_index_});
  return {std::move(type), static_cast<int>(checked_.slots.size()) - 1};
}

absl::Status Checker::NameResult(const Value& value) {
  BALLAST_RETURN_IF_ERROR(CheckSound(value));
  return Name(op().outputs[results_++], value);
}

absl::Status Checker::Name(const std::string& name, const Value& value) {
  if (name.empty()) return InvalidArgument("a value's name is empty");
  if (!values_.emplace(name, value).second) {
    return InvalidArgument("the name ", Quote(name), " is already taken");
  }
  return absl::OkStatus();
}

}  // namespace ballast
