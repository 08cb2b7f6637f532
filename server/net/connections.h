// The open gRPC connections, and the clients that they belong to. Thread-safe.
//
// At the limit a new connection takes the place of an idle one. gRPC owns the sockets and does not
// say when it closes one, so Sweep() looks.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "engine/base/caller.h"

namespace ballast::server {

// What the calls on a connection tell of it.
class Activity {
 public:
  // Around work that closing the connection would spoil.
  void Begin() { busy_.fetch_add(1, std::memory_order_relaxed); }
  void End() {
    last_busy_.store(Clock::now(), std::memory_order_relaxed);
    busy_.fetch_sub(1, std::memory_order_relaxed);
  }

  // It is to take no more calls, and will be closed once it is idle.
  bool retired() const { return retired_; }

 private:
  friend class Connections;
  std::atomic<int> busy_ = 0;
  std::atomic<Clock::time_point> last_busy_ = Clock::now();
  std::atomic<bool> retired_ = false;
};

class Connections {
 public:
  // Where a call comes from. Neither pointer is null.
  struct Source {
    uint64_t client = 0;
    std::shared_ptr<const Presence> presence;
    std::shared_ptr<Activity> activity;
  };

  explicit Connections(int limit) : limit_(limit) {}

  // False if every other connection is busy, or all are refused: the socket is then the caller's to
  // close. `peer` is the name by which its calls will know it.
  bool Admit(int socket, const std::string& peer);

  // Closes the connection that is least missed, and gives gRPC a moment to free its descriptor.
  bool CloseAnIdleOne();

  // For a call that has shown its token. Without a `client_id`, the connection is the client.
  Source Identify(const std::string& peer, std::string_view client_id);

  void RetireAll();
  void set_refusing(bool refusing) { refusing_ = refusing; }

  // Call it several times a second.
  void Sweep();

  int64_t count() const;

 private:
  struct Client : Presence {
    int connections = 0;
  };
  // A client lasts as long as a call or a workspace refers to it.
  using Clients = std::unordered_map<uint64_t, std::weak_ptr<Client>>;

  // A descriptor, which gRPC may have closed and the process used again.
  struct Socket {
    bool IsOpen() const;
    void Shut() const;

    int descriptor;
    ino_t inode;
  };

  struct Connection {
    Socket socket;
    uint64_t serial;
    std::shared_ptr<Activity> activity = std::make_shared<Activity>();
    bool used = false;
    Clients clients;
  };
  using Table = std::map<std::string, Connection>;  // By peer.

  // These need the lock.
  void ForgetClosed();
  Table::iterator Forget(Table::iterator connection);
  Table::iterator LeastMissed();

  const size_t limit_;
  std::atomic<bool> refusing_ = false;
  mutable std::mutex mutex_;
  Table table_;
  Clients clients_;
  uint64_t admitted_ = 0;
  Clock::time_point next_sweep_;
};

}  // namespace ballast::server
