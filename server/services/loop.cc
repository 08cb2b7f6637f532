#include "server/services/loop.h"

#include <algorithm>
#include <numeric>

#include "engine/run/repeat.h"
#include "server/config/limits.h"

namespace ballast::server {
namespace {

// A stretch holds its weights and pages, and others may be waiting for those. All loops' stretches
// end at the same moments, so that their batch is made anew once for all of them.
constexpr Clock::duration kStretchTime = std::chrono::milliseconds(500);
constexpr int64_t kStretchSteps = 128;
constexpr int64_t kFirstStretchSteps = 16;
constexpr int64_t kMostUnsentBytes = int64_t{4} << 20;

int64_t BytesOf(const wire::Outcome& outcome) {
  constexpr int64_t kOverhead = 256;
  int64_t bytes = kOverhead;
  if (!outcome.reply) return bytes;
  for (const Reply::Output& output : outcome.reply->outputs) bytes += output.tensor.data.size();
  return bytes;
}

}  // namespace

Loop::Loop(Engine& engine, const wire::StepPlan& plan, std::vector<Request> requests,
           Clock::time_point deadline)
    : engine_(engine),
      plan_(plan),
      deadline_(deadline),
      caller_(requests.front().caller),
      requests_(std::move(requests)),
      indices_(requests_.size()),
      members_(requests_.size(), {.steps_left = plan.steps}),
      awaited_(members_.size()) {
  std::iota(indices_.begin(), indices_.end(), 0);
  // Only the sender's thread may ask the call.
  for (Request& request : requests_) request.caller.cancelled = [this] { return stopped_.load(); };
}

void Loop::Run() {
  do {
    RunStretch();
  } while (!requests_.empty() && AwaitRoom());
}

bool Loop::AwaitRoom() {
  std::unique_lock lock(mutex_);
  sent_.wait(lock, [this] { return stopped_ || !IsFull(); });
  return !stopped_;
}

// A stretch takes the pages for all its steps at its start, and the device waits while those that
// it did not need are given back. So it asks for only a few more than it is likely to take.
int64_t Loop::StepsWithin(Seconds time) const {
  if (!step_time_) return kFirstStretchSteps;
  return static_cast<int64_t>(std::min<double>(1.25 * (time / *step_time_) + 3, kStretchSteps));
}

void Loop::RunStretch() {
  const Clock::time_point now = Clock::now();
  Clock::time_point until = now + kStretchTime - now.time_since_epoch() % kStretchTime;
  Clock::time_point deadline = deadline_;
  if (plan_.timeout) {
    until = std::min(until, After(now, *plan_.timeout / 8));
    deadline = std::min(deadline, After(now, *plan_.timeout));
  }
  const int64_t most_steps = StepsWithin(until - now);
  std::vector<Repeat> repeats;
  for (size_t i = 0; i < requests_.size(); ++i) {
    const int index = indices_[i];
    requests_[i].may_wait = i == 0;
    requests_[i].caller.deadline = deadline;
    members_[index].steps_of_stretch = 0;
    repeats.push_back({.most_steps = std::min(members_[index].steps_left, most_steps),
                       .until = until,
                       .feed = plan_.feed,
                       .take = [this, index](const Reply& reply) { return Take(index, reply); }});
  }
  const std::vector<absl::StatusOr<Reply>> results = engine_.RunTogether(requests_, repeats);
  const int64_t steps = members_[indices_.front()].steps_of_stretch;
  if (steps > 1) step_time_ = (Clock::now() - now) / steps;

  std::vector<Request> ran = std::exchange(requests_, {});
  const std::vector<int> ran_indices = std::exchange(indices_, {});
  for (size_t i = 0; i < ran.size(); ++i) {
    const Member& member = members_[ran_indices[i]];
    if (member.steps_left == 0 || stopped_) continue;
    if (const absl::Status status = results[i].ok() ? Advance(member, ran[i]) : results[i].status();
        !status.ok()) {
      const std::scoped_lock lock(mutex_);
      Add({.index = ran_indices[i], .status = status}, /*ends=*/true);
      continue;
    }
    requests_.push_back(std::move(ran[i]));
    indices_.push_back(ran_indices[i]);
  }
}

bool Loop::Take(int index, const Reply& reply) {
  absl::StatusOr<Reply> copy = wire::CopyOf(reply, engine_.host_pool(), caller_);
  const absl::StatusOr<bool> stops = copy.ok() ? wire::Stops(plan_, reply) : copy.status();
  const std::scoped_lock lock(mutex_);
  Member& member = members_[index];
  ++member.steps_of_stretch;
  if (copy.ok()) {
    member.latest = std::make_shared<const Reply>(*std::move(copy));
    Add({.index = index, .reply = member.latest},
        /*ends=*/stops.ok() && (*stops || member.steps_left == 1 || is_winding_down_));
  }
  if (!stops.ok()) Add({.index = index, .status = stops.status()}, /*ends=*/true);
  return member.steps_left > 0 && !stopped_ && !IsFull();
}

absl::Status Loop::Advance(const Member& member, Request& request) {
  if (request.position) {
    *request.position += member.steps_of_stretch * wire::TokensSent(request).value_or(0);
  }
  request.sequence_lengths.clear();
  return wire::Feed(plan_, *member.latest, engine_.host_pool(), request);
}

void Loop::Add(wire::Outcome outcome, bool ends) {
  Member& member = members_[outcome.index];
  member.steps_left = ends ? 0 : member.steps_left - 1;
  unsent_bytes_ += BytesOf(outcome);
  member.unsent.push_back(std::move(outcome));
  if (member.unsent.size() == 1 && --awaited_ == 0) completed_.notify_one();
}

// If the sender is waiting for some member's step, only running can make room.
bool Loop::IsFull() const { return unsent_bytes_ > kMostUnsentBytes && IsStepComplete(); }

std::optional<Loop::Step> Loop::Next(Seconds patience) {
  std::unique_lock lock(mutex_);
  if (!completed_.wait_for(lock, patience, [this] { return IsStepComplete(); }))
    return std::nullopt;
  Step step = {.is_last = true};
  for (Member& member : members_) {
    if (member.unsent.empty()) continue;
    unsent_bytes_ -= BytesOf(member.unsent.front());
    step.outcomes.push_back(std::move(member.unsent.front()));
    member.unsent.pop_front();
    if (member.unsent.empty() && member.steps_left > 0) ++awaited_;
    if (!member.unsent.empty() || member.steps_left > 0) step.is_last = false;
  }
  sent_.notify_one();
  return step;
}

void Loop::Stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  sent_.notify_one();
}

}  // namespace ballast::server
