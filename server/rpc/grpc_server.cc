// On the wire, a call of any kind is a stream each way. So every method is registered as a stream
// of raw messages, in place of generated stubs. That lets the gate act before a request is read,
// the watchdog see every wait, and tensors cross without a copy through Protobuf.
#include "server/rpc/grpc_server.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <deque>
#include <optional>
#include <utility>

#include "absl/strings/str_replace.h"
#include "ballast/grpc_transport.h"
#include "ballast/spin.h"
#include "grpc/grpc.h"
#include "grpcpp/impl/rpc_service_method.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_context.h"
#include "grpcpp/server_posix.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "grpcpp/support/sync_stream.h"
#include "server/rpc/shared_server.h"
#include "server/rpc/socket_watcher.h"
#include "server/wire/common.h"

namespace ballast::server {
namespace {

using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

// For clients to take what has been written, and to close their connections.
constexpr std::chrono::milliseconds kShutdownGrace{500};
// Beyond one for each call: those that wait for calls, and those that are refusing one.
constexpr int kSpareThreads = 256;
// gRPC answers memory pressure by closing connections, which is for emergencies.
constexpr int64_t kLeastBufferBytes = int64_t{2} << 30;

grpc::Status ToGrpc(const absl::Status& status, grpc::ServerContext& context) {
  if (status.ok()) return grpc::Status::OK;
  const v1::Error error = wire::ToProto(status);
  context.AddTrailingMetadata(std::string(framing::kErrorTrailer), error.SerializeAsString());
  return {static_cast<grpc::StatusCode>(error.code()), error.message()};
}

class GrpcTransport : public Transport {
 public:
  GrpcTransport(grpc::ServerContext& context, RawStream& stream, SocketWatcher& watcher,
                const Connections& connections)
      : context_(context),
        stream_(stream),
        watcher_(watcher),
        socket_(connections.SocketOf(GrpcTransport::peer())) {}

  std::optional<Message> Read() override {
    reader_.reset();
    message_.Clear();
    if (!Receive()) return std::nullopt;
    if (std::exchange(has_read_, true)) watcher_.NoteMessage(this);
    return Message{&reader_.emplace(&message_), static_cast<int64_t>(message_.Length())};
  }

  bool Write(std::string_view prefix, std::span<const framing::Bytes> data,
             const std::shared_ptr<const void>& owner) override {
    has_replied_ = true;
    return stream_.Write(framing::ToByteBuffer(prefix, data, owner));
  }

  // TryCancel() can say only CANCELLED, which tells a client not to try again.
  void Cancel(const absl::Status& status) override {
    grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(status.code()),
                                 std::string(status.message()).c_str(), nullptr);
  }

  Caller caller() override {
    const Seconds left = context_.deadline() - std::chrono::system_clock::now();
    return {.deadline = After(Clock::now(), left),
            .cancelled = [this] { return context_.IsCancelled(); }};
  }

