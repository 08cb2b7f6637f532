// Snapshots of a workspace, as its clients and as an operator see it.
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
  int64_t swapped_bytes = 0;
  Seconds idle_timeout{0};
};

struct WorkspaceSummary {
  std::string id;
  std::string device;
  int64_t length = 0;
  int64_t resident_bytes = 0;
  int64_t swapped_bytes = 0;
  Seconds idle{0};
  std::string client;
  bool abandoned = false;
};

}  // namespace ballast
