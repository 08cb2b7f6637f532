#include "server/rpc/pumps.h"

#include <algorithm>

#include "ballast/spin.h"
#include "engine/backends/host_limits.h"

namespace ballast::server {
namespace {

constexpr int kCoresForEachPump = 4;
constexpr int kMostPumps = 4;
constexpr std::chrono::microseconds kLinger{100};  // Awake, after a pump was last needed.

constexpr int kLoneMessages = 32;  // So many in a row make a stream the only busy one.
constexpr std::chrono::microseconds kLongestStandIn{400};
constexpr std::chrono::milliseconds kStandInsTerm{5};  // It lasts through a step of decoding.
constexpr std::chrono::milliseconds kGlanceInterval{1};

}  // namespace

Pumps::Expectation::Expectation(Pumps& pumps) : pumps_(pumps) {
  const size_t others = pumps.expected_++;
  pumps.Resume();
  if (others < pumps.pumps_.size() && SpareCores::Exist()) pumps.Wake(others);
}

Pumps::Pumps(grpc::CompletionQueue& queue, std::function<void(bool ok)> on_event)
    : queue_(queue),
      on_event_(std::move(on_event)),
      pumps_(std::clamp(UsableCores() / kCoresForEachPump, 1, kMostPumps)) {
  for (size_t i = 0; i < pumps_.size(); ++i) pumps_[i].thread = std::jthread([this, i] { Run(i); });
}

Pumps::~Pumps() {
  stopping_ = true;
  for (size_t i = 0; i < pumps_.size(); ++i) Wake(i);
  pumps_.clear();
  queue_.Shutdown();
}

void Pumps::NoteMessage(const void* stream) {
  if (last_stream_.exchange(stream) == stream) {
    ++in_a_row_;
  } else {
    in_a_row_ = 0;
    Resume();
  }
}

bool Pumps::StandIn(const void* stream, const std::function<bool()>& has_come) {
  if (last_stream_ != stream || in_a_row_ < kLoneMessages || !SpareCores::Exist()) return false;
  stand_in_until_ = Clock::now() + kStandInsTerm;
  Wake(0);  // While it sleeps in gRPC, nobody else can poll.
  const auto poll = [&] {
    TakeEvent(of_stand_in_, gpr_inf_past(GPR_CLOCK_MONOTONIC));
    return has_come();
  };
  return SpinUntil(poll, kLongestStandIn);
}

void Pumps::Resume() {
  if (!HasStandIn()) return;
  stand_in_until_ = Clock::time_point();
  resumed_.Ring();
}

void Pumps::Run(size_t index) {
  grpc::CompletionQueue own;  // It has no events, but looking for one polls every socket.
  for (Clock::time_point needed; !stopping_;) {
    TakeEvent(index == 0 ? queue_ : own, gpr_inf_past(GPR_CLOCK_MONOTONIC));
    if (expected_ > index) needed = Clock::now();
    if (index == 0 && HasStandIn()) {
      resumed_.WaitUntil(Clock::now() + kGlanceInterval);
    } else if (Clock::now() - needed < kLinger && SpareCores::Exist()) {
      SpareCores::GiveWay();
    } else {
      Rest(index);
    }
  }
}

// Whoever clears the flag owes the pump a wake-up.
void Pumps::Rest(size_t index) {
  std::atomic<bool>& resting = pumps_[index].resting;
  resting = true;
  const bool is_wanted = stopping_ || (expected_ > index && SpareCores::Exist());
  if (is_wanted && resting.exchange(false)) return;
  if (index > 0) return resting.wait(true);
  while (!TakeEvent(queue_, gpr_inf_future(GPR_CLOCK_MONOTONIC))) {
  }
}

void Pumps::Wake(size_t index) {
  std::atomic<bool>& resting = pumps_[index].resting;
  if (!resting.exchange(false)) return;
  if (index == 0) {
    alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_);
  } else {
    resting.notify_one();
  }
}

bool Pumps::TakeEvent(grpc::CompletionQueue& queue, gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
  if (tag != &alarm_) on_event_(ok);
  return tag == &alarm_;
}

}  // namespace ballast::server
