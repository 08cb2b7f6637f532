#include "server/rpc/shared_server.h"

#include <sys/socket.h>

#include <system_error>

#include "absl/strings/str_split.h"

namespace ballast::server {
namespace {

constexpr size_t kLongestGreeting = size_t{16} << 10;

struct Greeting {
  std::string path;  // Empty if it is cut off.
  SharedTransport::Headers headers;
};

std::optional<Greeting> ReadGreeting(int socket) {
  std::string text(kLongestGreeting, '\0');
  text.resize(std::max<ssize_t>(recv(socket, text.data(), text.size(), MSG_PEEK), 0));
  if (!text.starts_with(shared::kGreeting)) return std::nullopt;
  Greeting greeting;
  if (recv(socket, text.data(), text.size(), 0) != std::ssize(text) || !text.ends_with("\n\n")) {
    return greeting;
  }
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  greeting.path = lines[1];
  for (const std::string& line : std::span(lines).subspan(2)) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos)
      greeting.headers[line.substr(0, colon)] = line.substr(colon + 2);
  }
  return greeting;
}

}  // namespace

SharedServer::SharedServer(const std::vector<Service>& services, Gate& gate, const Limits& limits,
                           SharedAreas& areas)
    : limits_(limits), areas_(areas), methods_(gate.Guard(services, RpcKind::kComputeStream)) {}

SharedServer::~SharedServer() {
  for (const Served& call : calls_) {
    if (const auto transport = call.transport.lock()) transport->Cancel(absl::OkStatus());
  }
  calls_.clear();
}

bool SharedServer::Take(int socket) {
  std::optional<Greeting> greeting = ReadGreeting(socket);
  if (!greeting) return false;
  calls_.remove_if([](const Served& call) {
    return call.transport.expired() && call.done.wait_for(Seconds(0)) == std::future_status::ready;
  });

  const auto transport = std::make_shared<SharedTransport>(
      shared::Descriptor(socket), std::move(greeting->headers), limits_, areas_);
  const auto method = methods_.find(greeting->path);
  if (method == methods_.end()) {
    transport->Cancel(InvalidArgument("the greeting is cut off, or names no compute stream"));
    return true;
  }
  const auto serve = [&guarded = method->second](std::shared_ptr<SharedTransport> given) {
    const auto own = std::move(given);  // So that it goes with the call, not with the future.
    const absl::Status status = guarded(*own);
    own->Cancel(own->fault().ok() ? status : own->fault());
  };
  try {
    calls_.push_back({transport, std::async(std::launch::async, serve, transport)});
  } catch (const std::system_error&) {
    transport->Cancel(Error(Reason::kOverloaded, "", "the server cannot start another thread"));
  }
  return true;
}

}  // namespace ballast::server
