// An address to listen on: HOST:PORT, [IPV6]:PORT, :PORT (every interface) or unix:PATH.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ballast::server {

struct Address {
  std::string host;  // An IPv6 one is in brackets. For a Unix socket, all of "unix:PATH".
  int port = 0;
  bool is_unix = false;
  bool is_local = false;  // Only this machine can connect.

  std::string ToString() const;
};

// Also checks that nothing listens there. gRPC would take over another server's Unix socket, and be
// content with one of a name's several addresses.
absl::StatusOr<Address> FreeAddress(const std::string& text);

}  // namespace ballast::server
