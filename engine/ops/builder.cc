#include "engine/ops/builder.h"

#include <algorithm>
#include <cmath>

#include "engine/ops/map.h"

namespace ballast {
namespace {

// Joining makes a node for each part, so the number of statements does not bound this.
constexpr size_t kMaxNodes = size_t{1} << 17;

}  // namespace

absl::StatusOr<int> AxisOf(const View& x, int64_t axis) {
  if (axis < -x.rank() || axis >= x.rank()) {
    return InvalidArgument(x.ToString(), " has no axis ", axis);
  }
  return static_cast<int>(axis < 0 ? axis + x.rank() : axis);
}

Builder::Builder(const Program& program, std::span<const TensorType> weights,
                 std::span<const int64_t> sizes, const std::optional<BatchShape>& fixed)
    : program_(program), sizes_(sizes) {
  if (fixed) {
    tokens_ = {fixed->tokens};
    sequences_ = {fixed->sequences};
    graph_.axes_are_fixed = true;
  }
  for (const TensorType& type : weights) {
    weights_.push_back(graph_.AddBuffer(Buffer::Kind::kWeight, type.dtype(), Fixed(type.shape())));
    graph_.buffers.back().weight = static_cast<int>(weights_.size()) - 1;
  }
}

absl::Status Builder::AddInput(const NamedValueType& input) {
  const ValueType& type = input.type;
  if (!IsValueType(type.dtype)) {
    return InvalidArgument("it is ", type.ToString(),
                           ", and a value must be f32, f16, bf16, i32, i64 or bool");
  }
  Dims shape;
  for (const int64_t declared : type.shape) {
    BALLAST_ASSIGN_OR_RETURN(const int64_t size, Substitute(declared, sizes_));
    const bool is_tokens = shape.empty() && type.has_tokens();
    const bool is_sequences = shape.empty() && type.has_sequences();
    if (size < 0 && !is_tokens && !is_sequences) {
      return InvalidArgument("its dimension ", shape.size(), " is ", size,
                             ", and only the first may be negative, as -1 (tokens) or -2 "
                             "(sequences)");
    }
    shape.push_back(is_tokens ? tokens_ : is_sequences ? sequences_ : Dim{size});
  }
  BALLAST_RETURN_IF_ERROR(CheckShape(type.dtype, shape));
  has_tokens_ = has_tokens_ || type.has_tokens();
  graph_.inputs.push_back(graph_.AddBuffer(Buffer::Kind::kInput, type.dtype, std::move(shape)));
  return Name(input.name, graph_.inputs.back());
}

absl::Status Builder::AddStatement(int index) {
  index_ = index;
  statement_ = program_.statements()[index];
  const OpDef* op = FindOp(statement_.op);
  if (op == nullptr) return InvalidArgument("it is unknown to this server");
  BALLAST_RETURN_IF_ERROR(FillInSizes());
  BALLAST_RETURN_IF_ERROR(op->infer(*this));
  if (graph_.nodes.size() <= kMaxNodes) return absl::OkStatus();
  return InvalidArgument("it takes the program past ", kMaxNodes, " kernels");
}

absl::Status Builder::FillInSizes() {
  absl::Status status;
  const auto fill = [&](int64_t* number) {
    if (number == nullptr) return;
    const absl::StatusOr<int64_t> size = Substitute(*number, sizes_);
    status.Update(size.status());
    *number = size.value_or(0);
  };
  for (auto& [role, operand] : statement_.operands) fill(std::get_if<int64_t>(&operand));
  for (auto& [name, value] : statement_.attributes.entries()) {
    fill(std::get_if<int64_t>(&value));
    if (auto* list = std::get_if<std::vector<int64_t>>(&value)) {
      for (int64_t& number : *list) fill(&number);
    }
  }
  return status;
}

absl::Status Builder::AddOutput(const std::string& name) {
  const auto found = values_.find(name);
  if (found == values_.end()) return InvalidArgument("it is not a value");
  View output = found->second;
  if (!output.LeadsWithOpenAxis()) {
    return NeedFixedAxes(Cat("it is ", output.ToString(), ", whose open axis is not its first"));
  }
  if (!graph_.IsWhole(output)) {
    const View copy = graph_.AddBuffer(Buffer::Kind::kTemporary, output.dtype, output.shape);
    Copy(output, copy);
    output = copy;
  }
  Buffer::Kind& kind = graph_.buffers[output.buffer].kind;
  if (kind == Buffer::Kind::kTemporary) kind = Buffer::Kind::kOutput;
  graph_.outputs.push_back(std::move(output));
  return absl::OkStatus();
}

Graph Builder::Finish() && {
  // "2" goes before "10", so that a model's first layers lie in the same places without the rest.
  std::map<std::pair<size_t, std::string_view>, CacheLayout::Layer*> in_order;
  for (auto& [name, layer] : graph_.cache.layers) in_order[{name.size(), name}] = &layer;
  int64_t& bytes = graph_.cache.page_bytes;
  for (const auto& entry : in_order) {
    CacheLayout::Layer& layer = *entry.second;
    const auto place = [&](int64_t size) {
      const int64_t offset = bytes;
      bytes += RoundUp(ByteSize(layer.dtype, layer.heads * kernels::kPageTokens * size),
                       kernels::kAlignment);
      return offset;
    };
    layer.key_offset = place(layer.key_size);
    layer.value_offset = place(layer.value_size);
  }
  return std::move(graph_);
}

const Operand* Builder::Find(std::string_view role) const {
  for (const auto& [name, operand] : statement_.operands) {
    if (name == role) return &operand;
  }
  return nullptr;
}

absl::StatusOr<int64_t> Builder::Choice(std::string_view name) const {
  if (!settings().Has(name)) return InvalidArgument("its ", name, " is missing");
  return settings().Whole(name);
}

absl::StatusOr<double> Builder::Finite(std::string_view name, double by_default,
                                       double least) const {
  const double value = settings().Real(name, by_default);
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    return InvalidArgument(name, " is ", value, ", and must be finite");
  }
  if (value < least) return InvalidArgument(name, " is ", value, ", and must be at least ", least);
  return value;
}

