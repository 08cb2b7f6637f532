#include "engine/weights/weights.h"

#include <span>

#include "ballast/v1/weights.pb.h"
#include "server/services/services.h"
#include "server/wire/common.h"

namespace ballast::server {
namespace {

v1::Weight ToProto(const WeightInfo& info) {
  v1::Weight weight;
  weight.set_name(info.name);
  weight.set_device(info.device);
  *weight.mutable_type() = wire::ToProto(info.type);
  weight.set_size_bytes(info.type.bytes());
  weight.set_resident_bytes(info.resident_bytes);
  weight.set_resident(info.resident);
  weight.set_pinned(info.pinned);
  weight.set_restorable(info.restorable);
  weight.set_generation(info.generation);
  weight.set_path(info.path);
  weight.set_sha256(info.sha256);
  weight.set_version(info.version);
  weight.set_private_(info.is_private);
  return weight;
}

Access AccessOf(const Call& call) {
  return {call.caller().token, call.Require(Role::kManage).ok()};
}

absl::StatusOr<UploadHeader> ReadUploadHeader(const framing::Frame& frame) {
  v1::UploadWeightRequest::Header header;
  BALLAST_RETURN_IF_ERROR(ParseHeader(frame, header));
  BALLAST_ASSIGN_OR_RETURN(TensorType type, wire::ToTensorType(header.type()));
  return UploadHeader{.name = header.name(),
                      .type = std::move(type),
                      .devices = wire::ToVector(header.devices()),
                      .pin = header.pin(),
                      .sha256 = header.sha256(),
                      .reuse = header.reuse(),
                      .is_private = header.private_()};
}

absl::Status UploadWeight(Weights& weights, Call& call) {
  BALLAST_ASSIGN_OR_RETURN(std::optional<framing::Frame> frame,
                           call.ReadFrame(Wait::kWithinRequest));
  if (!frame) return InvalidArgument("the upload has no header");
  BALLAST_ASSIGN_OR_RETURN(UploadHeader header, ReadUploadHeader(*frame));
  header.may_manage = AccessOf(call).may_manage;
  BALLAST_ASSIGN_OR_RETURN(auto upload, weights.Upload(std::move(header), call.caller()));
  while (frame) {
    for (const framing::Bytes piece : frame->data) BALLAST_RETURN_IF_ERROR(upload->Append(piece));
    BALLAST_ASSIGN_OR_RETURN(frame, call.ReadFrame(Wait::kWithinRequest));
    if (frame) BALLAST_RETURN_IF_ERROR(CheckNoHeader(*frame));
  }
  BALLAST_ASSIGN_OR_RETURN(const std::vector<WeightInfo> infos, upload->Commit(call.caller()));
  upload.reset();
  v1::UploadWeightResponse response;
  for (const WeightInfo& info : infos) *response.add_weights() = ToProto(info);
  return call.Write(response);
}

v1::LoadWeightsResponse Progress(int64_t loaded_bytes, int64_t total_bytes) {
  v1::LoadWeightsResponse response;
  response.set_loaded_bytes(loaded_bytes);
  response.set_total_bytes(total_bytes);
  return response;
}

// In messages of about a frame's size, each of which repeats `progress`.
absl::Status SendLoadResult(const LoadResult& result, const v1::LoadWeightsResponse& progress,
                            Call& call) {
  v1::LoadWeightsResponse part = progress;
  size_t bytes = 0;
  const auto added = [&](const google::protobuf::MessageLite& item) {
    bytes += item.ByteSizeLong();
    if (bytes < framing::kFrameDataBytes) return absl::OkStatus();
    bytes = 0;
    return call.Write(std::exchange(part, progress));
  };

  for (const WeightInfo& info : result.weights) {
    BALLAST_RETURN_IF_ERROR(added(*part.add_weights() = ToProto(info)));
  }
  for (const LoadResult::Skipped& skipped : result.skipped) {
    v1::SkippedTensor& tensor = *part.add_skipped();
    tensor.set_name(skipped.name);
    tensor.set_reason(skipped.reason);
    BALLAST_RETURN_IF_ERROR(added(tensor));
  }
  for (const LoadResult::Document& document : result.documents) {
    size_t start = 0;
    do {
      v1::DocumentPart& piece = *part.add_documents();
      piece.set_name(document.name);
      piece.set_data(document.data.substr(start, framing::kFrameDataBytes - bytes));
      start += piece.data().size();
      BALLAST_RETURN_IF_ERROR(added(piece));
    } while (start < document.data.size());
  }
  // A client needs few, and this many fit one message.
  constexpr size_t kMaxPrefixes = 1000;
  const size_t shown = std::min<size_t>(result.prefixes.size(), kMaxPrefixes);
  for (const std::string& prefix : std::span(result.prefixes).first(shown)) {
    part.add_prefixes(prefix);
  }
  part.set_settings_version(result.settings_version);
  return call.Write(part);
}

absl::Status LoadWeights(Weights& weights, Call& call) {
  v1::LoadWeightsRequest proto;
  BALLAST_RETURN_IF_ERROR(call.ReadRequest(proto));
  if (!proto.validate_only() && !proto.private_())
    BALLAST_RETURN_IF_ERROR(call.Require(Role::kManage));
  LoadRequest request{.path = proto.path(),
                      .prefix = proto.prefix(),
                      .tensors = wire::ToVector(proto.tensors()),
                      .devices = wire::ToVector(proto.devices()),
                      .pin = proto.pin(),
                      .validate_only = proto.validate_only(),
                      .replace = proto.replace(),
                      .keep = wire::ToVector(proto.keep()),
                      .must_fit = proto.must_fit(),
                      .settings_version = proto.settings_version(),
                      .raw = proto.raw(),
                      .is_private = proto.private_(),
                      .may_manage = AccessOf(call).may_manage};
  if (proto.quantize() != v1::DATA_TYPE_UNSPECIFIED) {
    BALLAST_ASSIGN_OR_RETURN(request.quantize, wire::ToDType(proto.quantize()));
  }
  // A write fails only if the call is over, which the load then learns from its caller.
  const auto report = [&](int64_t loaded, int64_t total) {
    call.Write(Progress(loaded, total)).IgnoreError();
  };
  BALLAST_ASSIGN_OR_RETURN(const LoadResult result, weights.Load(request, call.caller(), report));
  const int64_t loaded = request.validate_only ? 0 : result.total_bytes;
  return SendLoadResult(result, Progress(loaded, result.total_bytes), call);
}

absl::Status ReadWeight(Weights& weights, Call& call) {
  v1::ReadWeightRequest request;
  BALLAST_RETURN_IF_ERROR(call.ReadRequest(request));
  BALLAST_ASSIGN_OR_RETURN(const auto reader, weights.Read(request.name(), request.device(),
                                                           request.decode(), call.caller().token));
  const v1::TensorType type = wire::ToProto(reader->type());
  for (const v1::TensorType* header = &type;; header = nullptr) {
    BALLAST_ASSIGN_OR_RETURN(const framing::Bytes piece, reader->Next(call.caller()));
    if (piece.empty() && header == nullptr) return absl::OkStatus();
    BALLAST_RETURN_IF_ERROR(call.WriteFrames(header, {&piece, 1}, framing::More::kOmit));
    if (piece.empty()) return absl::OkStatus();
  }
}

absl::StatusOr<v1::ListWeightsResponse> ListWeights(Weights& weights,
                                                    const v1::ListWeightsRequest& request,
                                                    Call& call) {
  BALLAST_ASSIGN_OR_RETURN(
      const WeightPage page,
      weights.List(request.prefix(), request.device(), request.page_size(), request.page_token(),
                   request.with_deleted(), call.caller().token));
  v1::ListWeightsResponse response;
  for (const WeightInfo& info : page.weights) *response.add_weights() = ToProto(info);
  for (const std::string& name : page.deleted) response.add_deleted(name);
  response.set_next_page_token(page.next_page_token);
  return response;
}

absl::StatusOr<v1::GetWeightResponse> GetWeight(Weights& weights,
                                                const v1::GetWeightRequest& request, Call& call) {
  BALLAST_ASSIGN_OR_RETURN(const WeightInfo info,
                           weights.Get(request.name(), request.device(), call.caller().token));
  v1::GetWeightResponse response;
  *response.mutable_weight() = ToProto(info);
  return response;
}

// A method that applies `action` to a selector, and answers with a count.
template <class Request, class Response, class Action>
Method Selecting(std::string name, Weights& weights, Action action, Role role = Role::kManage) {
  const auto apply = [&weights, action](const Request& request,
                                        Call& call) -> absl::StatusOr<Response> {
    const v1::WeightSelector& proto = request.selector();
    WeightSelector selector{.names = wire::ToVector(proto.names()), .device = proto.device()};
    if (proto.has_prefix()) selector.prefix = proto.prefix();
    absl::StatusOr<int64_t> count;
    if constexpr (std::is_invocable_v<Action, Weights&, WeightSelector>) {
      count = (weights.*action)(selector);
    } else if constexpr (std::is_same_v<Request, v1::DeleteWeightsRequest>) {
      count = (weights.*action)(selector, request.remember(), AccessOf(call));
    } else {
      count = (weights.*action)(selector, call.caller());
    }
    if (!count.ok()) return count.status();
    Response response;
    response.set_count(*count);
    return response;
  };
  return {std::move(name), role, Unary<Request>(apply)};
}

}  // namespace

Service WeightService(Weights& weights) {
  const auto streaming = [&weights](absl::Status (*handler)(Weights&, Call&)) {
    return std::bind_front(handler, std::ref(weights));
  };
  return {"ballast.v1.WeightService",
          {
              {"UploadWeight", Role::kCompute, streaming(UploadWeight)},
              {"LoadWeights", Role::kCompute, streaming(LoadWeights)},
              {"ListWeights", Role::kCompute, Unary(weights, ListWeights)},
              {"GetWeight", Role::kCompute, Unary(weights, GetWeight)},
              {"ReadWeight", Role::kCompute, streaming(ReadWeight)},
              Selecting<v1::DeleteWeightsRequest, v1::DeleteWeightsResponse>(
                  "DeleteWeights", weights, &Weights::Delete, Role::kCompute),
              Selecting<v1::PinWeightsRequest, v1::PinWeightsResponse>("PinWeights", weights,
                                                                       &Weights::Pin),
              Selecting<v1::UnpinWeightsRequest, v1::UnpinWeightsResponse>("UnpinWeights", weights,
                                                                           &Weights::Unpin),
              Selecting<v1::PrefetchWeightsRequest, v1::PrefetchWeightsResponse>(
                  "PrefetchWeights", weights, &Weights::Prefetch),
              Selecting<v1::EvictWeightsRequest, v1::EvictWeightsResponse>("EvictWeights", weights,
                                                                           &Weights::Evict),
          }};
}

}  // namespace ballast::server
