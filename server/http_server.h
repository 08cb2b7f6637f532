// Serves a few read-only pages over plain HTTP, on threads of its own, so that metrics and probes
// work whatever gRPC's credentials and load.
//
// It is not CivetWeb, which prometheus-cpp comes with: the distributions build that with thread
// stacks too small for cuBLAS's thread-local storage, so it cannot start in a CUDA build.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "server/config/address.h"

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
  HttpServer(int listener, Pages pages) : listener_(listener), pages_(std::move(pages)) {}

  void Serve() const;
  std::string Respond(const std::string& request) const;

  const int listener_;
  const Pages pages_;
  std::vector<std::jthread> threads_;
};

}  // namespace ballast::server