absl::StatusOr<View> Builder::Read(std::string_view role) { return ReadOperand(Find(role), role); }

absl::StatusOr<std::vector<View>> Builder::ReadAll(std::string_view role) {
  std::vector<View> values;
  for (const auto& [name, operand] : statement_.operands) {
    if (name != role) continue;
    BALLAST_ASSIGN_OR_RETURN(values.emplace_back(), ReadOperand(&operand, Cat("one of ", role)));
  }
  return values;
}

absl::StatusOr<View> Builder::ReadOperand(const Operand* operand, std::string_view role) {
  if (const auto* weight = std::get_if<WeightName>(operand)) {
    const View& view = weights_[program_.WeightIndex(weight->name)];
    if (IsValueType(view.dtype)) return view;
    return Decode(view);
  }
  const auto* named = std::get_if<ValueName>(operand);
  if (named == nullptr) {
    return InvalidArgument(role, operand == nullptr ? " is missing" : " must be a tensor");
  }
  const auto found = values_.find(named->name);
  if (found == values_.end()) {
    return InvalidArgument(role, " is ", Quote(named->name),
                           ", which is neither an input nor an earlier result");
  }
  return found->second;
}

absl::StatusOr<View> Builder::Decode(const View& weight) {
  BALLAST_RETURN_IF_ERROR(CheckComputable(weight));
  BALLAST_ASSIGN_OR_RETURN(const View rows, Range(DType::kI64, weight.rows().count));
  BALLAST_ASSIGN_OR_RETURN(View decoded, NewValue(DType::kF32, weight.shape));
  Add("gather", {weight, rows}, {decoded});
  return decoded;
}

absl::StatusOr<View> Builder::ReadFloats(std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(View value, Read(role));
  if (IsFloat(value.dtype)) return value;
  return InvalidArgument(role, " is ", value.ToString(), ", and must be f32, f16 or bf16");
}

