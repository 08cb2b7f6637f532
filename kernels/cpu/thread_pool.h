// Runs the iterations of a loop on a fixed set of threads, the caller's among them. One loop at a
// time. It uses standard atomics alone, so that ThreadSanitizer follows it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace ballast::kernels::cpu {

class ThreadPool {
 public:
  using Body = std::function<void(int64_t begin, int64_t end)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Covers [0, count) with calls of `body` on ranges of `grain` iterations (the last may be
  // shorter), and returns when all are done. The ranges do not depend on the number of threads.
  // `body` must not throw.
  void ParallelFor(int64_t count, int64_t grain, const Body& body);

 private:
  void Serve();
  void RunRanges();

  // The current loop. Written only while no range is unclaimed or unfinished.
  const Body* body_ = nullptr;
  int64_t count_ = 0;
  int64_t grain_ = 0;
  int64_t ranges_ = 0;

  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<uint32_t> loops_ = 0;  // Workers sleep on it.
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace ballast::kernels::cpu
