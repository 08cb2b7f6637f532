#include "bench/peer/rpc_server.h"

#include <ggml-rpc.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "bench/peer/backend.h"

namespace ballast::bench::peer {
namespace {

constexpr std::chrono::seconds kStartTime(120);

int Require(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

// Through the registry, so that the program also links with a ggml that has no RPC.
template <class Function>
Function* FindRpcFunction(const char* name) {
  FindDevice("CPU");  // Which loads ggml's backends.
  ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
  void* function = rpc != nullptr ? ggml_backend_reg_get_proc_address(rpc, name) : nullptr;
  if (function == nullptr) throw std::runtime_error("this ggml was built without -DGGML_RPC=ON");
  return reinterpret_cast<Function*>(function);
}

[[noreturn]] void Serve(const std::string& endpoint, const std::string& name, pid_t parent) {
  try {
    Require(prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
    if (getppid() != parent) std::_Exit(1);
    if (std::freopen("/dev/null", "w", stdout) == nullptr) std::_Exit(1);  // It logs there.
    ggml_backend_dev_t device = FindDevice(name);
    FindRpcFunction<decltype(ggml_backend_rpc_start_server)>("ggml_backend_rpc_start_server")(
        endpoint.c_str(), /*cache_dir=*/nullptr, HostThreads(), 1, &device);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ggml-rpc's server: %s\n", error.what());
  }
  std::_Exit(1);
}

}  // namespace

RpcServer::Socket::Socket() : descriptor_(Require(socket(AF_INET, SOCK_STREAM, 0), "socket")) {}

RpcServer::Socket::~Socket() { close(descriptor_); }

RpcServer::RpcServer(const std::string& device) {
  address_.sin_family = AF_INET;
  address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&address_);
  socklen_t size = sizeof(address_);
  const int on = 1;
  Require(setsockopt(reservation_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), "setsockopt");
  Require(bind(reservation_.get(), address, size), "bind");
  Require(getsockname(reservation_.get(), address, &size), "getsockname");

  const pid_t parent = getpid();
  child_ = Require(fork(), "fork");
  if (child_ == 0) Serve(Endpoint(), device, parent);
}

RpcServer::~RpcServer() {
  if (child_ == 0) return;
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

ggml_backend_dev_t RpcServer::Connect() {
  const auto deadline = std::chrono::steady_clock::now() + kStartTime;
  while (!IsListening()) {
    if (waitpid(child_, nullptr, WNOHANG) == child_) child_ = 0;
    if (child_ == 0 || std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("ggml-rpc's server did not start");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  ggml_backend_reg_t server = FindRpcFunction<decltype(ggml_backend_rpc_add_server)>(
      "ggml_backend_rpc_add_server")(Endpoint().c_str());
  if (server == nullptr) throw std::runtime_error("ggml-rpc's server does not answer");
  return ggml_backend_reg_dev_get(server, 0);
}

std::string RpcServer::Endpoint() const {
  return "127.0.0.1:" + std::to_string(ntohs(address_.sin_port));
}

bool RpcServer::IsListening() const {
  const Socket probe;
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address_), sizeof(address_)) == 0;
}

}  // namespace ballast::bench::peer
