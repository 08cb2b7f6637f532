#include "engine/run/scheduler.h"

namespace ballast {
namespace {

bool SharesBatches(const Job& job) { return job.executable()->mergeable && !job.request().profile; }

}  // namespace

absl::Status Scheduler::Run(Job& job) {
  do {
    if (job.request().await_input) BALLAST_RETURN_IF_ERROR(job.AwaitInput());
    BALLAST_RETURN_IF_ERROR(Serve(job));
  } while (!job.finished());
  return absl::OkStatus();
}

absl::Status Scheduler::Serve(Job& job) {
  const Clock::time_point arrival = Clock::now();
  const auto ticket = std::make_shared<Ticket>();
  ticket->job = &job;

  Lock lock(mutex_);
  if (!job.started() && queue_.size() >= max_queue_) {
    return Error(Reason::kOverloaded, "",
                 Cat(queue_.size(), " requests are waiting, and --max_queue is ", max_queue_));
  }
  Enqueue(ticket);
  regrouping_.Arrived(job.executable()->serial, arrival);
  for (Clock::time_point next_check = arrival + Caller::kPollInterval; !ticket->result;) {
    const Clock::time_point now = Clock::now();
    if (now >= next_check) {
      CheckCaller(ticket, lock);
      next_check = Clock::now() + Caller::kPollInterval;
    } else if (busy_) {
      ticket->wake.wait_until(lock, next_check);
    } else if (regrouping_.ShouldWait(queue_.front()->job->executable()->serial, now)) {
      if (timekeeper_ == nullptr) timekeeper_ = ticket.get();
      ticket->wake.wait_until(lock, timekeeper_ == ticket.get() ? regrouping_.until() : next_check);
    } else {
      RunNextBatch(*ticket, lock);
    }
  }
  job.reply().timing.queue_seconds +=
      Seconds(Clock::now() - arrival - ticket->time_running).count();
  return *ticket->result;
}

int64_t Scheduler::queue_depth() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(queue_);
}

void Scheduler::Enqueue(const std::shared_ptr<Ticket>& ticket) {
  queue_.Push(ticket, ticket->job->request().caller.client);
}

void Scheduler::CheckCaller(const std::shared_ptr<Ticket>& ticket, Lock& lock) {
  lock.unlock();
  const absl::Status wanted = ticket->job->request().caller.Check();
  lock.lock();
  if (wanted.ok() || ticket->result) return;
  if (ticket->running) {
    ticket->abandoned = wanted;
    return;
  }
  queue_.Remove(ticket);
  if (timekeeper_ == ticket.get()) timekeeper_ = nullptr;
  ticket->result = wanted;
  // It may have been woken to take over.
  if (!busy_ && !queue_.empty()) queue_.front()->wake.notify_one();
}

void Scheduler::RunNextBatch(const Ticket& own, Lock& lock) {
  std::vector<Slice> slices;
  Tickets to_wake;
  const Tickets batch = TakeBatch(slices, to_wake);
  timekeeper_ = nullptr;

  if (!batch.empty()) {
    busy_ = true;
    lock.unlock();
    const Clock::time_point start = Clock::now();
    Job& first = *batch.front()->job;
    std::vector<absl::Status> statuses =
        TakesTurns(first) ? std::vector{executor_.RunTurn(first)} : executor_.Run(slices);
    const Clock::duration elapsed = Clock::now() - start;
    lock.lock();
    busy_ = false;

    const bool decodes = batching_ && SharesBatches(first) && !first.pages().empty();
    Regrouping::Ended ended = {
        .program = first.executable()->serial, .others_wait = !queue_.empty(), .elapsed = elapsed};
    for (size_t i = 0; i < batch.size(); ++i) {
      Ticket& ticket = *batch[i];
      ticket.running = false;
      ticket.time_running += elapsed;
      statuses[i].Update(ticket.abandoned);
      const bool needs_input = ticket.job->request().await_input && !ticket.job->long_slice();
      if (statuses[i].ok() && !ticket.job->finished() && !needs_input) {
        Enqueue(batch[i]);
      } else {
        ended.answered += decodes && statuses[i].ok() ? 1 : 0;
        ticket.result = std::move(statuses[i]);
        to_wake.push_back(batch[i]);
      }
    }
    regrouping_.BatchEnded(ended, start + elapsed);
  }

  // The successor comes first, since the device is idle until it wakes.
  if (own.result && !queue_.empty()) to_wake.insert(to_wake.begin(), queue_.front());
  lock.unlock();
  for (const std::shared_ptr<Ticket>& ticket : to_wake) ticket->wake.notify_one();
  lock.lock();
}

// Jobs whose deadlines have passed are failed, and added to `done`.
Scheduler::Tickets Scheduler::TakeBatch(std::vector<Slice>& slices, Tickets& done) {
  const Clock::time_point now = Clock::now();
  Tickets batch;
  int64_t room = 0;
  double seconds = 0;
  queue_.TakeTurn([&](const std::shared_ptr<Ticket>& ticket) {
    Job& job = *ticket->job;
    if (now >= job.request().caller.deadline) {
      ticket->result = absl::DeadlineExceededError("the deadline passed while it was queued");
      done.push_back(ticket);
      return Queue::Verdict::kTake;
    }
    if (batch.empty()) {
      room = job.executable()->batch_tokens;
    } else if (job.executable() != slices.front().job->executable() || !SharesBatches(job) ||
               job.tokens_left() > room || seconds + job.own_seconds() > turn_seconds_) {
      return Queue::Verdict::kLeave;
    }
    ticket->running = true;
    batch.push_back(ticket);
    if (TakesTurns(job)) return Queue::Verdict::kTakeAndStop;
    slices.push_back(job.TakeSlice(room));
    room -= slices.back().tokens();
    seconds += job.own_seconds();
    const bool full = room <= 0 || !batching_ || !SharesBatches(job);
    return full ? Queue::Verdict::kTakeAndStop : Queue::Verdict::kTake;
  });
  return batch;
}

}  // namespace ballast
