// Serves a few read-only pages over plain HTTP, on threads of its own, so that metrics and probes
// work whatever gRPC's credentials and load.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "server/config/address.h"

struct mg_connection;
struct mg_context;

namespace ballast::server {

class HttpServer {
 public:
  struct Page {
    bool ok = true;  // 200, or else 503.
    std::string text;
  };
  using Pages = std::map<std::string, std::function<Page()>>;  // By path.

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Pages pages);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  int port() const;

 private:
  HttpServer(std::string host, Pages pages) : host_(std::move(host)), pages_(std::move(pages)) {}

  // Returns the status code that it sent.
  static int Answer(mg_connection* connection);

  const std::string host_;
  const Pages pages_;
  mg_context* context_ = nullptr;
};

}  // namespace ballast::server
