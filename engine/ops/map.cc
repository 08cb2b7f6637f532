// Functions of each element, with NumPy's broadcasting.
#include "engine/ops/map.h"

#include <algorithm>
#include <array>

#include "engine/ops/builder.h"

namespace ballast {
namespace {

using kernels::Function;
using kernels::Instruction;

constexpr std::array<std::string_view, 3> kRoles = {"a", "b", "c"};

bool IsOneOf(Function function, std::initializer_list<Function> set) {
  return std::ranges::find(set, function) != set.end();
}

bool IsBitwise(Function function) {
  return function >= Function::kAnd && function <= Function::kXor;
}

bool GivesBool(Function function) {
  return (function >= Function::kEq && function <= Function::kGe) || function == Function::kNot;
}

bool KeepsWhole(Function function) {
  using enum Function;
  return IsBitwise(function) || IsOneOf(function, {kAdd, kSub, kMul, kMin, kMax, kFloorDiv, kMod,
                                                   kNeg, kAbs, kSign, kWhere, kClamp});
}

// What the operands are, as far as the result's dtype goes.
struct OperandTypes {
  std::optional<DType> floats;  // Of the float tensors, or F32 if they differ.
  std::optional<DType> wholes;  // The widest of the other tensors'.
  bool real_number = false;
  bool whole_number = false;

  void Add(DType dtype) {
    if (IsFloat(dtype)) {
      floats = floats.value_or(dtype) == dtype ? dtype : DType::kF32;
    } else if (!wholes || ByteSize(dtype, 1) > ByteSize(*wholes, 1)) {
      wholes = dtype;
    }
  }
};

// The function's instruction, less its operands.
absl::StatusOr<Instruction> Typed(Function function, const OperandTypes& types,
                                  std::optional<DType> asked) {
  const bool all_whole = !types.floats && !types.real_number;
  if (asked && !IsValueType(*asked)) {
    return InvalidArgument("the output dtype must be f32, f16, bf16, i32, i64 or bool");
  }
  if (function == Function::kCast) {
    if (!asked) return InvalidArgument("cast needs an output dtype");
    return Instruction{function, all_whole, *asked};
  }
  if (GivesBool(function)) return Instruction{function, all_whole, asked.value_or(DType::kBool)};
  if (IsBitwise(function) && !all_whole) {
    return InvalidArgument("and, or and xor take integers or bools");
  }
  const bool wants_whole = types.wholes || IsBitwise(function) || (asked && !IsFloat(*asked));
  if (all_whole && wants_whole && KeepsWhole(function)) {
    const bool counts = types.wholes == DType::kBool && types.whole_number && !IsBitwise(function);
    const DType widest = counts ? DType::kI64 : types.wholes.value_or(DType::kI64);
    return Instruction{function, true, asked.value_or(widest)};
  }
  const DType dtype = asked.value_or(types.floats.value_or(DType::kF32));
  if (IsFloat(dtype)) return Instruction{function, false, dtype};
  return InvalidArgument("the output dtype is ", Info(dtype).name,
                         ", and must be f32, f16 or bf16");
}

Instruction Constant(const Operand& number) {
  if (const auto* whole = std::get_if<int64_t>(&number)) {
    return {
        .function = Function::kConstant, .integer = true, .dtype = DType::kI64, .whole = *whole};
  }
  return {.function = Function::kConstant, .dtype = DType::kF32, .real = std::get<double>(number)};
}

// Where one operand has the tokens axis, another may have the sequences axis.
void SpreadOverTokens(Builder& builder, std::span<View> inputs) {
  const auto place_of = [](const View& view, Axis axis) {
    const auto found = std::ranges::find(view.shape, Dim{1, axis});
    return view.shape.end() - found;  // From the end, as broadcasting counts. 0 if it has none.
  };
  for (View& input : inputs) {
    const auto place = place_of(input, Axis::kSequences);
    const auto has_tokens_there = [&](const View& other) {
      return place_of(other, Axis::kTokens) == place;
    };
    if (place > 0 && std::ranges::any_of(inputs, has_tokens_there)) input = builder.Spread(input);
  }
}

absl::Status InferElementwise(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const int64_t choice, builder.Choice("function"));
  const auto function = static_cast<Function>(choice);
  const int arity = kernels::Arity(function);
  for (const std::string_view role : std::span(kRoles).subspan(arity)) {
    if (builder.Find(role) == nullptr) continue;
    return InvalidArgument(role, " is given, but the function takes ",
                           arity == 1 ? "one operand" : "two operands");
  }

