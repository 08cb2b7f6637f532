// One gRPC call, as a handler on a thread of its own sees it.
//
// On the wire, a call of any kind is a stream each way. So every method is served as a stream of
// raw messages, in place of generated stubs. That lets the gate act before a request is read, the
// watchdog see every wait, and tensors cross without a copy through Protobuf.
//
// A call's operations end in a queue of its own, which polls no socket: the pumps do that.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "server/rpc/call.h"
#include "server/rpc/pumps.h"

namespace ballast::server {

class GrpcCall : public Transport {
 public:
  explicit GrpcCall(Pumps& pumps);

  // Makes this the next call that comes. `arrivals` then has an event, which fails at shutdown.
  void Accept(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& arrivals);

  // Such as "/ballast.v1.ComputeService/Run".
  const std::string& path() const { return context_.method(); }

  // A call that has come must have one of these, and may then be destroyed. Refusing waits for no
  // socket.
  void Finish(const absl::Status& status);
  void Refuse(const absl::Status& status);

  std::optional<Message> Read() override;
  bool Write(std::string_view prefix, std::span<const framing::Bytes> data,
             const std::shared_ptr<const void>& owner) override;
  void Cancel(const absl::Status& status) override;

  Caller caller() override;
  std::string peer() const override;
  std::string_view header(const char* name) const override;

 private:
  bool HasEnded();

  // These need the lock.
  bool TakeEvent(gpr_timespec deadline);
  void AwaitEvent();
  bool Await();  // For the operation under way. Returns whether it succeeded.
  void AwaitEnd();
  bool Receive();

  Pumps& pumps_;
  grpc::CompletionQueue queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};

  std::mutex mutex_;                 // Held by whoever takes from the queue.
  std::optional<bool> outcome_;      // The tag of an operation.
  std::atomic<bool> ended_ = false;  // The tag of the call's end.
  std::atomic<bool> failed_ = false;

  bool is_prompt_ = false;  // Its last message came soon after it was asked for.
  grpc::ByteBuffer message_;
  std::optional<grpc::ProtoBufferReader> reader_;
};

}  // namespace ballast::server
