// Where the server is in its life. Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>

namespace ballast::server {

enum class Phase : uint8_t {
  kStarting,  // Listening, but still preloading and testing itself.
  kServing,
  kDraining,
  kFailed,  // It drains too, and then exits with an error.
};

class Lifecycle {
 public:
  Phase phase() const { return phase_; }
  bool ready() const { return phase_ == Phase::kServing && reachable_; }
  bool live() const { return phase_ != Phase::kFailed; }
  bool stopping() const { return phase_ >= Phase::kDraining; }

  // Whether a new client could connect and be let in.
  void set_reachable(bool reachable) { reachable_ = reachable; }

  // Never goes back. Returns whether the phase changed.
  bool Advance(Phase next) {
    Phase now = phase_;
    while (now < next && !phase_.compare_exchange_weak(now, next)) {
    }
    return now < next;
  }

 private:
  std::atomic<Phase> phase_ = Phase::kStarting;
  std::atomic<bool> reachable_ = true;
};

}  // namespace ballast::server
