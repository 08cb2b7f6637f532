#include "server/net/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/strip.h"
#include "engine/base/status.h"

namespace ballast::server {
namespace {

constexpr int kSocketKind = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr Seconds kLongestFailure{2};
// Clients speak at once. Those that do not are outside every limit until they are taken.
constexpr Seconds kLongestSilence{1};
constexpr size_t kMostSilent = 16;

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

// IPv4's has its port in the same place as IPv6's.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

bool IsLoopback(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  const in_addr_t ip = ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
  return ip >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

std::string NameOf(sockaddr* address, socklen_t size) {
  if (address->sa_family == AF_UNIX) return "";
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string unmapped(absl::StripPrefix(host.data(), "::ffff:"));
  return Address{.host = unmapped, .port = ntohs(PortOf(address))}.ToString();
}

bool IsAnswered(const sockaddr_un& address) {
  const int probe = socket(AF_UNIX, kSocketKind, 0);
  const bool answered =
      connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN;
  close(probe);
  return answered;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const std::string& address) {
  BALLAST_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  std::unique_ptr<Listener> listener(new Listener(parsed));
  absl::Status bound;
  if (parsed.is_unix) {
    bound = listener->BindPath();
  } else if (parsed.host == "0.0.0.0" || parsed.host == "::") {
    bound = listener->BindHost("::");  // Which takes IPv4 too.
    if (absl::IsUnavailable(bound)) bound = listener->BindHost("0.0.0.0");
  } else {
    bound = listener->BindHost(parsed.host);
  }
  if (!bound.ok()) return bound;
  return listener;
}

Listener::~Listener() {
  thread_ = {};
  for (const int socket : sockets_) close(socket);
  for (const Silent& silent : silent_) close(silent.socket);
  if (address_.is_unix && !sockets_.empty()) unlink(address_.host.c_str());
}

absl::Status Listener::BindPath() {
  sockaddr_un address{.sun_family = AF_UNIX};
  address_.host.copy(address.sun_path, address_.host.size());
  std::error_code absent;
  if (std::filesystem::is_socket(address_.host, absent) && !IsAnswered(address)) {
    unlink(address.sun_path);  // Left by a server that was killed.
  }
  const int error = BindSocket(reinterpret_cast<const sockaddr*>(&address), sizeof address);
  return error == 0 ? absl::OkStatus() : CannotListen(std::strerror(error));
}

// UNAVAILABLE if this machine has none of the host's addresses.
absl::Status Listener::BindHost(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found)) {
    return CannotListen(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::set<std::string> tried;  // A hosts file may list an address twice.
  int error = 0;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (!tried.insert(NameOf(each->ai_addr, each->ai_addrlen)).second) continue;
    PortOf(each->ai_addr) = htons(address_.port);
    error = BindSocket(each->ai_addr, each->ai_addrlen);
    if (error == EADDRINUSE || error == EACCES) return CannotListen(std::strerror(error));
    if (error != 0) continue;
    socklen_t size = each->ai_addrlen;
    getsockname(sockets_.back(), each->ai_addr, &size);
    address_.port = ntohs(PortOf(each->ai_addr));
    is_local_ = is_local_ && IsLoopback(each->ai_addr);
  }
  if (!sockets_.empty()) return absl::OkStatus();
  return absl::UnavailableError(CannotListen(std::strerror(error)).message());
}

int Listener::BindSocket(const sockaddr* address, socklen_t size) {
  const int made = socket(address->sa_family, kSocketKind, 0);
  if (made < 0) return errno;
  SetOption(made, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->sa_family == AF_INET6) SetOption(made, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(made, address, size) == 0) {
    sockets_.push_back(made);
    return 0;
  }
  const int error = errno;
  close(made);
  return error;
}

absl::Status Listener::CannotListen(const char* reason) const {
  return absl::FailedPreconditionError(
      Cat("cannot listen on ", Quote(address_.ToString()), ": ", reason));
}

absl::Status Listener::Start(Handlers handlers) {
  for (const int socket : sockets_) {
    if (listen(socket, SOMAXCONN) != 0) return CannotListen(std::strerror(errno));
  }
  thread_ = std::jthread([this, handlers = std::move(handlers)](const std::stop_token& stop) {
    Serve(stop, handlers);
  });
  return absl::OkStatus();
}

bool Listener::accepting() const { return Clock::now() - failing_since_.load() < kLongestFailure; }

void Listener::Serve(const std::stop_token& stop, const Handlers& handlers) {
  const std::stop_callback wake(stop, [this] { shutdown(sockets_.front(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    std::vector<pollfd> waits;
    for (const int socket : sockets_) waits.push_back({.fd = socket, .events = POLLIN});
    for (const Silent& silent : silent_) waits.push_back({.fd = silent.socket, .events = POLLIN});
    bool well = poll(waits.data(), waits.size(), Caller::kPollInterval.count()) >= 0;
    TakeThoseHeard(std::span(waits).subspan(sockets_.size()), handlers);
    for (const pollfd& wait : std::span(waits).first(sockets_.size())) {
      if (wait.revents != 0 && !stop.stop_requested()) well = Accept(wait.fd, handlers) && well;
    }
    failing_since_ =
        well ? Clock::time_point::max() : std::min(failing_since_.load(), Clock::now());
    if (!well) std::this_thread::sleep_for(Caller::kPollInterval);
  }
}

// False if the connection is still waiting.
bool Listener::Accept(int listening, const Handlers& handlers) {
  sockaddr_storage storage{};
  auto* peer = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const int socket = accept4(listening, peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return true;
    if ((errno == EMFILE || errno == ENFILE) && handlers.make_room) handlers.make_room();
    return false;
  }
  if (!address_.is_unix) SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  if (address_.is_unix && handlers.hears_first) {
    silent_.push_back({socket, Clock::now()});
  } else {
    handlers.take(socket, NameOf(peer, size));
  }
  return true;
}

// There is one of `waits` for each silent connection.
void Listener::TakeThoseHeard(std::span<const pollfd> waits, const Handlers& handlers) {
  const std::vector<Silent> all = std::exchange(silent_, {});
  for (size_t i = 0; i < all.size(); ++i) {
    const bool overdue =
        all.size() - i > kMostSilent || Clock::now() - all[i].since > kLongestSilence;
    if (waits[i].revents != 0 || overdue) {
      handlers.take(all[i].socket, "");
    } else {
      silent_.push_back(all[i]);
    }
  }
}

}  // namespace ballast::server
