// Serves services over gRPC, and on a Unix socket without TLS also through shared memory. Only
// this folder sees gRPC's headers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/config/flags.h"
#include "server/net/connections.h"
#include "server/net/listener.h"
#include "server/rpc/call.h"
#include "server/rpc/gate.h"
#include "server/rpc/shared_areas.h"

namespace ballast::server {

class GrpcServer {
 public:
  // The connections, the gate, the areas, and whatever the handlers use, must outlive the result.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(std::unique_ptr<Listener> listener,
                                                           const Options& options,
                                                           const std::vector<Service>& services,
                                                           Connections& connections, Gate& gate,
                                                           SharedAreas& areas);

  // Gives calls a moment to end, cancels the rest, and waits for their handlers.
  virtual ~GrpcServer() = default;

  virtual const Listener& listener() const = 0;
};

}  // namespace ballast::server
