#include "server/wire/stepping.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "server/wire/common.h"
#include "server/wire/request.h"

namespace ballast::wire {
namespace {

// Null if the program has no such input, which the engine then says.
const ValueType* DeclaredType(const Request& request, const Request::Input& input) {
  const std::vector<NamedValueType>& declared = request.program->inputs();
  const auto found = std::ranges::find(declared, input.name, &NamedValueType::name);
  return found == declared.end() ? nullptr : &found->type;
}

absl::Status AddWorkspaces(const v1::RunRequest::Header& header, const Request& request,
                           StepPlan& plan) {
  const int count = header.workspaces_size();
  BALLAST_RETURN_IF_ERROR(CheckCount("workspaces", count, kMaxTensors));
  if (!request.workspace.empty() || request.position) {
    return InvalidArgument("a request with `workspaces` has no `workspace` or `position`");
  }
  const size_t sequences = std::max<size_t>(request.sequence_lengths.size(), 1);
  if (header.positions_size() != count || sequences != static_cast<size_t>(count)) {
    return InvalidArgument("the request has ", count, " workspaces, ", header.positions_size(),
                           " positions and ", sequences, " sequences, which must be as many");
  }
  const auto is_kept = [](const Request::Input& input) {
    return std::holds_alternative<KeptName>(input.source);
  };
  if (!request.keep.empty() || std::ranges::any_of(request.inputs, is_kept)) {
    return InvalidArgument("a request with `workspaces` can neither keep nor read a kept tensor");
  }
  std::set<std::string_view> seen;
  for (const std::string& id : header.workspaces()) {
    BALLAST_RETURN_IF_ERROR(CheckName("a workspace's id", id));
    if (!seen.insert(id).second) return InvalidArgument("a workspace is listed twice");
  }
  plan.workspaces = ToVector(header.workspaces());
  plan.positions = ToVector(header.positions());
  return absl::OkStatus();
}

absl::StatusOr<size_t> ReturnedOutput(const Request& request, const std::string& name) {
  const std::vector<std::string>& outputs = request.program->outputs();
  const auto found = std::ranges::find(outputs, name);
  if (found != outputs.end() && !request.keep.contains(name)) return found - outputs.begin();
  return InvalidArgument("the loop names ", Quote(name), ", which is no output that is returned");
}

absl::Status AddLoop(const v1::Loop& loop, const Request& request, StepPlan& plan) {
  if (loop.steps() < 1) return InvalidArgument("a loop of ", loop.steps(), " steps has none");
  if (plan.workspaces.empty() && request.sequence_lengths.size() > 1) {
    return InvalidArgument("a loop takes one sequence, or one for each of its `workspaces`");
  }
  if (request.position && !TokensSent(request)) {
    return InvalidArgument("a loop with a position must send an input that has the tokens axis");
  }
  plan.steps = loop.steps();
  std::set<size_t> fed;
  for (const auto& [from, to] : loop.feed()) {
    BALLAST_ASSIGN_OR_RETURN(const size_t output, ReturnedOutput(request, from));
    const size_t input =
        std::ranges::find(request.inputs, to, &Request::Input::name) - request.inputs.begin();
    if (input == request.inputs.size() || !fed.insert(input).second) {
      return InvalidArgument("the loop feeds ", Quote(to), ", which is no input, or is fed twice");
    }
    plan.feed.emplace_back(output, input);
  }
  if (!loop.stop_output().empty() || !loop.stop_values().empty()) {
    BALLAST_ASSIGN_OR_RETURN(plan.stop_output, ReturnedOutput(request, loop.stop_output()));
  }
  plan.stop_values = ToVector(loop.stop_values());
  std::ranges::sort(plan.stop_values);
  return absl::OkStatus();
}

absl::StatusOr<HostTensor> NewTensor(const TensorType& type, const std::byte* data, HostPool& pool,
                                     const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(HostBuffer buffer, pool.Acquire(type.bytes(), caller));
  std::copy_n(data, type.bytes(), buffer.data());
  return HostTensor{type, std::move(buffer)};
}

// Rows [starts[index], starts[index + 1]) of a tensor that has starts.back() rows.
absl::StatusOr<HostTensor> RowsOf(const HostTensor& whole, std::span<const int64_t> starts,
                                  size_t index, HostPool& pool, const Caller& caller) {
  Shape shape = whole.type.shape();
  if (shape.empty() || shape.front() != starts.back()) {
    return InvalidArgument("it is ", whole.type.ToString(), ", and the request's sequences have ",
                           starts.back(), " rows of it");
  }
  const int64_t row_bytes = whole.type.bytes() / std::max<int64_t>(shape.front(), 1);
  shape.front() = starts[index + 1] - starts[index];
  BALLAST_ASSIGN_OR_RETURN(const TensorType type, TensorType::Make(whole.type.dtype(), shape));
  return NewTensor(type, whole.data.data() + starts[index] * row_bytes, pool, caller);
}

// The type of the `output` of all these, one after another. A scalar counts as one row.
absl::StatusOr<v1::TensorType> JoinedType(std::span<const Reply* const> replies, size_t output) {
  const auto& [name, first, kept] = replies.front()->outputs[output];
  Shape joined = first.type.rank() == 0 ? Shape{0} : first.type.shape();
  joined.front() = 0;
  for (const Reply* reply : replies) {
    const Shape& shape = reply->outputs[output].tensor.type.shape();
    if (!shape.empty() && !std::equal(shape.begin() + 1, shape.end(), joined.begin() + 1)) {
      return InvalidArgument("output ", Quote(name), " has rows of different shapes");
    }
    joined.front() += shape.empty() ? 1 : shape.front();
  }
  return ToProto(first.type.dtype(), joined);
}

JoinedReply Refusal(const absl::Status& status) {
  JoinedReply answer;
  *answer.header.mutable_error() = ToProto(status);
  return answer;
}

}  // namespace

absl::StatusOr<std::optional<StepPlan>> ToStepPlan(const v1::RunRequest::Header& header,
                                                   const Request& request) {
  const bool lists = !header.workspaces().empty() || !header.positions().empty();
  if (!lists && !header.has_loop() && !header.rewinds()) return std::nullopt;
  StepPlan plan = {.rewinds = header.rewinds()};
  if (lists) BALLAST_RETURN_IF_ERROR(AddWorkspaces(header, request, plan));
  if (header.has_loop()) BALLAST_RETURN_IF_ERROR(AddLoop(header.loop(), request, plan));
  if (header.options().has_timeout()) {
    BALLAST_ASSIGN_OR_RETURN(plan.timeout, ToSeconds("a timeout", header.options().timeout()));
  }
  return plan;
}

absl::StatusOr<std::vector<Request>> Divide(Request whole, const StepPlan& plan, HostPool& pool) {
  std::vector<Request> requests;
  if (plan.workspaces.empty()) {
    requests.push_back(std::move(whole));
    return requests;
  }
  std::vector<int64_t> lengths = whole.sequence_lengths;
  if (lengths.empty()) lengths = {TokensSent(whole).value_or(0)};
  std::vector<int64_t> token_starts = {0};
  std::vector<int64_t> sequence_starts = {0};
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 0 || lengths[i] > TensorType::kMaxElements) {
      return InvalidArgument("a sequence's length is ", lengths[i]);
    }
    token_starts.push_back(token_starts.back() + lengths[i]);
    sequence_starts.push_back(sequence_starts.back() + 1);
    requests.push_back({.program = whole.program,
                        .position = plan.positions[i],
                        .device = whole.device,
                        .workspace = plan.workspaces[i],
                        .profile = whole.profile,
                        .may_wait = i == 0,
                        .caller = whole.caller});
  }

  for (const Request::Input& input : whole.inputs) {
    const auto& tensor = std::get<HostTensor>(input.source);
    const ValueType* declared = DeclaredType(whole, input);
    const bool by_token = declared != nullptr && declared->has_tokens();
    const bool has_rows = by_token || (declared != nullptr && declared->has_sequences());
    for (size_t i = 0; i < requests.size(); ++i) {
      absl::StatusOr<HostTensor> part =
          has_rows
              ? RowsOf(tensor, by_token ? token_starts : sequence_starts, i, pool, whole.caller)
              : NewTensor(tensor.type, tensor.data.data(), pool, whole.caller);
      if (!part.ok()) return InContext(Cat("input ", Quote(input.name)), part.status());
      requests[i].inputs.push_back({input.name, *std::move(part)});
    }
  }
  return requests;
}

