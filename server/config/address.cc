#include "server/config/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/strings/numbers.h"
#include "engine/base/status.h"

namespace ballast::server {
namespace {

constexpr std::string_view kUnixScheme = "unix:";
constexpr int kLargestPort = 65535;

absl::Status CannotListen(const std::string& text, const char* reason) {
  return absl::FailedPreconditionError(Cat("cannot listen on ", Quote(text), ": ", reason));
}

// Binds or connects a socket for a moment, and returns 0 or errno.
int Try(decltype(&connect) action, const sockaddr* address, socklen_t size) {
  const int descriptor = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return errno;
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const int error = action(descriptor, address, size) == 0 ? 0 : errno;
  close(descriptor);
  return error;
}

bool IsLoopback(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  const in_addr_t ip = ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
  return ip >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

absl::StatusOr<Address> FreeUnixAddress(const std::string& text) {
  const std::string path = text.substr(kUnixScheme.size());
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    return InvalidArgument("a Unix socket's path takes 1 to ", sizeof address.sun_path - 1,
                           " bytes, not ", path.size());
  }
  path.copy(address.sun_path, path.size());
  const int error = Try(connect, reinterpret_cast<const sockaddr*>(&address), sizeof address);
  if (error == 0 || error == EAGAIN) return CannotListen(text, std::strerror(EADDRINUSE));
  return Address{.host = text, .is_unix = true, .is_local = true};
}

}  // namespace

std::string Address::ToString() const { return is_unix ? host : Cat(host, ":", port); }

absl::StatusOr<Address> FreeAddress(const std::string& text) {
  if (text.starts_with(kUnixScheme)) return FreeUnixAddress(text);

  const size_t colon = text.rfind(':');
  Address address{.host = colon == 0 ? "0.0.0.0" : text.substr(0, colon), .is_local = true};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  const std::string host = bracketed ? address.host.substr(1, colon - 2) : address.host;
  if (colon == std::string::npos || (!bracketed && host.find(':') != std::string::npos) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > kLargestPort) {
    return InvalidArgument(Quote(text), " is not an address such as 127.0.0.1:50051 or [::]:50051");
  }

  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), Cat(address.port).c_str(), &hints, &found)) {
    return CannotListen(text, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    address.is_local = address.is_local && IsLoopback(each->ai_addr);
    // Other errors may be only that this host lacks IPv6.
    const int error = Try(bind, each->ai_addr, each->ai_addrlen);
    if (error == EADDRINUSE || error == EACCES) return CannotListen(text, std::strerror(error));
  }
  return address;
}

}  // namespace ballast::server
