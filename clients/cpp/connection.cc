#include "connection.h"

#include <algorithm>
#include <cstdlib>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ballast/grpc_transport.h"
#include "ballast/spin.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "shared_memory.h"

namespace ballast::client {
namespace {

constexpr int kKeepaliveMilliseconds = 30'000;
// For a reply that is due soon. In a tuned process, that includes a step of decoding.
constexpr std::chrono::microseconds kLongestSpin{300};
constexpr std::chrono::microseconds kLongestTunedSpin{2500};
constexpr std::chrono::seconds kProbeTimeout{20};
// Before it asks again for shared memory where there was none, as behind a proxy.
constexpr std::chrono::seconds kSharingPause{10};
constexpr const char* kErrorPayload = "type.googleapis.com/ballast.v1.Error";

class GrpcStream : public Stream {
 public:
  GrpcStream(const std::shared_ptr<grpc::Channel>& channel, const char* path,
             const Options& options, const std::string& client_id, bool with_deadline)
      : spinner_(options.tune_process ? kLongestTunedSpin : kLongestSpin) {
    context_.AddMetadata(framing::kClientIdHeader, client_id);
    if (with_deadline) context_.set_deadline(std::chrono::system_clock::now() + options.timeout);
    if (!options.token.empty()) context_.AddMetadata("authorization", "Bearer " + options.token);
    stream_ = grpc::GenericStub(channel).PrepareCall(&context_, path, &queue_);
    stream_->StartCall(this);
    Await();
  }

  ~GrpcStream() override {
    if (finished_) return;
    context_.TryCancel();
    AwaitStatus();
  }

  bool Write(const google::protobuf::MessageLite& message) override {
    return Send(framing::ToByteBuffer(message.SerializeAsString(), {}, nullptr));
  }

  bool Write(const google::protobuf::MessageLite& header, std::span<const Tensor> tensors,
             framing::More more) override {
    std::vector<framing::Bytes> data;
    auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>();
    for (const Tensor& tensor : tensors) {
      data.push_back(tensor.data);
      if (tensor.owner) owners->push_back(tensor.owner);
    }
    if (owners->size() < tensors.size()) owners = nullptr;
    return framing::WriteFrames(
        &header, data, more, [&](std::string_view prefix, std::span<const framing::Bytes> pieces) {
          return Send(framing::ToByteBuffer(prefix, pieces, owners));
        });
  }

  google::protobuf::io::ZeroCopyInputStream* Read() override {
    reader_.reset();
    message_.Clear();
    stream_->Read(&message_, this);
    bool ok = false;
    const auto has_come = [&] {
      void* tag = nullptr;
      const gpr_timespec at_once = gpr_inf_past(GPR_CLOCK_MONOTONIC);
      return queue_.AsyncNext(&tag, &ok, at_once) == grpc::CompletionQueue::GOT_EVENT;
    };
    spinner_.Await(has_come, [&] { ok = Await(); });
    return ok ? &reader_.emplace(&message_) : nullptr;
  }

  void EndWrites() override {
    stream_->WritesDone(this);
    Await();
  }

  absl::Status Finish() override {
    while (Read() != nullptr) {
    }
    finished_ = true;
    const grpc::Status status = AwaitStatus();
    if (status.ok()) return absl::OkStatus();
    v1::Error error;
    for (const auto& [key, value] : context_.GetServerTrailingMetadata()) {
      if (std::string_view(key.data(), key.size()) != framing::kErrorTrailer) continue;
      if (!error.ParseFromArray(value.data(), static_cast<int>(value.size()))) error.Clear();
    }
    error.set_code(status.error_code());
    error.set_message(status.error_message());
    return ToStatus(error);
  }

 private:
  // One operation is under way at a time. Returns whether it succeeded.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  bool Send(const grpc::ByteBuffer& message) {
    stream_->Write(message, this);
    return Await();
  }