  std::vector<View> inputs;
  Instructions code;
  std::array<uint8_t, 3> operands{};
  OperandTypes types;
  std::string described;
  for (int i = 0; i < arity; ++i) {
    OperandTypes of_condition;
    OperandTypes& noted = function == Function::kWhere && i == 0 ? of_condition : types;
    const Operand* operand = builder.Find(kRoles[i]);
    if (std::get_if<double>(operand) != nullptr || std::get_if<int64_t>(operand) != nullptr) {
      operands[i] = kernels::kMaxMapInputs + code.size();
      code.push_back(Constant(*operand));
      (code.back().integer ? noted.whole_number : noted.real_number) = true;
      continue;
    }
    operands[i] = inputs.size();
    BALLAST_ASSIGN_OR_RETURN(inputs.emplace_back(), builder.Read(kRoles[i]));
    noted.Add(inputs.back().dtype);
    described += Cat(described.empty() ? "" : " and ", kRoles[i], " is ", inputs.back().ToString());
  }
  SpreadOverTokens(builder, inputs);
  Dims shape;
  for (const View& input : inputs) {
    std::optional<Dims> wider = Broadcast(shape, input.shape);
    if (!wider) return InvalidArgument(described, ", which do not broadcast");
    shape = *std::move(wider);
  }

  BALLAST_ASSIGN_OR_RETURN(code.emplace_back(), Typed(function, types, builder.output_dtype()));
  code.back().operands = operands;
  if (IsBitwise(function) && types.wholes == DType::kBool) {
    for (Instruction& number : code) number.whole = number.whole != 0 ? 1 : 0;
  }
  BALLAST_ASSIGN_OR_RETURN(const View result, builder.NewValue(code.back().dtype, shape));
  for (View& input : inputs) input = input.Expanded(shape);
  builder.Add("elementwise", std::move(inputs), {result}, MapCode(std::move(code)));
  return builder.Yield({result});
}

absl::Status InferArange(Builder& builder) {
  BALLAST_ASSIGN_OR_RETURN(const View range,
                           builder.Range(DType::kI64, builder.settings().Whole("count")));
  return builder.Yield({range});
}

// In the output's order in memory, with neighbours merged where every operand allows.
void LayOutAxes(const Node& node, const Placement& place, kernels::Map& map) {
  const View& out = node.outputs.front();
  map.rank = 0;
  for (const int axis : out.MemoryOrder()) {
    const int64_t size = place.size(out.shape[axis]);
    if (size == 1) continue;
    const int last = map.rank - 1;
    bool merges = last >= 0 && map.out_strides[last] == out.strides[axis] * size;
    for (int i = 0; merges && i < map.input_count; ++i) {
      merges = map.inputs[i].strides[last] == node.inputs[i].strides[axis] * size;
    }
    if (!merges) map.shape[map.rank++] = 1;
    const int own = map.rank - 1;
    map.shape[own] *= size;
    map.out_strides[own] = out.strides[axis];
    for (int i = 0; i < map.input_count; ++i) {
      map.inputs[i].strides[own] = node.inputs[i].strides[axis];
    }
  }
  if (map.rank > 0) return;
  map.rank = 1;
  map.shape[0] = map.out_strides[0] = 1;
  for (int i = 0; i < map.input_count; ++i) map.inputs[i].strides[0] = 1;
}

// Whether the axes along which it varies leave no gaps.
bool HasNoGaps(const kernels::Map& map, const kernels::Extents& strides) {
  int64_t expected = 1;
  for (int axis = map.rank - 1; axis >= 0; --axis) {
    if (strides[axis] == 0) continue;
    if (strides[axis] != expected) return false;
    expected *= map.shape[axis];
  }
  return true;
}

// A view with an offset may not be, nor may a window.
bool IsAligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % kernels::kAlignment == 0;
}

