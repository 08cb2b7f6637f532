// Keeps who is let in as the token file and the client authorities' file say. While either has a
// fault, nobody is. For one thread.
#pragma once

#include <optional>

#include "server/access/tls.h"
#include "server/access/tokens.h"
#include "server/config/flags.h"
#include "server/net/connections.h"
#include "server/rpc/watchdog.h"

namespace ballast::server {

class AccessKeeper {
 public:
  AccessKeeper(const Options& options, Tokens& tokens, Watchdog& watchdog, Connections& connections)
      : interval_(options.reload_interval),
        authorities_(options.tls.client_ca),
        tokens_(tokens),
        watchdog_(watchdog),
        connections_(connections) {}

  // Reads the files for the first time.
  absl::Status Start();

  // Reads them again when that is due, and ends what they no longer allow. Call it several times a
  // second.
  void Maintain();

  bool lets_anyone_in() const { return fault_.ok(); }

 private:
  absl::Status ReloadTokens();
  absl::Status ReloadAuthorities();
  void RetireConnections();

  const Seconds interval_;
  ClientAuthorities authorities_;
  Tokens& tokens_;
  Watchdog& watchdog_;
  Connections& connections_;
  absl::Status fault_;
  Clock::time_point next_reload_;
  std::optional<Clock::time_point> authorities_in_force_;
};

}  // namespace ballast::server
