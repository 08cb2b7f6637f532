#include "server/wire/program.h"

#include <openssl/sha.h>

#include <array>
#include <tuple>

#include "absl/strings/escaping.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/unknown_field_set.h"
#include "server/wire/common.h"

namespace ballast::wire {
namespace {

constexpr size_t kMaxRememberedBytes = 2048;

template <class T>
std::optional<T> Optional(bool present, T value) {
  return present ? std::optional(value) : std::nullopt;
}

// A setting from a later version of the API would change the result, so it must not be ignored.
absl::Status CheckAllKnown(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return InvalidArgument("field ", unknown.field(0).number(), " of ",
                           std::string(message.GetTypeName()), " is unknown to this server");
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    BALLAST_RETURN_IF_ERROR(CheckAllKnown(reflection.GetMessage(message, field)));
  }
  return absl::OkStatus();
}

// Converts one op. It remembers the first fault, so that each kind reads as a list of fields.
class OpConverter {
 public:
  absl::StatusOr<Op> Convert(const v1::Op& proto) && {
    Op op{.kind = KindOf(proto)};
    status_.Update(CheckAllKnown(proto));
    status_.Update(CheckCount("outputs", proto.outputs_size(), kMaxTensors));
    for (const std::string& name : proto.outputs()) {
      op.outputs.push_back(Name("an output's name", name));
    }
    if (proto.output_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
      op.output_dtype = Type(proto.output_dtype());
    }
    if (!status_.ok()) return status_;
    return op;
  }

 private:
  ops::Any KindOf(const v1::Op& op) {
    switch (op.kind_case()) {
      case v1::Op::kLinear:
        return Kind(op.linear());
      case v1::Op::kAttention:
        return Kind(op.attention());
      case v1::Op::kElementwise:
        return Kind(op.elementwise());
      case v1::Op::kNormalize:
        return Kind(op.normalize());
      case v1::Op::kSoftmax:
        return Kind(op.softmax());
      case v1::Op::kRope:
        return Kind(op.rope());
      case v1::Op::kGather:
        return ops::Gather{WeightOf(op.gather()), Read(op.gather().indices())};
      case v1::Op::kReshape:
        return ops::Reshape{Read(op.reshape().x()), Dimensions(op.reshape())};
      case v1::Op::kSlice:
        return Kind(op.slice());
      case v1::Op::kConcat:
        return Kind(op.concat());
      case v1::Op::kPool:
        return Kind(op.pool());
      case v1::Op::kArgmax:
        return ops::Argmax{Read(op.argmax().x())};
      case v1::Op::kTopK:
        return ops::TopK{Read(op.top_k().x()), op.top_k().k()};
      case v1::Op::kPositions:
        return ops::Positions{};
      default:
        break;
    }
    status_.Update(InvalidArgument("its kind is missing, or unknown to this server"));
    return {};
  }

  ops::Linear Kind(const v1::LinearOp& op) {
    return {.x = Read(op.x()),
            .weight = WeightOf(op),
            .bias = Read(op.bias()),
            .index = Optional(op.has_index(), op.index())};
  }

  ops::Attention Kind(const v1::AttentionOp& op) {
    ops::Attention attention{.q = Read(op.q()),
                             .k = Read(op.k()),
                             .v = Read(op.v()),
                             .mask = Read(op.mask()),
                             .scale = Optional(op.has_scale(), op.scale()),
                             .causal = op.causal(),
                             .window = op.window(),
                             .soft_cap = op.soft_cap(),
                             .key_lengths = ToVector(op.key_lengths())};
    if (op.has_cache()) {
      attention.cache = {.name = Name("the cache's name", op.cache().name())};
      if (op.cache().dtype() != v1::DATA_TYPE_UNSPECIFIED) {
        attention.cache->dtype = Type(op.cache().dtype());
      }
    }
    return attention;
  }

  ops::Elementwise Kind(const v1::ElementwiseOp& op) {
    const int function = Known("function", op.function(), v1::ElementwiseFunction_IsValid);
    return {static_cast<kernels::Function>(function), Read(op.a()), Read(op.b())};
  }

  ops::Normalize Kind(const v1::NormalizeOp& op) {
    using enum ops::Normalize::Kind;
    constexpr std::array kKinds = {kRms, kLayer, kL2, kBatch};
    static_assert(kKinds.size() == v1::Normalization_MAX);
    return {.kind = kKinds[Known("normalization", op.kind(), v1::Normalization_IsValid) - 1],
            .x = Read(op.x()),
            .epsilon = op.epsilon(),
            .weight = Read(op.weight()),
            .bias = Read(op.bias()),
            .mean = Read(op.mean()),
            .variance = Read(op.variance())};
  }

  ops::Softmax Kind(const v1::SoftmaxOp& op) {
    ops::Softmax softmax{.x = Read(op.x())};
    if (op.has_scale()) softmax.scale = op.scale();
    return softmax;
  }

  ops::Rope Kind(const v1::RopeOp& op) {
    ops::Rope rope{.x = Read(op.x()),
                   .positions = Read(op.positions()),
                   .factors = Read(op.factors()),
                   .rotary_size = Optional(op.has_rotary_size(), op.rotary_size()),
                   .split_halves = op.split_halves()};
    if (op.has_base()) rope.base = op.base();
    if (op.has_frequency_scale()) rope.frequency_scale = op.frequency_scale();
    return rope;
  }

  ops::Slice Kind(const v1::SliceOp& op) {
    return {Read(op.x()), op.axis(), op.start(), Optional(op.has_stop(), op.stop())};
  }

