#include "server/wire/program.h"

#include <openssl/sha.h>

#include <array>
#include <tuple>

#include "absl/strings/escaping.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/reflection.h"
#include "google/protobuf/unknown_field_set.h"
#include "server/wire/common.h"

namespace ballast::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMaxRememberedBytes = 2048;

// A setting from a later version of the API would change the result, so it must not be ignored.
absl::Status CheckAllKnown(const Message& message) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  if (unknown.empty()) return absl::OkStatus();
  return InvalidArgument("field ", unknown.field(0).number(), " of ",
                         std::string(message.GetTypeName()), " is unknown to this server");
}

absl::StatusOr<std::optional<Operand>> ToOperand(const v1::Operand& operand) {
  BALLAST_RETURN_IF_ERROR(CheckAllKnown(operand));
  switch (operand.source_case()) {
    case v1::Operand::kValue:
      BALLAST_RETURN_IF_ERROR(CheckName("a value's name", operand.value()));
      return Operand(ValueName{operand.value()});
    case v1::Operand::kWeight:
      BALLAST_RETURN_IF_ERROR(CheckName("a weight's name", operand.weight()));
      return Operand(WeightName{operand.weight()});
    case v1::Operand::kScalar:
      return Operand(operand.scalar());
    case v1::Operand::kInteger:
      return Operand(operand.integer());
    case v1::Operand::kSent:
    case v1::Operand::kKept:
      return InvalidArgument(
          "a program's operand cannot be `sent` or `kept`: declare an input and bind it");
    case v1::Operand::SOURCE_NOT_SET:
      break;
  }
  return std::nullopt;
}

absl::Status AddFields(const Message& message, const std::string& prefix, Statement& statement);

absl::Status AddOperand(const Message& message, const std::string& role, Statement& statement) {
  BALLAST_ASSIGN_OR_RETURN(std::optional<Operand> operand,
                           ToOperand(static_cast<const v1::Operand&>(message)));
  if (operand) statement.operands.emplace_back(role, *std::move(operand));
  return absl::OkStatus();
}

absl::Status AddList(const Message& message, const FieldDescriptor& field, const std::string& name,
                     Statement& statement) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    statement.attributes.Set(name,
                             ToVector(reflection.GetRepeatedFieldRef<int64_t>(message, &field)));
    return absl::OkStatus();
  }
  const int count = reflection.FieldSize(message, &field);
  BALLAST_RETURN_IF_ERROR(CheckCount(name, count, kMaxTensors));
  for (int i = 0; i < count; ++i) {
    BALLAST_RETURN_IF_ERROR(
        AddOperand(reflection.GetRepeatedMessage(message, &field, i), name, statement));
  }
  if (std::ssize(statement.operands) == count) return absl::OkStatus();
  return InvalidArgument("one of its ", name, " is missing");
}

absl::Status AddField(const Message& message, const FieldDescriptor& field, const std::string& name,
                      Statement& statement) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  Attributes& attributes = statement.attributes;
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT64:
      attributes.Set(name, reflection.GetInt64(message, &field));
      break;
    case FieldDescriptor::CPPTYPE_BOOL:
      attributes.Set(name, int64_t{reflection.GetBool(message, &field)});
      break;
    case FieldDescriptor::CPPTYPE_DOUBLE:
      attributes.Set(name, reflection.GetDouble(message, &field));
      break;
    case FieldDescriptor::CPPTYPE_ENUM: {
      const int value = reflection.GetEnumValue(message, &field);
      if (field.enum_type()->FindValueByNumber(value) == nullptr) {
        return InvalidArgument(name, " ", value, " is unknown to this server");
      }
      attributes.Set(name, int64_t{value});
      break;
    }
    case FieldDescriptor::CPPTYPE_STRING: {
      std::string text = reflection.GetString(message, &field);
      if (field.type() == FieldDescriptor::TYPE_STRING) {
        BALLAST_RETURN_IF_ERROR(CheckName(Cat("its ", name), text));
      }
      if (name == "weight") {
        statement.operands.emplace_back(name, WeightName{std::move(text)});
      } else {
        attributes.Set(name, std::move(text));
      }
      break;
    }
    case FieldDescriptor::CPPTYPE_MESSAGE: {
      const Message& inner = reflection.GetMessage(message, &field);
      if (inner.GetDescriptor() == v1::Operand::descriptor())
        return AddOperand(inner, name, statement);
      attributes.Set(name, int64_t{1});
      return AddFields(inner, name + ".", statement);
    }
    default:
      return absl::InternalError(Cat("no op may have a field of the type of ", name));
  }
  return absl::OkStatus();
}

