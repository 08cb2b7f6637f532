// A run request with `workspaces`, a `loop` or `rewinds`: the engine's requests that it stands for,
// and the one reply that each step makes of theirs. compute.proto has the rules.
#pragma once

#include <memory>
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
  bool rewinds = false;
  int64_t steps = 1;
  std::vector<std::pair<size_t, size_t>> feed;  // Indices of an output, and of the request's input.
  std::optional<size_t> stop_output;
  std::vector<int32_t> stop_values;  // Sorted.
  std::optional<Seconds> timeout;    // Of each step.
};

// Absent for a plain request. `request` is the rest of `header`.
absl::StatusOr<std::optional<StepPlan>> ToStepPlan(const v1::RunRequest::Header& header,
                                                   const Request& request);

// The first step's requests, one for each workspace. The inputs of `whole` have arrived.
absl::StatusOr<std::vector<Request>> Divide(Request whole, const StepPlan& plan, HostPool& pool);

// How one workspace fared in a step.
struct Outcome {
  int index = 0;
  std::shared_ptr<const Reply> reply;  // Null if it failed.
  absl::Status status;
};

struct JoinedReply {
  v1::ReplyHeader header;                        // All but the id and `continues`.
  std::vector<std::span<const std::byte>> data;  // Within the outcomes.
};

JoinedReply Join(const StepPlan& plan, std::span<const Outcome> outcomes);

// For going from one step to the next.
std::optional<int64_t> TokensSent(const Request& request);  // Absent unless a sent input has them.
absl::StatusOr<Reply> CopyOf(const Reply& reply, HostPool& pool, const Caller& caller);
absl::StatusOr<bool> Stops(const StepPlan& plan, const Reply& reply);
absl::Status Feed(const StepPlan& plan, const Reply& reply, HostPool& pool, Request& request);

}  // namespace ballast::wire
