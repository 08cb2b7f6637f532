// Serves a run request that has `workspaces` or a `loop`.
#pragma once

#include <cstdint>

#include "engine/engine.h"
#include "server/rpc/call.h"
#include "server/wire/stepping.h"

namespace ballast::server {

// Runs its steps, and sends a reply with this `id` for each. Their failures are part of the
// replies: an error from here ends the stream. `start` is when the request began to arrive.
absl::Status AnswerSteps(Engine& engine, Call& call, uint64_t id, wire::Stepping stepping,
                         Clock::time_point start);

}  // namespace ballast::server
