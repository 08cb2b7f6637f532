// Accepts the connections to an address, on a thread of its own.
//
// gRPC and cpp-httplib could listen for themselves, but neither bounds its connections, and gRPC
// never accepts again once the process has run out of descriptors.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/base/caller.h"
#include "server/net/address.h"

namespace ballast::server {

class Listener {
 public:
  struct Handlers {
    // Takes over a non-blocking socket. `peer` is such as "10.0.0.7:41632", and empty for a Unix
    // one.
    std::function<void(int socket, const std::string& peer)> take;
    // Optional. Called when a connection waits and the process has no descriptor for it.
    std::function<void()> make_room;
    // Whether a Unix socket is taken only once it can be read, or has been silent for a while.
    bool hears_first = false;
  };

  // Takes every address that the host's name has. 0.0.0.0 and [::] both mean every interface, in
  // whichever of IPv4 and IPv6 this machine has. Connections are refused until Start().
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::string& address);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  absl::Status Start(Handlers handlers);

  const Address& address() const { return address_; }  // With the port that was picked.
  int a_socket() const { return sockets_.front(); }    // One of those that it listens on.
  bool is_local() const { return is_local_; }          // Only this machine can connect.

  // False once connections have been waiting in vain for a while. Thread-safe.
  bool accepting() const;

 private:
  struct Silent {
    int socket;
    Clock::time_point since;
  };

  explicit Listener(Address address) : address_(std::move(address)) {}

  absl::Status BindPath();
  absl::Status BindHost(const std::string& host);
  int BindSocket(const sockaddr* address, socklen_t size);  // 0 or errno.
  absl::Status CannotListen(const char* reason) const;

  void Serve(const std::stop_token& stop, const Handlers& handlers);
  bool Accept(int listening, const Handlers& handlers);
  void TakeThoseHeard(std::span<const pollfd> waits, const Handlers& handlers);

  Address address_;
  bool is_local_ = true;
  std::vector<int> sockets_;
  std::vector<Silent> silent_;  // Oldest first.
  std::atomic<Clock::time_point> failing_since_ = Clock::time_point::max();
  std::jthread thread_;
};

}  // namespace ballast::server
