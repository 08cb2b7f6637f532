// The server's certificates. gRPC reads and rereads the files itself, but would start with bad ones
// and then fail every handshake, so they are checked here first.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace ballast::server {

// Paths of PEM files.
struct TlsFiles {
  std::string certificate;  // Empty: no TLS.
  std::string key;
  std::string client_ca;  // Empty: clients need no certificate.
};

absl::Status CheckTlsFiles(const TlsFiles& files);

}  // namespace ballast::server
