#include "server/wire/request.h"

#include <algorithm>

#include "server/wire/common.h"
#include "server/wire/program.h"

namespace ballast::wire {
namespace {

constexpr const char* kResultName = "y";
constexpr int kPackedRank = 3;

absl::StatusOr<Request> NewRequest(const v1::RequestOptions& options, const Caller& caller) {
  BALLAST_RETURN_IF_ERROR(CheckOptionalName("the device", options.device()));
  BALLAST_RETURN_IF_ERROR(CheckOptionalName("the workspace's id", options.workspace()));
  Request request{.device = options.device(),
                  .workspace = options.workspace(),
                  .profile = options.profile(),
                  .caller = caller};
  BALLAST_RETURN_IF_ERROR(Renew(request, options, caller));
  return request;
}

template <class Header>
void SetSequences(const Header& header, Request& request) {
  request.sequence_lengths = ToVector(header.sequence_lengths());
  if (header.has_position()) request.position = header.position();
}

absl::StatusOr<Request::Input> ToInput(const std::string& name, const v1::Operand& operand) {
  if (operand.has_sent()) {
    absl::StatusOr<TensorType> type = ToTensorType(operand.sent());
    if (!type.ok()) return InContext(Cat("input ", Quote(name)), type.status());
    return Request::Input{name, HostTensor{*std::move(type)}};
  }
  if (!operand.has_kept()) {
    return InvalidArgument("input ", Quote(name), " must be `sent` or `kept`");
  }
  BALLAST_RETURN_IF_ERROR(CheckName("a kept tensor's name", operand.kept()));
  return Request::Input{name, KeptName{operand.kept()}};
}

// How an operand's shape is declared in its one-op program.
enum class Axis : uint8_t {
  kFixed,
  kTokensIfPacked,  // [tokens, heads, size], if it has that rank.
  kFlattenIfSent,   // [tokens, columns].
};

// Builds a program of one op, and the request that runs it.
class SingleOp {
 public:
  template <class Header>
  static absl::StatusOr<SingleOp> Start(const Header& header, DecodeContext context) {
    BALLAST_ASSIGN_OR_RETURN(Request request, NewRequest(header.options(), context.caller));
    BALLAST_RETURN_IF_ERROR(CheckOptionalName("`keep`", header.keep()));
    if (!header.keep().empty()) request.keep[kResultName] = header.keep();
    SingleOp single(std::move(request), context);
    single.program_.add_outputs(kResultName);
    single.program_.add_ops()->add_outputs(kResultName);
    single.op().set_output_dtype(header.output_dtype());
    return single;
  }

  v1::Op& op() { return *program_.mutable_ops(0); }
  Request& request() { return decoded_.request; }

  // If `operand` is sent or kept, makes it an input called `name`. The order of the calls is that
  // of the request's data.
  absl::Status Bind(const std::string& name, v1::Operand& operand, Axis axis = Axis::kFixed) {
    if (operand.has_value()) {
      return InvalidArgument("operand ", name, " is a `value`, which only a program has");
    }
    if (!operand.has_sent() && !operand.has_kept()) return absl::OkStatus();

    BALLAST_ASSIGN_OR_RETURN(Request::Input input, ToInput(name, operand));
    auto* sent = std::get_if<HostTensor>(&input.source);
    const bool flatten = axis == Axis::kFlattenIfSent && sent != nullptr && sent->type.rank() > 0;
    if (flatten) BALLAST_RETURN_IF_ERROR(Flatten(sent->type));
    BALLAST_ASSIGN_OR_RETURN(const TensorType type, sent ? sent->type : KeptType(operand.kept()));

    NamedValueType declared{name, {type.dtype(), type.shape()}};
    if (flatten || (axis == Axis::kTokensIfPacked && type.rank() == kPackedRank)) {
      declared.type.shape.front() = kTokensAxis;
    }
    *program_.add_inputs() = ToProto(declared);
    request().inputs.push_back(std::move(input));
    operand.set_value(name);
    return absl::OkStatus();
  }

  absl::StatusOr<Decoded> Finish() && {
    BALLAST_ASSIGN_OR_RETURN(request().program, ToProgram(program_, context_.limits));
    decoded_.is_repeatable = request().workspace.empty();
    return std::move(decoded_);
  }

 private:
  SingleOp(Request request, DecodeContext context)
      : context_(context), decoded_{std::move(request)} {}

