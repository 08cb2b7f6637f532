// Serves a few read-only pages over plain HTTP, on threads of its own, so that metrics and probes
// work whatever gRPC's credentials and load.
//
// A connection gets one answer. At the limit the oldest is closed, so silent ones delay nobody.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "server/net/listener.h"

namespace ballast::server {

class HttpServer {
 public:
  static constexpr size_t kMaxConnections = 32;

  struct Page {
    bool ok = true;  // 200, or else 503.
    std::string text;
  };
  using Pages = std::map<std::string, std::function<Page()>>;  // By path.

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(std::unique_ptr<Listener> listener,
                                                           const Pages& pages);
  virtual ~HttpServer() = default;
};

}  // namespace ballast::server