// Every op's message is read in this one way, so a new op needs nothing here.
absl::Status AddFields(const Message& message, const std::string& prefix, Statement& statement) {
  BALLAST_RETURN_IF_ERROR(CheckAllKnown(message));
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const std::string name = prefix + std::string(field->name());
    BALLAST_RETURN_IF_ERROR(field->is_repeated() ? AddList(message, *field, name, statement)
                                                 : AddField(message, *field, name, statement));
  }
  return absl::OkStatus();
}

absl::StatusOr<Statement> ToStatement(const v1::Op& op) {
  const FieldDescriptor* kind = v1::Op::descriptor()->FindFieldByNumber(op.kind_case());
  if (kind == nullptr) return InvalidArgument("its kind is missing, or unknown to this server");
  BALLAST_RETURN_IF_ERROR(CheckAllKnown(op));
  Statement statement = {.op = std::string(kind->name())};
  BALLAST_RETURN_IF_ERROR(AddFields(v1::Op::GetReflection()->GetMessage(op, kind), "", statement));
  BALLAST_RETURN_IF_ERROR(CheckCount("outputs", op.outputs_size(), kMaxTensors));
  for (const std::string& name : op.outputs()) {
    BALLAST_RETURN_IF_ERROR(CheckName("an output's name", name));
    statement.outputs.push_back(name);
  }
  if (op.output_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    BALLAST_ASSIGN_OR_RETURN(statement.output_dtype, ToDType(op.output_dtype()));
  }
  return statement;
}

absl::StatusOr<NamedValueType> ToInput(const v1::NamedTensorType& input) {
  BALLAST_RETURN_IF_ERROR(CheckName("its name", input.name()));
  BALLAST_RETURN_IF_ERROR(CheckCount("dimensions", input.type().shape_size(), kernels::kMaxRank));
  BALLAST_ASSIGN_OR_RETURN(const DType dtype, ToDType(input.type().dtype()));
  return NamedValueType{input.name(), {dtype, ToVector(input.type().shape())}};
}

absl::StatusOr<SizeRule> ToSizeRule(const v1::Size& size) {
  if (size.has_axis()) {
    const v1::Size::Axis& axis = size.axis();
    BALLAST_RETURN_IF_ERROR(CheckName("its name", axis.name()));
    SizeRule rule = {.name = axis.name(), .example = axis.example(), .least = axis.least()};
    if (axis.has_most()) rule.most = axis.most();
    return rule;
  }
  const v1::Size::Arithmetic& arithmetic = size.arithmetic();
  if (!size.has_arithmetic() || !v1::ElementwiseFunction_IsValid(arithmetic.function())) {
    return InvalidArgument("its kind is missing, or unknown to this server");
  }
  return SizeRule{.function = static_cast<kernels::Function>(arithmetic.function()),
                  .a = arithmetic.a(),
                  .b = arithmetic.b()};
}

// `what` names an item in an error.
template <class Items, class Convert, class Result>
absl::Status ConvertEach(std::string_view what, const Items& items, Convert convert,
                         std::vector<Result>& results) {
  results.reserve(items.size());
  for (const auto& item : items) {
    absl::StatusOr<Result> result = convert(item);
    if (!result.ok()) return InContext(Cat(what, " ", results.size()), result.status());
    results.push_back(*std::move(result));
  }
  return absl::OkStatus();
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
  BALLAST_RETURN_IF_ERROR(CheckAllKnown(program));
  Program::Listing listing = {.outputs = ToVector(program.outputs()),
                              .max_length = program.max_length()};
  BALLAST_RETURN_IF_ERROR(ConvertEach("input", program.inputs(), ToInput, listing.inputs));
  BALLAST_RETURN_IF_ERROR(ConvertEach("op", program.ops(), ToStatement, listing.statements));
  BALLAST_RETURN_IF_ERROR(ConvertEach("size", program.sizes(), ToSizeRule, listing.sizes));
  for (const std::string& name : listing.outputs) {
    BALLAST_RETURN_IF_ERROR(CheckName("the name of a program's output", name));
  }
  for (const auto& [name, version] : program.weight_versions())
    listing.weight_versions[name] = version;
  return std::make_shared<const Program>(std::move(id), std::move(listing));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Program>> ToProgram(const v1::Program& program,
                                                         const server::Limits& limits) {
  BALLAST_RETURN_IF_ERROR(CheckCount("inputs", program.inputs_size(), kMaxTensors));
  BALLAST_RETURN_IF_ERROR(CheckCount("outputs", program.outputs_size(), kMaxTensors));
  BALLAST_RETURN_IF_ERROR(CheckCount("sizes", program.sizes_size(), kMaxSizes));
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
