#include "engine/run/job.h"

#include <algorithm>
#include <map>

namespace ballast {
namespace {

bool Agrees(const ValueType& declared, const TensorType& given) {
  return declared.dtype == given.dtype() &&
         std::ranges::equal(declared.shape, given.shape(), [](int64_t wanted, int64_t size) {
           return wanted == size || wanted == kTokensAxis;
         });
}

}  // namespace

Slice::Part Slice::PartOf(int64_t sequence) const {
  const int64_t start = job->starts_[sequence];
  const int64_t first = std::max(start, first_token);
  return {.position = job->request().position.value_or(0) + first - start,
          .tokens = std::min(job->starts_[sequence + 1], end_token) - first};
}

absl::StatusOr<Job> Job::Make(std::shared_ptr<const Executable> executable, const Request& request,
                              Workspace* workspace, HostPool& host_pool) {
  Job job(std::move(executable), request, workspace);
  const CheckedProgram& program = job.executable_->checked;
  BALLAST_ASSIGN_OR_RETURN(const int64_t tokens, job.BindInputs());
  BALLAST_ASSIGN_OR_RETURN(const BatchShape shape, job.DivideTokens(tokens));
  for (const auto& check : program.request_checks) BALLAST_RETURN_IF_ERROR(check(shape));

  if (!program.cache.empty()) {
    BALLAST_RETURN_IF_ERROR(job.NeedWorkspace("the program has a KV cache"));
    if (!request.position || shape.sequences != 1) {
      return InvalidArgument("a step with a KV cache must state its position, and be one sequence");
    }
    BALLAST_ASSIGN_OR_RETURN(
        job.pages_,
        workspace->PrepareAppend(*job.executable_, *request.position, tokens, job.change_));
  }
  BALLAST_RETURN_IF_ERROR(job.PrepareOutputs(shape, host_pool));
  return job;
}

absl::Status Job::NeedWorkspace(std::string_view why) const {
  if (workspace_ != nullptr) return absl::OkStatus();
  return InvalidArgument(why, ", but the request names no workspace");
}

absl::StatusOr<int64_t> Job::BindInputs() {
  std::map<std::string_view, const Request::Input*> given;
  for (const Request::Input& input : request_->inputs) {
    if (!given.emplace(input.name, &input).second) {
      return InvalidArgument("input ", Quote(input.name), " is given twice");
    }
  }
  std::optional<int64_t> tokens;
  for (const auto& [name, declared] : executable_->program->inputs()) {
    const auto found = given.extract(name);
    if (found.empty()) return InvalidArgument("input ", Quote(name), " is missing");
    BALLAST_ASSIGN_OR_RETURN(const TensorType* type, BindInput(*found.mapped()));
    if (!Agrees(declared, *type)) {
      return InvalidArgument("input ", Quote(name), " is ", type->ToString(),
                             ", and the program needs ", declared.ToString());
    }
    if (declared.open_axis() == 0) continue;
    if (tokens && *tokens != type->shape()[0]) {
      return InvalidArgument("input ", Quote(name), " has ", type->shape()[0],
                             " tokens, and an earlier one has ", *tokens);
    }
    tokens = type->shape()[0];
  }
  if (!given.empty()) {
    return InvalidArgument("the program has no input ", Quote(given.begin()->first));
  }
  return tokens.value_or(0);
}

absl::StatusOr<const TensorType*> Job::BindInput(const Request::Input& input) {
  if (const auto* sent = std::get_if<HostTensor>(&input.source)) {
    inputs_.push_back({sent->data.data(), true});
    return &sent->type;
  }
  BALLAST_RETURN_IF_ERROR(NeedWorkspace("an input is a kept tensor"));
  BALLAST_ASSIGN_OR_RETURN(const Workspace::Tensor* kept,
                           workspace_->Find(std::get<KeptName>(input.source).name));
  inputs_.push_back({kept->buffer.data(), false});
  return &kept->type;
}

absl::StatusOr<BatchShape> Job::DivideTokens(int64_t tokens) {
  const int64_t position = request_->position.value_or(0);
  if (position < 0 || tokens > kMaxTokens - position) {
    return InvalidArgument(tokens, " tokens from position ", position, " do not lie within 0 to ",
                           kMaxTokens);
  }
  BatchShape shape = {.tokens = tokens};
  starts_ = {0};
  const std::vector<int64_t>& stated = request_->sequence_lengths;
  for (const int64_t length : stated.empty() ? std::span<const int64_t>(&tokens, 1) : stated) {
    if (length < 0 || length > kMaxTokens) {
      return InvalidArgument("a sequence's length is ", length, ", outside 0 to ", kMaxTokens);
    }
    starts_.push_back(starts_.back() + length);
    shape.queries = std::max(shape.queries, length);
  }
  if (starts_.back() != tokens) {
    return InvalidArgument("the sequence lengths add up to ", starts_.back(),
                           ", but the inputs have ", tokens, " tokens");
  }
  shape.sequences = sequences();
  shape.keys = position + tokens;
  return shape;
}

absl::Status Job::PrepareOutputs(const BatchShape& shape, HostPool& host_pool) {
  const std::vector<std::string>& names = executable_->program->outputs();
  for (const auto& [name, kept_name] : request_->keep) {
    BALLAST_RETURN_IF_ERROR(NeedWorkspace("an output is to be kept"));
    if (std::ranges::find(names, name) == names.end()) {
      return InvalidArgument("cannot keep ", Quote(name), ": the program has no such output");
    }
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const auto keep = request_->keep.find(names[i]);
    Reply::Output output = {.name = names[i], .kept = keep != request_->keep.end()};
    HostTensor& tensor = output.tensor;
    BALLAST_ASSIGN_OR_RETURN(tensor.type, Resolve(executable_->checked.outputs[i], shape));
    Endpoint endpoint = {.on_host = !output.kept};
    if (output.kept) {
      BALLAST_ASSIGN_OR_RETURN(endpoint.data,
                               workspace_->PrepareKeep(keep->second, tensor.type, change_));
    } else {
      BALLAST_ASSIGN_OR_RETURN(tensor.data, host_pool.Acquire(tensor.type.bytes()));
      endpoint.data = tensor.data.data();
    }
    outputs_.push_back(endpoint);
    reply_.outputs.push_back(std::move(output));
  }
  return absl::OkStatus();
}

absl::Status Job::AwaitInput() const {
  const int64_t bytes = std::get<HostTensor>(request_->inputs.front().source).type.bytes();
  const int64_t tokens = starts_.back();
  const int64_t end = next_token_ + executable_->batch_tokens;
  const bool partly = executable_->checked.cut == Cut::kAnywhere && end < tokens;
  return request_->await_input(partly ? bytes / tokens * end : bytes);
}

Slice Job::TakeSlice(int64_t room) {
  const Cut cut = executable_->checked.cut;
  const int64_t limit = cut == Cut::kNowhere ? starts_.back() : next_token_ + room;
  Slice slice = {.job = this, .first_token = next_token_, .first_sequence = next_sequence_};

  // Whole sequences while they fit; then part of the next, or if none fitted, all of it.
  while (!finished() && starts_[next_sequence_ + 1] <= limit) ++next_sequence_;
  if (cut != Cut::kAnywhere && next_sequence_ == slice.first_sequence) ++next_sequence_;
  const bool partial = cut == Cut::kAnywhere && !finished() && starts_[next_sequence_] < limit;
  next_token_ = partial ? limit : starts_[next_sequence_];

  slice.end_token = next_token_;
  slice.end_sequence = next_sequence_ + (partial ? 1 : 0);
  return slice;
}

Reply Job::Commit() && {
  if (workspace_ != nullptr) workspace_->Commit(std::move(change_));
  return std::move(reply_);
}

}  // namespace ballast
