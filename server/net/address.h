// An address to listen on: HOST:PORT, [IPV6]:PORT, :PORT (every interface) or unix:PATH.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ballast::server {

struct Address {
  static absl::StatusOr<Address> Parse(const std::string& text);

  std::string ToString() const;

  std::string host;  // Without brackets. For a Unix socket, its path.
  int port = 0;
  bool is_unix = false;
};

}  // namespace ballast::server
