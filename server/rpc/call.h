// One RPC as its handler sees it, whatever its kind: messages in, messages out, and a status.
//
// Handlers are synchronous, each on a thread of its own, and only the handler uses its call.
// Every wait on the client is watched, so no handler waits for ever.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ballast/framing.h"
#include "engine/base/caller.h"
#include "engine/base/status.h"
#include "server/access/role.h"
#include "server/config/limits.h"
#include "server/metrics.h"
#include "server/rpc/watchdog.h"

namespace ballast::server {

// Pinned memory that the client can write too, and that it lends for one request.
struct SharedTensors {
  std::span<std::byte> data;  // The request's, in place of its message's.
  std::span<std::byte> room;  // A reply's tensors that fill it from the front are not copied.
};

// What a call needs of gRPC, or of shared memory.
class Transport {
 public:
  struct Message {
    google::protobuf::io::ZeroCopyInputStream* bytes;  // Valid until the next Read().
    int64_t size;
    SharedTensors shared;
  };

  virtual ~Transport() = default;

  // Nothing once the client has finished sending, or has gone.
  virtual std::optional<Message> Read() = 0;
  // Whether it has taken the tensors of a reply, so that only the header is left to write.
  virtual bool Place(std::span<const framing::Bytes> /*tensors*/, const Caller& /*caller*/) {
    return false;
  }
  // `owner`, if there is one, keeps `data` alive, and may be held for a while after the return.
  virtual bool Write(std::string_view prefix, std::span<const framing::Bytes> data,
                     const std::shared_ptr<const void>& owner) = 0;
  // The only method that another thread may call.
  virtual void Cancel(const absl::Status& status) = 0;

  virtual Caller caller() = 0;           // Its deadline, and whether it is cancelled.
  virtual std::string peer() const = 0;  // As Connections knows it.
  virtual std::string_view header(const char* name) const = 0;  // Empty if it was not sent.
};

class Call {
 public:
  Call(Transport& transport, Watchdog::Watch& watch, RpcMetrics& metrics, const Limits& limits,
       Role role, Caller caller)
      : transport_(transport),
        watch_(watch),
        metrics_(metrics),
        limits_(limits),
        role_(role),
        caller_(std::move(caller)) {}

  const Caller& caller() const { return caller_; }
  const Limits& limits() const { return limits_; }
  RpcMetrics& metrics() { return metrics_; }

  // Whether its stream is to end after the current request.
  bool is_retiring() const { return watch_.is_retiring(); }

  // PERMISSION_DENIED unless the client has at least this role.
  absl::Status Require(Role role) const;

  // These give nothing, or false, when the client has finished sending. A frame's data is valid
  // until the next read.
  absl::StatusOr<std::optional<framing::Frame>> ReadFrame(Wait wait);
  absl::StatusOr<bool> Read(google::protobuf::MessageLite& message, Wait wait);

  // That of the last frame.
  const SharedTensors& shared() const { return shared_; }

  // For a call that takes one request.
  absl::Status ReadRequest(google::protobuf::MessageLite& request);

  // The next message unparsed, and so not held to --max_header_bytes.
  absl::StatusOr<std::optional<Transport::Message>> Receive(Wait wait);
  absl::Status CheckHeaderSize(int64_t bytes) const;

  absl::Status Write(const google::protobuf::MessageLite& message);
  absl::Status WriteFrames(const google::protobuf::MessageLite* header,
                           std::span<const framing::Bytes> tensors, framing::More more,
                           const std::shared_ptr<const void>& owner = nullptr);

 private:
  bool Send(std::string_view prefix, std::span<const framing::Bytes> data,
            const std::shared_ptr<const void>& owner);

  Transport& transport_;
  Watchdog::Watch& watch_;
  RpcMetrics& metrics_;
  const Limits& limits_;
  const Role role_;
  const Caller caller_;
  SharedTensors shared_;
};

// Parses the header that the first message of a request must have.
absl::Status ParseHeader(const framing::Frame& frame, google::protobuf::MessageLite& header);

// INVALID_ARGUMENT if a later message of a request has a header.
absl::Status CheckNoHeader(const framing::Frame& frame);

struct Method {
  using Handler = std::function<absl::Status(Call&)>;

  std::string name;
  Role role;  // The least that may call it.
  Handler handler;
  RpcKind kind = RpcKind::kOneRequest;
};

struct Service {
  std::string name;  // With its package.
  std::vector<Method> methods;
};

// The handler of a unary method, from a function (const Request&, Call&) -> StatusOr<Response>.
template <class Request, class Function>
Method::Handler Unary(Function function) {
  return [function = std::move(function)](Call& call) -> absl::Status {
    Request request;
    BALLAST_RETURN_IF_ERROR(call.ReadRequest(request));
    BALLAST_ASSIGN_OR_RETURN(const auto response, function(request, call));
    return call.Write(response);
  };
}

// Likewise from a function that also takes the service's state, which must outlive the handler.
template <class State, class Request, class Response>
Method::Handler Unary(State& state,
                      absl::StatusOr<Response> (*function)(State&, const Request&, Call&)) {
  return Unary<Request>([&state, function](const Request& request, Call& call) {
    return function(state, request, call);
  });
}

}  // namespace ballast::server
