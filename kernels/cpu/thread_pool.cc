#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "kernels/common.h"

namespace ballast::kernels::cpu {
namespace {

// Waits for `word` to leave `seen`. A program's loops follow each other within microseconds, less
// than it takes to wake a thread, so it polls for a while before it sleeps.
template <class T>
void AwaitChange(const std::atomic<T>& word, T seen) {
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (word.load() == seen && std::chrono::steady_clock::now() < patience) {
    std::this_thread::yield();
  }
  word.wait(seen);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Serve(); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  body_ = &body;
  count_ = count;
  grain_ = std::max<int64_t>(grain, 1);
  ranges_ = CeilDiv(count, grain_);
  unfinished_ = ranges_;
  unclaimed_ = ranges_;
  if (ranges_ > 1) {
    ++loops_;
    loops_.notify_all();
  }
  RunRanges();
  while (const int64_t left = unfinished_.load()) AwaitChange(unfinished_, left);
}

void ThreadPool::Serve() {
  for (uint32_t seen = 0; !stopping_;) {
    AwaitChange(loops_, seen);
    seen = loops_;
    RunRanges();
  }
}

void ThreadPool::RunRanges() {
  for (int64_t left = unclaimed_.load(); left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    const int64_t begin = (ranges_ - left) * grain_;
    (*body_)(begin, std::min(begin + grain_, count_));
    if (--unfinished_ == 0) unfinished_.notify_all();
    left = unclaimed_.load();
  }
}

}  // namespace ballast::kernels::cpu
