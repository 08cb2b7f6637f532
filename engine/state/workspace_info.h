// A snapshot of a workspace, as clients see it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/tensor.h"

namespace ballast {

struct WorkspaceInfo {
  std::string id;
  std::string device;
  int64_t length = 0;
  std::vector<NamedTensorType> tensors;
  int64_t resident_bytes = 0;
  Seconds idle_timeout{0};
};

}  // namespace ballast