absl::StatusOr<View> Builder::ReadIndices(std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(View value, Read(role));
  if (IsIndex(value.dtype)) return value;
  return InvalidArgument(role, " is ", value.ToString(), ", and must be i32 or i64");
}

absl::StatusOr<View> Builder::ReadRows(std::string_view role) {
  BALLAST_ASSIGN_OR_RETURN(const View value, ReadFloats(role));
  if (value.shape.empty())
    return InvalidArgument(role, " is ", value.ToString(), ", and needs an axis");
  BALLAST_RETURN_IF_ERROR(FixedAxis(value, -1).status());
  return Dense(value);
}

absl::StatusOr<View> Builder::ReadOptionalVector(std::string_view role, int64_t length) {
  if (Find(role) == nullptr) return View{};
  BALLAST_ASSIGN_OR_RETURN(const View value, ReadFloats(role));
  if (value.shape == Dims{{length}}) return Dense(value);
  return InvalidArgument(role, " is ", value.ToString(), ", and must have shape [", length, "]");
}

absl::StatusOr<View> Builder::ReadMatrix(std::string_view role) {
  const auto* name = std::get_if<WeightName>(Find(role));
  if (name == nullptr) return InvalidArgument("the name of its ", role, " is empty");
  View weight = weights_[program_.WeightIndex(name->name)];
  BALLAST_RETURN_IF_ERROR(CheckComputable(weight));
  return weight.rank() > 0 ? weight : weight.Expanded({{1}});
}

absl::StatusOr<std::vector<View>> Builder::ReadMatrices(std::string_view role) {
  std::vector<View> weights;
  for (const auto& [name, operand] : statement_.operands) {
    if (name != role) continue;
    const auto* weight = std::get_if<WeightName>(&operand);
    if (weight == nullptr) return InvalidArgument("each of its ", role, " must name a weight");
    weights.push_back(weights_[program_.WeightIndex(weight->name)]);
    BALLAST_RETURN_IF_ERROR(CheckComputable(weights.back()));
  }
  if (weights.empty()) return InvalidArgument("its ", role, " are missing");
  return weights;
}

absl::Status Builder::CheckComputable(const View& weight) const {
  if (IsWeightFormat(weight.dtype)) return absl::OkStatus();
  return InvalidArgument("weight ", QuotedWeight(weight), " is ", weight.ToString(),
                         ", which can be held and read back, but not computed with here");
}

std::string Builder::QuotedWeight(const View& weight) const {
  return Quote(program_.weights()[graph_.buffers[weight.buffer].weight]);
}

absl::Status Builder::NeedFixedAxes(std::string_view why) {
  needs_fixed_axes_ = true;
  return InvalidArgument(why);
}

absl::StatusOr<int> Builder::FixedAxis(const View& x, int64_t axis) {
  BALLAST_ASSIGN_OR_RETURN(const int index, AxisOf(x, axis));
  if (!x.shape[index].open()) return index;
  return NeedFixedAxes(Cat("it works along axis ", index, " of ", x.ToString()));
}

absl::Status Builder::NeedOpenAxisFirst(const View& x) {
  if (x.open_axis().value_or(0) == 0) return absl::OkStatus();
  return NeedFixedAxes(Cat("the open axis of ", x.ToString(), " is not its first"));
}

// An open axis counts as one, so that the rest is known not to overflow.
absl::Status Builder::CheckShape(DType dtype, const Dims& shape) {
  if (std::ranges::count_if(shape, &Dim::open) > 1) {
    return NeedFixedAxes(Cat("its result, ", ToString(shape), ", has two open axes"));
  }
  Shape counts;
  for (const Dim& dim : shape) counts.push_back(dim.count);
  return TensorType::Make(dtype, std::move(counts)).status();
}