JoinedReply Join(const StepPlan& plan, std::span<const Outcome> outcomes) {
  const bool lists = !plan.workspaces.empty();
  if (!lists && !outcomes.front().reply) return Refusal(outcomes.front().status);
  std::vector<const Reply*> stepped;
  for (const Outcome& outcome : outcomes) {
    if (outcome.reply) stepped.push_back(outcome.reply.get());
  }

  JoinedReply joined;
  if (!stepped.empty()) joined.header = ToProto(*stepped.front(), std::nullopt);
  for (int output = 0; output < joined.header.outputs_size(); ++output) {
    for (const Reply* reply : stepped) {
      joined.data.emplace_back(reply->outputs[output].tensor.data.span());
    }
    if (!lists) continue;
    absl::StatusOr<v1::TensorType> type = JoinedType(stepped, output);
    if (!type.ok()) return Refusal(type.status());
    *joined.header.mutable_outputs(output)->mutable_type() = *std::move(type);
  }
  if (!lists) return joined;
  for (const Outcome& outcome : outcomes) {
    if (outcome.reply) {
      joined.header.add_stepped(outcome.index);
    } else {
      v1::Failure& failure = *joined.header.add_failures();
      failure.set_index(outcome.index);
      *failure.mutable_error() = ToProto(outcome.status);
    }
  }
  return joined;
}

