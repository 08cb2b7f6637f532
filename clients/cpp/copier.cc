#include "copier.h"

#include <algorithm>

namespace ballast::client {
namespace {

constexpr size_t kLeastSharedCopy = size_t{1} << 20;  // A smaller one ends before a helper wakes.
constexpr size_t kPartBytes = size_t{128} << 10;
constexpr unsigned kMostHelpers = 3;

}  // namespace

void Copier::Copy(std::span<const std::byte> source, std::byte* target) {
  if (source.size() < kLeastSharedCopy) {
    std::ranges::copy(source, target);
    return;
  }
  static const unsigned wanted = std::min(kMostHelpers, std::thread::hardware_concurrency() / 2);
  const auto task = std::make_shared<Task>();
  task->source = source;
  task->target = target;
  {
    const std::scoped_lock lock(mutex_);
    latest_ = task;
    while (helpers_.size() < wanted) {
      helpers_.emplace_back([this](const std::stop_token& stop) { Help(stop); });
    }
  }
  posted_.notify_all();
  task->Work();
  while (task->copied < source.size()) std::this_thread::yield();
}

void Copier::Task::Work() {
  for (size_t at = taken.fetch_add(kPartBytes); at < source.size();
       at = taken.fetch_add(kPartBytes)) {
    const size_t size = std::min(kPartBytes, source.size() - at);
    std::ranges::copy(source.subspan(at, size), target + at);
    copied += size;
  }
}

void Copier::Help(const std::stop_token& stop) {
  std::shared_ptr<Task> task;
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return latest_ != task; })) {
    task = latest_;
    lock.unlock();
    task->Work();
    lock.lock();
  }
}

}  // namespace ballast::client