absl::StatusOr<View> Builder::NewValue(DType dtype, Dims shape) {
  BALLAST_RETURN_IF_ERROR(CheckShape(dtype, shape));
  return graph_.AddBuffer(Buffer::Kind::kTemporary, dtype, std::move(shape));
}

absl::StatusOr<View> Builder::NewFloats(DType by_default, Dims shape) {
  const DType dtype = output_dtype().value_or(by_default);
  if (IsFloat(dtype)) return NewValue(dtype, std::move(shape));
  return InvalidArgument("the output dtype is ", Info(dtype).name,
                         ", and must be f32, f16 or bf16");
}

View Builder::Literal(const TensorType& type, std::string bytes) {
  View view = graph_.AddBuffer(Buffer::Kind::kConstant, type.dtype(), Fixed(type.shape()));
  graph_.buffers.back().literal = std::move(bytes);
  return view;
}

View Builder::UnfilledLiteral(DType dtype, int64_t count) {
  return graph_.AddBuffer(Buffer::Kind::kConstant, dtype, {{count}});
}

View Builder::Positions() {
  if (!positions_.present()) {
    positions_ = graph_.AddBuffer(Buffer::Kind::kPositions, DType::kI32, {tokens_});
  }
  return positions_;
}

absl::StatusOr<View> Builder::Range(DType dtype, int64_t count) {
  BALLAST_ASSIGN_OR_RETURN(View range, NewValue(dtype, {{count}}));
  const kernels::Instruction index = {
      .function = kernels::Function::kIndex, .integer = true, .dtype = dtype};
  Add("elementwise", {}, {range}, MapCode({index}));
  return range;
}

View Builder::Dense(const View& x) { return DenseAs(x.dtype, x); }

View Builder::DenseAs(DType dtype, const View& x) {
  if (x.dtype == dtype && x.IsDense()) return x;
  View copy = graph_.AddBuffer(Buffer::Kind::kTemporary, dtype, x.shape);
  Copy(x, copy);
  return copy;
}

View Builder::Spread(const View& x) {
  const int axis = x.open_axis().value_or(0);
  Dims shape = x.shape;
  shape[axis] = tokens_;
  View spread = graph_.AddBuffer(Buffer::Kind::kTemporary, x.dtype, std::move(shape));
  Add("spread", {x}, {spread});
  return spread;
}

void Builder::Add(std::string_view op, std::vector<View> inputs, std::vector<View> outputs,
                  Attributes attributes) {
  graph_.nodes.push_back(
      {FindOp(op), std::move(inputs), std::move(outputs), std::move(attributes), index_});
}

void Builder::Copy(const View& source, const View& target) {
  graph_.nodes.emplace_back(CopyNode(source, target)).origin = index_;
}

absl::Status Builder::AddCache(const std::string& name, const CacheLayout::Layer& layer) {
  if (graph_.cache.layers.emplace(name, layer).second) return absl::OkStatus();
  return InvalidArgument("an earlier op already appends to cache ", Quote(name));
}

absl::Status Builder::Yield(const std::vector<View>& results) {
  const std::vector<std::string>& names = statement_.outputs;
  if (names.size() != results.size()) {
    return InvalidArgument("it has ", results.size(), " result(s), and ", names.size(),
                           " output name(s)");
  }
  if (const DType dtype = output_dtype().value_or(results[0].dtype); dtype != results[0].dtype) {
    return InvalidArgument("its result is ", results[0].ToString(), ", and cannot be ",
                           Info(dtype).name, ": add a cast");
  }
  for (size_t i = 0; i < names.size(); ++i) {
    BALLAST_RETURN_IF_ERROR(CheckShape(results[i].dtype, results[i].shape));
    BALLAST_RETURN_IF_ERROR(Name(names[i], results[i]));
  }
  return absl::OkStatus();
}

absl::Status Builder::Name(const std::string& name, const View& value) {
  if (name.empty()) return InvalidArgument("a value's name is empty");
  if (values_.emplace(name, value).second) return absl::OkStatus();
  return InvalidArgument("the name ", Quote(name), " is already taken");
}

}  // namespace ballast
