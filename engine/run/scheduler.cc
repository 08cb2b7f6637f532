#include "engine/run/scheduler.h"

namespace ballast {
namespace {

bool SharesBatches(const Job& job) {
  return job.executable()->checked.mergeable && !job.request().profile;
}

}  // namespace

absl::Status Scheduler::Run(Job& job) {
  const Clock::time_point arrival = Clock::now();
  const auto ticket = std::make_shared<Ticket>();
  ticket->job = &job;

  Lock lock(mutex_);
  if (queue_.size() >= max_queue_) {
    return Error(Reason::kOverloaded, "",
                 Cat(queue_.size(), " requests are waiting, and --max_queue is ", max_queue_));
  }
  queue_.push_back(ticket);
  for (Clock::time_point next_check = arrival + Caller::kPollInterval; !ticket->result;) {
    if (Clock::now() >= next_check) {
      CheckCaller(ticket, lock);
      next_check = Clock::now() + Caller::kPollInterval;
    } else if (busy_) {
      ticket->wake.wait_until(lock, next_check);
    } else {
      RunNextBatch(*ticket, lock);
    }
  }
  job.reply().timing.queue_seconds = Seconds(Clock::now() - arrival - ticket->time_running).count();
  return *ticket->result;
}

int64_t Scheduler::queue_depth() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(queue_);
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
  queue_.remove(ticket);
  ticket->result = wanted;
  // It may have been woken to take over.
  if (!busy_ && !queue_.empty()) queue_.front()->wake.notify_one();
}

void Scheduler::RunNextBatch(const Ticket& own, Lock& lock) {
  std::vector<Slice> slices;
  Tickets to_wake;
  const Tickets batch = TakeBatch(slices, to_wake);

  if (!batch.empty()) {
    busy_ = true;
    lock.unlock();
    const Clock::time_point start = Clock::now();
    std::vector<absl::Status> statuses = executor_.Run(slices);
    const Clock::duration elapsed = Clock::now() - start;
    lock.lock();
    busy_ = false;

    for (size_t i = 0; i < batch.size(); ++i) {
      Ticket& ticket = *batch[i];
      ticket.running = false;
      ticket.time_running += elapsed;
      statuses[i].Update(ticket.abandoned);
      if (statuses[i].ok() && !ticket.job->finished()) {
        queue_.push_back(batch[i]);
      } else {
        ticket.result = std::move(statuses[i]);
        to_wake.push_back(batch[i]);
      }
    }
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
  for (auto place = queue_.begin(); place != queue_.end();) {
    Ticket& ticket = **place;
    Job& job = *ticket.job;
    if (now >= job.request().caller.deadline) {
      ticket.result = absl::DeadlineExceededError("the deadline passed while it was queued");
      done.push_back(*place);
    } else if (batch.empty() || (job.executable() == slices.front().job->executable() &&
                                 SharesBatches(job) && job.tokens_left() <= room)) {
      if (batch.empty()) room = job.executable()->batch_tokens;
      slices.push_back(job.TakeSlice(room));
      room -= slices.back().tokens();
      ticket.running = true;
      batch.push_back(*place);
    } else {
      ++place;
      continue;
    }
    place = queue_.erase(place);
    if (!batch.empty() && (room <= 0 || !batching_ || !SharesBatches(*slices.front().job))) break;
  }
  return batch;
}

}  // namespace ballast