  std::string peer() const override {
    return absl::StrReplaceAll(context_.peer(),
                               {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
  }

  std::string_view header(const char* name) const override {
    const auto found = context_.client_metadata().find(name);
    if (found == context_.client_metadata().end()) return {};
    return {found->second.data(), found->second.size()};
  }

 private:
  // A lone client that calls in a loop is back before a sleeping thread would wake, so its socket
  // is watched first. That is in vain if gRPC has read the message already, and then rests a while.
  bool Receive() {
    constexpr std::chrono::microseconds kLongestWatch{150};
    constexpr int kRest = 64;
    if (!std::exchange(has_replied_, false) || --resting_ > 0 || !watcher_.HearsOnly(this)) {
      return stream_.Read(&message_);
    }
    pollfd state = {.fd = socket_, .events = POLLIN};
    const bool came = SpinUntil([&] { return poll(&state, 1, 0) != 0; }, kLongestWatch);
    missed_ = came ? 0 : missed_ + 1;
    resting_ = missed_ > 1 ? kRest : 0;
    return stream_.Read(&message_);
  }

  grpc::ServerContext& context_;
  RawStream& stream_;
  SocketWatcher& watcher_;
  const int socket_;
  bool has_read_ = false;
  bool has_replied_ = false;
  int missed_ = 0;
  int64_t resting_ = 0;
  grpc::ByteBuffer message_;
  std::optional<grpc::ProtoBufferReader> reader_;
};

class RawService : public grpc::Service {
 public:
  RawService(const std::vector<server::Service>& services, Gate& gate, SocketWatcher& watcher,
             const Connections& connections)
      : watcher_(watcher), connections_(connections) {
    for (const server::Service& service : services) {
      for (const Method& method : service.methods) {
        Add(Cat("/", service.name, "/", method.name), gate.Guard(method));
      }
    }
  }

 private:
  // As generated code does it.
  void Add(std::string path, std::function<absl::Status(Transport&)> serve) {
    auto handle = [serve = std::move(serve)](RawService* service, grpc::ServerContext* context,
                                             RawStream* stream) {
      GrpcTransport transport(*context, *stream, service->watcher_, service->connections_);
      return ToGrpc(serve(transport), *context);
    };
    using Handler =
        grpc::internal::BidiStreamingHandler<RawService, grpc::ByteBuffer, grpc::ByteBuffer>;
    AddMethod(new grpc::internal::RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                                   grpc::internal::RpcMethod::BIDI_STREAMING,
                                                   new Handler(std::move(handle), this)));
  }

  SocketWatcher& watcher_;
  const Connections& connections_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
};

std::shared_ptr<grpc::ServerCredentials> Credentials(const Options& options) {
  const TlsFiles& files = options.tls;
  if (files.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::experimental::TlsServerCredentialsOptions tls(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          files.key, files.certificate, files.client_ca,
          static_cast<unsigned>(std::ceil(options.reload_interval.count()))));
  tls.watch_identity_key_cert_pairs();
  if (!files.client_ca.empty()) {
    tls.watch_root_certs();
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

void SetLimits(const Options& options, grpc::ServerBuilder& builder) {
  const Limits& limits = options.limits;
  const auto set_time = [&](const char* argument, Seconds time) {
    const double milliseconds = std::clamp<double>(time.count() * 1000, 1, INT_MAX);
    builder.AddChannelArgument(argument, static_cast<int>(milliseconds));
  };
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  set_time(GRPC_ARG_KEEPALIVE_TIME_MS, limits.keepalive_interval);
  set_time(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, limits.keepalive_interval);
  set_time("grpc.http2.ping_timeout_ms", limits.keepalive_interval);  // What a current gRPC obeys.
  set_time(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, limits.min_ping_interval);
  set_time(GRPC_ARG_MAX_CONNECTION_IDLE_MS, limits.connection_idle_timeout);
  builder.SetMaxReceiveMessageSize(
      static_cast<int>(std::min<int64_t>(limits.max_message_bytes, INT_MAX)));
  // Tensors do not compress, and gRPC would inflate a message whole before checking its size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);

  grpc::ResourceQuota quota;
  quota.SetMaxThreads(limits.max_streams + limits.max_probe_streams + kSpareThreads);
  quota.Resize(std::max(options.engine.max_inflight_bytes, kLeastBufferBytes));
  builder.SetResourceQuota(quota);
  // With the default of 2, a thread is made and destroyed for most short calls.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
}

class RunningServer : public GrpcServer {
 public:
  RunningServer(std::unique_ptr<Listener> listener, const Options& options,
                const std::vector<Service>& services, Connections& connections, Gate& gate,
                SharedAreas& areas)
      : encrypted_(!options.tls.certificate.empty()),
        connections_(connections),
        service_(services, gate, watcher_, connections),
        shared_(services, gate, options.limits, areas),
        listener_(std::move(listener)) {
    grpc::ServerBuilder builder;
    SetLimits(options, builder);
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        Credentials(options));
    builder.RegisterService(&service_);
    server_ = watcher_.Start(builder);
  }

  ~RunningServer() override {
    listener_.reset();
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
  }

  absl::Status Listen() {
    if (!server_) return absl::InternalError("gRPC did not start");
    return listener_->Start({.take = std::bind_front(&RunningServer::Take, this),
                             .make_room = [this] { connections_.CloseAnIdleOne(); },
                             .hears_first = !encrypted_});
  }

  const Listener& listener() const override { return *listener_; }

 private:
  // The peers of a Unix socket have no addresses. gRPC names one after its descriptor instead, but
  // only if it comes by the way that has no TLS.
  void Take(int socket, const std::string& peer) {
    if (!connections_.Admit(socket, peer.empty() ? Cat("fd:", socket) : peer)) {
      close(socket);
    } else if (peer.empty() && !encrypted_) {
      if (!shared_.Take(socket)) grpc::AddInsecureChannelFromFd(server_.get(), socket);
    } else {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
      parameters.fd = socket;
      acceptor_->HandleNewConnection(&parameters);
    }
  }

  const bool encrypted_;
  Connections& connections_;
  SocketWatcher watcher_;
  RawService service_;
  SharedServer shared_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(std::unique_ptr<Listener> listener,
                                                              const Options& options,
                                                              const std::vector<Service>& services,
                                                              Connections& connections, Gate& gate,
                                                              SharedAreas& areas) {
  framing::TuneProcess();
  auto server = std::make_unique<RunningServer>(std::move(listener), options, services, connections,
                                                gate, areas);
  BALLAST_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace ballast::server
