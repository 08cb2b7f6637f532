#include "server/rpc/grpc_server.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <latch>
#include <optional>
#include <utility>

#include "ballast/grpc_transport.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_posix.h"
#include "server/rpc/call_threads.h"
#include "server/rpc/grpc_call.h"
#include "server/rpc/shared_server.h"

namespace ballast::server {
namespace {

// For clients to take what has been written, and to close their connections.
constexpr std::chrono::milliseconds kShutdownGrace{500};
// Beyond one for each call: those that are refusing one.
constexpr int kSpareThreads = 256;
// gRPC answers memory pressure by closing connections, which is for emergencies.
constexpr int64_t kLeastBufferBytes = int64_t{2} << 30;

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

int MostCalls(const Limits& limits) {
  return limits.max_streams + limits.max_probe_streams + kSpareThreads;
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
  // Calls are accepted one at a time, and a current gRPC refuses some once a thousand wait for
  // that.
  builder.AddChannelArgument("grpc.server.max_pending_requests", MostCalls(limits));
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", MostCalls(limits) + 1);
  builder.SetMaxReceiveMessageSize(
      static_cast<int>(std::min<int64_t>(limits.max_message_bytes, INT_MAX)));
  // Tensors do not compress, and gRPC would inflate a message whole before checking its size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);

  grpc::ResourceQuota quota;
  quota.Resize(std::max(options.engine.max_inflight_bytes, kLeastBufferBytes));
  builder.SetResourceQuota(quota);
}

class RunningServer : public GrpcServer {
 public:
  RunningServer(std::unique_ptr<Listener> listener, const Options& options,
                const std::vector<Service>& services, Connections& connections, Gate& gate,
                SharedAreas& areas)
      : encrypted_(!options.tls.certificate.empty()),
        connections_(connections),
        methods_(gate.Guard(services)),
        shared_(services, gate, options.limits, areas),
        listener_(std::move(listener)) {
    grpc::ServerBuilder builder;
    SetLimits(options, builder);
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        Credentials(options));
    builder.RegisterAsyncGenericService(&service_);
    arrivals_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return;
    pumps_.emplace(*arrivals_, std::bind_front(&RunningServer::Arrived, this));
    threads_.emplace(MostCalls(options.limits));
    AcceptNext();
  }

  ~RunningServer() override {
    listener_.reset();
    if (!server_) return;
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    closed_.wait();
    threads_.reset();
  }

  absl::Status Listen() {
    if (!server_) return absl::InternalError("gRPC did not start");
    return listener_->Start(
        {.take = std::bind_front(&RunningServer::Take, this, listener_->a_socket()),
         .make_room = [this] { connections_.CloseAnIdleOne(); },
         .hears_first = !encrypted_});
  }

  const Listener& listener() const override { return *listener_; }

 private:
  void AcceptNext() {
    next_ = std::make_shared<GrpcCall>(*pumps_);
    next_->Accept(service_, *arrivals_);
  }

  // On a pump's thread.
  void Arrived(bool ok) {
    const std::shared_ptr<GrpcCall> call = std::move(next_);
    if (!ok) return closed_.count_down();
    if (!threads_->Start([this, call] { call->Finish(Serve(*call)); })) {
      call->Refuse(absl::ResourceExhaustedError("the server cannot start another thread"));
    }
    AcceptNext();
  }

  absl::Status Serve(GrpcCall& call) const {
    const auto method = methods_.find(call.path());
    if (method != methods_.end()) return method->second(call);
    return absl::UnimplementedError(Cat("there is no method ", Quote(call.path())));
  }

  // The peers of a Unix socket have no addresses. gRPC names one after its descriptor instead, but
  // only if it comes by the way that has no TLS.
  void Take(int listening, int socket, const std::string& peer) {
    if (!connections_.Admit(socket, peer.empty() ? Cat("fd:", socket) : peer)) {
      close(socket);
    } else if (peer.empty() && !encrypted_) {
      if (!shared_.Take(socket)) grpc::AddInsecureChannelFromFd(server_.get(), socket);
    } else {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
      parameters.listener_fd = listening;  // A current gRPC insists on one.
      parameters.fd = socket;
      acceptor_->HandleNewConnection(&parameters);
    }
  }

  const bool encrypted_;
  Connections& connections_;
  const Gate::Routes methods_;
  grpc::AsyncGenericService service_;
  SharedServer shared_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<GrpcCall> next_;  // The one that is yet to come.
  std::latch closed_{1};            // No more will.
  std::optional<Pumps> pumps_;
  std::optional<CallThreads> threads_;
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
