// Serves the connections to a Unix socket that ask for a stream through shared memory. Each is one
// call of a compute stream, with a thread of its own, and passes the gate as any call does.
#pragma once

#include <future>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/gate.h"
#include "server/rpc/shared_transport.h"

namespace ballast::server {

// For one thread at a time.
class SharedServer {
 public:
  SharedServer(const std::vector<Service>& services, Gate& gate, const Limits& limits,
               SharedAreas& areas);
  ~SharedServer();  // Ends the calls, and waits for them.
  SharedServer(const SharedServer&) = delete;
  SharedServer& operator=(const SharedServer&) = delete;

  // Takes `socket` over if what has arrived on it is such a request. Otherwise reads nothing.
  bool Take(int socket);

 private:
  struct Served {
    std::weak_ptr<SharedTransport> transport;
    std::future<void> done;
  };

  const Limits& limits_;
  SharedAreas& areas_;
  const Gate::Routes methods_;
  std::list<Served> calls_;
};

}  // namespace ballast::server
