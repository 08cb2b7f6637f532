// The threads that move bytes between the sockets and gRPC's calls. Thread-safe.
//
// Left to itself, gRPC has one waiting thread poll all the sockets. That thread takes one event and
// wakes another to take the next, and on a virtual machine each wake-up takes longer than a Linear.
// So handlers sleep outside that scheme (see grpc_call.h), and these threads poll:
//
//   Quiet               The first sleeps in gRPC, and takes events one after another.
//   Messages expected   It stays awake, and so do up to three others, which take events beside it.
//   One busy stream     Its handler polls, which saves a change of cores. The first only glances.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "engine/base/bell.h"
#include "grpcpp/alarm.h"
#include "grpcpp/completion_queue.h"

namespace ballast::server {

class Pumps {
 public:
  // Held by a handler that sleeps, and whose next message is about to come.
  class Expectation {
   public:
    explicit Expectation(Pumps& pumps);
    ~Expectation() { --pumps_.expected_; }
    Expectation(const Expectation&) = delete;
    Expectation& operator=(const Expectation&) = delete;

   private:
    Pumps& pumps_;
  };

  // The first thread passes each of the queue's events to `on_event`, which must not wait for a
  // socket. Nothing else may be under way in the queue at destruction, which shuts it down.
  Pumps(grpc::CompletionQueue& queue, std::function<void(bool ok)> on_event);
  ~Pumps();
  Pumps(const Pumps&) = delete;
  Pumps& operator=(const Pumps&) = delete;

  void NoteMessage(const void* stream);

  // If all the latest messages were this stream's, polls on the caller's thread for a moment.
  // Returns whether its next one then `has_come`.
  bool StandIn(const void* stream, const std::function<bool()>& has_come);

  // A handler calls it before it sleeps.
  void Resume();

 private:
  struct Pump {
    std::atomic<bool> resting = false;
    std::jthread thread;
  };

  void Run(size_t index);
  void Rest(size_t index);
  void Wake(size_t index);
  bool HasStandIn() const { return Clock::now() < stand_in_until_.load(); }
  bool TakeEvent(grpc::CompletionQueue& queue, gpr_timespec deadline);  // Whether the alarm's.

  grpc::CompletionQueue& queue_;
  const std::function<void(bool ok)> on_event_;
  grpc::CompletionQueue of_stand_in_;
  grpc::Alarm alarm_;  // Wakes the first pump from its rest,
  Bell resumed_;       // and this from between its glances.

  std::atomic<size_t> expected_ = 0;
  std::atomic<const void*> last_stream_ = nullptr;
  std::atomic<int64_t> in_a_row_ = 0;
  std::atomic<Clock::time_point> stand_in_until_;
  std::atomic<bool> stopping_ = false;
  std::deque<Pump> pumps_;
};

}  // namespace ballast::server