std::optional<int64_t> TokensSent(const Request& request) {
  for (const Request::Input& input : request.inputs) {
    const auto* sent = std::get_if<HostTensor>(&input.source);
    const ValueType* declared = DeclaredType(request, input);
    if (sent != nullptr && sent->type.rank() > 0 && declared != nullptr && declared->has_tokens()) {
      return sent->type.shape().front();
    }
  }
  return std::nullopt;
}

absl::StatusOr<Reply> CopyOf(const Reply& reply, HostPool& pool, const Caller& caller) {
  Reply copy = {.device = reply.device,
                .weights_version = reply.weights_version,
                .timing = reply.timing,
                .profile = reply.profile};
  for (const auto& [name, tensor, kept] : reply.outputs) {
    copy.outputs.push_back({.name = name, .tensor = {tensor.type}, .kept = kept});
    if (kept) continue;
    BALLAST_ASSIGN_OR_RETURN(copy.outputs.back().tensor,
                             NewTensor(tensor.type, tensor.data.data(), pool, caller));
  }
  return copy;
}

absl::StatusOr<bool> Stops(const StepPlan& plan, const Reply& reply) {
  if (!plan.stop_output) return false;
  const auto& [name, tensor, kept] = reply.outputs[*plan.stop_output];
  if (tensor.type.dtype() != DType::kI32) {
    return InvalidArgument("the loop stops by ", Quote(name), ", which is ", tensor.type.ToString(),
                           " and must be i32");
  }
  for (int64_t i = 0; i < tensor.type.elements(); ++i) {
    int32_t value = 0;
    std::memcpy(&value, tensor.data.data() + i * sizeof(value), sizeof(value));
    if (std::ranges::binary_search(plan.stop_values, value)) return true;
  }
  return false;
}

absl::Status Feed(const StepPlan& plan, const Reply& reply, HostPool& pool, Request& request) {
  for (const auto& [output, input] : plan.feed) {
    const HostTensor& from = reply.outputs[output].tensor;
    BALLAST_ASSIGN_OR_RETURN(request.inputs[input].source,
                             NewTensor(from.type, from.data.data(), pool, request.caller));
  }
  return absl::OkStatus();
}

}  // namespace ballast::wire
