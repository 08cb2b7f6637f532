#include "server/http_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <optional>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "engine/base/caller.h"
#include "engine/base/status.h"

namespace ballast::server {
namespace {

// A silent connection holds a thread until its time is up, so there are enough to spare.
constexpr int kThreads = 16;
constexpr std::chrono::seconds kTimeToAskOrRead{3};
constexpr size_t kMaxRequestBytes = 16 << 10;

absl::StatusOr<int> Listen(const Address& address) {
  const auto refuse = [&](const std::string& why) {
    return absl::FailedPreconditionError(
        Cat("cannot listen on ", Quote(address.ToString()), ": ", why));
  };
  const bool bracketed = address.host.starts_with('[');
  const std::string host =
      bracketed ? address.host.substr(1, address.host.size() - 2) : address.host;
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), Cat(address.port).c_str(), &hints, &found)) {
    return refuse(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  const int listener = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  constexpr int kOn = 1;
  constexpr int kOff = 0;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof(kOn));
  setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &kOff, sizeof(kOff));  // As gRPC's [::] is.
  if (bind(listener, found->ai_addr, found->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0) {
    return listener;
  }
  const std::string why = std::generic_category().message(errno);
  close(listener);
  return refuse(why);
}

bool AwaitReady(int connection, int16_t event, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  pollfd wanted = {.fd = connection, .events = event};
  return left > 0 && poll(&wanted, 1, static_cast<int>(left)) == 1;
}

// Up to the end of its headers.
std::optional<std::string> ReadRequest(int connection) {
  const Clock::time_point deadline = Clock::now() + kTimeToAskOrRead;
  std::string request;
  while (request.size() < kMaxRequestBytes && AwaitReady(connection, POLLIN, deadline)) {
    std::array<char, 4096> part{};
    const ssize_t count = recv(connection, part.data(), part.size(), 0);
    if (count <= 0) break;
    request.append(part.data(), count);
    if (absl::StrContains(request, "\n\r\n") || absl::StrContains(request, "\n\n")) return request;
  }
  return std::nullopt;
}

void WriteResponse(int connection, std::string_view response) {
  const Clock::time_point deadline = Clock::now() + kTimeToAskOrRead;
  while (!response.empty() && AwaitReady(connection, POLLOUT, deadline)) {
    const ssize_t count = send(connection, response.data(), response.size(), MSG_NOSIGNAL);
    if (count <= 0) break;
    response.remove_prefix(count);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address, Pages pages) {
  if (address.is_unix) return InvalidArgument("HTTP needs HOST:PORT, not a Unix socket");
  BALLAST_ASSIGN_OR_RETURN(const int listener, Listen(address));
  std::unique_ptr<HttpServer> server(new HttpServer(listener, std::move(pages)));
  for (int i = 0; i < kThreads; ++i)
    server->threads_.emplace_back(&HttpServer::Serve, server.get());
  return server;
}

HttpServer::~HttpServer() {
  shutdown(listener_, SHUT_RDWR);  // Every accept() now fails with EINVAL.
  threads_.clear();
  close(listener_);
}

int HttpServer::port() const {
  sockaddr_in6 bound = {};  // An IPv4 address has its port in the same place.
  socklen_t size = sizeof(bound);
  getsockname(listener_, reinterpret_cast<sockaddr*>(&bound), &size);
  return ntohs(bound.sin6_port);
}

void HttpServer::Serve() const {
  while (true) {
    const int connection = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (connection < 0) {
      if (errno == EINVAL) return;
      std::this_thread::sleep_for(Caller::kPollInterval);  // Out of descriptors, perhaps.
      continue;
    }
    try {
      if (const auto request = ReadRequest(connection))
        WriteResponse(connection, Respond(*request));
    } catch (const std::bad_alloc&) {
      WriteResponse(connection, "HTTP/1.0 503 Service Unavailable\r\n\r\n");
    }
    close(connection);
  }
}

std::string HttpServer::Respond(const std::string& request) const {
  const std::vector<std::string> words =
      absl::StrSplit(request, absl::MaxSplits(absl::ByAnyChar(" ?"), 2));
  const auto response = [&](std::string_view status, const std::string& text) {
    return Cat("HTTP/1.1 ", status, "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
               "\r\nConnection: close\r\nContent-Length: ", text.size(), "\r\n\r\n",
               words[0] == "HEAD" ? "" : text);
  };
  if (words.size() < 3 || (words[0] != "GET" && words[0] != "HEAD")) {
    return response("405 Method Not Allowed", "only GET and HEAD\n");
  }
  const auto found = pages_.find(words[1]);
  if (found == pages_.end()) {
    std::string text = "try one of these:\n";
    for (const auto& [path, page] : pages_) text += path + "\n";
    return response("404 Not Found", text);
  }
  const Page page = found->second();
  return response(page.ok ? "200 OK" : "503 Service Unavailable", page.text);
}

}  // namespace ballast::server
