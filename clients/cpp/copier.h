// Copies large tensors on several cores. One core moves about 8 GB/s, a seventh of what a GPU's
// link does, so it would take most of a request's time. Thread-safe.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace ballast::client {

class Copier {
 public:
  // Its threads start at the first large copy, and sleep soon after each.
  void Copy(std::span<const std::byte> source, std::byte* target);

 private:
  // Whoever is awake takes the next part, so the caller never waits for a thread to wake.
  struct Task {
    void Work();

    std::span<const std::byte> source;
    std::byte* target;
    std::atomic<size_t> taken = 0;
    std::atomic<size_t> copied = 0;
  };

  void Help(const std::stop_token& stop);

  std::atomic<size_t> posts_ = 0;
  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::shared_ptr<Task> latest_;
  std::vector<std::jthread> helpers_;
};

}  // namespace ballast::client
