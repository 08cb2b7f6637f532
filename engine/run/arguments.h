// A request's inputs, known to agree with what its program declares, and the sizes that they give
// to its open axes. The request and its workspace must outlive it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/graph/view.h"
#include "engine/run/request.h"

namespace ballast {

class Workspace;

// Where an input comes from, or an output goes.
struct Endpoint {
  std::byte* data = nullptr;
  bool on_host = true;
};

struct Arguments {
  // `workspace` may be null.
  static absl::StatusOr<Arguments> Make(const Request& request, const Workspace* workspace);

  std::vector<Endpoint> inputs;  // In the program's order.
  std::vector<int64_t> sizes;    // Each of the program's.
  std::vector<int64_t> starts;   // Each sequence's first token, then the total.
  BatchShape shape;
};

// An error that begins with `why`, if `workspace` is null.
absl::Status NeedWorkspace(const Workspace* workspace, std::string_view why);

}  // namespace ballast
