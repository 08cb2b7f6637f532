// The Open Inference Protocol, as a thin layer over the same requests that ComputeService makes.
#include <algorithm>
#include <array>
#include <climits>

#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/wire_format_lite.h"
#include "inference/inference.pb.h"
#include "server/services/services.h"
#include "server/version.h"
#include "server/wire/common.h"
#include "server/wire/request.h"

namespace ballast::server {
namespace {

using InputTensor = inference::ModelInferRequest::InferInputTensor;

constexpr const char* kPlatform = "ballast";
constexpr const char* kOnlyVersion = "1";
// Any number of rows is taken, but a config has no way to say so.
constexpr int kWeightBatchSize = 1 << 20;

struct Datatype {
  DType dtype;
  const char* name;
  inference::DataType in_config;
};

constexpr auto kDatatypes = std::to_array<Datatype>({
    {DType::kF32, "FP32", inference::TYPE_FP32},
    {DType::kF16, "FP16", inference::TYPE_FP16},
    {DType::kBF16, "BF16", inference::TYPE_BF16},
    {DType::kI32, "INT32", inference::TYPE_INT32},
    {DType::kI64, "INT64", inference::TYPE_INT64},
    {DType::kBool, "BOOL", inference::TYPE_BOOL},
});

// Every value of a checked program has one.
const Datatype& DatatypeOf(DType dtype) {
  return *std::ranges::find(kDatatypes, dtype, &Datatype::dtype);
}

// The protocol has one way to say that a dimension varies.
template <class Dimensions>
void AddDimensions(std::span<const int64_t> shape, Dimensions& dimensions) {
  for (const int64_t size : shape) dimensions.Add(std::max<int64_t>(size, -1));
}

template <class Tensor>
void Describe(const std::string& name, DType dtype, const Shape& shape, Tensor& tensor) {
  tensor.set_name(name);
  tensor.set_datatype(DatatypeOf(dtype).name);
  AddDimensions(shape, *tensor.mutable_shape());
}

absl::Status CheckVersion(const std::string& version) {
  if (version.empty() || version == kOnlyVersion) return absl::OkStatus();
  return absl::NotFoundError(Cat("a model has only version 1, not ", Quote(version)));
}

template <class Request>
absl::StatusOr<Model> CheckedModel(const ModelRegistry& models, const Request& request,
                                   const Call& call) {
  BALLAST_RETURN_IF_ERROR(CheckVersion(request.version()));
  return models.Check(request.name(), call.caller().token);
}

absl::StatusOr<inference::ServerLiveResponse> ServerLive(
    const Lifecycle& lifecycle, const inference::ServerLiveRequest& /*request*/, Call& /*call*/) {
  inference::ServerLiveResponse response;
  response.set_live(lifecycle.live());
  return response;
}

absl::StatusOr<inference::ServerReadyResponse> ServerReady(
    const Lifecycle& lifecycle, const inference::ServerReadyRequest& /*request*/, Call& /*call*/) {
  inference::ServerReadyResponse response;
  response.set_ready(lifecycle.ready());
  return response;
}

absl::StatusOr<inference::ServerMetadataResponse> ServerMetadata(
    const inference::ServerMetadataRequest& /*request*/, Call& /*call*/) {
  inference::ServerMetadataResponse response;
  response.set_name(kPlatform);
  response.set_version(std::string(kVersion));
  response.add_extensions("model_configuration");
  return response;
}

absl::StatusOr<inference::ModelReadyResponse> ModelReady(
    ModelRegistry& models, const inference::ModelReadyRequest& request, Call& call) {
  inference::ModelReadyResponse response;
  response.set_ready(CheckedModel(models, request, call).ok());
  return response;
}

absl::StatusOr<inference::ModelMetadataResponse> ModelMetadata(
    ModelRegistry& models, const inference::ModelMetadataRequest& request, Call& call) {
  BALLAST_ASSIGN_OR_RETURN(const Model model, CheckedModel(models, request, call));
  inference::ModelMetadataResponse response;
  response.set_name(model.name);
  response.add_versions(kOnlyVersion);
  response.set_platform(kPlatform);
  for (const auto& [name, type] : model.inputs) {
    Describe(name, type.dtype, type.shape, *response.add_inputs());
  }
  for (const auto& [name, type] : model.outputs) {
    Describe(name, type.dtype, type.shape, *response.add_outputs());
  }
  return response;
}

absl::StatusOr<inference::ModelConfigResponse> ModelConfig(
    ModelRegistry& models, const inference::ModelConfigRequest& request, Call& call) {
  BALLAST_ASSIGN_OR_RETURN(const Model model, CheckedModel(models, request, call));
  // A weight's rows are a batch, which a config's dimensions leave out. A program's tokens are not.
  const bool batched = model.program == nullptr;
  const auto describe = [&](const NamedValueType& value, auto& tensor) {
    tensor.set_name(value.name);
    tensor.set_data_type(DatatypeOf(value.type.dtype).in_config);
    AddDimensions(std::span(value.type.shape).subspan(batched ? 1 : 0), *tensor.mutable_dims());
  };
  inference::ModelConfigResponse response;
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(model.name);
  config.set_platform(kPlatform);
  config.set_max_batch_size(batched ? kWeightBatchSize : 0);
  for (const NamedValueType& input : model.inputs) describe(input, *config.add_input());
  for (const NamedValueType& output : model.outputs) describe(output, *config.add_output());
  return response;
}

struct InferRequest {
  inference::ModelInferRequest proto;  // Without its raw contents, which stay where they arrived:
  std::vector<std::vector<framing::Bytes>> raw;
};

// All but the raw contents is held to --max_header_bytes before it is parsed.
absl::StatusOr<InferRequest> ReadInferRequest(Call& call) {
  namespace io = google::protobuf::io;
  using google::protobuf::internal::WireFormatLite;
  constexpr uint32_t kRawTag =
      WireFormatLite::MakeTag(inference::ModelInferRequest::kRawInputContentsFieldNumber,
                              WireFormatLite::WIRETYPE_LENGTH_DELIMITED);

  BALLAST_ASSIGN_OR_RETURN(const auto message, call.Receive(Wait::kWithinRequest));
  if (!message) return InvalidArgument("the call has no request");
  InferRequest request;
  std::string header;
  bool sound = true;
  {
    io::CodedInputStream input(message->bytes);
    io::StringOutputStream sink(&header);
    io::CodedOutputStream rest(&sink);
    while (const uint32_t tag = sound ? input.ReadTag() : 0) {
      sound = tag == kRawTag ? framing::ReadPieces(input, request.raw.emplace_back())
                             : WireFormatLite::SkipField(&input, tag, &rest);
      BALLAST_RETURN_IF_ERROR(call.CheckHeaderSize(rest.ByteCount()));
      BALLAST_RETURN_IF_ERROR(
          wire::CheckCount("raw inputs", std::ssize(request.raw), wire::kMaxTensors));
    }
    sound = sound && input.ConsumedEntireMessage();
  }
  if (sound && request.proto.ParseFromString(header)) return request;
  return InvalidArgument("the message is not a valid ModelInferRequest");
}

// Parameters ask for extensions, and to ignore these two would be to give a wrong answer.
template <class Tensor>
absl::Status CheckParameters(const Tensor& tensor) {
  for (const char* name : {"shared_memory_region", "classification"}) {
    if (tensor.parameters().count(name) != 0) {
      return absl::UnimplementedError(Cat("the parameter ", name, " is not supported"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorType> TypeOf(const InputTensor& input) {
  BALLAST_RETURN_IF_ERROR(CheckParameters(input));
  const auto* datatype = std::ranges::find(kDatatypes, input.datatype(), &Datatype::name);
  if (datatype != kDatatypes.end()) {
    return TensorType::Make(datatype->dtype, wire::ToVector(input.shape()));
  }
  return InvalidArgument("its datatype is ", Quote(input.datatype()),
                         ", not FP32, FP16, BF16, INT32, INT64 or BOOL");
}

absl::StatusOr<wire::Decoded> Decode(const Model& model, const inference::ModelInferRequest& proto,
                                     wire::DecodeContext context) {
  BALLAST_RETURN_IF_ERROR(wire::CheckCount("inputs", proto.inputs_size(), wire::kMaxTensors));
  Request request{.program = model.program, .caller = context.caller};
  for (const InputTensor& input : proto.inputs()) {
    absl::StatusOr<TensorType> type = TypeOf(input);
    if (!type.ok()) return InContext(Cat("input ", Quote(input.name())), type.status());
    request.inputs.push_back({input.name(), HostTensor{*std::move(type)}});
  }
  if (model.program) {
    request.caller.token = kNoToken;  // So that no private weight takes a shared one's place.
    return wire::Decoded{std::move(request)};
  }

  if (request.inputs.size() != 1 || request.inputs[0].name != model.inputs[0].name) {
    return InvalidArgument("model ", Quote(model.name), " takes one input, 'x'");
  }
  v1::LinearRequest::Header linear;
  linear.mutable_op()->set_weight(model.name);
  *linear.mutable_op()->mutable_x()->mutable_sent() =
      wire::ToProto(std::get<HostTensor>(request.inputs[0].source).type);
  return wire::Decode(linear, context);
}

// Empty for the 16-bit floats, which can only be raw.
framing::Bytes TypedContents(const inference::InferTensorContents& contents, DType dtype) {
  const auto bytes = [](const auto& values) {
    return std::as_bytes(std::span(values.data(), values.size()));
  };
  if (dtype == DType::kF32) return bytes(contents.fp32_contents());
  if (dtype == DType::kI32) return bytes(contents.int_contents());
  if (dtype == DType::kI64) return bytes(contents.int64_contents());
  return dtype == DType::kBool ? bytes(contents.bool_contents()) : framing::Bytes();
}

absl::Status Fill(const InferRequest& infer, const Request& request, framing::Scatter& inputs) {
  if (!infer.raw.empty() && infer.raw.size() != request.inputs.size()) {
    return InvalidArgument("there are ", request.inputs.size(), " inputs, but ", infer.raw.size(),
                           " raw contents");
  }
  for (int i = 0; i < infer.proto.inputs_size(); ++i) {
    const InputTensor& input = infer.proto.inputs(i);
    const TensorType& type = std::get<HostTensor>(request.inputs[i].source).type;
    const framing::Bytes typed = TypedContents(input.contents(), type.dtype());
    if (!infer.raw.empty() && !typed.empty()) {
      return InvalidArgument("input ", Quote(input.name()), " has both raw and typed contents");
    }
    const auto data = infer.raw.empty() ? std::span(&typed, 1) : std::span(infer.raw[i]);
    if (framing::SizeOf(data) != type.bytes()) {
      return InvalidArgument("input ", Quote(input.name()), " takes ", type.bytes(),
                             " bytes, but has ", framing::SizeOf(data));
    }
    inputs.Write(data);
  }
  return absl::OkStatus();
}

// Indices into the model's outputs.
absl::StatusOr<std::vector<size_t>> WantedOutputs(const Model& model,
                                                  const inference::ModelInferRequest& request) {
  BALLAST_RETURN_IF_ERROR(wire::CheckCount("outputs", request.outputs_size(), wire::kMaxTensors));
  std::vector<size_t> wanted;
  for (const auto& output : request.outputs()) {
    BALLAST_RETURN_IF_ERROR(CheckParameters(output));
    const auto found = std::ranges::find(model.outputs, output.name(), &NamedValueType::name);
    if (found == model.outputs.end()) {
      return InvalidArgument("model ", Quote(model.name), " has no output ", Quote(output.name()));
    }
    wanted.push_back(found - model.outputs.begin());
  }
  if (!wanted.empty()) return wanted;
  for (size_t i = 0; i < model.outputs.size(); ++i) wanted.push_back(i);
  return wanted;
}

absl::Status AddOutputs(const Reply& reply, std::span<const size_t> wanted,
                        const std::optional<Shape>& leading, const Limits& limits,
                        inference::ModelInferResponse& response) {
  // The protocol cannot split a reply, and Protobuf cannot write one of 2 GiB.
  const int64_t most = std::min<int64_t>(limits.max_message_bytes, INT_MAX / 2);
  int64_t bytes = 0;
  for (const size_t index : wanted) bytes += reply.outputs[index].tensor.type.bytes();
  if (bytes > most) {
    return absl::ResourceExhaustedError(Cat("the outputs take ", ByteCount(bytes),
                                            ", and one message (see --max_message_bytes) holds ",
                                            ByteCount(most)));
  }
  for (const size_t index : wanted) {
    const auto& [name, tensor, kept] = reply.outputs[index];
    Describe(name, tensor.type.dtype(), wire::Unflatten(tensor.type, leading),
             *response.add_outputs());
    response.add_raw_output_contents()->append(reinterpret_cast<const char*>(tensor.data.data()),
                                               tensor.data.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<inference::ModelInferResponse> Infer(ModelRegistry& models, Call& call) {
  Engine& engine = models.engine();
  const Limits& limits = call.limits();
  BALLAST_ASSIGN_OR_RETURN(const InferRequest infer, ReadInferRequest(call));
  BALLAST_RETURN_IF_ERROR(CheckVersion(infer.proto.model_version()));
  BALLAST_ASSIGN_OR_RETURN(const auto model,
                           models.Find(infer.proto.model_name(), call.caller().token));
  BALLAST_ASSIGN_OR_RETURN(const std::vector<size_t> wanted, WantedOutputs(*model, infer.proto));
  BALLAST_ASSIGN_OR_RETURN(wire::Decoded decoded,
                           Decode(*model, infer.proto, {engine, limits, call.caller()}));
  BALLAST_ASSIGN_OR_RETURN(framing::Scatter inputs,
                           wire::AllocateInputs(decoded.request, engine.host_pool(), limits));
  BALLAST_RETURN_IF_ERROR(Fill(infer, decoded.request, inputs));
  BALLAST_ASSIGN_OR_RETURN(const Reply reply, engine.Run(decoded.request));
  call.metrics().Observe(reply.timing);

  inference::ModelInferResponse response;
  response.set_model_name(model->name);
  response.set_model_version(kOnlyVersion);
  response.set_id(infer.proto.id());
  BALLAST_RETURN_IF_ERROR(AddOutputs(reply, wanted, decoded.leading, limits, response));
  return response;
}

}  // namespace

Service InferenceService(ModelRegistry& models, const Lifecycle& lifecycle) {
  const auto infer = [&models](Call& call) -> absl::Status {
    BALLAST_ASSIGN_OR_RETURN(const auto response, Infer(models, call));
    return call.Write(response);
  };
  return {"inference.GRPCInferenceService",
          {
              {"ServerLive", Role::kAnyone, Unary(lifecycle, ServerLive)},
              {"ServerReady", Role::kAnyone, Unary(lifecycle, ServerReady)},
              {"ServerMetadata", Role::kCompute,
               Unary<inference::ServerMetadataRequest>(ServerMetadata)},
              {"ModelReady", Role::kCompute, Unary(models, ModelReady)},
              {"ModelMetadata", Role::kCompute, Unary(models, ModelMetadata)},
              {"ModelConfig", Role::kCompute, Unary(models, ModelConfig)},
              {"ModelInfer", Role::kCompute, infer, RpcKind::kOneComputation},
          }};
}

}  // namespace ballast::server
