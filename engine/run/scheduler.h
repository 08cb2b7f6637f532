// Decides what one device runs next. Thread-safe.
//
// It has no thread of its own. A caller that finds the device idle runs batches itself, others' as
// well as its own, until its own job is done, and then wakes the next in line to take over. So a
// lone request neither waits for company nor changes threads.
//
// Clients are served in turn. A batch is a slice of the first job in line, joined by every waiting
// job that shares its backbone and fits in whole. A job with more to do gets in line again. So does
// one whose slice takes longer than a turn, after each turn. Slow jobs have a line of their own.
//
// Unless it is worth waiting for a batch's own jobs, the next is taken shortly before that one
// ends. If it is, their callers are woken at that moment instead, to be ready for their answers.
//
// Nothing may unwind past a job that is in line or in a batch. If the host has no memory for one,
// that job fails.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/backends/host_limits.h"
#include "engine/base/bell.h"
#include "engine/base/brief_mutex.h"
#include "engine/run/batch_maker.h"
#include "engine/run/executor.h"
#include "engine/run/fair_queue.h"
#include "engine/run/job.h"
#include "engine/run/options.h"
#include "engine/run/pacing.h"
#include "engine/run/regrouping.h"

namespace ballast {

class Scheduler {
 public:
  Scheduler(Executor& executor, const RunOptions& options)
      : executor_(executor),
        max_queue_(options.max_queue),
        turn_seconds_(options.turn_time.count()),
        batching_(options.batching) {}

  // Returns when the device is done with the job, whether it finished or not.
  absl::Status Run(Job& job);
  // Likewise for jobs that get in line together, and fail apart. Their inputs must have arrived.
  std::vector<absl::Status> Run(std::span<Job* const> jobs);

  int64_t queue_depth() const;

 private:
  struct Call;
  struct Ticket {
    Call* call = nullptr;
    Job* job = nullptr;
    bool slow = false;
    bool running = false;
    std::optional<absl::Status> result;
    absl::Status abandoned;  // Why its caller no longer wants it, if so.
    Clock::duration time_running{};
  };
  // The jobs that one thread waits for. Each of its tickets keeps it alive.
  struct Call {
    std::vector<Ticket> tickets;
    size_t unfinished = 0;
    Bell bell;
    std::atomic<bool> answered = false;  // So that it need not take the lock to leave.
  };
  using Tickets = std::vector<std::shared_ptr<Ticket>>;
  struct Taken {
    Tickets tickets;
    std::vector<Slice> slices;
    std::vector<absl::Status> statuses;
    bool slow = false;
    bool early = false;
  };
  using Queue = FairQueue<std::shared_ptr<Ticket>>;
  using Lock = std::unique_lock<std::mutex>;

  static void Answer(Call& call);
  static bool Finish(Ticket& ticket, absl::Status status);  // Whether it was its call's last.
  bool TakesTurns(const Job& job) const { return job.own_seconds() > turn_seconds_; }
  bool IsSlow(const Job& job) const;
  uint64_t GroupOf(const Job& job) const;
  size_t waiting() const { return quick_.size() + slow_.size(); }
  Queue& LineOf(const Ticket& ticket) { return ticket.slow ? slow_ : quick_; }
  // The line that is served next, and when. Someone must be waiting.
  std::pair<Queue*, Clock::time_point> NextLine(Clock::time_point now);
  const std::shared_ptr<Ticket>& Successor() const;
  void Await(const std::shared_ptr<Call>& call, Lock lock);
  absl::Status Enqueue(const std::shared_ptr<Ticket>& ticket);
  void CheckCallers(const std::shared_ptr<Call>& call, Lock& lock);
  void RunAndHandOver(Taken batch, const Call& own, Lock& lock);
  Tickets RunBatch(Taken batch, Lock& lock);
  Taken TakeBatch(Queue& line);
  Queue::Verdict Offer(const std::shared_ptr<Ticket>& ticket, BatchMaker& maker, Taken& batch);
  std::span<const Slice> NearEnd(const Taken& running);
  void AnnounceAnswers(const Taken& running) const;
  std::span<const Slice> TakeNextEarly(const Taken& running);
  bool ComesBack(const Job& job) const;

  Executor& executor_;
  const size_t max_queue_;
  const double turn_seconds_;
  const bool batching_;
  const int spare_cores_ = UsableCores() - 1;

  mutable BriefMutex mutex_;
  Queue quick_;
  Queue slow_;
  bool busy_ = false;
  std::optional<Taken> next_;  // It may be on the device already, so nothing goes before it.
  Pacing pacing_;
  Regrouping regrouping_;
  std::shared_ptr<const Routine> last_;  // That of the latest batch's first job.
  // While the device idles on purpose, the one that wakes when time is up, and that time.
  const Call* timekeeper_ = nullptr;
  Clock::time_point alarm_;
};

}  // namespace ballast
