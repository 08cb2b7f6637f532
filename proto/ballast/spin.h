// Waits on the core for something that is likely to come soon. On a virtual machine, waking a
// thread that has gone to sleep takes longer than a small Linear does.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace ballast {

// Whether the machine has cores to spin on. If it has none, a spinner that gives way loses a whole
// time slice, where a sleeper would be woken at once. So the process then stops spinning for a
// while.
class SpareCores {
 public:
  static bool Exist() { return Clock::now() >= scarce_until_.load(std::memory_order_relaxed); }

  // To any thread that is waiting for this core.
  static void GiveWay() {
    constexpr std::chrono::milliseconds kTimeSlice{1};
    constexpr std::chrono::milliseconds kLongestLoss{20};
    constexpr int kRestForEachLoss = 30;
    const Clock::time_point start = Clock::now();
    std::this_thread::yield();
    const auto lost = std::min<Clock::duration>(Clock::now() - start, kLongestLoss);
    if (lost > kTimeSlice) scarce_until_ = start + kRestForEachLoss * lost;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static inline std::atomic<Clock::time_point> scarce_until_;
};

// Threads that spin for messages take a quarter of the cores at most, however many streams there
// are.
class SpinPermit {
 public:
  SpinPermit()
      : granted_(spinning_.fetch_add(1, std::memory_order_relaxed) < Most() &&
                 SpareCores::Exist()) {}
  ~SpinPermit() { spinning_.fetch_sub(1, std::memory_order_relaxed); }
  SpinPermit(const SpinPermit&) = delete;
  SpinPermit& operator=(const SpinPermit&) = delete;

  bool granted() const { return granted_; }

 private:
  static unsigned Most() {
    static const unsigned most = std::max(std::thread::hardware_concurrency() / 4, 1U);
    return most;
  }

  static inline std::atomic<unsigned> spinning_ = 0;
  const bool granted_;
};

// Whether `is_ready` became true in time.
template <class IsReady>
bool SpinUntil(IsReady is_ready, std::chrono::microseconds longest) {
  // After this, whoever it waits for may be waiting for this very core.
  constexpr std::chrono::microseconds kWithoutYielding{50};
  const auto start = std::chrono::steady_clock::now();
  const SpinPermit permit;
  while (permit.granted() && !is_ready()) {
    const auto spent = std::chrono::steady_clock::now() - start;
    if (spent > longest) return false;
    if (spent > kWithoutYielding) SpareCores::GiveWay();
  }
  return permit.granted();
}

// For one thread's waits of one kind. It spins only if the last of them was short.
class Spinner {
 public:
  explicit Spinner(std::chrono::microseconds longest) : longest_(longest) {}

  // Calls `sleep` unless spinning finds that it `is_ready`.
  template <class IsReady, class Sleep>
  void Await(IsReady is_ready, Sleep sleep) {
    const auto start = std::chrono::steady_clock::now();
    if (spins_ && SpinUntil(is_ready, longest_)) return;
    sleep();
    spins_ = std::chrono::steady_clock::now() - start < longest_;
  }

 private:
  const std::chrono::microseconds longest_;
  bool spins_ = true;
};

}  // namespace ballast
