// Serves a run request that has `workspaces`, a `loop` or `rewinds`.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/engine.h"
#include "server/rpc/call.h"
#include "server/wire/stepping.h"

namespace ballast::server {

// Runs its steps, and sends a reply with this `id` for each. Their failures are part of the
// replies: an error from here ends the stream. `start` is when the request began to arrive.
absl::Status AnswerSteps(Engine& engine, Call& call, uint64_t id, const wire::StepPlan& plan,
                         std::vector<Request> requests, Clock::time_point start);

}  // namespace ballast::server
