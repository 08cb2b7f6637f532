// The client's end of a compute stream through shared memory.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "connection.h"

namespace ballast::client {

// Empty unless `target` names a Unix socket.
std::string SocketPathOf(std::string_view target);

struct Greeting {
  std::string_view method;
  std::string_view client_id;
  std::string_view token;
};

// An error means that gRPC is to be tried instead. It is UNIMPLEMENTED if what listens there shares
// no memory. A server that refuses the call gives a stream that is over. `server_answers` is asked
// now and then during a long wait.
absl::StatusOr<std::unique_ptr<Stream>> OpenSharedStream(const std::string& socket_path,
                                                         const Greeting& greeting, Copier& copier,
                                                         std::function<bool()> server_answers);

}  // namespace ballast::client
