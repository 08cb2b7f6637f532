// The steps of a request's loop, between a thread that runs them and one that sends their replies.
//
// The two are apart so that neither the device nor any lease waits for a client. The runner takes
// steps in stretches, and holds nothing between those. It pauses there while too much is unsent.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "server/wire/stepping.h"

namespace ballast::server {

class Loop {
 public:
  struct Step {
    std::vector<wire::Outcome> outcomes;
    bool is_last = false;
  };

  // `requests` are the first step's. No step runs past `deadline`.
  Loop(Engine& engine, const wire::StepPlan& plan, std::vector<Request> requests,
       Clock::time_point deadline);

  // For the runner. Returns when no workspace has a step left, or soon after Stop().
  void Run();

  // For the sender. Absent if the next step is not complete within `patience`.
  std::optional<Step> Next(Seconds patience);
  void WindDown() { is_winding_down_ = true; }  // Each workspace's next step is its last.
  void Stop();                                  // Nothing more will be sent.

 private:
  // One workspace's part.
  struct Member {
    int64_t steps_left = 0;
    int64_t steps_of_stretch = 0;
    std::shared_ptr<const Reply> latest;
    std::deque<wire::Outcome> unsent;
  };

  bool AwaitRoom();
  int64_t StepsWithin(Seconds time) const;
  void RunStretch();
  bool Take(int index, const Reply& reply);
  absl::Status Advance(const Member& member, Request& request);

  // These need the lock.
  void Add(wire::Outcome outcome, bool ends);
  bool IsStepComplete() const { return awaited_ == 0; }
  bool IsFull() const;

  Engine& engine_;
  const wire::StepPlan& plan_;
  const Clock::time_point deadline_;
  const Caller caller_;
  std::vector<Request> requests_;     // The runner's, of the members that go on.
  std::vector<int> indices_;          // Theirs.
  std::optional<Seconds> step_time_;  // In the runner's latest stretch of several steps.
  std::atomic<bool> is_winding_down_ = false;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;
  std::condition_variable completed_, sent_;
  std::vector<Member> members_;
  size_t awaited_;  // Members that have steps left, and nothing unsent.
  int64_t unsent_bytes_ = 0;
};

}  // namespace ballast::server