  grpc::Status AwaitStatus() {
    grpc::Status status;
    stream_->Finish(&status, this);
    Await();
    return status;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  Spinner spinner_;
  grpc::ByteBuffer message_;
  std::optional<grpc::ProtoBufferReader> reader_;
  bool finished_ = false;
};

std::shared_ptr<grpc::ChannelCredentials> Credentials(const std::optional<Options::Tls>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials(
      {.pem_root_certs = tls->ca, .pem_private_key = tls->key, .pem_cert_chain = tls->certificate});
}

std::string NewClientId() {
  std::random_device random;
  return absl::StrCat(random(), "-", random(), "-", random(), "-", random());
}

// gRPC reads `no_proxy` too, but not in capitals, nor with spaces, ports or a star.
bool IsExemptFromProxy(const std::string& target) {
  const char* listed = nullptr;
  for (const char* name : {"no_grpc_proxy", "no_proxy", "NO_PROXY"}) {
    if (listed == nullptr || *listed == '\0') listed = std::getenv(name);
  }
  absl::string_view address = absl::string_view(target).substr(target.rfind('/') + 1);
  address = absl::StripPrefix(address, "dns:");
  const absl::string_view host = address.substr(0, address.rfind(':'));
  const std::vector<std::string> entries =
      absl::StrSplit(listed != nullptr ? listed : "", ',', absl::SkipWhitespace());
  return std::ranges::any_of(entries, [&](const std::string& entry) {
    const absl::string_view name = absl::StripPrefix(absl::StripAsciiWhitespace(entry), ".");
    const auto covers = [&](absl::string_view whole) {
      return absl::EndsWithIgnoreCase(absl::StrCat(".", whole), absl::StrCat(".", name));
    };
    return name == "*" || covers(host) || covers(address);
  });
}

}  // namespace

absl::Status ToStatus(const v1::Error& error) {
  const auto code = static_cast<absl::StatusCode>(error.code());
  absl::Status status(code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
                      error.message());
  if (error.reason() != v1::ERROR_REASON_UNSPECIFIED) {
    v1::Error details;
    details.set_reason(error.reason());
    details.set_subject(error.subject());
    status.SetPayload(kErrorPayload, absl::Cord(details.SerializeAsString()));
  }
  return status;
}

v1::Error ErrorOf(const absl::Status& status) {
  v1::Error error;
  const auto details = status.GetPayload(kErrorPayload);
  if (details && !error.ParseFromString(std::string(*details))) error.Clear();
  error.set_code(static_cast<int32_t>(status.code()));
  error.set_message(std::string(status.message()));
  return error;
}

Connection::Connection(const std::string& target, Options options)
    : options_(std::move(options)),
      client_id_(NewClientId()),
      socket_path_(options_.tls ? "" : SocketPathOf(target)) {
  if (options_.tune_process) framing::TuneProcess();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A connection of its own: clients that share one wait for each other's large messages.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (IsExemptFromProxy(target)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  channel_ = grpc::CreateCustomChannel(target, Credentials(options_.tls), arguments);
}

std::unique_ptr<Stream> Connection::Open(const char* path, bool with_deadline) const {
  return std::make_unique<GrpcStream>(channel_, path, options_, client_id_, with_deadline);
}

std::unique_ptr<Stream> Connection::OpenCompute(const char* path) {
  const auto now = std::chrono::steady_clock::now();
  if (!socket_path_.empty() && now >= next_try_to_share_.load()) {
    const Greeting greeting = {.method = path, .client_id = client_id_, .token = options_.token};
    absl::StatusOr<std::unique_ptr<Stream>> stream =
        OpenSharedStream(socket_path_, greeting, copier_, [this] { return ServerAnswers(); });
    if (stream.ok()) return *std::move(stream);
    if (absl::IsUnimplemented(stream.status())) next_try_to_share_ = now + kSharingPause;
  }
  return Open(path, /*with_deadline=*/false);
}

// What keepalive does for gRPC's own streams.
bool Connection::ServerAnswers() const {
  GrpcStream probe(channel_, "/grpc.health.v1.Health/Check", {.timeout = kProbeTimeout}, client_id_,
                   /*with_deadline=*/true);
  probe.Write(v1::GetServerInfoRequest());  // As empty as the request of a health check.
  probe.EndWrites();
  return !absl::IsDeadlineExceeded(probe.Finish());
}

std::unique_ptr<Stream> Connection::TakeIdle(const char* path) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::unique_ptr<Stream>>& streams = idle_[path];
  if (streams.empty()) return nullptr;
  std::unique_ptr<Stream> stream = std::move(streams.back());
  streams.pop_back();
  return stream;
}

void Connection::PutIdle(const char* path, std::unique_ptr<Stream> stream) {
  const std::scoped_lock lock(mutex_);
  idle_[path].push_back(std::move(stream));
}

}  // namespace ballast::client
