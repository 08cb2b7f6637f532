#include "engine/run/scheduler.h"

#include <algorithm>
#include <array>

#include "engine/run/batch_maker.h"

namespace ballast {

absl::Status Scheduler::Run(Job& job) {
  do {
    if (job.request().await_input) BALLAST_RETURN_IF_ERROR(job.AwaitInput());
    BALLAST_RETURN_IF_ERROR(Run(std::array{&job}).front());
  } while (!job.finished());
  return absl::OkStatus();
}

// A job whose input is still arriving is served for one slice.
std::vector<absl::Status> Scheduler::Run(std::span<Job* const> jobs) {
  const Clock::time_point arrival = Clock::now();
  const auto call = std::make_shared<Call>();
  for (Job* job : jobs) {
    call->tickets.push_back({.call = call.get(), .job = job, .slow = IsSlow(*job)});
  }
  call->unfinished = jobs.size();

  Lock lock(mutex_);
  for (Ticket& ticket : call->tickets) {
    if (!ticket.job->started() && waiting() >= max_queue_) {
      Finish(ticket,
             Error(Reason::kOverloaded, "",
                   Cat(waiting(), " requests are waiting, and --max_queue is ", max_queue_)));
      continue;
    }
    Enqueue({call, &ticket});
    regrouping_.Arrived(GroupOf(*ticket.job), arrival);
  }
  Await(call, std::move(lock));

  std::vector<absl::Status> statuses;
  const Clock::duration elapsed = Clock::now() - arrival;
  for (Ticket& ticket : call->tickets) {
    ticket.job->reply().timing.queue_seconds += Seconds(elapsed - ticket.time_running).count();
    statuses.push_back(*std::move(ticket.result));
  }
  return statuses;
}

// Runs batches, or sleeps while another caller does.
void Scheduler::Await(const std::shared_ptr<Call>& call, Lock lock) {
  Clock::time_point next_check = Clock::now() + Caller::kPollInterval;
  while (call->unfinished > 0) {
    const Clock::time_point now = Clock::now();
    if (now >= next_check) {
      CheckCallers(call, lock);
      next_check = Clock::now() + Caller::kPollInterval;
      continue;
    }
    Clock::time_point until = next_check;
    if (!busy_ && next_) {
      RunAndHandOver(*std::exchange(next_, std::nullopt), *call, lock);
      continue;
    }
    if (!busy_) {
      const auto [line, start] = NextLine(now);
      if (start <= now) {
        RunAndHandOver(TakeBatch(*line), *call, lock);
        continue;
      }
      if (timekeeper_ == nullptr || timekeeper_ == call.get() || start < alarm_) {
        timekeeper_ = call.get();
        until = alarm_ = start;
      }
    }
    lock.unlock();
    call->bell.WaitUntil(until);
    if (call->answered) return;
    lock.lock();
  }
}

void Scheduler::Answer(Call& call) {
  call.answered = true;
  call.bell.Ring();
}

bool Scheduler::Finish(Ticket& ticket, absl::Status status) {
  ticket.result = std::move(status);
  return --ticket.call->unfinished == 0;
}

int64_t Scheduler::queue_depth() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int64_t>(waiting());
}

// Whether most of its time goes on something other than multiplying its tokens by its weights and
// attending, and that takes a fair part of a turn.
bool Scheduler::IsSlow(const Job& job) const {
  constexpr double kTimesItsWeights = 4;
  if (job.own_seconds() < turn_seconds_ / 8) return false;
  const Estimate& estimate = job.executable()->estimate;
  const BatchShape slice = job.LargestSlice();
  return estimate.Seconds({.tokens = slice.tokens, .sequences = slice.sequences}) >
         kTimesItsWeights * static_cast<double>(slice.tokens) * estimate.for_weights;
}

// For regrouping, whatever could have been in the last batch counts as that batch's program.
uint64_t Scheduler::GroupOf(const Job& job) const {
  const Routine& routine = *job.executable()->routine;
  const bool mixes = last_ && last_.get() != &routine && last_->MixesWith(routine);
  return mixes ? last_->serial : routine.serial;
}

void Scheduler::Enqueue(const std::shared_ptr<Ticket>& ticket) {
  LineOf(*ticket).Push(ticket, ticket->job->request().caller.client);
}

std::pair<Scheduler::Queue*, Clock::time_point> Scheduler::NextLine(Clock::time_point now) {
  if (!slow_.empty()) {
    const Clock::time_point start = pacing_.SlowMayStart(/*others_wait=*/!quick_.empty());
    if (start <= now || quick_.empty()) return {&slow_, start};
  }
  const bool waits = regrouping_.ShouldWait(GroupOf(*quick_.front()->job), now);
  return {&quick_, waits ? regrouping_.until() : now};
}

const std::shared_ptr<Scheduler::Ticket>& Scheduler::Successor() const {
  return next_ ? next_->tickets.front() : (quick_.empty() ? slow_ : quick_).front();
}