  absl::Status Flatten(TensorType& type) {
    decoded_.leading.emplace(type.shape().begin(), type.shape().end() - 1);
    BALLAST_ASSIGN_OR_RETURN(type, TensorType::Make(type.dtype(), {type.rows(), type.columns()}));
    return absl::OkStatus();
  }

  // Should the tensor change before the request runs, the engine finds that it no longer fits.
  absl::StatusOr<TensorType> KeptType(const std::string& name) {
    if (request().workspace.empty()) {
      return InvalidArgument("the request names the kept tensor ", Quote(name),
                             " but no workspace");
    }
    if (!workspace_) {
      BALLAST_ASSIGN_OR_RETURN(workspace_,
                               context_.engine.GetWorkspace(request().workspace, request().caller));
    }
    const auto kept = std::ranges::find(workspace_->tensors, name, &NamedTensorType::name);
    if (kept != workspace_->tensors.end()) return kept->type;
    return Error(Reason::kTensorNotFound, name, Cat("the workspace keeps no tensor ", Quote(name)));
  }

  DecodeContext context_;
  Decoded decoded_;
  v1::Program program_;
  std::optional<WorkspaceInfo> workspace_;
};

}  // namespace

absl::StatusOr<Decoded> Decode(const v1::LinearRequest::Header& header, DecodeContext context) {
  BALLAST_ASSIGN_OR_RETURN(SingleOp single, SingleOp::Start(header, context));
  v1::LinearOp& op = *single.op().mutable_linear() = header.op();
  // A kept result has no reply in which to get its leading dimensions back.
  const Axis rows = header.keep().empty() ? Axis::kFlattenIfSent : Axis::kFixed;
  BALLAST_RETURN_IF_ERROR(single.Bind("x", *op.mutable_x(), rows));
  BALLAST_RETURN_IF_ERROR(single.Bind("bias", *op.mutable_bias()));
  return std::move(single).Finish();
}

absl::StatusOr<Decoded> Decode(const v1::AttentionRequest::Header& header, DecodeContext context) {
  BALLAST_ASSIGN_OR_RETURN(SingleOp single, SingleOp::Start(header, context));
  v1::AttentionOp& op = *single.op().mutable_attention() = header.op();
  const Axis keys = op.key_lengths().empty() ? Axis::kTokensIfPacked : Axis::kFixed;
  BALLAST_RETURN_IF_ERROR(single.Bind("q", *op.mutable_q(), Axis::kTokensIfPacked));
  BALLAST_RETURN_IF_ERROR(single.Bind("k", *op.mutable_k(), keys));
  BALLAST_RETURN_IF_ERROR(single.Bind("v", *op.mutable_v(), keys));
  BALLAST_RETURN_IF_ERROR(single.Bind("mask", *op.mutable_mask()));
  BALLAST_RETURN_IF_ERROR(single.Bind("sinks", *op.mutable_sinks()));
  SetSequences(header, single.request());
  return std::move(single).Finish();
}

absl::StatusOr<Decoded> Decode(const v1::ElementwiseRequest::Header& header,
                               DecodeContext context) {
  BALLAST_ASSIGN_OR_RETURN(SingleOp single, SingleOp::Start(header, context));
  v1::ElementwiseOp& op = *single.op().mutable_elementwise() = header.op();
  BALLAST_RETURN_IF_ERROR(single.Bind("a", *op.mutable_a()));
  BALLAST_RETURN_IF_ERROR(single.Bind("b", *op.mutable_b()));
  BALLAST_RETURN_IF_ERROR(single.Bind("c", *op.mutable_c()));
  return std::move(single).Finish();
}

absl::StatusOr<Decoded> Decode(const v1::RunRequest::Header& header, DecodeContext context) {
  BALLAST_ASSIGN_OR_RETURN(Request request, NewRequest(header.options(), context.caller));
  SetSequences(header, request);

  BALLAST_RETURN_IF_ERROR(CheckCount("inputs", header.inputs_size(), kMaxTensors));
  for (const v1::Binding& binding : header.inputs()) {
    BALLAST_RETURN_IF_ERROR(CheckName("an input's name", binding.name()));
    BALLAST_ASSIGN_OR_RETURN(Request::Input input, ToInput(binding.name(), binding.operand()));
    request.inputs.push_back(std::move(input));
  }
  BALLAST_RETURN_IF_ERROR(CheckCount("outputs to keep", header.keep_size(), kMaxTensors));
  for (const auto& [output, name] : header.keep()) {
    BALLAST_RETURN_IF_ERROR(CheckName("the name of an output to keep", output));
    BALLAST_RETURN_IF_ERROR(CheckName("a kept tensor's name", name));
    request.keep[output] = name;
  }

  if (header.has_program()) {
    BALLAST_ASSIGN_OR_RETURN(request.program, ToProgram(header.program(), context.limits));
  } else {
    BALLAST_RETURN_IF_ERROR(CheckName("the program's id", header.program_id()));
    BALLAST_ASSIGN_OR_RETURN(request.program,
                             context.engine.FindProgram(header.program_id(), context.caller.token));
  }
  BALLAST_ASSIGN_OR_RETURN(std::optional<StepPlan> steps, ToStepPlan(header, request));
  return Decoded{.request = std::move(request), .steps = std::move(steps)};
}

absl::Status Renew(Request& request, const v1::RequestOptions& options, const Caller& caller) {
  request.await_input = nullptr;
  if (!options.has_timeout()) return absl::OkStatus();
  BALLAST_ASSIGN_OR_RETURN(const Seconds timeout, ToSeconds("a timeout", options.timeout()));
  request.caller.deadline = std::min(caller.deadline, server::After(Clock::now(), timeout));
  return absl::OkStatus();
}

absl::StatusOr<framing::Scatter> AllocateInputs(Request& request, HostPool& pool,
                                                const server::Limits& limits,
                                                std::span<std::byte> lent) {
  std::vector<HostTensor*> sent;
  int64_t bytes = 0;
  for (Request::Input& input : request.inputs) {
    if (auto* tensor = std::get_if<HostTensor>(&input.source)) {
      sent.push_back(tensor);
      bytes += tensor->type.bytes();
    }
  }
  if (bytes > limits.max_request_bytes) {
    return absl::ResourceExhaustedError(Cat("the request's tensors take ", ByteCount(bytes),
                                            ", and --max_request_bytes is ",
                                            ByteCount(limits.max_request_bytes)));
  }
  if (bytes != std::ssize(lent)) lent = {};
  framing::Scatter scatter;
  for (HostTensor* tensor : sent) {
    BALLAST_ASSIGN_OR_RETURN(tensor->data,
                             pool.Acquire(tensor->type.bytes(), request.caller, lent));
    scatter.AddTarget(tensor->data.span());
  }
  return scatter;
}

void FreeInputs(Request& request) {
  for (Request::Input& input : request.inputs) {
    if (auto* tensor = std::get_if<HostTensor>(&input.source)) tensor->data = {};
  }
}

absl::Status CheckFilled(const framing::Scatter& inputs) {
  if (inputs.received() == inputs.expected()) return absl::OkStatus();
  return InvalidArgument("the request's tensors take ", inputs.expected(),
                         " bytes, but its data has ", inputs.received());
}

Shape Unflatten(const TensorType& output, const std::optional<Shape>& leading) {
  Shape shape = leading.value_or(output.shape());
  if (leading) shape.push_back(output.columns());
  return shape;
}

v1::ReplyHeader ToProto(const Reply& reply, const std::optional<Shape>& leading) {
  v1::ReplyHeader header;
  header.set_device(reply.device);
  header.set_weights_version(reply.weights_version);
  for (const Reply::Output& output : reply.outputs) {
    v1::Output& proto = *header.add_outputs();
    proto.set_name(output.name);
    proto.set_kept(output.kept);
    const TensorType& type = output.tensor.type;
    *proto.mutable_type() = ToProto(type.dtype(), Unflatten(type, leading));
  }
  v1::Timing& timing = *header.mutable_timing();
  timing.set_queue_seconds(reply.timing.queue_seconds);
  timing.set_copy_seconds(reply.timing.copy_seconds);
  timing.set_compute_seconds(reply.timing.compute_seconds);
  for (const OpTiming& op : reply.profile) {
    v1::OpTiming& proto = *header.add_profile();
    proto.set_index(op.index);
    proto.set_op(std::string(op.op));
    proto.set_dtype(ToProto(op.dtype));
    proto.set_seconds(op.seconds);
  }
  return header;
}

}  // namespace ballast::wire
