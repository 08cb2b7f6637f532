#include "engine/run/job.h"

#include <algorithm>

namespace ballast {
namespace {

absl::StatusOr<TensorType> TypeIn(const BatchShape& shape, const View& value) {
  Shape sizes;
  for (const Dim& dim : value.shape) {
    if (dim.count > TensorType::kMaxElements / std::max<int64_t>(shape.Size(dim.axis), 1)) {
      return InvalidArgument("an output, ", value.ToString(), ", would be too large");
    }
    sizes.push_back(shape.Size(dim));
  }
  return TensorType::Make(value.dtype, std::move(sizes));
}

}  // namespace

Slice::Part Slice::PartOf(int64_t sequence) const {
  const int64_t start = job->arguments_.starts[sequence];
  const int64_t first = std::max(start, first_token);
  return {.position = job->position() + first - start,
          .tokens = std::min(job->arguments_.starts[sequence + 1], end_token) - first};
}

absl::StatusOr<Job> Job::Make(std::shared_ptr<const Executable> executable, const Request& request,
                              Arguments arguments, Workspace* workspace, HostPool& host_pool,
                              const Repeat* repeat) {
  BALLAST_RETURN_IF_ERROR(executable->Admit(arguments.shape));
  Job job(std::move(executable), request, std::move(arguments), workspace);
  const Executable& program = *job.executable_;
  if (!program.graph.cache.empty()) BALLAST_RETURN_IF_ERROR(job.PrepareAppend());
  BALLAST_RETURN_IF_ERROR(job.PrepareOutputs(host_pool));
  if (repeat != nullptr) job.PrepareSteps(*repeat);
  if (workspace != nullptr) BALLAST_RETURN_IF_ERROR(job.EnterWorkspace());
  job.reply_.weights_version = program.weights_version;

  // Up to this many tokens, reading the weights takes the time, and a batch does that once.
  constexpr int64_t kSharingTokens = 16;
  const BatchShape largest = job.LargestSlice();
  const auto sharing =
      static_cast<double>(program.mergeable ? std::min(largest.tokens, kSharingTokens) : 0);
  job.own_seconds_ =
      std::max(program.estimate.Seconds(largest) - sharing * program.estimate.for_weights, 0.0);
  return job;
}

BatchShape Job::LargestSlice() const {
  BatchShape shape = arguments_.shape;
  shape.tokens -= change_.reused;
  shape.queries -= change_.reused;
  if (executable_->graph.cache.empty()) shape.keys = 0;
  if (executable_->cut == Cut::kNowhere) return shape;
  if (executable_->cut == Cut::kAnywhere)
    shape.queries = std::min(shape.queries, executable_->batch_tokens);
  shape.tokens = std::min(shape.tokens, std::max(shape.queries, executable_->batch_tokens));
  shape.sequences = std::min(shape.sequences, executable_->batch_sequences);
  return shape;
}

absl::Status Job::PrepareAppend() {
  BALLAST_RETURN_IF_ERROR(NeedWorkspace(workspace_, "the program has a KV cache"));
  if (!request_->position || arguments_.shape.sequences != 1) {
    return InvalidArgument("a step with a KV cache must state its position, and be one sequence");
  }
  BALLAST_RETURN_IF_ERROR(workspace_->PrepareAppend(*executable_, *request_, arguments_, change_));
  next_token_ = change_.reused;
  return absl::OkStatus();
}

absl::Status Job::PrepareOutputs(HostPool& host_pool) {
  const std::vector<std::string>& names = executable_->program->outputs();
  for (const auto& [name, kept_name] : request_->keep) {
    BALLAST_RETURN_IF_ERROR(NeedWorkspace(workspace_, "an output is to be kept"));
    if (std::ranges::find(names, name) == names.end()) {
      return InvalidArgument("cannot keep ", Quote(name), ": the program has no such output");
    }
  }
  std::span<std::byte> lent = request_->reply_room;
  for (size_t i = 0; i < names.size(); ++i) {
    const auto keep = request_->keep.find(names[i]);
    Reply::Output output = {.name = names[i], .kept = keep != request_->keep.end()};
    HostTensor& tensor = output.tensor;
    BALLAST_ASSIGN_OR_RETURN(tensor.type, TypeIn(arguments_.shape, executable_->graph.outputs[i]));
    if (output.kept) {
      BALLAST_RETURN_IF_ERROR(workspace_->PrepareKeep(keep->second, tensor.type, change_));
    } else {
      BALLAST_ASSIGN_OR_RETURN(tensor.data,
                               host_pool.Acquire(tensor.type.bytes(), request_->caller, lent));
    }
    outputs_.push_back({.data = tensor.data.data()});
    reply_.outputs.push_back(std::move(output));
  }
  return absl::OkStatus();
}

void Job::PrepareSteps(const Repeat& repeat) {
  repeat_ = &repeat;
  const auto is_sent = [](const Request::Input& input) {
    return std::holds_alternative<HostTensor>(input.source);
  };
  if (change_.tokens != 1 || !request_->keep.empty() || request_->profile ||
      !std::ranges::all_of(request_->inputs, is_sent)) {
    return;
  }
  for (const auto& [output, input] : repeat.feed) {
    const HostTensor& from = reply_.outputs[output].tensor;
    const auto& to = std::get<HostTensor>(request_->inputs[input].source);
    if (from.type != to.type) return;
    if (to.type.bytes() > 0) feeds_.push_back({to.data.data(), from.data.data(), to.type.bytes()});
  }
  const int64_t limit = executable_->program->max_length();
  const int64_t room = (limit > 0 ? std::min(limit, kMaxTokens) : kMaxTokens) - position();
  most_steps_ = workspace_->PrepareSteps(std::min(repeat.most_steps, room), change_);
  rows_taken_.resize(inputs().size());
}

absl::Status Job::EnterWorkspace() {
  const Clock::time_point start = Clock::now();
  BALLAST_ASSIGN_OR_RETURN(pages_, workspace_->Enter(*request_, change_));
  reply_.timing.queue_seconds += Seconds(Clock::now() - start).count();
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Reply::Output& output = reply_.outputs[i];
    if (output.kept) outputs_[i] = change_.tensors.at(request_->keep.at(output.name)).endpoint();
  }
  return absl::OkStatus();
}

