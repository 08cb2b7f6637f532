#include "server/http_server.h"

#include <civetweb.h>

#include <array>
#include <future>

#include "engine/status.h"

namespace ballast::server {

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address, Pages pages) {
  if (address.is_unix) return InvalidArgument("HTTP needs HOST:PORT, not a Unix socket");
  std::unique_ptr<HttpServer> server(new HttpServer(address.host, std::move(pages)));
  // The plus takes IPv4 as well, as gRPC's [::] does.
  const std::string ports = address.host == "[::]" ? Cat("+", address.port) : address.ToString();
  // A silent connection holds a thread until the timeout, so there are enough to spare.
  std::array<const char*, 7> settings = {"listening_ports",    ports.c_str(), "num_threads", "16",
                                         "request_timeout_ms", "3000",        nullptr};
  mg_callbacks callbacks{};
  callbacks.begin_request = Answer;
  server->context_ = mg_start(&callbacks, server.get(), settings.data());
  if (server->context_ != nullptr) return server;
  return absl::FailedPreconditionError(Cat("cannot listen on ", Quote(address.ToString())));
}

HttpServer::~HttpServer() {
  if (context_ == nullptr) return;
  // The listener looks at its stop flag only every 2 s, or when a connection wakes it.
  const int own_port = port();
  const std::future<void> stopped = std::async(std::launch::async, mg_stop, context_);
  if (stopped.wait_for(std::chrono::milliseconds(10)) == std::future_status::ready) return;
  std::array<char, 128> error{};
  mg_close_connection(mg_connect_client(host_.c_str(), own_port, 0, error.data(), error.size()));
}

int HttpServer::port() const {
  mg_server_port listener{};
  mg_get_server_ports(context_, 1, &listener);
  return listener.port;
}

int HttpServer::Answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const Pages& pages = static_cast<const HttpServer*>(request.user_data)->pages_;
  const std::string_view method = request.request_method;
  const auto send = [&](int code, const std::string& text) {
    const std::string response =
        Cat("HTTP/1.1 ", code, " ", mg_get_response_code_text(connection, code),
            "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
            "\r\nConnection: close\r\nContent-Length: ", text.size(), "\r\n\r\n",
            method == "HEAD" ? "" : text);
    mg_write(connection, response.data(), response.size());
    return code;
  };

  if (method != "GET" && method != "HEAD") return send(405, "only GET and HEAD\n");
  const auto found = pages.find(request.local_uri != nullptr ? request.local_uri : "");
  if (found == pages.end()) {
    std::string text = "try one of these:\n";
    for (const auto& [path, page] : pages) text += path + "\n";
    return send(404, text);
  }
  const Page page = found->second();
  return send(page.ok ? 200 : 503, page.text);
}

}  // namespace ballast::server