void Scheduler::CheckCallers(const std::shared_ptr<Call>& call, Lock& lock) {
  for (Ticket& ticket : call->tickets) {
    if (ticket.result) continue;
    lock.unlock();
    const absl::Status wanted = ticket.job->request().caller.Check();
    lock.lock();
    if (wanted.ok() || ticket.result) continue;
    if (ticket.running) {
      ticket.abandoned = wanted;
      continue;
    }
    LineOf(ticket).Remove({call, &ticket});
    if (!Finish(ticket, wanted)) continue;
    if (timekeeper_ == call.get()) timekeeper_ = nullptr;
    // It may have been woken to take over.
    if (!busy_ && (next_ || waiting() > 0)) Successor()->call->bell.Ring();
  }
}

void Scheduler::RunAndHandOver(const Taken& batch, const Call& own, Lock& lock) {
  timekeeper_ = nullptr;
  const Tickets done = batch.tickets.empty() ? Tickets() : RunBatch(batch, lock);
  const auto successor = own.unfinished == 0 && (next_ || waiting() > 0) ? Successor() : nullptr;
  lock.unlock();
  if (successor) successor->call->bell.Ring();  // First, since the device may idle until it wakes.
  for (const std::shared_ptr<Ticket>& ticket : done) Answer(*ticket->call);
  lock.lock();
}

// Returns a ticket of each call that has nothing left to wait for.
Scheduler::Tickets Scheduler::RunBatch(const Taken& batch, Lock& lock) {
  Job& first = *batch.tickets.front()->job;
  last_ = first.executable()->routine;
  busy_ = true;
  lock.unlock();
  const Clock::time_point start = Clock::now();
  const int64_t steps_before = first.steps_taken();
  std::vector<absl::Status> statuses =
      TakesTurns(first)
          ? std::vector{executor_.RunTurn(first)}
          : executor_.Run(batch.slices, {.is_empty = [&] { return queue_depth() == 0; },
                                         .take_next = [&] { return TakeNextEarly(batch); }});
  const Clock::duration elapsed = Clock::now() - start;
  const int64_t steps = std::max<int64_t>(first.steps_taken() - steps_before, 1);
  lock.lock();
  busy_ = false;

  Tickets done;
  Regrouping::Ended ended = {
      .program = last_->serial, .others_wait = !quick_.empty(), .elapsed = elapsed / steps};
  for (size_t i = 0; i < batch.tickets.size(); ++i) {
    Ticket& ticket = *batch.tickets[i];
    ticket.running = false;
    ticket.time_running += elapsed;
    statuses[i].Update(ticket.abandoned);
    const bool needs_input = ticket.job->request().await_input && !ticket.job->long_slice();
    if (statuses[i].ok() && !ticket.job->finished() && !needs_input) {
      ended.others_wait = ended.others_wait || ticket.job->steps_taken() > 0;
      Enqueue(batch.tickets[i]);
    } else {
      ended.answered += statuses[i].ok() && ComesBack(*ticket.job) ? 1 : 0;
      if (Finish(ticket, std::move(statuses[i]))) done.push_back(batch.tickets[i]);
    }
  }
  ended.is_whole = ended.answered > 0 && !batch.early && !TakesTurns(first);
  if (next_) ended.answered = 0;
  regrouping_.BatchEnded(ended, start + elapsed);
  pacing_.BatchEnded(batch.slow, elapsed, start + elapsed);
  return done;
}

// Whether its client is likely to be decoding, and could join a later batch with its next step.
bool Scheduler::ComesBack(const Job& job) const {
  return batching_ && SharesBatches(job) && !job.pages().empty();
}

// Jobs whose deadlines have passed are failed.
Scheduler::Taken Scheduler::TakeBatch(Queue& line) {
  const Clock::time_point now = Clock::now();
  Taken batch = {.slow = &line == &slow_};
  BatchMaker maker(batch.slices, turn_seconds_);
  line.TakeTurn([&](const std::shared_ptr<Ticket>& ticket) {
    Job& job = *ticket->job;
    if (now >= job.request().caller.deadline) {
      if (Finish(*ticket, absl::DeadlineExceededError("the deadline passed while it was queued"))) {
        Answer(*ticket->call);
      }
      return Queue::Verdict::kTake;
    }
    if (!maker.Fits(job)) return Queue::Verdict::kLeave;
    ticket->running = true;
    batch.tickets.push_back(ticket);
    if (TakesTurns(job)) return Queue::Verdict::kTakeAndStop;
    maker.Add(job);
    return batching_ && maker.has_room() ? Queue::Verdict::kTake : Queue::Verdict::kTakeAndStop;
  });
  return batch;
}

// Not if the running batch's jobs, or their clients' next ones, would have been part of it.
std::span<const Slice> Scheduler::TakeNextEarly(const Taken& running) {
  const std::scoped_lock lock(mutex_);
  if (running.slow || !slow_.empty() || quick_.empty()) return {};
  const bool regroups = regrouping_.MayWaitNext() && GroupOf(*quick_.front()->job) == last_->serial;
  const auto may_join = [&](const Slice& slice) {
    const Job& job = *slice.job;
    return job.finished() ? regroups && ComesBack(job)
                          : job.tokens_left() < job.executable()->batch_tokens;
  };
  if (std::ranges::any_of(running.slices, may_join)) return {};
  Taken next = TakeBatch(quick_);
  if (next.tickets.empty()) return {};
  next.early = true;
  return next_.emplace(std::move(next)).slices;
}

}  // namespace ballast
