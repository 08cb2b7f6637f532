#include "server/rpc/call.h"

#include <utility>

namespace ballast::server {
namespace {

using google::protobuf::MessageLite;

absl::Status ClientGone() { return absl::CancelledError("the client has gone"); }

absl::Status Malformed(const MessageLite& message) {
  return InvalidArgument("a message is not a valid ", std::string(message.GetTypeName()),
                         ": it is damaged, or has text that is not UTF-8");
}

}  // namespace

absl::Status Call::Require(Role role) const {
  if (role_ >= role) return absl::OkStatus();
  return absl::PermissionDeniedError("this call needs a token with the `manage` role");
}

absl::StatusOr<std::optional<framing::Frame>> Call::ReadFrame(Wait wait) {
  BALLAST_ASSIGN_OR_RETURN(const std::optional<Transport::Message> message, Receive(wait));
  if (!message) return std::nullopt;
  std::optional<framing::Frame> frame = framing::ParseFrame(*message->bytes);
  if (!frame) return InvalidArgument("a message of ", message->size, " bytes is not Protobuf");
  if (frame->header) BALLAST_RETURN_IF_ERROR(CheckHeaderSize(std::ssize(*frame->header)));
  shared_ = message->shared;
  if (!shared_.data.empty()) frame->data = {shared_.data};
  return frame;
}

absl::StatusOr<bool> Call::Read(MessageLite& message, Wait wait) {
  BALLAST_ASSIGN_OR_RETURN(const std::optional<Transport::Message> bytes, Receive(wait));
  if (!bytes) return false;
  BALLAST_RETURN_IF_ERROR(CheckHeaderSize(bytes->size));
  if (!message.ParseFromZeroCopyStream(bytes->bytes)) return Malformed(message);
  return true;
}

absl::Status Call::ReadRequest(MessageLite& request) {
  BALLAST_ASSIGN_OR_RETURN(const bool read, Read(request, Wait::kWithinRequest));
  return read ? absl::OkStatus() : InvalidArgument("the call has no request");
}

absl::Status Call::Write(const MessageLite& message) {
  return Send(message.SerializeAsString(), {}, nullptr) ? absl::OkStatus() : ClientGone();
}

absl::Status Call::WriteFrames(const MessageLite* header, std::span<const framing::Bytes> tensors,
                               framing::More more, const std::shared_ptr<const void>& owner) {
  const auto send = [&](std::string_view prefix, std::span<const framing::Bytes> data) {
    return Send(prefix, data, owner);
  };
  if (transport_.Place(tensors, caller_))
    metrics_.Sent(framing::SizeOf(std::exchange(tensors, {})));
  return framing::WriteFrames(header, tensors, more, send) ? absl::OkStatus() : ClientGone();
}

absl::StatusOr<std::optional<Transport::Message>> Call::Receive(Wait wait) {
  if (!watch_.BeginWait(wait)) return watch_.status();
  const std::optional<Transport::Message> message = transport_.Read();
  if (!watch_.EndWait(message ? message->size : 0)) return watch_.status();
  if (message) {
    metrics_.Received(message->size);
  } else if (wait == Wait::kWithinRequest) {
    // A client that vanishes looks like one that has finished, but its request must not count.
    BALLAST_RETURN_IF_ERROR(caller_.Check());
  }
  return message;
}

bool Call::Send(std::string_view prefix, std::span<const framing::Bytes> data,
                const std::shared_ptr<const void>& owner) {
  const int64_t bytes = std::ssize(prefix) + framing::SizeOf(data);
  metrics_.Sent(bytes);
  if (!watch_.BeginWait(Wait::kWithinRequest)) return false;
  const bool written = transport_.Write(prefix, data, owner);
  return watch_.EndWait(bytes) && written;
}

absl::Status Call::CheckHeaderSize(int64_t bytes) const {
  if (bytes <= limits_.max_header_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(Cat("apart from tensors, the request takes ",
                                          ByteCount(bytes), ", and --max_header_bytes is ",
                                          ByteCount(limits_.max_header_bytes)));
}

absl::Status ParseHeader(const framing::Frame& frame, MessageLite& header) {
  if (!frame.header) return InvalidArgument("the first message of a request has no header");
  return header.ParseFromString(*frame.header) ? absl::OkStatus() : Malformed(header);
}

absl::Status CheckNoHeader(const framing::Frame& frame) {
  if (!frame.header) return absl::OkStatus();
  return InvalidArgument("a second header came in the middle of a request");
}

}  // namespace ballast::server
