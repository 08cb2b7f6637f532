#include "ballast/client.h"

#include <functional>
#include <map>

#include "connection.h"

namespace ballast::client {
namespace {

using google::protobuf::MessageLite;
using google::protobuf::io::ZeroCopyInputStream;

absl::Status Malformed() { return absl::InternalError("the server's reply is malformed"); }

// Reads a call to its end. `take` says whether each message is sound.
absl::Status ReadAll(Stream& stream, const std::function<bool(ZeroCopyInputStream&)>& take) {
  stream.EndWrites();
  while (ZeroCopyInputStream* message = stream.Read()) {
    if (!take(*message)) return Malformed();
  }
  return stream.Finish();
}

// The response of a call. If it is a stream, its messages are merged.
template <class Response>
absl::StatusOr<Response> ReadResponse(Stream& stream) {
  Response response;
  absl::Status status = ReadAll(stream, [&](ZeroCopyInputStream& message) {
    google::protobuf::io::CodedInputStream input(&message);
    return response.MergeFromCodedStream(&input);
  });
  if (!status.ok()) return status;
  return response;
}

std::unique_ptr<Stream> Send(const Connection& connection, const char* path,
                             const MessageLite& request) {
  std::unique_ptr<Stream> stream = connection.Open(path, /*with_deadline=*/true);
  stream->Write(request);
  return stream;
}

template <class Response>
absl::StatusOr<Response> Call(const Connection& connection, const char* path,
                              const MessageLite& request) {
  return ReadResponse<Response>(*Send(connection, path, request));
}

template <class Response>
absl::StatusOr<v1::Workspace> WorkspaceOf(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  return response->workspace();
}

Tensor WithoutData(const v1::TensorType& type) {
  return {.dtype = type.dtype(), .shape = {type.shape().begin(), type.shape().end()}};
}

// Of a tensor that a computation can give.
size_t ByteSize(const Tensor& tensor) {
  size_t bytes = 4;
  if (tensor.dtype == v1::DATA_TYPE_I64) bytes = 8;
  if (tensor.dtype == v1::DATA_TYPE_F16 || tensor.dtype == v1::DATA_TYPE_BF16) bytes = 2;
  if (tensor.dtype == v1::DATA_TYPE_BOOL) bytes = 1;
  for (const int64_t dimension : tensor.shape) bytes *= dimension;
  return bytes;
}

void AllocateOutputs(Reply& reply, framing::Scatter& scatter) {
  for (const v1::Output& output : reply.header.outputs()) {
    Tensor& tensor = reply.outputs.emplace_back(WithoutData(output.type()));
    if (output.kept()) continue;
    const size_t bytes = ByteSize(tensor);
    // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would fill it with zeros first.
    const std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
    scatter.AddTarget({memory.get(), bytes});
    tensor.data = {memory.get(), bytes};
    tensor.owner = memory;
  }
}

// An error from here is the stream's, which is then over. The request's own is in the reply.
absl::StatusOr<Reply> Exchange(Stream& stream, const MessageLite& header,
                               std::span<const Tensor> sent) {
  const auto ended = [&] {
    const absl::Status status = stream.Finish();
    return status.ok() ? absl::UnavailableError("the stream ended without a reply") : status;
  };
  if (!stream.Write(header, sent, framing::More::kMark)) return ended();
  Reply reply;
  framing::Scatter outputs;
  for (bool first = true, more = true; more; first = false) {
    ZeroCopyInputStream* message = stream.Read();
    if (message == nullptr) {
      // UNAVAILABLE would say that the request was not run.
      return first ? ended() : absl::AbortedError("the reply was cut off: " + ended().ToString());
    }
    const std::optional<framing::Frame> frame = framing::ParseFrame(*message);
    if (!frame || frame->header.has_value() != first) return Malformed();
    if (first && !reply.header.ParseFromString(*frame->header)) return Malformed();
    if (first) AllocateOutputs(reply, outputs);
    outputs.Write(frame->data);
    stream.TakeSharedData(outputs);
    more = frame->more;
  }
  if (outputs.received() != outputs.expected()) return Malformed();
  return reply;
}

template <class Header>
absl::StatusOr<Reply> ComputeOn(Connection& connection, const char* path, Header& header,
                                std::span<const Tensor> sent) {
  if (!header.options().has_timeout()) {
    header.mutable_options()->mutable_timeout()->set_seconds(connection.options().timeout.count());
  }
  absl::StatusOr<Reply> reply;
  std::unique_ptr<Stream> stream = connection.TakeIdle(path);
  if (stream) reply = Exchange(*stream, header, sent);
  if (!stream || absl::IsUnavailable(reply.status())) {
    stream = connection.OpenCompute(path);
    reply = Exchange(*stream, header, sent);
  }
  if (!reply.ok()) return reply;
  connection.PutIdle(path, std::move(stream));
  if (reply->header.has_error()) return ToStatus(reply->header.error());
  return reply;
}

}  // namespace

v1::TensorType Tensor::type() const {
  v1::TensorType type;
  type.set_dtype(dtype);
  type.mutable_shape()->Add(shape.begin(), shape.end());
  return type;
}

Client::Client(const std::string& target, const Options& options)
    : connection_(std::make_unique<Connection>(target, options)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

absl::StatusOr<v1::GetServerInfoResponse> Client::Info() {
  return Call<v1::GetServerInfoResponse>(*connection_, "/ballast.v1.ServerService/GetServerInfo",
                                         v1::GetServerInfoRequest());
}

absl::StatusOr<v1::Weight> Client::Upload(const std::string& name, const Tensor& tensor, bool pin) {
  v1::UploadWeightRequest::Header header;
  header.set_name(name);
  *header.mutable_type() = tensor.type();
  header.set_pin(pin);
  const auto stream =
      connection_->Open("/ballast.v1.WeightService/UploadWeight", /*with_deadline=*/true);
  stream->Write(header, {&tensor, 1}, framing::More::kOmit);
  const auto response = ReadResponse<v1::UploadWeightResponse>(*stream);
  if (!response.ok()) return response.status();
  if (response->weights().empty()) return Malformed();
  return response->weights(0);
}

absl::StatusOr<v1::LoadWeightsResponse> Client::Load(const std::string& path,
                                                     const std::string& prefix, bool replace) {
  v1::LoadWeightsRequest request;
  request.set_replace(replace);
  request.set_path(path);
  request.set_prefix(prefix);
  auto response =
      Call<v1::LoadWeightsResponse>(*connection_, "/ballast.v1.WeightService/LoadWeights", request);
  if (!response.ok()) return response;
  std::map<std::string, std::string> documents;
  for (const v1::DocumentPart& part : response->documents()) documents[part.name()] += part.data();
  response->clear_documents();
  for (auto& [name, data] : documents) {
    v1::DocumentPart& whole = *response->add_documents();
    whole.set_name(name);
    whole.set_data(std::move(data));
  }
  return response;
}

absl::StatusOr<std::vector<v1::Weight>> Client::Weights(const std::string& prefix) {
  v1::ListWeightsRequest request;
  request.set_prefix(prefix);
  std::vector<v1::Weight> weights;
  do {
    const auto page = Call<v1::ListWeightsResponse>(
        *connection_, "/ballast.v1.WeightService/ListWeights", request);
    if (!page.ok()) return page.status();
    weights.insert(weights.end(), page->weights().begin(), page->weights().end());
    request.set_page_token(page->next_page_token());
  } while (!request.page_token().empty());
  return weights;
}

absl::StatusOr<Tensor> Client::Read(const std::string& name, bool decode) {
  v1::ReadWeightRequest request;
  request.set_name(name);
  request.set_decode(decode);
  v1::TensorType type;
  const auto data = std::make_shared<std::vector<std::byte>>();
  const auto take = [&](ZeroCopyInputStream& message) {
    const std::optional<framing::Frame> frame = framing::ParseFrame(message);
    if (!frame) return false;
    for (const framing::Bytes piece : frame->data) {
      data->insert(data->end(), piece.begin(), piece.end());
    }
    return !frame->header || type.ParseFromString(*frame->header);
  };
  absl::Status status =
      ReadAll(*Send(*connection_, "/ballast.v1.WeightService/ReadWeight", request), take);
  if (!status.ok()) return status;
  Tensor tensor = WithoutData(type);
  tensor.data = *data;
  tensor.owner = data;
  return tensor;
}

absl::Status Client::Delete(const std::string& name) {
  v1::DeleteWeightsRequest request;
  request.mutable_selector()->add_names(name);
  return Call<v1::DeleteWeightsResponse>(*connection_, "/ballast.v1.WeightService/DeleteWeights",
                                         request)
      .status();
}

absl::StatusOr<std::string> Client::CreateProgram(const v1::Program& program) {
  v1::CreateProgramRequest request;
  *request.mutable_program() = program;
  const auto response = Call<v1::CreateProgramResponse>(
      *connection_, "/ballast.v1.ComputeService/CreateProgram", request);
  if (!response.ok()) return response.status();
  return response->program_id();
}

absl::StatusOr<v1::Workspace> Client::CreateWorkspace(const std::string& program_id) {
  v1::CreateWorkspaceRequest request;
  request.set_program_id(program_id);
  return WorkspaceOf(Call<v1::CreateWorkspaceResponse>(
      *connection_, "/ballast.v1.ComputeService/CreateWorkspace", request));
}

absl::StatusOr<v1::Workspace> Client::ForkWorkspace(const std::string& id) {
  v1::ForkWorkspaceRequest request;
  request.set_id(id);
  return WorkspaceOf(Call<v1::ForkWorkspaceResponse>(
      *connection_, "/ballast.v1.ComputeService/ForkWorkspace", request));
}

absl::StatusOr<v1::Workspace> Client::TruncateWorkspace(const std::string& id, int64_t length) {
  v1::TruncateWorkspaceRequest request;
  request.set_id(id);
  request.set_length(length);
  return WorkspaceOf(Call<v1::TruncateWorkspaceResponse>(
      *connection_, "/ballast.v1.ComputeService/TruncateWorkspace", request));
}

absl::Status Client::DeleteWorkspace(const std::string& id) {
  v1::DeleteWorkspaceRequest request;
  request.set_id(id);
  return Call<v1::DeleteWorkspaceResponse>(*connection_,
                                           "/ballast.v1.ComputeService/DeleteWorkspace", request)
      .status();
}

absl::StatusOr<Reply> Client::Linear(const Tensor& x, const std::string& weight) {
  v1::LinearRequest::Header header;
  *header.mutable_op()->mutable_x()->mutable_sent() = x.type();
  header.mutable_op()->set_weight(weight);
  return Compute(std::move(header), {&x, 1});
}

absl::StatusOr<Reply> Client::Run(const std::string& program_id,
                                  const std::vector<std::pair<std::string, Tensor>>& inputs,
                                  const std::string& workspace, std::optional<int64_t> position) {
  v1::RunRequest::Header header;
  header.set_program_id(program_id);
  header.mutable_options()->set_workspace(workspace);
  if (position) header.set_position(*position);
  std::vector<Tensor> sent;
  for (const auto& [name, tensor] : inputs) {
    v1::Binding& binding = *header.add_inputs();
    binding.set_name(name);
    *binding.mutable_operand()->mutable_sent() = tensor.type();
    sent.push_back(tensor);
  }
  return Compute(std::move(header), sent);
}

absl::StatusOr<Reply> Client::Compute(v1::LinearRequest::Header header,
                                      std::span<const Tensor> sent) {
  return ComputeOn(*connection_, "/ballast.v1.ComputeService/Linear", header, sent);
}

absl::StatusOr<Reply> Client::Compute(v1::AttentionRequest::Header header,
                                      std::span<const Tensor> sent) {
  return ComputeOn(*connection_, "/ballast.v1.ComputeService/Attention", header, sent);
}

absl::StatusOr<Reply> Client::Compute(v1::ElementwiseRequest::Header header,
                                      std::span<const Tensor> sent) {
  return ComputeOn(*connection_, "/ballast.v1.ComputeService/Elementwise", header, sent);
}

absl::StatusOr<Reply> Client::Compute(v1::RunRequest::Header header, std::span<const Tensor> sent) {
  return ComputeOn(*connection_, "/ballast.v1.ComputeService/Run", header, sent);
}

}  // namespace ballast::client
