// Runs a long request's first slices while the rest of its input is still being received.
//
// It takes a thread, since the caller's own is receiving. A run holds leases, so if the data is
// slow to come it gives up, having changed nothing, and the request is run afresh once it is whole.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <future>
#include <mutex>

#include "engine/engine.h"

namespace ballast {

class EarlyRun {
 public:
  struct Options {
    int64_t least_bytes = int64_t{16} << 20;  // A smaller input is not worth a thread.
    Seconds patience{1};                      // For all of a request's waits together.
  };

  // Starts only if the request has one input, which is large. That has its memory.
  EarlyRun(Engine& engine, Request& request, const Options& options);
  ~EarlyRun();  // Without Finish(), the request has no effect.
  EarlyRun(const EarlyRun&) = delete;
  EarlyRun& operator=(const EarlyRun&) = delete;

  // The input's first `bytes` are in place.
  void Received(int64_t bytes);

  // Once the request is known to be whole. Runs it, if it has not been.
  absl::StatusOr<Reply> Finish();

 private:
  enum class State : uint8_t { kReceiving, kWhole, kGivenUp };

  absl::Status Await(int64_t bytes);
  State Settle(State state);  // The first to settle it wins.

  Engine& engine_;
  Request& request_;
  int64_t total_bytes_ = 0;
  Seconds patience_;

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t received_bytes_ = 0;
  State state_ = State::kReceiving;

  std::future<absl::StatusOr<Reply>> reply_;  // Last, since destroying it joins the thread.
};

}  // namespace ballast
