#include "shared_memory.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <optional>
#include <vector>

#include "ballast/shared_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"

namespace ballast::client {
namespace {

// Each request is answered before the next is written, so each offers the area.
class SharedStream : public Stream {
 public:
  SharedStream(shared::Descriptor socket, Copier& copier, std::function<bool()> server_answers)
      : socket_(std::move(socket)),
        copy_(std::bind_front(&Copier::Copy, &copier)),
        pipe_(socket_.get(), shared::Pipe::End::kClient,
              [this, answers = std::move(server_answers)] { return !(is_lost_ = !answers()); }) {}

  // False if the server neither sends memory nor says why not.
  bool Start() {
    shared::Memory mailbox = pipe_.ReceiveMemory();
    if (mailbox.bytes().size() == shared::kMailboxBytes) pipe_.Attach(std::move(mailbox));
    return pipe_.is_attached() || pipe_.ending() || is_lost_;
  }

  bool Write(const google::protobuf::MessageLite& message) override {
    return Send({}, message.SerializeAsString(), {});
  }

  bool Write(const google::protobuf::MessageLite& header, std::span<const Tensor> tensors,
             framing::More more) override {
    std::vector<framing::Bytes> data;
    for (const Tensor& tensor : tensors) data.push_back(tensor.data);
    shared::Envelope envelope = {.flags = shared::Envelope::kOffersArea};
    const int64_t bytes = framing::SizeOf(data);
    if (bytes >= shared::kLeastAreaBytes && bytes <= std::ssize(area_.bytes())) {
      framing::Scatter area;
      area.AddTarget(area_.bytes());
      area.Write(std::exchange(data, {}), copy_);
      envelope.area_bytes = bytes;
    }
    return framing::WriteFrames(
        &header, data, more, [&](std::string_view prefix, std::span<const framing::Bytes> pieces) {
          return Send(std::exchange(envelope, {}), prefix, pieces);
        });
  }

  google::protobuf::io::ZeroCopyInputStream* Read() override {
    shared::Envelope envelope;
    if (!pipe_.Read(std::as_writable_bytes(std::span(&envelope, 1)))) return nullptr;
    message_.resize(envelope.message_bytes);
    if (!pipe_.Read(message_)) return nullptr;
    if ((envelope.flags & shared::Envelope::kNewArea) != 0) area_ = pipe_.ReceiveMemory();
    const auto part = shared::PartOf(area_.bytes(), envelope);
    is_unmapped_ = !part;
    if (is_unmapped_) return nullptr;
    shared_data_ = *part;
    return &reader_.emplace(message_.data(), static_cast<int>(message_.size()));
  }

  void TakeSharedData(framing::Scatter& outputs) override {
    outputs.Write({&shared_data_, 1}, copy_);
  }

  void EndWrites() override { shutdown(socket_.get(), SHUT_WR); }

  absl::Status Finish() override {
    if (is_unmapped_) return absl::ResourceExhaustedError("cannot map the memory of the reply");
    if (is_lost_) return absl::DeadlineExceededError("the server does not answer");
    v1::Error error;
    if (pipe_.ending() && error.ParseFromString(*pipe_.ending())) return ToStatus(error);
    return absl::UnavailableError("the server closed the connection");
  }

 private:
  bool Send(shared::Envelope envelope, std::string_view prefix,
            std::span<const framing::Bytes> data) {
    envelope.message_bytes = static_cast<uint32_t>(std::ssize(prefix) + framing::SizeOf(data));
    return pipe_.is_attached() && pipe_.Write(envelope, prefix, data);
  }

  const shared::Descriptor socket_;
  const framing::Scatter::Copy copy_;
  shared::Pipe pipe_;
  shared::Memory area_;
  std::vector<std::byte> message_;
  std::optional<google::protobuf::io::ArrayInputStream> reader_;
  framing::Bytes shared_data_;
  bool is_lost_ = false;
  bool is_unmapped_ = false;
};

std::string TextOf(const Greeting& greeting) {
  std::string text(shared::kGreeting);
  text.append(greeting.method).append("\n");
  text.append(framing::kClientIdHeader).append(": ").append(greeting.client_id).append("\n");
  if (!greeting.token.empty()) {
    text.append("authorization: Bearer ").append(greeting.token).append("\n");
  }
  return text + "\n";
}

}  // namespace

std::string SocketPathOf(std::string_view target) {
  for (const std::string_view scheme : {"unix://", "unix:"}) {
    if (target.starts_with(scheme)) return std::string(target.substr(scheme.size()));
  }
  return "";
}

absl::StatusOr<std::unique_ptr<Stream>> OpenSharedStream(const std::string& socket_path,
                                                         const Greeting& greeting, Copier& copier,
                                                         std::function<bool()> server_answers) {
  shared::Descriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const std::string text = TextOf(greeting);
  if (connect(made.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      send(made.get(), text.data(), text.size(), MSG_NOSIGNAL) != std::ssize(text)) {
    return absl::UnavailableError("cannot connect");
  }
  auto stream = std::make_unique<SharedStream>(std::move(made), copier, std::move(server_answers));
  if (!stream->Start()) return absl::UnimplementedError("no memory was sent");
  return stream;
}

}  // namespace ballast::client
