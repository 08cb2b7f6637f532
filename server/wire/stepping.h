// A run request with `workspaces` or a `loop`: the engine's requests that it stands for, from step
// to step, and the one reply that each step makes of theirs. compute.proto has the rules.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ballast/v1/compute.pb.h"
#include "engine/backends/host_pool.h"
#include "engine/run/request.h"

namespace ballast::wire {

// What such a request asks for beyond a Request.
struct StepPlan {
  std::vector<std::string> workspaces;
  std::vector<int64_t> positions;
  int64_t steps = 1;
  std::vector<std::pair<size_t, size_t>> feed;  // Indices of an output, and of the request's input.
  std::optional<size_t> stop_output;
  std::vector<int32_t> stop_values;  // Sorted.
  std::optional<Seconds> timeout;    // Of each step.
};

// Absent for a plain request. `request` is the rest of `header`.
absl::StatusOr<std::optional<StepPlan>> ToStepPlan(const v1::RunRequest::Header& header,
                                                   const Request& request);

class Stepping {
 public:
  using Replies = std::vector<absl::StatusOr<Reply>>;

  struct Answer {
    v1::ReplyHeader header;                        // All but the id and `continues`.
    std::vector<std::span<const std::byte>> data;  // Within the replies.
  };

  // The inputs of `whole` have arrived. Each step has until `deadline` at the latest.
  static absl::StatusOr<Stepping> Start(Request whole, StepPlan plan, Clock::time_point deadline,
                                        HostPool& pool);

  // The next step's. Empty once there is none.
  std::span<const Request> requests() const { return requests_; }

  Answer Join(const Replies& replies) const;  // To those requests.

  // Makes the step after that ready. An error ends the loop.
  absl::Status Advance(const Replies& replies);

 private:
  Stepping(StepPlan plan, Clock::time_point deadline, HostPool& pool)
      : plan_(std::move(plan)), deadline_(deadline), pool_(&pool) {}

  absl::Status Divide(const Request& whole);
  absl::StatusOr<bool> Stops(const Reply& reply) const;
  absl::Status Feed(const Reply& reply, Request& request) const;

  StepPlan plan_;
  Clock::time_point deadline_;
  HostPool* pool_;
  std::vector<Request> requests_;
  std::vector<int> indices_;  // Of their workspaces, in the plan.
};

}  // namespace ballast::wire
