// From a program on the wire to the engine's.
#pragma once

#include <memory>

#include "ballast/v1/program.pb.h"
#include "engine/graph/program.h"
#include "server/config/limits.h"

namespace ballast::wire {

// Its id is the SHA-256, in hex, of its deterministic serialization.
absl::StatusOr<std::shared_ptr<const Program>> ToProgram(const v1::Program& program,
                                                         const server::Limits& limits);

}  // namespace ballast::wire
