#include "server/rpc/shared_transport.h"

#include <sys/socket.h>

#include "server/wire/common.h"

namespace ballast::server {
namespace {

// A message gets memory only as its bytes arrive, and a stream keeps no more than this of it.
constexpr size_t kMessageStepBytes = 2 * framing::kFrameDataBytes;
// Looking at the socket costs a twentieth of a small request.
constexpr std::chrono::milliseconds kLookInterval{1};

int64_t PageAfter(int64_t bytes) {
  constexpr int64_t kPageBytes = 4096;
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

}  // namespace

SharedTransport::SharedTransport(shared::Descriptor socket, Headers headers, const Limits& limits,
                                 SharedAreas& areas)
    : socket_(std::move(socket)),
      headers_(std::move(headers)),
      limits_(limits),
      areas_(areas),
      pipe_(socket_.get(), shared::Pipe::End::kServer) {}

std::optional<Transport::Message> SharedTransport::Read() {
  if (!pipe_.is_attached()) fault_ = Open();
  if (message_.capacity() > kMessageStepBytes) std::string().swap(message_);
  shared::Envelope envelope;
  if (!fault_.ok() || !pipe_.Read(std::as_writable_bytes(std::span(&envelope, 1)))) return {};
  fault_ = Check(envelope);
  if (!fault_.ok() || !ReadMessage(envelope.message_bytes)) return {};

  const auto in_area = static_cast<int64_t>(envelope.area_bytes);
  Message message = {.bytes = &reader_.emplace(message_.data(), static_cast<int>(message_.size())),
                     .size = std::ssize(message_) + in_area};
  request_bytes_ += message.size;
  if ((envelope.flags & shared::Envelope::kOffersArea) != 0) {
    offered_ = true;
    reply_offset_ = PageAfter(in_area);
    message.shared = {.data = area().first(in_area), .room = area().subspan(reply_offset_)};
  }
  return message;
}

bool SharedTransport::Place(std::span<const framing::Bytes> tensors, const Caller& caller) {
  const int64_t bytes = framing::SizeOf(tensors);
  const int64_t request_bytes = std::exchange(request_bytes_, 0);
  if (!std::exchange(offered_, false)) return false;

  const SharedAreas::Area old = area_;  // Some of `tensors` may be in it.
  const int64_t wanted = PageAfter(request_bytes) + bytes;
  if (std::max(request_bytes, bytes) >= shared::kLeastAreaBytes && wanted > std::ssize(area())) {
    shared::Descriptor descriptor;
    SharedAreas::Area larger = areas_.Make(wanted, caller.client, descriptor);
    if (larger && SendMemory(descriptor)) {
      area_ = std::move(larger);
      placed_.flags = shared::Envelope::kNewArea;
    }
  }
  if (bytes == 0 || reply_offset_ + bytes > std::ssize(area())) return false;
  framing::Scatter room;
  room.AddTarget(area().subspan(reply_offset_, bytes));
  room.Write(tensors);
  placed_.area_offset = reply_offset_;
  placed_.area_bytes = bytes;
  return true;
}

bool SharedTransport::Write(std::string_view prefix, std::span<const framing::Bytes> data,
                            const std::shared_ptr<const void>& /*owner*/) {
  shared::Envelope envelope = std::exchange(placed_, {});
  envelope.message_bytes = static_cast<uint32_t>(std::ssize(prefix) + framing::SizeOf(data));
  return !IsGone() && pipe_.Write(envelope, prefix, data);
}

void SharedTransport::Cancel(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  if (ended_.exchange(true)) return;
  if (!status.ok()) {
    shared::Notify(socket_.get(), shared::kEnd, -1, wire::ToProto(status).SerializeAsString());
  }
  shutdown(socket_.get(), SHUT_RDWR);
}

Caller SharedTransport::caller() {
  return {.cancelled = [this] { return IsGone(); }};
}

std::string SharedTransport::peer() const { return Cat("fd:", socket_.get()); }

std::string_view SharedTransport::header(const char* name) const {
  const auto found = headers_.find(name);
  return found == headers_.end() ? std::string_view() : found->second;
}

absl::Status SharedTransport::Open() {
  shared::Descriptor descriptor;
  pipe_.Attach(shared::Memory::Create(shared::kMailboxBytes, descriptor));
  if (pipe_.is_attached() && SendMemory(descriptor)) return absl::OkStatus();
  if (pipe_.IsOver()) return absl::CancelledError("the client has gone");
  return Error(Reason::kOverloaded, "", "the server cannot get memory to share with a client");
}

absl::Status SharedTransport::Check(const shared::Envelope& envelope) const {
  if (envelope.message_bytes > std::min<int64_t>(limits_.max_message_bytes, INT_MAX)) {
    return absl::ResourceExhaustedError(Cat("a message takes ", ByteCount(envelope.message_bytes),
                                            ", and --max_message_bytes is ",
                                            ByteCount(limits_.max_message_bytes)));
  }
  const bool offers = (envelope.flags & shared::Envelope::kOffersArea) != 0;
  if (envelope.area_offset == 0 && envelope.area_bytes <= (offers ? area().size() : 0)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "a request's data must be at the start of an area that it offers, and fit");
}

bool SharedTransport::ReadMessage(size_t bytes) {
  for (size_t done = 0; done < bytes; done = message_.size()) {
    message_.resize(std::min(bytes, done + kMessageStepBytes));
    if (!pipe_.Read(std::as_writable_bytes(std::span(message_)).subspan(done))) return false;
  }
  message_.resize(bytes);
  return true;
}

bool SharedTransport::SendMemory(const shared::Descriptor& descriptor) {
  const std::scoped_lock lock(mutex_);
  return !ended_ && shared::Notify(socket_.get(), shared::kMemory, descriptor.get());
}

bool SharedTransport::IsGone() {
  if (const Clock::time_point now = Clock::now(); now >= next_look_) {
    if (pipe_.IsOver()) return true;
    next_look_ = now + kLookInterval;
  }
  return ended_;
}

}  // namespace ballast::server
