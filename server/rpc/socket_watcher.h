// Watches the server's sockets when no handler does.
//
// A thread that waits in gRPC polls all the sockets, or else sleeps while another does, and they
// change places at every event. So a message costs two hand-offs unless its own handler is the only
// one waiting, and on a virtual machine each can take longer than a Linear does.
//
// A server that has a completion queue of its own does not poll in the threads that wait for new
// calls. This is that queue's thread, and it stands aside while messages keep coming.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "engine/base/caller.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/server_builder.h"

namespace ballast::server {

class SocketWatcher {
 public:
  SocketWatcher() = default;
  ~SocketWatcher();  // After the server's.
  SocketWatcher(const SocketWatcher&) = delete;
  SocketWatcher& operator=(const SocketWatcher&) = delete;

  // Builds and starts the server, and watches it. Null if it cannot listen.
  std::unique_ptr<grpc::Server> Start(grpc::ServerBuilder& builder);

  // A handler has had a further message on its stream, and will soon wait for the next.
  void NoteMessage(const void* stream) {
    last_message_.store(Clock::now(), std::memory_order_relaxed);
    const bool again = last_stream_.exchange(stream, std::memory_order_relaxed) == stream;
    if (!again) in_a_row_.store(0, std::memory_order_relaxed);
    in_a_row_.fetch_add(1, std::memory_order_relaxed);
  }

  // Whether all the latest messages were this stream's.
  bool HearsOnly(const void* stream) const {
    constexpr int kLatest = 8;
    return last_stream_ == stream && in_a_row_ >= kLatest;
  }

 private:
  void Watch();

  std::atomic<Clock::time_point> last_message_;
  std::atomic<const void*> last_stream_ = nullptr;
  std::atomic<int64_t> in_a_row_ = 0;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::jthread thread_;
};

}  // namespace ballast::server