// The tuned kernel's op, if the map is one of its functions on operands that it takes.
std::optional<kernels::Elementwise> AsTuned(const Node& node, const kernels::Map& map) {
  const Instructions& code = CodeOf(node);
  const Instruction& last = code.back();
  const bool casts = last.function == Function::kCast;
  const auto is_constant = [](const Instruction& step) {
    return step.function == Function::kConstant;
  };
  if (!kernels::IsTuned(last.function) || !std::all_of(code.begin(), code.end() - 1, is_constant) ||
      node.inputs.empty() || last.integer || !IsFloat(last.dtype) ||
      !node.outputs.front().IsDense() || !IsAligned(map.out.data)) {
    return std::nullopt;
  }
  kernels::Elementwise tuned = {
      .function = last.function, .rank = map.rank, .shape = map.shape, .out = map.out};
  for (int i = 0; i < kernels::Arity(last.function); ++i) {
    kernels::Elementwise::Operand& operand = i == 0 ? tuned.a : tuned.b;
    const int source = last.operands[i];
    if (source >= kernels::kMaxMapInputs) {
      const Instruction& number = code[source - kernels::kMaxMapInputs];
      operand.scalar =
          number.integer ? static_cast<float>(number.whole) : static_cast<float>(number.real);
      continue;
    }
    const View& input = node.inputs[source];
    const kernels::Strided& strided = map.inputs[source];
    // A cast to the same type is a copy, which must keep a NaN's bits.
    const bool has_type = IsFloat(input.dtype) && !(casts && input.dtype == last.dtype);
    if (!has_type || !IsAligned(strided.array.data) || !HasNoGaps(map, strided.strides)) {
      return std::nullopt;
    }
    operand = {.array = strided.array, .strides = strided.strides};
  }
  // It expects some operand to vary along each axis.
  for (int axis = 0; axis < map.rank; ++axis) {
    if (tuned.a.strides[axis] == 0 && tuned.b.strides[axis] == 0) return std::nullopt;
  }
  return tuned;
}

Work CostOfMap(const Node& node, const BatchShape& shape) {
  constexpr double kInstructionsPerPass = 4;
  const double passes = 1 + static_cast<double>(CodeOf(node).size()) / kInstructionsPerPass;
  return {.plain = passes * OnePass(node, shape).plain};
}

constexpr std::array kMapOps = {
    OpDef{"elementwise", InferElementwise, RowByRow, CostOfMap, BindMap},
    OpDef{"arange", InferArange, RowByRow, CostOfMap, BindMap}};

}  // namespace

std::optional<Function> SoleFunction(const Node& node) {
  if (!node.Is("elementwise") || CodeOf(node).size() != 1) return std::nullopt;
  return CodeOf(node).front().function;
}

Node CopyNode(const View& source, const View& target) {
  const Instruction cast = {
      .function = Function::kCast, .integer = !IsFloat(source.dtype), .dtype = target.dtype};
  return {FindOp("elementwise"), {source}, {target}, MapCode({cast})};
}

kernels::Op BindMap(const Node& node, const Placement& place) {
  kernels::Map map;
  map.input_count = static_cast<int>(node.inputs.size());
  for (int i = 0; i < map.input_count; ++i) map.inputs[i].array = place.in(node.inputs[i]);
  map.instruction_count = static_cast<int>(CodeOf(node).size());
  std::ranges::copy(CodeOf(node), map.instructions.begin());
  map.out = place.out(node.outputs.front());
  LayOutAxes(node, place, map);
  if (const auto tuned = AsTuned(node, map)) return *tuned;
  return map;
}

std::span<const OpDef> MapOps() { return kMapOps; }

}  // namespace ballast
