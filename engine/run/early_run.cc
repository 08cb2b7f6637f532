#include "engine/run/early_run.h"

#include <algorithm>
#include <system_error>

namespace ballast {

EarlyRun::EarlyRun(Engine& engine, Request& request, const Options& options)
    : engine_(engine),
      request_(request),
      patience_(std::min(options.patience, Seconds(std::chrono::years(1)))) {
  if (request.inputs.size() != 1) return;
  const auto* input = std::get_if<HostTensor>(&request.inputs.front().source);
  if (input == nullptr || input->type.bytes() < options.least_bytes) return;
  total_bytes_ = input->type.bytes();
  request.await_input = [this](int64_t bytes) { return Await(bytes); };
  try {
    reply_ = std::async(std::launch::async, [this] { return engine_.Run(request_); });
  } catch (const std::system_error&) {
    request.await_input = nullptr;  // With no thread to be had, it runs when it is whole.
  }
}

EarlyRun::~EarlyRun() {
  if (reply_.valid()) Settle(State::kGivenUp);
}

void EarlyRun::Received(int64_t bytes) {
  if (!reply_.valid()) return;
  const std::scoped_lock lock(mutex_);
  received_bytes_ = bytes;
  changed_.notify_one();
}

absl::StatusOr<Reply> EarlyRun::Finish() {
  if (reply_.valid()) {
    const bool stands = Settle(State::kWhole) == State::kWhole;
    absl::StatusOr<Reply> reply = reply_.get();
    if (stands) return reply;
    request_.await_input = nullptr;
  }
  return engine_.Run(request_);
}

// The last slice waits for more than its bytes: the request may yet turn out to have too many.
absl::Status EarlyRun::Await(int64_t bytes) {
  std::unique_lock lock(mutex_);
  const Clock::time_point start = Clock::now();
  const bool came = changed_.wait_for(lock, patience_, [&] {
    return state_ != State::kReceiving || (bytes < total_bytes_ && bytes <= received_bytes_);
  });
  patience_ -= Clock::now() - start;
  if (!came) state_ = State::kGivenUp;
  return state_ == State::kGivenUp ? absl::AbortedError("the input did not come")
                                   : absl::OkStatus();
}

EarlyRun::State EarlyRun::Settle(State state) {
  const std::scoped_lock lock(mutex_);
  if (state_ == State::kReceiving) state_ = state;
  changed_.notify_one();
  return state_;
}

}  // namespace ballast
