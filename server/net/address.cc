#include "server/net/address.h"

#include <sys/un.h>

#include "absl/strings/numbers.h"
#include "engine/base/status.h"

namespace ballast::server {
namespace {

constexpr std::string_view kUnixScheme = "unix:";
constexpr int kLargestPort = 65535;
constexpr size_t kLongestSocketPath = sizeof(sockaddr_un::sun_path) - 1;

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  if (text.starts_with(kUnixScheme)) {
    const std::string path = text.substr(kUnixScheme.size());
    if (path.empty() || path.size() > kLongestSocketPath) {
      return InvalidArgument("a Unix socket's path takes 1 to ", kLongestSocketPath, " bytes, not ",
                             path.size());
    }
    return Address{.host = path, .is_unix = true};
  }
  const size_t colon = text.rfind(':');
  Address address{.host = colon == 0 ? "0.0.0.0" : text.substr(0, colon)};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (bracketed) address.host = address.host.substr(1, colon - 2);
  if (colon == std::string::npos || (!bracketed && address.host.find(':') != std::string::npos) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > kLargestPort) {
    return InvalidArgument(Quote(text), " is not an address such as 127.0.0.1:50051 or [::]:50051");
  }
  return address;
}

std::string Address::ToString() const {
  if (is_unix) return Cat(kUnixScheme, host);
  return host.find(':') == std::string::npos ? Cat(host, ":", port) : Cat("[", host, "]:", port);
}

}  // namespace ballast::server
