#include "engine/run/early_run.h"
#include "server/services/services.h"
#include "server/services/steps.h"
#include "server/wire/common.h"
#include "server/wire/program.h"
#include "server/wire/request.h"

namespace ballast::server {
namespace {

// Reads the rest of the request that `frame` starts.
absl::Status ReceiveData(Call& call, framing::Frame frame, framing::Scatter& inputs,
                         std::optional<EarlyRun>& run) {
  inputs.Write(frame.data);
  while (frame.more) {
    if (run) run->Received(inputs.received());
    BALLAST_ASSIGN_OR_RETURN(std::optional<framing::Frame> next,
                             call.ReadFrame(Wait::kWithinRequest));
    if (!next) return InvalidArgument("the stream ended after a message that has `more`");
    BALLAST_RETURN_IF_ERROR(CheckNoHeader(*next));
    frame = *std::move(next);
    inputs.Write(frame.data);
  }
  return absl::OkStatus();
}

absl::Status SendReply(Call& call, const v1::ReplyHeader& header, Reply reply) {
  const Clock::time_point start = Clock::now();
  const auto owner = std::make_shared<const Reply>(std::move(reply));
  std::vector<framing::Bytes> tensors;
  for (const Reply::Output& output : owner->outputs)
    tensors.emplace_back(output.tensor.data.span());
  const absl::Status sent = call.WriteFrames(&header, tensors, framing::More::kMark, owner);
  call.metrics().Observe(RequestPhase::kSend, Clock::now() - start);
  return sent;
}

// The client can change shared memory at any moment. So tensors are used where they lie only if all
// that the host does with them is to copy them: steps and workspaces read their values too.
absl::StatusOr<framing::Scatter> AllocateTensors(Engine& engine, Call& call,
                                                 wire::Decoded& decoded) {
  Request& request = decoded.request;
  const SharedTensors shared = decoded.steps ? SharedTensors() : call.shared();
  request.reply_room = shared.room;
  return wire::AllocateInputs(request, engine.host_pool(), call.limits(),
                              request.workspace.empty() ? shared.data : std::span<std::byte>());
}

// Receives, runs and answers one request. Its own failure is part of its reply: an error from here
// ends the stream.
absl::Status Answer(Engine& engine, Call& call, uint64_t id, absl::StatusOr<wire::Decoded>& decoded,
                    framing::Frame first, Clock::time_point start) {
  absl::Status status = decoded.status();
  framing::Scatter inputs;  // A refused request's data is read into nothing.
  if (status.ok()) {
    auto allocated = AllocateTensors(engine, call, *decoded);
    status = allocated.status();
    if (status.ok()) inputs = *std::move(allocated);
  }
  if (!status.ok()) decoded = status;  // Frees the inputs that did get memory.
  std::optional<EarlyRun> run;
  if (status.ok() && !decoded->steps)
    run.emplace(engine, decoded->request, call.limits().early_run);
  BALLAST_RETURN_IF_ERROR(ReceiveData(call, std::move(first), inputs, run));
  call.metrics().Observe(RequestPhase::kReceive, Clock::now() - start);

  if (status.ok()) status = wire::CheckFilled(inputs);
  if (status.ok() && decoded->steps) {
    const wire::StepPlan& plan = *decoded->steps;
    auto requests = wire::Divide(std::move(decoded->request), plan, engine.host_pool());
    if (requests.ok()) return AnswerSteps(engine, call, id, plan, *std::move(requests), start);
    status = requests.status();
    decoded = status;
  }
  absl::StatusOr<Reply> reply = run && status.ok() ? run->Finish() : status;
  run.reset();
  v1::ReplyHeader header;
  if (reply.ok()) {
    header = wire::ToProto(*reply, decoded->leading);
    call.metrics().Observe(reply->timing);
  } else {
    *header.mutable_error() = wire::ToProto(reply.status());
  }
  header.set_id(id);
  if (decoded.ok()) wire::FreeInputs(decoded->request);  // The client may be slow to read.
  call.metrics().Observe(RequestPhase::kTotal, Clock::now() - start);
  call.metrics().Finished(reply.status());
  return SendReply(call, header, std::move(reply).value_or(Reply()));
}

// A stream tends to repeat its header, and decoding is half of the host's work on a small request.
// So the last request is kept, unless it is large.
template <class Header>
struct LastRequest {
  bool IsRepeatable() const {
    constexpr size_t kLongestKept = 1024;
    return decoded.ok() && decoded->is_repeatable && bytes.size() <= kLongestKept;
  }