  ops::Concat Kind(const v1::ConcatOp& op) {
    ops::Concat concat{.axis = op.axis()};
    status_.Update(CheckCount("parts", op.parts_size(), kMaxTensors));
    if (!status_.ok()) return concat;
    for (const v1::Operand& part : op.parts()) concat.parts.push_back(Read(part));
    return concat;
  }

  ops::Pool Kind(const v1::PoolOp& op) {
    using enum kernels::Pooling;
    constexpr std::array kKinds = {kFirst, kLast, kMean};
    static_assert(kKinds.size() == v1::Pooling_MAX);
    return {kKinds[Known("pooling", op.kind(), v1::Pooling_IsValid) - 1], Read(op.x())};
  }

  Operand Read(const v1::Operand& operand) {
    switch (operand.source_case()) {
      case v1::Operand::kValue:
        return ValueName{Name("a value's name", operand.value())};
      case v1::Operand::kWeight:
        return WeightName{WeightOf(operand)};
      case v1::Operand::kScalar:
        return operand.scalar();
      case v1::Operand::kInteger:
        return static_cast<double>(operand.integer());
      case v1::Operand::kSent:
      case v1::Operand::kKept:
        status_.Update(InvalidArgument(
            "a program's operand cannot be `sent` or `kept`: declare an input and bind it"));
        break;
      case v1::Operand::SOURCE_NOT_SET:
        break;
    }
    return {};
  }

  template <class Message>
  std::string WeightOf(const Message& message) {
    return Name("a weight's name", message.weight());
  }

  std::string Name(std::string_view what, const std::string& name) {
    status_.Update(CheckName(what, name));
    return status_.ok() ? name : "";
  }

  Shape Dimensions(const v1::ReshapeOp& op) {
    status_.Update(CheckCount("dimensions", op.shape_size(), kernels::kMaxRank));
    return ToVector(op.shape());
  }

  DType Type(v1::DataType dtype) {
    const absl::StatusOr<DType> known = ToDType(dtype);
    status_.Update(known.status());
    return known.value_or(DType::kF32);
  }

  // An enum's value, or 1 after a fault.
  int Known(std::string_view what, int value, bool (*is_valid)(int)) {
    if (value != 0 && is_valid(value)) return value;
    status_.Update(value == 0 ? InvalidArgument("its ", what, " is missing")
                              : InvalidArgument(what, " ", value, " is unknown to this server"));
    return 1;
  }

  absl::Status status_;
};

absl::StatusOr<NamedValueType> ToInput(const v1::NamedTensorType& input) {
  BALLAST_RETURN_IF_ERROR(CheckName("its name", input.name()));
  BALLAST_RETURN_IF_ERROR(CheckCount("dimensions", input.type().shape_size(), kernels::kMaxRank));
  BALLAST_ASSIGN_OR_RETURN(const DType dtype, ToDType(input.type().dtype()));
  return NamedValueType{input.name(), {dtype, ToVector(input.type().shape())}};
}

std::string Serialize(const v1::Program& program) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream output(&bytes);
    google::protobuf::io::CodedOutputStream coded(&output);
    coded.SetSerializationDeterministic(true);
    // It fails only at 2 GiB, which no message that arrived can reach.
    std::ignore = program.SerializeToCodedStream(&coded);
  }
  return bytes;
}

std::string IdOf(const std::string& bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

absl::StatusOr<std::shared_ptr<const Program>> Convert(const v1::Program& program, std::string id) {
  std::vector<NamedValueType> inputs;
  for (const v1::NamedTensorType& proto : program.inputs()) {
    absl::StatusOr<NamedValueType> input = ToInput(proto);
    if (!input.ok()) return InContext(Cat("input ", inputs.size()), input.status());
    inputs.push_back(*std::move(input));
  }
  std::vector<Op> ops;
  ops.reserve(program.ops_size());
  for (const v1::Op& proto : program.ops()) {
    absl::StatusOr<Op> op = OpConverter().Convert(proto);
    if (!op.ok()) return InContext(Cat("op ", ops.size()), op.status());
    ops.push_back(*std::move(op));
  }
  for (const std::string& name : program.outputs()) {
    BALLAST_RETURN_IF_ERROR(CheckName("the name of a program's output", name));
  }
  return std::make_shared<const Program>(std::move(id), std::move(inputs), std::move(ops),
                                         ToVector(program.outputs()));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Program>> ToProgram(const v1::Program& program,
                                                         const server::Limits& limits) {
  BALLAST_RETURN_IF_ERROR(CheckCount("inputs", program.inputs_size(), kMaxTensors));
  BALLAST_RETURN_IF_ERROR(CheckCount("outputs", program.outputs_size(), kMaxTensors));
  BALLAST_RETURN_IF_ERROR(
      CheckCount("ops (see --max_program_ops)", program.ops_size(), limits.max_program_ops));

  // A stream has a thread of its own and tends to repeat its op, and hashing and converting that
  // again would be a fifth of the server's work on a small request.
  thread_local std::string last_bytes;
  thread_local std::shared_ptr<const Program> last_program;
  std::string bytes = Serialize(program);
  if (last_program && bytes == last_bytes) return last_program;
  BALLAST_ASSIGN_OR_RETURN(auto converted, Convert(program, IdOf(bytes)));
  if (bytes.size() <= kMaxRememberedBytes) {
    last_bytes = std::move(bytes);
    last_program = converted;
  }
  return converted;
}

}  // namespace ballast::wire
