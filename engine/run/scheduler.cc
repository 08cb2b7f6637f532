#include "engine/run/scheduler.h"

#include <algorithm>
#include <array>
#include <new>

#include "proto/ballast/spin.h"

namespace ballast {
namespace {

absl::Status OrOutOfMemory(absl::FunctionRef<absl::Status()> work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return HostOutOfMemory();
  }
}

}  // namespace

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
  std::vector<absl::Status> statuses;
  statuses.reserve(jobs.size());

  Lock lock(mutex_);
  for (Ticket& ticket : call->tickets) {
    const absl::Status queued = OrOutOfMemory([&] {
      if (ticket.job->started() || waiting() < max_queue_) return Enqueue({call, &ticket});
      return Error(Reason::kOverloaded, "",
                   Cat(waiting(), " requests are waiting, and --max_queue is ", max_queue_));
    });
    if (queued.ok()) {
      regrouping_.Arrived(GroupOf(*ticket.job), arrival);
    } else {
      Finish(ticket, queued);
    }
  }
  Await(call, std::move(lock));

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

absl::Status Scheduler::Enqueue(const std::shared_ptr<Ticket>& ticket) {
  return OrOutOfMemory([&] {
    LineOf(*ticket).Push(ticket, ticket->job->request().caller.client);
    return absl::OkStatus();
  });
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
    const absl::Status wanted = OrOutOfMemory([&] { return ticket.job->request().caller.Check(); });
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

void Scheduler::RunAndHandOver(Taken batch, const Call& own, Lock& lock) {
  timekeeper_ = nullptr;
  const Tickets done = batch.tickets.empty() ? Tickets() : RunBatch(std::move(batch), lock);
  const auto successor = own.unfinished == 0 && (next_ || waiting() > 0) ? Successor() : nullptr;
  lock.unlock();
  if (successor) successor->call->bell.Ring();  // First, since the device may idle until it wakes.
  for (const std::shared_ptr<Ticket>& ticket : done) Answer(*ticket->call);
  lock.lock();
}

// Returns a ticket of each call that has nothing left to wait for.
Scheduler::Tickets Scheduler::RunBatch(Taken batch, Lock& lock) {
  Job& first = *batch.tickets.front()->job;
  last_ = first.executable()->routine;
  busy_ = true;
  lock.unlock();
  const Clock::time_point start = Clock::now();
  const int64_t steps_before = first.steps_taken();
  if (TakesTurns(first)) {
    batch.statuses.front() = executor_.RunTurn(first);
  } else {
    executor_.Run(batch.slices,
                  {.is_empty = [&] { return queue_depth() == 0; },
                   .take_next = [&] { return NearEnd(batch); }},
                  batch.statuses);
  }
  const Clock::duration elapsed = Clock::now() - start;
  const int64_t steps = std::max<int64_t>(first.steps_taken() - steps_before, 1);
  lock.lock();
  busy_ = false;

  Regrouping::Ended ended = {
      .program = last_->serial, .others_wait = !quick_.empty(), .elapsed = elapsed / steps};
  for (size_t i = 0; i < batch.tickets.size(); ++i) {
    Ticket& ticket = *batch.tickets[i];
    absl::Status& status = batch.statuses[i];
    ticket.running = false;
    ticket.time_running += elapsed;
    status.Update(ticket.abandoned);
    const bool needs_input = ticket.job->request().await_input && !ticket.job->long_slice();
    const bool goes_on = status.ok() && !ticket.job->finished() && !needs_input;
    if (goes_on) status = Enqueue(batch.tickets[i]);
    if (goes_on && status.ok()) {
      ended.others_wait = ended.others_wait || ticket.job->steps_taken() > 0;
      batch.tickets[i].reset();
    } else {
      ended.answered += status.ok() && ComesBack(*ticket.job) ? 1 : 0;
      if (!Finish(ticket, std::move(status))) batch.tickets[i].reset();
    }
  }
  ended.is_whole = ended.answered > 0 && !batch.early && !TakesTurns(first);
  if (next_) ended.answered = 0;
  regrouping_.BatchEnded(ended, start + elapsed);
  pacing_.BatchEnded(batch.slow, elapsed, start + elapsed);
  std::erase(batch.tickets, nullptr);
  return std::move(batch.tickets);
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
  const size_t most = line.size();
  line.TakeTurn([&](const std::shared_ptr<Ticket>& ticket) {
    Queue::Verdict verdict = Queue::Verdict::kTake;
    const absl::Status status = OrOutOfMemory([&] {
      if (now >= ticket->job->request().caller.deadline) {
        return absl::DeadlineExceededError("the deadline passed while it was queued");
      }
      batch.tickets.reserve(most);
      batch.statuses.reserve(most);
      verdict = Offer(ticket, maker, batch);
      return absl::OkStatus();
    });
    if (!status.ok() && Finish(*ticket, status)) Answer(*ticket->call);
    return verdict;
  });
  return batch;
}

Scheduler::Queue::Verdict Scheduler::Offer(const std::shared_ptr<Ticket>& ticket, BatchMaker& maker,
                                           Taken& batch) {
  Job& job = *ticket->job;
  if (!maker.Fits(job)) return Queue::Verdict::kLeave;
  if (!TakesTurns(job)) maker.Add(job);
  ticket->running = true;
  batch.tickets.push_back(ticket);
  batch.statuses.emplace_back();
  const bool has_room = !TakesTurns(job) && batching_ && maker.has_room();
  return has_room ? Queue::Verdict::kTake : Queue::Verdict::kTakeAndStop;
}

// Returns the next batch, if that need not wait for this one.
std::span<const Slice> Scheduler::NearEnd(const Taken& running) {
  Lock lock(mutex_);
  const std::span<const Slice> next = TakeNextEarly(running);
  lock.unlock();
  if (next.empty()) AnnounceAnswers(running);
  return next;
}

// To as many callers as the cores can soon serve. The others are woken meanwhile.
void Scheduler::AnnounceAnswers(const Taken& running) const {
  constexpr std::chrono::milliseconds kLongestSpin{1};
  constexpr int kCallersForEachCore = 3;
  if (!SpareCores::Exist()) return;
  const Clock::time_point due = Clock::now() + kLongestSpin;
  int left = kCallersForEachCore * spare_cores_;
  const Call* last = nullptr;
  for (const std::shared_ptr<Ticket>& ticket : running.tickets) {
    const Job& job = *ticket->job;
    if (!job.finished() || !ComesBack(job) || std::exchange(last, ticket->call) == ticket->call) {
      continue;
    }
    if (left-- == 0) return;
    ticket->call->bell.Announce(due);
  }
}

// Not if the running batch's jobs, or their clients' next ones, would have been part of it.
std::span<const Slice> Scheduler::TakeNextEarly(const Taken& running) {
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