  std::string bytes;
  Header header;
  absl::StatusOr<wire::Decoded> decoded;
};

template <class Request>
Method ComputeStream(std::string name, Engine& engine) {
  const auto serve = [&engine](Call& call) -> absl::Status {
    std::optional<LastRequest<typename Request::Header>> last;
    while (true) {
      BALLAST_ASSIGN_OR_RETURN(std::optional<framing::Frame> frame,
                               call.ReadFrame(Wait::kForRequest));
      if (!frame) return absl::OkStatus();
      const Clock::time_point start = Clock::now();
      if (last && frame->header == last->bytes) {
        BALLAST_RETURN_IF_ERROR(
            wire::Renew(last->decoded->request, last->header.options(), call.caller()));
      } else {
        BALLAST_RETURN_IF_ERROR(ParseHeader(*frame, last.emplace().header));
        last->bytes = *std::move(frame->header);
        last->decoded = wire::Decode(last->header, {engine, call.limits(), call.caller()});
      }
      BALLAST_RETURN_IF_ERROR(Answer(engine, call, last->header.options().id(), last->decoded,
                                     *std::move(frame), start));
      if (!last->IsRepeatable()) last.reset();
    }
  };
  return {std::move(name), Role::kCompute, serve, RpcKind::kComputeStream};
}

absl::StatusOr<v1::CreateProgramResponse> CreateProgram(Engine& engine,
                                                        const v1::CreateProgramRequest& request,
                                                        Call& call) {
  BALLAST_ASSIGN_OR_RETURN(const auto program, wire::ToProgram(request.program(), call.limits()));
  BALLAST_ASSIGN_OR_RETURN(const auto outputs,
                           engine.StoreProgram(program, request.device(), call.caller().token));
  v1::CreateProgramResponse response;
  response.set_program_id(program->id());
  for (const NamedValueType& output : outputs) *response.add_outputs() = wire::ToProto(output);
  return response;
}

template <class Response>
absl::StatusOr<Response> Describe(const absl::StatusOr<WorkspaceInfo>& info) {
  if (!info.ok()) return info.status();
  Response response;
  v1::Workspace& workspace = *response.mutable_workspace();
  workspace.set_id(info->id);
  workspace.set_device(info->device);
  workspace.set_length(info->length);
  for (const NamedTensorType& kept : info->tensors) *workspace.add_tensors() = wire::ToProto(kept);
  workspace.set_resident_bytes(info->resident_bytes);
  workspace.set_swapped_bytes(info->swapped_bytes);
  *workspace.mutable_idle_timeout() = wire::ToProto(info->idle_timeout);
  return response;
}

absl::StatusOr<v1::CreateWorkspaceResponse> CreateWorkspace(
    Engine& engine, const v1::CreateWorkspaceRequest& request, Call& call) {
  std::shared_ptr<const Program> program;
  if (!request.program_id().empty()) {
    BALLAST_ASSIGN_OR_RETURN(program,
                             engine.FindProgram(request.program_id(), call.caller().token));
  }
  std::optional<Seconds> timeout;
  if (request.has_idle_timeout()) {
    BALLAST_ASSIGN_OR_RETURN(timeout, wire::ToSeconds("an idle timeout", request.idle_timeout()));
  }
  return Describe<v1::CreateWorkspaceResponse>(
      engine.CreateWorkspace(request.device(), program.get(), timeout, call.caller()));
}

absl::StatusOr<v1::ForkWorkspaceResponse> ForkWorkspace(Engine& engine,
                                                        const v1::ForkWorkspaceRequest& request,
                                                        Call& call) {
  return Describe<v1::ForkWorkspaceResponse>(engine.ForkWorkspace(request.id(), call.caller()));
}

absl::StatusOr<v1::GetWorkspaceResponse> GetWorkspace(Engine& engine,
                                                      const v1::GetWorkspaceRequest& request,
                                                      Call& call) {
  return Describe<v1::GetWorkspaceResponse>(engine.GetWorkspace(request.id(), call.caller()));
}

absl::StatusOr<v1::TruncateWorkspaceResponse> TruncateWorkspace(
    Engine& engine, const v1::TruncateWorkspaceRequest& request, Call& call) {
  const auto length = request.has_length() ? std::optional(request.length()) : std::nullopt;
  return Describe<v1::TruncateWorkspaceResponse>(engine.TruncateWorkspace(
      request.id(), length, wire::ToVector(request.drop_tensors()), call.caller()));
}

absl::StatusOr<v1::DeleteWorkspaceResponse> DeleteWorkspace(
    Engine& engine, const v1::DeleteWorkspaceRequest& request, Call& /*call*/) {
  BALLAST_RETURN_IF_ERROR(engine.DeleteWorkspace(request.id()));
  return v1::DeleteWorkspaceResponse();
}

v1::ListedWorkspace ToListed(const WorkspaceSummary& summary) {
  v1::ListedWorkspace listed;
  listed.set_id(summary.id);
  listed.set_device(summary.device);
  listed.set_length(summary.length);
  listed.set_resident_bytes(summary.resident_bytes);
  listed.set_swapped_bytes(summary.swapped_bytes);
  *listed.mutable_idle() = wire::ToProto(summary.idle);
  listed.set_client(summary.client);
  listed.set_abandoned(summary.abandoned);
  return listed;
}

absl::StatusOr<v1::ListWorkspacesResponse> ListWorkspaces(Engine& engine,
                                                          const v1::ListWorkspacesRequest& request,
                                                          Call& /*call*/) {
  constexpr int kLongestPage = 1000;
  if (request.page_size() < 0) return InvalidArgument("page_size is ", request.page_size());
  const size_t size =
      request.page_size() == 0 ? kLongestPage : std::min(request.page_size(), kLongestPage);
  std::vector<WorkspaceSummary> found = engine.ListWorkspaces(request.page_token(), size + 1);
  v1::ListWorkspacesResponse response;
  if (found.size() > size) {
    found.pop_back();
    response.set_next_page_token(found.back().id);
  }
  for (const WorkspaceSummary& summary : found) *response.add_workspaces() = ToListed(summary);
  return response;
}

}  // namespace

Service ComputeService(Engine& engine) {
  return {"ballast.v1.ComputeService",
          {
              ComputeStream<v1::LinearRequest>("Linear", engine),
              ComputeStream<v1::AttentionRequest>("Attention", engine),
              ComputeStream<v1::ElementwiseRequest>("Elementwise", engine),
              ComputeStream<v1::RunRequest>("Run", engine),
              {"CreateProgram", Role::kCompute, Unary(engine, CreateProgram)},
              {"CreateWorkspace", Role::kCompute, Unary(engine, CreateWorkspace)},
              {"ForkWorkspace", Role::kCompute, Unary(engine, ForkWorkspace)},
              {"GetWorkspace", Role::kCompute, Unary(engine, GetWorkspace)},
              {"TruncateWorkspace", Role::kCompute, Unary(engine, TruncateWorkspace)},
              {"DeleteWorkspace", Role::kCompute, Unary(engine, DeleteWorkspace)},
              {"ListWorkspaces", Role::kManage, Unary(engine, ListWorkspaces)},
          }};
}

}  // namespace ballast::server
