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

// Absent unless an input that is sent has the axis.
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

absl::StatusOr<HostTensor> CopyOf(const TensorType& type, const std::byte* data, HostPool& pool,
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
  return CopyOf(type, whole.data.data() + starts[index] * row_bytes, pool, caller);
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

Stepping::Answer Refusal(const absl::Status& status) {
  Stepping::Answer answer;
  *answer.header.mutable_error() = ToProto(status);
  return answer;
}

}  // namespace

absl::StatusOr<std::optional<StepPlan>> ToStepPlan(const v1::RunRequest::Header& header,
                                                   const Request& request) {
  const bool lists = !header.workspaces().empty() || !header.positions().empty();
  if (!lists && !header.has_loop()) return std::nullopt;
  StepPlan plan;
  if (lists) BALLAST_RETURN_IF_ERROR(AddWorkspaces(header, request, plan));
  if (header.has_loop()) BALLAST_RETURN_IF_ERROR(AddLoop(header.loop(), request, plan));
  if (header.options().has_timeout()) {
    BALLAST_ASSIGN_OR_RETURN(plan.timeout, ToSeconds("a timeout", header.options().timeout()));
  }
  return plan;
}

absl::StatusOr<Stepping> Stepping::Start(Request whole, StepPlan plan, Clock::time_point deadline,
                                         HostPool& pool) {
  Stepping stepping(std::move(plan), deadline, pool);
  if (stepping.plan_.workspaces.empty()) {
    stepping.requests_.push_back(std::move(whole));
    stepping.indices_ = {0};
  } else {
    BALLAST_RETURN_IF_ERROR(stepping.Divide(whole));
  }
  return stepping;
}

absl::Status Stepping::Divide(const Request& whole) {
  std::vector<int64_t> lengths = whole.sequence_lengths;
  if (lengths.empty()) lengths = {TokensSent(whole).value_or(0)};
  std::vector<int64_t> token_starts = {0};
  std::vector<int64_t> sequence_starts = {0};
  for (const int64_t length : lengths) {
    if (length < 0 || length > TensorType::kMaxElements) {
      return InvalidArgument("a sequence's length is ", length);
    }
    token_starts.push_back(token_starts.back() + length);
    sequence_starts.push_back(sequence_starts.back() + 1);
    indices_.push_back(static_cast<int>(requests_.size()));
    requests_.push_back({.program = whole.program,
                         .position = plan_.positions[indices_.back()],
                         .device = whole.device,
                         .workspace = plan_.workspaces[indices_.back()],
                         .profile = whole.profile,
                         .caller = whole.caller});
    requests_.back().may_wait = requests_.size() == 1;
  }

  for (const Request::Input& input : whole.inputs) {
    const auto& tensor = std::get<HostTensor>(input.source);
    const ValueType* declared = DeclaredType(whole, input);
    const bool by_token = declared != nullptr && declared->has_tokens();
    const bool has_rows = by_token || (declared != nullptr && declared->has_sequences());
    for (size_t i = 0; i < requests_.size(); ++i) {
      absl::StatusOr<HostTensor> part =
          has_rows
              ? RowsOf(tensor, by_token ? token_starts : sequence_starts, i, *pool_, whole.caller)
              : CopyOf(tensor.type, tensor.data.data(), *pool_, whole.caller);
      if (!part.ok()) return InContext(Cat("input ", Quote(input.name)), part.status());
      requests_[i].inputs.push_back({input.name, *std::move(part)});
    }
  }
  return absl::OkStatus();
}

Stepping::Answer Stepping::Join(const Replies& replies) const {
  const bool lists = !plan_.workspaces.empty();
  if (!lists && !replies.front().ok()) return Refusal(replies.front().status());
  std::vector<const Reply*> stepped;
  for (const absl::StatusOr<Reply>& reply : replies) {
    if (reply.ok()) stepped.push_back(&*reply);
  }

  Answer answer;
  if (!stepped.empty()) answer.header = ToProto(*stepped.front(), std::nullopt);
  for (int output = 0; output < answer.header.outputs_size(); ++output) {
    for (const Reply* reply : stepped)
      answer.data.emplace_back(reply->outputs[output].tensor.data.span());
    if (!lists) continue;
    absl::StatusOr<v1::TensorType> type = JoinedType(stepped, output);
    if (!type.ok()) return Refusal(type.status());
    *answer.header.mutable_outputs(output)->mutable_type() = *std::move(type);
  }
  for (size_t i = 0; lists && i < replies.size(); ++i) {
    if (replies[i].ok()) {
      answer.header.add_stepped(indices_[i]);
    } else {
      v1::Failure& failure = *answer.header.add_failures();
      failure.set_index(indices_[i]);
      *failure.mutable_error() = ToProto(replies[i].status());
    }
  }
  return answer;
}

absl::Status Stepping::Advance(const Replies& replies) {
  std::vector<Request> last = std::exchange(requests_, {});
  const std::vector<int> last_indices = std::exchange(indices_, {});
  if (--plan_.steps == 0) return absl::OkStatus();
  const Clock::time_point deadline =
      plan_.timeout ? std::min(deadline_, server::After(Clock::now(), *plan_.timeout)) : deadline_;

  requests_.reserve(last.size());
  for (size_t i = 0; i < last.size(); ++i) {
    if (!replies[i].ok()) continue;
    BALLAST_ASSIGN_OR_RETURN(const bool stops, Stops(*replies[i]));
    if (stops) continue;
    Request& request = last[i];
    if (request.position) *request.position += TokensSent(request).value_or(0);
    BALLAST_RETURN_IF_ERROR(Feed(*replies[i], request));
    request.sequence_lengths.clear();
    request.caller.deadline = deadline;
    request.may_wait = requests_.empty();
    requests_.push_back(std::move(request));
    indices_.push_back(last_indices[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Stepping::Stops(const Reply& reply) const {
  if (!plan_.stop_output) return false;
  const auto& [name, tensor, kept] = reply.outputs[*plan_.stop_output];
  if (tensor.type.dtype() != DType::kI32) {
    return InvalidArgument("the loop stops by ", Quote(name), ", which is ", tensor.type.ToString(),
                           " and must be i32");
  }
  for (int64_t i = 0; i < tensor.type.elements(); ++i) {
    int32_t value = 0;
    std::memcpy(&value, tensor.data.data() + i * sizeof(value), sizeof(value));
    if (std::ranges::binary_search(plan_.stop_values, value)) return true;
  }
  return false;
}

absl::Status Stepping::Feed(const Reply& reply, Request& request) const {
  for (const auto& [output, input] : plan_.feed) {
    const HostTensor& from = reply.outputs[output].tensor;
    auto& to = request.inputs[input].source;
    if (const auto* sent = std::get_if<HostTensor>(&to);
        sent != nullptr && sent->type == from.type) {
      std::ranges::copy(from.data.span(), sent->data.data());
    } else {
      BALLAST_ASSIGN_OR_RETURN(to, CopyOf(from.type, from.data.data(), *pool_, request.caller));
    }
  }
  return absl::OkStatus();
}

}  // namespace ballast::wire
