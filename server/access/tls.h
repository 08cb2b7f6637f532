// The server's certificates. gRPC reads and rereads the files itself, but would start with bad ones
// and then fail every handshake, so they are checked here first.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/access/reloaded.h"

namespace ballast::server {

// Paths of PEM files.
struct TlsFiles {
  std::string certificate;  // Empty: no TLS.
  std::string key;
  std::string client_ca;  // Empty: clients need no certificate.
};

absl::Status CheckTlsFiles(const TlsFiles& files);

// Watches the client authorities, since gRPC would keep the old ones when their file goes bad, and
// keep the connections that they let in.
class ClientAuthorities {
 public:
  explicit ClientAuthorities(std::string path) : path_(std::move(path)) {}

  Reloaded Reload();

 private:
  const std::string path_;  // Empty: clients need no certificate.
  std::string contents_;    // Empty while the file has a fault.
};

}  // namespace ballast::server
