// The kernels that run one executable at one batch shape, with every address filled in. Nothing
// else reaches a backend's compute calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/backends/backend.h"
#include "engine/program/arena.h"
#include "engine/run/executable.h"

namespace ballast {

struct Plan {
  // `arena` has room for layout.bytes(), and `fault` is where the device reports a bad index.
  static Plan Make(const std::shared_ptr<const Executable>& executable, const BatchShape& shape,
                   ArenaLayout layout, std::byte* arena, kernels::IndexFault* fault);

  std::weak_ptr<const Executable> executable;  // Once it has expired, the plan is useless.
  ArenaLayout layout;
  std::byte* arena = nullptr;
  std::vector<std::byte*> slots;
  std::vector<kernels::Op> ops;
  std::vector<const Step*> steps;  // The source of each op.

  int64_t runs = 0;
  std::unique_ptr<Backend::Graph> graph;
};

}  // namespace ballast
