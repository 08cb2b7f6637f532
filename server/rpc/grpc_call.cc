#include "server/rpc/grpc_call.h"

#include <utility>

#include "absl/strings/str_replace.h"
#include "ballast/grpc_transport.h"
#include "grpc/grpc.h"
#include "server/wire/common.h"

namespace ballast::server {
namespace {

// For a client that calls in a loop, or is in the middle of a large request.
constexpr std::chrono::microseconds kPromptWait{1500};

gpr_timespec AtOnce() { return gpr_inf_past(GPR_CLOCK_MONOTONIC); }

grpc_completion_queue* QueueThatDoesNotPoll() {
  const grpc_completion_queue_attributes attributes = {GRPC_CQ_CURRENT_VERSION, GRPC_CQ_NEXT,
                                                       GRPC_CQ_NON_POLLING, nullptr};
  return grpc_completion_queue_create(grpc_completion_queue_factory_lookup(&attributes),
                                      &attributes, nullptr);
}

grpc::Status ToGrpc(const absl::Status& status, grpc::ServerContext& context) {
  if (status.ok()) return grpc::Status::OK;
  const v1::Error error = wire::ToProto(status);
  context.AddTrailingMetadata(std::string(framing::kErrorTrailer), error.SerializeAsString());
  return {static_cast<grpc::StatusCode>(error.code()), error.message()};
}

}  // namespace

GrpcCall::GrpcCall(Pumps& pumps) : pumps_(pumps), queue_(QueueThatDoesNotPoll()) {}

void GrpcCall::Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& arrivals) {
  context_.AsyncNotifyWhenDone(&ended_);
  service.RequestCall(&context_, &stream_, &queue_, &arrivals, this);
}

void GrpcCall::Finish(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  stream_.Finish(ToGrpc(status, context_), &outcome_);
  Await();
  AwaitEnd();
}

void GrpcCall::Refuse(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  Cancel(status);
  AwaitEnd();
}

std::optional<Transport::Message> GrpcCall::Read() {
  reader_.reset();
  message_.Clear();
  const std::scoped_lock lock(mutex_);
  if (!Receive()) {
    // The call's end may be told later, and until then this would look like a client's last word.
    if (grpc_call_failed_before_recv_message(context_.c_call()) != 0) failed_ = true;
    return std::nullopt;
  }
  return Message{&reader_.emplace(&message_), static_cast<int64_t>(message_.Length())};
}

bool GrpcCall::Write(std::string_view prefix, std::span<const framing::Bytes> data,
                     const std::shared_ptr<const void>& owner) {
  const std::scoped_lock lock(mutex_);
  stream_.Write(framing::ToByteBuffer(prefix, data, owner), &outcome_);
  return Await();
}

// TryCancel() can say only CANCELLED, which tells a client not to try again.
void GrpcCall::Cancel(const absl::Status& status) {
  grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(status.code()),
                               std::string(status.message()).c_str(), nullptr);
}

Caller GrpcCall::caller() {
  const Seconds left = context_.deadline() - std::chrono::system_clock::now();
  return {.deadline = After(Clock::now(), left), .cancelled = [this] { return HasEnded(); }};
}

std::string GrpcCall::peer() const {
  return absl::StrReplaceAll(context_.peer(),
                             {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

std::string_view GrpcCall::header(const char* name) const {
  const auto found = context_.client_metadata().find(name);
  if (found == context_.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// An early run asks from another thread. If the handler is waiting then, it hears of the end
// itself.
bool GrpcCall::HasEnded() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) TakeEvent(AtOnce());
  return ended_ || failed_;
}

bool GrpcCall::TakeEvent(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  if (tag == &ended_) {
    ended_ = true;
  } else {
    outcome_ = ok;
  }
  return true;
}

void GrpcCall::AwaitEvent() {
  if (TakeEvent(AtOnce())) return;
  pumps_.Resume();
  TakeEvent(gpr_inf_future(GPR_CLOCK_MONOTONIC));
}

bool GrpcCall::Await() {
  while (!outcome_) AwaitEvent();
  return std::exchange(outcome_, std::nullopt).value_or(false);
}

void GrpcCall::AwaitEnd() {
  while (!ended_) AwaitEvent();
}

bool GrpcCall::Receive() {
  const Clock::time_point start = Clock::now();
  stream_.Read(&message_, &outcome_);
  const auto has_come = [this] { return TakeEvent(AtOnce()); };
  if (is_prompt_ && !has_come() && !pumps_.StandIn(this, has_come)) {
    const Pumps::Expectation expectation(pumps_);
    TakeEvent(gpr_time_from_micros(kPromptWait.count(), GPR_TIMESPAN));
  }
  const bool came = Await();
  pumps_.NoteMessage(this);
  is_prompt_ = Clock::now() - start < kPromptWait;
  return came;
}

}  // namespace ballast::server
