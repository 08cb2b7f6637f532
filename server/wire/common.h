// Between the API's small messages and the engine's types.
//
// wire/ owns the checks of wire form: enums, operand kinds, the lengths of names and of lists. What
// passes them may still be nonsense, which is for the engine to say. Nothing here sees gRPC.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ballast/v1/error.pb.h"
#include "ballast/v1/tensor.pb.h"
#include "engine/base/caller.h"
#include "engine/base/tensor.h"
#include "engine/graph/program.h"
#include "google/protobuf/duration.pb.h"

namespace ballast::wire {

// These keep every reply's header far below the 4 MiB that a stock client accepts.
inline constexpr int kMaxNameBytes = 1024;
inline constexpr int kMaxTensors = 1024;  // Inputs, outputs, or operands of one op.

// `what` is for the message, such as "a value's name".
absl::Status CheckName(std::string_view what, std::string_view name);
absl::Status CheckOptionalName(std::string_view what, std::string_view name);
absl::Status CheckCount(std::string_view what, int64_t count, int64_t most);

absl::StatusOr<DType> ToDType(v1::DataType dtype);
absl::StatusOr<TensorType> ToTensorType(const v1::TensorType& type);
absl::StatusOr<Seconds> ToSeconds(std::string_view what, const google::protobuf::Duration& time);

template <class Repeated>
std::vector<typename Repeated::value_type> ToVector(const Repeated& field) {
  return {field.begin(), field.end()};
}

v1::DataType ToProto(DType dtype);
v1::TensorType ToProto(DType dtype, const Shape& shape);
v1::TensorType ToProto(const TensorType& type);
v1::NamedTensorType ToProto(const NamedTensorType& tensor);
v1::NamedTensorType ToProto(const NamedValueType& value);
google::protobuf::Duration ToProto(Seconds time);

// Always valid UTF-8, and small enough for gRPC's trailers.
v1::Error ToProto(const absl::Status& status);

}  // namespace ballast::wire
