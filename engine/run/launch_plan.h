// The kernels that run one routine at one batch shape, with every address filled in. Nothing
// else reaches a backend's compute calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/backends/backend.h"
#include "engine/run/arena.h"
#include "engine/run/executable.h"

namespace ballast {

struct LaunchPlan {
  struct Target {
    const DeviceInfo& device;
    std::byte* arena;            // With room for the layout.
    kernels::IndexFault* fault;  // Where the device reports a bad index.
    double longest_launch;       // In seconds. A kernel that takes longer is divided, if it can be.
  };

  struct Source {
    const Node* node;
    double seconds;  // Estimated.
  };

  static LaunchPlan Make(const std::shared_ptr<const Routine>& routine, ArenaLayout layout,
                         const Target& target);

  // Roughly, of host memory, with its recording.
  int64_t bytes() const;

  std::weak_ptr<const Routine> routine;  // Once it has expired, the plan is useless.
  ArenaLayout layout;
  std::byte* arena = nullptr;
  std::vector<std::byte*> buffers;
  std::vector<kernels::Op> folded;  // They make the constants, unless the arena still has those.
  std::vector<kernels::Op> ops;
  std::vector<Source> sources;  // Of each op.

  int64_t runs = 0;
  Seconds latest_time{};  // Of its kernels, when another batch could last follow them.
  std::unique_ptr<Backend::Recording> recording;
  std::unique_ptr<Backend::Recording> errand;  // With the copies.
};

}  // namespace ballast
