// What every call passes on its way to a handler: the token, the stream limit, the role and the
// server's phase, in that order and before any message is read. Thread-safe.
#pragma once

#include <map>

#include "server/access/tokens.h"
#include "server/lifecycle.h"
#include "server/rpc/call.h"

namespace ballast::server {

class Gate {
 public:
  Gate(const Limits& limits, const Lifecycle& lifecycle, const Tokens& tokens,
       Connections& connections, Watchdog& watchdog, Metrics& metrics)
      : limits_(limits),
        lifecycle_(lifecycle),
        tokens_(tokens),
        connections_(connections),
        watchdog_(watchdog),
        metrics_(metrics) {}

  // By path, functions that each serve one whole call of a method, and return its status.
  using Routes = std::map<std::string, std::function<absl::Status(Transport&)>>;
  Routes Guard(const std::vector<Service>& services, std::optional<RpcKind> only = std::nullopt);

 private:
  absl::Status Serve(const Method& method, RpcMetrics& metrics, Transport& transport);
  absl::Status Admit(const Method& method, RpcMetrics& metrics, Transport& transport,
                     std::optional<Watchdog::Watch>& watch);
  absl::Status StillHas(Role role, std::string_view authorization) const;
  absl::Status AwaitServing(const Caller& caller) const;

  const Limits& limits_;
  const Lifecycle& lifecycle_;
  const Tokens& tokens_;
  Connections& connections_;
  Watchdog& watchdog_;
  Metrics& metrics_;
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace ballast::server