absl::Status Job::AwaitInput() const {
  const int64_t bytes = std::get<HostTensor>(request_->inputs.front().source).type.bytes();
  const int64_t tokens = arguments_.shape.tokens;
  const int64_t end = next_token_ + executable_->batch_tokens;
  const bool partly = executable_->cut == Cut::kAnywhere && end < tokens;
  return request_->await_input(partly ? bytes / tokens * end : bytes);
}

Slice Job::TakeSlice(int64_t room) {
  const Cut cut = executable_->cut;
  const std::vector<int64_t>& starts = arguments_.starts;
  const int64_t limit = cut == Cut::kNowhere ? starts.back() : next_token_ + room;
  Slice slice = {.job = this, .first_token = next_token_, .first_sequence = next_sequence_};
  const auto may_add_sequence = [&] {
    const int64_t taken = next_sequence_ - slice.first_sequence;
    return has_slices_left() && (cut == Cut::kNowhere || taken < executable_->batch_sequences);
  };

  // Whole sequences while they fit; then part of the next, or if none fitted, all of it.
  while (may_add_sequence() && starts[next_sequence_ + 1] <= limit) ++next_sequence_;
  if (cut != Cut::kAnywhere && next_sequence_ == slice.first_sequence) ++next_sequence_;
  const bool partial =
      cut == Cut::kAnywhere && may_add_sequence() && starts[next_sequence_] < limit;
  next_token_ = partial ? limit : starts[next_sequence_];

  goes_on_ = step_ + 1 < most_steps_ && Clock::now() < repeat_->until;
  slice.end_token = next_token_;
  slice.end_sequence = next_sequence_ + (partial ? 1 : 0);
  return slice;
}

void Job::EndStep() {
  if (repeat_ == nullptr || has_stopped()) return;
  for (size_t i = 0; i < rows_taken_.size(); ++i) {
    const View& input = executable_->graph.inputs[i];
    if (input.elements().axis != Axis::kTokens) continue;
    rows_taken_[i].append(reinterpret_cast<const char*>(inputs()[i].data),
                          ByteSize(input.dtype, input.elements().count));
  }
  ++steps_taken_;
  goes_on_ = repeat_->take(reply_) && goes_on_;
  reply_.timing = {};
  if (!goes_on_) return;
  for (const Feed& feed : feeds_) std::copy_n(feed.output, feed.bytes, feed.input);
  ++step_;
  next_token_ = next_sequence_ = 0;
}

Reply Job::Commit() && {
  if (most_steps_ > 1) {
    // The steps count as one of so many tokens, unless they differed in more than their rows.
    const auto has_changed = [this](int input) {
      return rows_taken_[input].empty() &&
             std::ranges::count(feeds_, inputs()[input].data, &Feed::input) > 0;
    };
    const bool is_traceable = std::ranges::none_of(executable_->recipe.inputs, has_changed);
    arguments_.shape.tokens = steps_taken_;
    for (size_t i = 0; i < rows_taken_.size(); ++i) {
      if (rows_taken_[i].empty()) continue;
      arguments_.inputs[i].data = reinterpret_cast<std::byte*>(rows_taken_[i].data());
    }
    workspace_->SettleSteps(*request_, arguments_, is_traceable, change_);
  }
  if (workspace_ != nullptr) workspace_->Commit(std::move(change_));
  return std::move(reply_);
}

}  // namespace ballast
