#include "server/wire/common.h"

#include <cmath>

#include "absl/strings/escaping.h"
#include "engine/base/text.h"

namespace ballast::wire {
namespace {

// Trailers may take 8 KB. They hold the message twice, and one copy can triple as it is escaped.
constexpr size_t kMaxErrorMessageBytes = 1200;
constexpr int32_t kNanosPerSecond = 1'000'000'000;

// A string field that is not UTF-8 would make the whole reply unreadable.
std::string FitText(std::string text, size_t max_bytes) {
  if (!IsUtf8(text)) text = absl::CHexEscape(text);
  if (text.size() <= max_bytes) return text;
  constexpr std::string_view kEllipsis = "...";
  return Cat(Shortened(text, max_bytes - kEllipsis.size()), kEllipsis);
}

v1::NamedTensorType NamedProto(const std::string& name, v1::TensorType type) {
  v1::NamedTensorType proto;
  proto.set_name(name);
  *proto.mutable_type() = std::move(type);
  return proto;
}

}  // namespace

absl::Status CheckName(std::string_view what, std::string_view name) {
  return name.empty() ? InvalidArgument(what, " is missing") : CheckOptionalName(what, name);
}

absl::Status CheckOptionalName(std::string_view what, std::string_view name) {
  if (name.size() <= kMaxNameBytes) return absl::OkStatus();
  return InvalidArgument(what, " has ", name.size(), " bytes, and the most is ", kMaxNameBytes);
}

absl::Status CheckCount(std::string_view what, int64_t count, int64_t most) {
  if (count <= most) return absl::OkStatus();
  return InvalidArgument("there are ", count, " ", what, ", and the most is ", most);
}

absl::StatusOr<DType> ToDType(v1::DataType dtype) {
  if (const std::optional<DType> known = DTypeFromNumber(dtype)) return *known;
  if (dtype == v1::DATA_TYPE_UNSPECIFIED) return InvalidArgument("a tensor's dtype is missing");
  return InvalidArgument("dtype ", static_cast<int>(dtype), " is unknown to this server");
}

absl::StatusOr<TensorType> ToTensorType(const v1::TensorType& type) {
  BALLAST_ASSIGN_OR_RETURN(const DType dtype, ToDType(type.dtype()));
  return TensorType::Make(dtype, ToVector(type.shape()));
}

absl::StatusOr<Seconds> ToSeconds(std::string_view what, const google::protobuf::Duration& time) {
  if (time.seconds() < 0 || time.nanos() < 0 || time.nanos() >= kNanosPerSecond) {
    return InvalidArgument(what, " of ", time.seconds(), " s and ", time.nanos(),
                           " ns is negative or malformed");
  }
  return Seconds(time.seconds()) + std::chrono::nanoseconds(time.nanos());
}

v1::DataType ToProto(DType dtype) { return static_cast<v1::DataType>(dtype); }

v1::TensorType ToProto(DType dtype, const Shape& shape) {
  v1::TensorType proto;
  proto.set_dtype(ToProto(dtype));
  proto.mutable_shape()->Add(shape.begin(), shape.end());
  return proto;
}

v1::TensorType ToProto(const TensorType& type) { return ToProto(type.dtype(), type.shape()); }

v1::NamedTensorType ToProto(const NamedTensorType& tensor) {
  return NamedProto(tensor.name, ToProto(tensor.type));
}

v1::NamedTensorType ToProto(const NamedValueType& value) {
  return NamedProto(value.name, ToProto(value.type.dtype, value.type.shape));
}

google::protobuf::Duration ToProto(Seconds time) {
  const int64_t nanos = std::llround(time.count() * kNanosPerSecond);
  google::protobuf::Duration proto;
  proto.set_seconds(nanos / kNanosPerSecond);
  proto.set_nanos(static_cast<int32_t>(nanos % kNanosPerSecond));
  return proto;
}

v1::Error ToProto(const absl::Status& status) {
  v1::Error error;
  error.set_code(static_cast<int32_t>(status.code()));
  error.set_message(FitText(std::string(status.message()), kMaxErrorMessageBytes));
  error.set_reason(static_cast<v1::ErrorReason>(ReasonOf(status)));
  error.set_subject(FitText(SubjectOf(status), kMaxNameBytes));
  return error;
}

}  // namespace ballast::wire
