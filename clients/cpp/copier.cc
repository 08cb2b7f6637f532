#include "copier.h"

#include <algorithm>
#include <cstdint>

#include "ballast/spin.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ballast::client {
namespace {

constexpr size_t kLeastSharedCopy = size_t{1} << 20;  // A smaller one ends before a helper wakes.
constexpr size_t kPartBytes = size_t{128} << 10;
constexpr unsigned kMostHelpers = 3;
// A request's results follow its inputs by about half of this, and a helper wakes hardly sooner.
constexpr std::chrono::microseconds kLinger{1000};

// As memcpy does with a whole large tensor. Given one part of it, memcpy would go through the
// caches, at a third of the speed.
void CopyPastCaches(std::span<const std::byte> source, std::byte* target) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kWidth = sizeof(__m128i);
  done = std::min(-reinterpret_cast<uintptr_t>(target) % kWidth, source.size());
  std::ranges::copy(source.first(done), target);
  for (; done + kWidth <= source.size(); done += kWidth) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(source.data() + done)));
  }
  _mm_sfence();
#endif
  std::ranges::copy(source.subspan(done), target + done);
}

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
    ++posts_;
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
    CopyPastCaches(source.subspan(at, size), target + at);
    copied += size;
  }
}

void Copier::Help(const std::stop_token& stop) {
  std::shared_ptr<Task> task;
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return latest_ != task; })) {
    task = latest_;
    const size_t seen = posts_;
    lock.unlock();
    task->Work();
    SpinUntil([&] { return posts_ != seen; }, kLinger);
    lock.lock();
  }
}

}  // namespace ballast::client
