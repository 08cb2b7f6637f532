#include "server/services/early_run.h"

#include <system_error>

namespace ballast::server {
namespace {

constexpr int64_t kLeastBytes = int64_t{16} << 20;
constexpr std::chrono::milliseconds kPatience{100};  // For each slice.

}  // namespace

EarlyRun::EarlyRun(Engine& engine, Request& request) : engine_(engine), request_(request) {
  if (request.inputs.size() != 1) return;
  const auto* input = std::get_if<HostTensor>(&request.inputs.front().source);
  if (input == nullptr || input->type.bytes() < kLeastBytes) return;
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
  const bool came = changed_.wait_for(lock, kPatience, [&] {
    return state_ != State::kReceiving || (bytes < total_bytes_ && bytes <= received_bytes_);
  });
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

}  // namespace ballast::server
