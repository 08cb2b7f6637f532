#include "server/net/http_server.h"

#include <httplib.h>
#include <poll.h>
#include <unistd.h>

#include <future>
#include <list>
#include <mutex>
#include <utility>

#include "engine/base/status.h"

namespace ballast::server {
namespace {

constexpr std::chrono::seconds kTimeForAnExchange{10};
constexpr size_t kMaxHttpRequestBytes = 8 << 10;
constexpr const char* kPageType = "text/plain; version=0.0.4; charset=utf-8";

// A socket for cpp-httplib, whose own would let a request take any time and any memory.
class BoundedStream : public httplib::Stream {
 public:
  explicit BoundedStream(int socket) : socket_(socket) {}

  bool is_readable() const override { return unread_ > 0 && Await(POLLIN); }
  bool is_writable() const override { return Await(POLLOUT); }

  ssize_t read(char* data, size_t size) override {
    const ssize_t count = is_readable() ? recv(socket_, data, std::min(size, unread_), 0) : -1;
    if (count > 0) unread_ -= count;
    return count;
  }

  ssize_t write(const char* data, size_t size) override {
    return is_writable() ? send(socket_, data, size, MSG_NOSIGNAL) : -1;
  }

  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  int socket() const override { return socket_; }

 private:
  bool Await(int16_t event) const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
    pollfd wanted = {.fd = socket_, .events = event};
    return left.count() > 0 && poll(&wanted, 1, static_cast<int>(left.count())) == 1;
  }

  const int socket_;
  const Clock::time_point deadline_ = Clock::now() + kTimeForAnExchange;
  size_t unread_ = kMaxHttpRequestBytes;
};

class Site : public httplib::Server {
 public:
  explicit Site(const HttpServer::Pages& pages) {
    std::string index = "try one of these:\n";
    for (const auto& [path, render] : pages) {
      index += path + "\n";
      Get(path, [render = render](const httplib::Request&, httplib::Response& response) {
        const HttpServer::Page page = render();
        response.status = page.ok ? 200 : 503;
        response.set_content(page.text, kPageType);
      });
    }
    set_error_handler(Handler([index](const httplib::Request&, httplib::Response& response) {
      if (response.status == 404) response.set_content(index, kPageType);
    }));
  }

  void Answer(int socket) {
    BoundedStream stream(socket);
    bool closed = false;
    process_request(stream, /*close_connection=*/true, closed, nullptr);
  }
};

// One connection, and the thread that answers it.
class Exchange {
 public:
  Exchange(Site& site, int socket)
      : socket_(socket), answering_(std::async(std::launch::async, [this, &site, socket] {
          site.Answer(socket);
          const std::scoped_lock lock(mutex_);
          close(std::exchange(socket_, -1));
        })) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  ~Exchange() {
    const std::scoped_lock lock(mutex_);
    if (socket_ >= 0) shutdown(socket_, SHUT_RDWR);
  }

  bool is_over() const { return answering_.wait_for(Seconds(0)) == std::future_status::ready; }

 private:
  std::mutex mutex_;
  int socket_;
  const std::future<void> answering_;  // Last, since destroying it waits for the thread.
};

class RunningSite : public HttpServer {
 public:
  RunningSite(std::unique_ptr<Listener> listener, const Pages& pages)
      : site_(pages), listener_(std::move(listener)) {}

  absl::Status Listen() {
    return listener_->Start({.take = [this](int socket, const std::string&) { Take(socket); }});
  }

 private:
  void Take(int socket) {
    exchanges_.remove_if(std::mem_fn(&Exchange::is_over));
    if (exchanges_.size() >= kMaxConnections) exchanges_.pop_front();
    try {
      exchanges_.emplace_back(site_, socket);
    } catch (const std::exception&) {  // There is no thread to be had.
      close(socket);
    }
  }

  Site site_;
  std::list<Exchange> exchanges_;  // The listener's thread has them to itself.
  const std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(std::unique_ptr<Listener> listener,
                                                              const Pages& pages) {
  auto server = std::make_unique<RunningSite>(std::move(listener), pages);
  BALLAST_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace ballast::server
