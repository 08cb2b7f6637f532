#include "server/rpc/socket_watcher.h"

#include "grpcpp/server.h"

namespace ballast::server {

SocketWatcher::~SocketWatcher() {
  if (queue_) queue_->Shutdown();
}

std::unique_ptr<grpc::Server> SocketWatcher::Start(grpc::ServerBuilder& builder) {
  queue_ = builder.AddCompletionQueue();
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  thread_ = std::jthread([this] { Watch(); });
  return server;
}

void SocketWatcher::Watch() {
  constexpr std::chrono::milliseconds kLull{10};  // A longer one between messages brings it back.
  constexpr std::chrono::milliseconds kTurn{20};  // Of watching, between looks at the time.
  // While it stands aside, every handler may be computing, so it still takes an event this often.
  constexpr std::chrono::milliseconds kGlance{1};

  void* tag = nullptr;
  bool ok = false;
  while (true) {
    const bool aside = Clock::now() - last_message_.load(std::memory_order_relaxed) < kLull;
    if (aside) std::this_thread::sleep_for(kGlance);
    // A span of zero would be rounded up to a millisecond.
    const gpr_timespec deadline = aside ? gpr_inf_past(GPR_CLOCK_MONOTONIC)
                                        : gpr_time_from_millis(kTurn.count(), GPR_TIMESPAN);
    if (queue_->AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::SHUTDOWN) return;
  }
}

}  // namespace ballast::server
