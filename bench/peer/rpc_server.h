// ggml-rpc's server, in a child process that ends with this object or with this process. It has no
// access control, so it listens only on 127.0.0.1, on a free port.
#pragma once

#include <ggml-backend.h>
#include <netinet/in.h>
#include <sys/types.h>

#include <string>

namespace ballast::bench::peer {

class RpcServer {
 public:
  // Serves the ggml device of this name. Call it before anything else of ggml's, since a process
  // that has started CUDA cannot fork.
  explicit RpcServer(const std::string& device);
  ~RpcServer();
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;

  // Waits until it listens, and returns the served device. Throws std::runtime_error if it fails.
  ggml_backend_dev_t Connect();

 private:
  class Socket {
   public:
    Socket();
    ~Socket();
    Socket(const Socket&) = delete;
    Socket& operator=(const Socket&) = delete;

    int get() const { return descriptor_; }

   private:
    int descriptor_;
  };

  std::string Endpoint() const;
  bool IsListening() const;

  Socket reservation_;  // Bound and not listening, so that the port is given to nobody else.
  sockaddr_in address_{};
  pid_t child_ = 0;
};

}  // namespace ballast::bench::peer
